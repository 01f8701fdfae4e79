"""The Polygraphy command that shows the failure."""

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from onnxreduce._core.request import ShapeRange
from onnxreduce._core.settings import (
    DEFAULTS,
    FORMAT_SETTINGS,
    TRT,
    TRT_PROVIDER,
    flag_of,
)
from onnxreduce._core.side import Side
from onnxreduce._graph import ops
from onnxreduce._judge.criterion import Criterion
from onnxreduce._report.command_line import (
    ANY_ERROR,
    Inexpressible,
    ReproCommand,
    command_line,
    is_dynamic_plugin,
    number,
    ranges_of,
    spelled,
    tolerances,
    variables_for,
)
from onnxreduce._report.finding import Finding, is_numeric

INPUTS_JSON = "inputs.json"
EXPECTED_JSON = "expected.json"


def polygraphy_command(tool: str, finding: Finding, side: Side) -> ReproCommand:
    case = finding.case
    is_tensorrt = side.runtime == TRT
    variables = {"POLYGRAPHY_USE_TENSORRT_RTX": "1"} if finding.is_rtx else {}
    variables |= variables_for(finding, side)
    flags = list(_tensorrt_flags(finding, side) if is_tensorrt else _ort_flags(side))
    remark = "This command should fail with the same " + (
        "mismatch." if finding.is_mismatch else "symptom."
    )
    if is_tensorrt and not finding.needs_a_run:
        words = ["convert", "repro.onnx", "--convert-to", "trt", "-o", "repro.engine", *flags]
        return ReproCommand(tool, command_line(variables, ["polygraphy", *words]), remark)
    if finding.needs_a_run and not _holds_plain_tensors(finding):
        raise Inexpressible("its files cannot hold inputs or outputs of these types")

    words = ["polygraphy", "run", "repro.onnx", "--trt" if is_tensorrt else "--onnxrt"]
    reads = [INPUTS_JSON] if case.feeds and finding.needs_a_run else []
    flags += ["--load-inputs", INPUTS_JSON] if reads else []
    if finding.limits is not None:
        # Polygraphy's ONNX Runtime optimises, which moves Q/DQ results.
        if is_tensorrt and not ops.has_qdq(case.model) and finding.has_usual_reference:
            words.append("--onnxrt")
        else:
            flags += ["--load-outputs", EXPECTED_JSON]
            reads.append(EXPECTED_JSON)
        flags += _comparison(finding, finding.limits)
        if finding.failure.kind == "unwritten":
            remark = "Polygraphy shows whatever the buffer held, which may happen to be right."
        elif finding.limits.padding:
            remark += " Polygraphy compares padded positions too, so test a fix with repro.py."
        elif any(np.isnan(each).any() for each in finding.evidence.expected.values()):
            remark += " Polygraphy rejects even an expected NaN, so test a fix with repro.py."
    return ReproCommand(tool, command_line(variables, words + flags), remark, tuple(reads))


def _holds_plain_tensors(finding: Finding) -> bool:
    expected = finding.evidence.expected.values()
    types = finding.boundary_types
    are_real = max(types, default=0) < TensorProto.COMPLEX64 and TensorProto.STRING not in types
    return are_real and all(map(is_numeric, expected))


def _polygraphy_settings(side: Side) -> Iterator[str]:
    for flag, values in spelled(side, lambda row: row.polygraphy.get(side.runtime)):
        yield from (flag, *values)


def _tensorrt_flags(finding: Finding, side: Side) -> Iterator[str]:
    if side.settings.layer_output_types:
        raise Inexpressible("it has no flag for a layer's output type")
    if any(is_dynamic_plugin(finding, each) for each in side.settings.plugins):
        raise Inexpressible("it does not ask a plugin library for its creators")
    for name in ("int4", "max_tactics", *FORMAT_SETTINGS):
        if getattr(side.settings, name) != DEFAULTS[name]:
            raise Inexpressible(f"it has nothing like {flag_of(name)}")
    yield from _polygraphy_settings(side.having(strongly_typed=finding.target["strongly_typed"]))
    if ranges := ranges_of(finding.case, side):
        for index, bound in enumerate(ShapeRange._fields):
            yield f"--trt-{bound}-shapes"
            for name, shapes in ranges.items():
                yield _for_polygraphy(name, f"[{','.join(map(str, shapes[index]))}]")


def _ort_flags(side: Side) -> Iterator[str]:
    if TRT_PROVIDER in side.kinds and "provider_options" in side.runner_settings():
        raise Inexpressible("it cannot pass options to a provider")
    if side.settings.plugins:
        raise Inexpressible("it cannot load custom operators into ONNX Runtime")
    if side.uses_gpu and not side.settings.tf32:
        raise Inexpressible("it cannot turn TF32 off in ONNX Runtime")
    yield from ("--providers", side.settings.provider)
    yield from _polygraphy_settings(side)


def _comparison(finding: Finding, limits: Criterion) -> list[str]:
    failure, expected = finding.failure, finding.evidence.expected
    seen = failure.difference if failure.kind == "values" else None
    if seen and limits.min_cosine is not None and seen.cosine < limits.min_cosine:
        threshold = repr(limits.min_cosine)
        return ["--compare", "cosine_similarity", "--cosine-similarity-threshold", threshold]
    atol, rtol = tolerances(finding, limits)
    rest = ["--rtol", number(rtol)]
    rest += [] if limits.atol is None else ["--check-error-stat", limits.stat]
    # The other outputs may round or be random, and would keep a fixed runtime from passing.
    others = [name for name in expected if name != failure.output]
    flags = ["--atol", number(atol), *(_for_polygraphy(n, number(ANY_ERROR)) for n in others)]
    infinite = any(np.isinf(each).any() for each in expected.values())
    return flags + rest + (["--infinities-compare-equal"] if infinite else [])


def _for_polygraphy(name: str, value: str) -> str:
    if name.startswith("-"):
        raise Inexpressible("it would take a tensor's name for a flag")
    return f"{name}:{value}"
