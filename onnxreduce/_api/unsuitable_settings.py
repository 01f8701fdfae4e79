"""Settings that do not suit the model. TensorRT reports most as internal errors of its own."""

import re

from onnx import TensorProto

from onnxreduce._core.errors import InputError
from onnxreduce._core.observation import Failure, Observation
from onnxreduce._core.sameness import Sought
from onnxreduce._core.settings import ORT, TRT
from onnxreduce._graph import ops
from onnxreduce._graph.case import Case
from onnxreduce._oracle.sides import Sides, runner_settings
from onnxreduce._oracle.trials import Trials
from onnxreduce._oracle.validity import refused_corner

_NOT_CONFIGURED = re.compile(r"\b(fp16|bf16|int8) is not configured", re.I)


def require_two_sides(sides: Sides, case: Case) -> list[str]:
    """Raise if the reference is the target itself, which any model would pass. Returns any note."""
    target, baseline = sides.target, sides.baseline
    if target.runtime != baseline.runtime or baseline.runtime == ORT:
        return []
    own, other = sides.target_details, sides.baseline_details
    if any(own.get(key) != other.get(key) for key in ("runtime", "version", "gpu")):
        return []
    is_alike = (
        target.python == baseline.python
        and own["tf32"] == other["tf32"]
        and runner_settings(case, target.having(tf32=False)) == runner_settings(case, baseline)
    )
    if is_alike and not case.has_halves:
        raise InputError(
            f"The target and the reference would both be {own['runtime']} {own['version']} in "
            "FP32, so any model would pass. Give the flags of your build, such as --fp16, or "
            "another release with --reference-python."
        )
    return [
        f"The reference is the same {own['runtime']} in FP32, so a fault that FP32 has too is not "
        "seen."
    ]


def require_suitable_settings(sides: Sides, trials: Trials, case: Case, seen: Observation) -> None:
    """Raise if the whole model's error comes from its profile, or from a missing precision flag."""
    failure = seen.failures[0]
    if sides.target.runtime != TRT or failure.output or failure.stage in ("", "parse"):
        return
    refusal = refused_corner(sides, case)
    if refusal and _is_gone(trials, failure, Case(case.model, case.feeds), {}):
        bound, reason = refusal
        shapes = " ".join(
            f"{name}:{'x'.join(map(str, getattr(each, bound)))}"
            for name, each in case.profile.items()
        )
        raise InputError(
            f"The profile contradicts the model, so this is no bug of TensorRT. ONNX Runtime too "
            f"refuses --{bound}-shapes {shapes}: {reason}\n"
            "Narrow the profile, or export the model with that dimension dynamic throughout."
        )
    if flags := _missing_flags(sides, trials, case, failure):
        spelled = " ".join(f"--{each}" for each in flags)
        raise InputError(
            f"This model needs {spelled}: TensorRT builds a weakly typed network only in the "
            f"precisions that flags allow. Add {spelled}, as your application must too. "
            f"TensorRT said: {failure.message.strip()}"
        )


def _missing_flags(sides: Sides, trials: Trials, case: Case, failure: Failure) -> list[str]:
    if (
        failure.kind != "error"
        or failure.stage != "build"
        or sides.target_details["strongly_typed"]
    ):
        return []
    used = {
        "fp16": TensorProto.FLOAT16 in case.element_types,
        "bf16": TensorProto.BFLOAT16 in case.element_types,
        "int8": ops.has_qdq(case.model),
    }
    missing = [name for name in used if used[name] and not getattr(sides.target.settings, name)]
    named = {each.lower() for each in _NOT_CONFIGURED.findall(failure.message)}
    if not missing or named.intersection(missing):
        return missing
    # The message does not always say so.
    return missing if _is_gone(trials, failure, case, dict.fromkeys(missing, True)) else []


def _is_gone(trials: Trials, failure: Failure, case: Case, settings: dict[str, bool]) -> bool:
    seen = trials.experiment(case, {**settings, "build_only": failure.stage == "build"}, None).run()
    return not seen.unresolved and Sought(failure).find(seen) is None
