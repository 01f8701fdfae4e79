"""Sweep the optimisation levels."""

from onnxreduce._core.settings import ORT_LEVELS
from onnxreduce._diagnose.lab import Answer, Lab, Question, Setting

QUESTION = Question("optimization-level", "Does it depend on the optimisation level?")
_DEFAULT_LEVEL = 3
_LEVELS = {
    "tensorrt": {level: f"builder_optimization_level = {level}" for level in range(6)},
    "onnxruntime": {n: f"graph_optimization_level = {name}" for n, name in enumerate(ORT_LEVELS)},
}


def run(lab: Lab) -> Answer | None:
    if lab.failure.rounding:
        return None
    target = lab.sides.target
    if target.runtime not in _LEVELS or lab.failure.stage == "parse":
        return None
    if not lab.sides.traits.get("has_levels", True):
        return None
    settings = _LEVELS[target.runtime]
    current = _DEFAULT_LEVEL if target.settings.opt_level is None else target.settings.opt_level
    levels = [level for level in settings if level != current]
    effects = dict(zip(levels, lab.each(lambda n: lab.effect(opt_level=n), levels), strict=True))
    data = {str(level): effect for level, effect in effects.items()}
    passing = [level for level in levels if effects[level] == "gone"]
    if not passing:
        if "other" in effects.values():
            return QUESTION.answer("untested", "No level passes; some fail otherwise.", levels=data)
        return QUESTION.answer("ruled-out", "It fails at every level.", levels=data)
    evidence = (
        f"It fails at optimisation level {current} and passes at {', '.join(map(str, passing))}."
    )
    remedy = Setting(f"Set {settings[passing[-1]]}.", {"opt_level": passing[-1]})
    return QUESTION.answer("confirmed", evidence, "runtime-bug", [remedy], levels=data)
