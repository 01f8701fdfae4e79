"""Sweep the optimisation levels."""

import itertools

from onnxreduce._core.settings import ORT_LEVELS
from onnxreduce._explain.lab import Answer, Lab, Question, Setting

QUESTION = Question("optimization-level", "Does the failure depend on the optimisation level?")
_DEFAULT_LEVEL = 3
_IN_JSON = {True: "gone", False: "same", None: "other"}
_LEVELS = {
    "tensorrt": {level: f"builder_optimization_level = {level}" for level in range(6)},
    "onnxruntime": {n: f"graph_optimization_level = {name}" for n, name in enumerate(ORT_LEVELS)},
}


def run(lab: Lab) -> Answer | None:
    target = lab.sides.target
    has_levels = target.runtime in _LEVELS and lab.sides.traits.get("has_levels", True)
    if not has_levels or lab.failure.rounding or lab.failure.stage == "parse":
        return None
    settings = _LEVELS[target.runtime]
    current = _DEFAULT_LEVEL if target.settings.opt_level is None else target.settings.opt_level
    levels = [level for level in settings if level != current]
    answers = lab.session.scheduler.each(lambda level: lab.ask(opt_level=level).answer, levels)
    data = {str(level): _IN_JSON[answer] for level, answer in zip(levels, answers, strict=True)}
    passing = list(itertools.compress(levels, answers))
    if not passing and None in answers:
        evidence = "No level passes. Some levels fail differently, or could not be checked."
        return QUESTION.answer("untested", evidence, levels=data)
    if not passing:
        return QUESTION.answer("ruled-out", "The model fails at every level.", levels=data)
    others = ", ".join(map(str, passing))
    evidence = f"The model fails at optimisation level {current} and passes at {others}."
    remedy = Setting(f"Set {settings[passing[-1]]}.", {"opt_level": passing[-1]})
    return QUESTION.answer("confirmed", evidence, "runtime-bug", [remedy], levels=data)
