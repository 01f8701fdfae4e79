"""Options that do not suit the model. TensorRT reports some as internal errors of its own."""

import re
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from onnxreduce._core.errors import InputError
from onnxreduce._core.failure import Failure
from onnxreduce._core.settings import ORT
from onnxreduce._core.trial import Sought
from onnxreduce._core.words import quoted
from onnxreduce._graph import ops
from onnxreduce._graph.case import Case
from onnxreduce._graph.widen import fp32_nodes
from onnxreduce._inputs.samples import Samples
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.verdict import Job
from onnxreduce._run.sides import Sides, runner_settings
from onnxreduce._run.validity import refused_corner

_NOT_CONFIGURED = re.compile(r"\b(fp16|bf16|int8) is not configured", re.I)


def require_two_sides(sides: Sides, case: Case) -> list[str]:
    """Raise if the reference is the target itself, which any model would pass. Returns any note."""
    target, baseline = sides.target, sides.baseline
    if target.runtime != baseline.runtime or baseline.runtime == ORT:
        return []
    own, other = sides.target_details, sides.baseline_details
    if any(own.get(key) != other.get(key) for key in ("runtime", "version", "gpu")):
        return []
    in_fp32 = target.having(tf32=False)
    is_built_alike = runner_settings(case, in_fp32) == runner_settings(case, baseline)
    is_alike = is_built_alike and target.python == baseline.python and own["tf32"] == other["tf32"]
    if is_alike and not case.has_halves:
        raise InputError(
            f"The target and the reference would both be {own['runtime']} {own['version']} in "
            "FP32, so any model would pass. Give the flags of your build, such as --fp16, or "
            "another release with --reference-python."
        )
    fact = f"The reference is the same {own['runtime']} in FP32"
    return [f"{fact}, so a fault that also occurs in FP32 will be missed."]


def require_frozen_inputs(names: Sequence[str], samples: Samples) -> None:
    """Raise unless the user has given each input of --freeze one value."""
    first = samples.feeds[0]
    for name in names:
        if name not in first:
            raise InputError(f"--freeze names {name!r}, but the inputs are {quoted(list(first))}.")
        if samples.generated:
            raise InputError(f"--freeze needs the value of {name!r}. Give it with --inputs.")
        if not all(np.array_equal(each[name], first[name]) for each in samples.feeds):
            raise InputError(
                f"--freeze names {name!r}, but the samples differ in it. Give one value."
            )


def require_convertible(sides: Sides, case: Case, kind: str) -> None:
    if case.has_halves or not fp32_nodes(case):
        raise InputError("--convert takes a model in FP32. Leave it out to fix this one as it is.")
    is_weak = sides.traits.get("has_weak_typing") and not sides.target_details["strongly_typed"]
    if is_weak and not getattr(sides.target.settings, kind):
        raise InputError(
            f"This TensorRT builds {kind.upper()} only if it is told to. Add --{kind} or, from "
            "release 10 on, --strongly-typed, as your application must too."
        )


def require_suitable_settings(judge: Judge, case: Case, failure: Failure) -> None:
    """Raise if the whole model's error comes from its profile, or from a missing precision flag."""
    if not judge.sides.is_tensorrt or failure.output or failure.stage in ("", "parse"):
        return
    refusal = refused_corner(judge.sides, case)
    if refusal and _is_gone(judge, failure, Case(case.model, case.feeds), {}):
        bound, reason = refusal
        corner = {name: getattr(each, bound) for name, each in case.profile.items()}
        shapes = " ".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in corner.items())
        raise InputError(
            "The profile contradicts the model, so this is not a TensorRT bug. ONNX Runtime also "
            f"refuses --{bound}-shapes {shapes}: {reason}\nNarrow the profile, or export the "
            "model with that dimension dynamic throughout."
        )
    if flags := _missing_flags(judge, case, failure):
        spelled = " ".join(f"--{each}" for each in flags)
        raise InputError(
            f"This model needs {spelled}: TensorRT builds a weakly typed network only in the "
            f"precisions that flags allow. Add {spelled}, as your application must too. "
            f"TensorRT said: {failure.message.strip()}"
        )


def _missing_flags(judge: Judge, case: Case, failure: Failure) -> list[str]:
    sides = judge.sides
    is_build_error = (failure.kind, failure.stage) == ("error", "build")
    if not is_build_error or sides.target_details["strongly_typed"]:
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
    return missing if _is_gone(judge, failure, case, dict.fromkeys(missing, True)) else []


def _is_gone(judge: Judge, failure: Failure, case: Case, settings: dict[str, bool]) -> bool:
    job = Job(case, {**settings, "build_only": failure.stage == "build"})
    seen = judge.examine(job).observation
    return not seen.unresolved and Sought(failure).find(seen) is None
