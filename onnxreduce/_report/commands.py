"""The commands that show the failure with NVIDIA's own tools, run in an unzipped bundle."""

import math
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxreduce._core.patterns import spelled_out
from onnxreduce._core.request import Shape, ShapeRange
from onnxreduce._core.settings import DEFAULTS, ORT, ROWS, TRT, TRT_PROVIDER, Row, Spelling
from onnxreduce._core.side import Side
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._judge.criterion import Criterion
from onnxreduce._report.finding import Finding, is_numeric
from onnxreduce._run.layer_settings import LAYER_SETTINGS, layer_names
from onnxreduce._runners.comparison import least_error

INPUTS_JSON = "inputs.json"
EXPECTED_JSON = "expected.json"

_ANY_ERROR = 1e30
# The operands whose values, and not only shapes, TensorRT wants in a profile.
_SHAPE_OPERANDS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (3,),
    "Slice": (1, 2, 4),
    "Tile": (1,),
    "TopK": (1,),
}
_TRTEXEC_8_5 = {"--staticPlugins": "--plugins", "--skipInference": "--buildOnly"}
_IO_TYPES = {
    "float16": "fp16",
    "float32": "fp32",
    "float64": "fp32",
    "bfloat16": "bf16",
    **{name: name for name in ("int8", "int32", "int64", "uint8", "bool")},
}


@dataclass(frozen=True)
class ReproCommand:
    """How one tool shows the failure."""

    tool: str
    text: str
    """For a POSIX shell. Empty if the tool cannot show this repro; `remark` then says why."""
    remark: str
    reads: tuple[str, ...] = ()


class _Inexpressible(Exception):
    """The tool's command line has no way to say it."""


def commands(finding: Finding) -> list[ReproCommand]:
    steps = [_script(finding)]
    side = finding.side
    if side is None or side.runtime not in (TRT, ORT):
        return steps
    if side.settings.tactic_sources:
        # One tool wants all that are on, and the other what differs from its default.
        side = side.having(tactic_sources=tuple(finding.traits["tactic_sources"]))
    tools = {"Polygraphy": _polygraphy}
    if side.runtime == TRT:
        tools["tensorrt_rtx" if finding.is_rtx else "trtexec"] = _trtexec
    for tool, make in tools.items():
        try:
            steps.append(make(tool, finding, side))
        except _Inexpressible as reason:
            steps.append(ReproCommand(tool, "", f"No command is given, as {reason}."))
    return steps


def binary_inputs(case: Case) -> dict[str, str]:
    """By input, the file that trtexec reads. Names from a model make no safe file names."""
    return {name: f"input_{index}.bin" for index, name in enumerate(case.feeds)}


def _script(finding: Finding) -> ReproCommand:
    remark = "It exits with 1 while the failure shows, 0 once it is fixed, 2 if it cannot run."
    if finding.side is not None:
        return ReproCommand("repro.py", "python repro.py", remark)
    is_function = finding.result.options["check"] == "<function>"
    check = "check.py:fails" if is_function else "python check.py {model} {inputs}"
    remark = f"Name your own check: none is bundled. {remark}"
    return ReproCommand("repro.py", f"python repro.py {check}", remark)


def _polygraphy(tool: str, finding: Finding, side: Side) -> ReproCommand:
    case = finding.case
    is_tensorrt = side.runtime == TRT
    variables = {"POLYGRAPHY_USE_TENSORRT_RTX": "1"} if finding.is_rtx else {}
    variables |= finding.variables
    flags = list(_tensorrt_flags(finding, side) if is_tensorrt else _ort_flags(side))
    remark = "It should fail with the same " + ("mismatch." if finding.is_mismatch else "symptom.")
    if is_tensorrt and not finding.needs_a_run:
        words = ["convert", "repro.onnx", "--convert-to", "trt", "-o", "repro.engine", *flags]
        return ReproCommand(tool, _join(variables, ["polygraphy", *words]), remark)
    if finding.needs_a_run and not _holds_plain_tensors(finding):
        raise _Inexpressible("its files cannot hold inputs or outputs of these types")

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
            remark = "It shows whatever the buffer held, which may happen to be right."
        elif finding.limits.padding:
            remark += " It compares padded positions too, so test a fix with repro.py."
        elif any(np.isnan(each).any() for each in finding.evidence.expected.values()):
            remark += " It rejects even an expected NaN, so test a fix with repro.py."
    return ReproCommand(tool, _join(variables, words + flags), remark, tuple(reads))


def _holds_plain_tensors(finding: Finding) -> bool:
    expected = finding.evidence.expected.values()
    types = finding.boundary_types
    are_real = max(types, default=0) < TensorProto.COMPLEX64 and TensorProto.STRING not in types
    return are_real and all(map(is_numeric, expected))


def _spelled(side: Side, tool: Callable[[Row], Spelling | None]) -> Iterator[tuple[str, list[str]]]:
    """The tool's flags for the side's settings, each with its values."""
    for name, default in DEFAULTS.items():
        spelling, value = tool(ROWS[name]), getattr(side.settings, name)
        if spelling and (value != default if spelling.when is None else value == spelling.when):
            items = tuple(value.items()) if isinstance(value, Mapping) else value
            items = items if isinstance(items, tuple) else [] if type(items) is bool else [items]
            texts = list(filter(None, map(spelling.text, items)))
            if spelling.with_commas and any("," in each for each in texts):
                raise _Inexpressible("it cannot take a comma in a layer's name")
            yield spelling.flag, [",".join(texts)] if spelling.with_commas else texts


def _polygraphy_settings(side: Side) -> Iterator[str]:
    for flag, values in _spelled(side, lambda row: row.polygraphy.get(side.runtime)):
        yield from (flag, *values)


def _tensorrt_flags(finding: Finding, side: Side) -> Iterator[str]:
    if side.settings.layer_output_types:
        raise _Inexpressible("it has no flag for a layer's output type")
    if any(_is_dynamic_plugin(finding, each) for each in side.settings.plugins):
        raise _Inexpressible("it does not ask a plugin library for its creators")
    if types := side.settings.layer_precisions:
        side = side.having(layer_precisions=spelled_out(types, layer_names(finding.case)))
    yield from _polygraphy_settings(side.having(strongly_typed=finding.target["strongly_typed"]))
    if ranges := _ranges(finding.case, side):
        for index, bound in enumerate(ShapeRange._fields):
            yield f"--trt-{bound}-shapes"
            for name, shapes in ranges.items():
                yield _for_polygraphy(name, f"[{','.join(map(str, shapes[index]))}]")


def _is_dynamic_plugin(finding: Finding, path: object) -> bool:
    return str(path).removeprefix("./") in finding.traits.get("dynamic_plugins", ())


def _ort_flags(side: Side) -> Iterator[str]:
    if TRT_PROVIDER in side.kinds and "provider_options" in side.runner_settings():
        raise _Inexpressible("it cannot pass options to a provider")
    if side.settings.plugins:
        raise _Inexpressible("it cannot load custom operators into ONNX Runtime")
    if side.uses_gpu and not side.settings.tf32:
        raise _Inexpressible("it cannot turn TF32 off in ONNX Runtime")
    yield from ("--providers", side.settings.provider)
    yield from _polygraphy_settings(side)


def _comparison(finding: Finding, limits: Criterion) -> list[str]:
    failure, expected = finding.failure, finding.evidence.expected
    seen = failure.difference if failure.kind == "values" else None
    if seen and limits.min_cosine is not None and seen.cosine < limits.min_cosine:
        threshold = repr(limits.min_cosine)
        return ["--compare", "cosine_similarity", "--cosine-similarity-threshold", threshold]
    if limits.atol is not None:
        atol, rest = limits.atol, ["--rtol", _number(limits.rtol or 0)]
        rest += ["--check-error-stat", limits.stat]
    else:
        # Polygraphy has no limit relative to a tensor's scale, so that is worked out here.
        want = expected[failure.output or ""]
        peak = float(np.abs(want[np.isfinite(want)]).max(initial=0))
        peak = limits.part.below if limits.part else peak
        is_exact = want.dtype.kind in "iub"
        atol = 0 if is_exact else max(limits.rel_max * peak or 1e-6, least_error(want))
        atol = float(f"{min(atol, seen.max_abs / 2 if seen else atol):.2g}")
        # The values beside a part are larger, and so is their rounding.
        rest = ["--rtol", _number(float(f"{limits.rel_l2:.2g}")) if limits.part else "0"]
    # The other outputs may round or be random, and would keep a fixed runtime from passing.
    others = [name for name in expected if name != failure.output]
    flags = ["--atol", _number(atol), *(_for_polygraphy(n, _number(_ANY_ERROR)) for n in others)]
    infinite = any(np.isinf(each).any() for each in expected.values())
    return flags + rest + (["--infinities-compare-equal"] if infinite else [])


def _trtexec(tool: str, finding: Finding, side: Side) -> ReproCommand:
    case = finding.case
    words = [tool, "--onnx=repro.onnx"]
    # TensorRT-RTX has a flag for neither.
    side = side.having(tf32=True, strongly_typed=False) if finding.is_rtx else side
    for setting in LAYER_SETTINGS:
        if types := getattr(side.settings, setting):
            # Before 10, it knows no pattern but a lone *.
            named = spelled_out({k: v for k, v in types.items() if k != "*"}, layer_names(case))
            side = side.having(**{setting: named | {k: types[k] for k in types if k == "*"}})
    for flag, values in _spelled(side, lambda row: row.trtexec):
        flags = ("--dynamicPlugins" if _is_dynamic_plugin(finding, e) else flag for e in values)
        words += [f"{own}={each}" for own, each in zip(flags, values, strict=True)] or [flag]
    words += _input_formats(finding)
    if ranges := _ranges(case, side):
        bounds = [f"--{bound}Shapes" for bound in ShapeRange._fields]
        for index, flag in enumerate([*bounds, "--shapes"] if finding.needs_a_run else bounds):
            dims = {n: "x".join(map(str, each[index])) or "scalar" for n, each in ranges.items()}
            words.append(f"{flag}={_for_trtexec(dims)}")
        words += ["--specializeStrategyDS=eager"] if finding.is_rtx else []
    files = binary_inputs(case) if finding.needs_a_run else {}
    words += [f"--loadInputs={_for_trtexec(files)}"] if files else []
    words += [] if finding.needs_a_run else ["--skipInference"]
    remark = "It should fail with the same symptom."
    if finding.is_mismatch:
        words.append("--dumpOutput")
        remark = "It compares nothing: hold the output that it prints against expected.npz."
    if finding.target["tf32"]:
        remark += " TF32 is on by default."
    if finding.target["version"].startswith("8.5."):
        parts = (word.partition("=") for word in words)
        words = [_TRTEXEC_8_5.get(flag, flag) + equals + rest for flag, equals, rest in parts]
    text = _join(finding.variables, [*words, "--verbose"])
    return ReproCommand(tool, text, remark, tuple(files.values()))


def trtexec_settings(settings: Mapping[str, Any]) -> list[str]:
    """Its flags for these settings alone; none if it cannot take them."""
    try:
        flags = list(_spelled(Side(TRT).having(**settings), lambda row: row.trtexec))
    except _Inexpressible:
        return []
    return [word for flag, values in flags for word in [f"{flag}={e}" for e in values] or [flag]]


def _input_formats(finding: Finding) -> list[str]:
    """Early releases of trtexec make an INT8 input FP32, unless every input has a format."""
    case = finding.case
    types = [case.feeds[e.name].dtype.name for e in case.model.graph.input if e.name in case.feeds]
    if "int8" not in types or finding.target["strongly_typed"]:
        return []
    known = _IO_TYPES
    if finding.before_tensorrt_10:
        known = {k: v for k, v in known.items() if v[:2] in ("fp", "in")} | {"int64": "int32"}
    if not known.keys() >= set(types):
        raise _Inexpressible("it has no format for one of the inputs beside an INT8 one")
    return [f"--inputIOFormats={','.join(f'{known[each]}:chw' for each in types)}"]


def _ranges(case: Case, side: Side) -> dict[str, tuple[Shape, ...]]:
    """Min, opt, max and actual shape of each dynamic input; for a shape input, its values."""
    lows, highs = side.settings.min_values or {}, side.settings.max_values or {}
    shape_tensors = {*lows, *highs}
    for node in reversed(case.model.graph.node):
        if node.op_type not in ops.SHAPE_READERS and not shape_tensors.isdisjoint(node.output):
            shape_tensors.update(node.input)
        operands = _SHAPE_OPERANDS.get(node.op_type, ())
        shape_tensors.update(name for index, name in enumerate(node.input) if index in operands)
    ranges: dict[str, tuple[Shape, ...]] = {}
    for name, value in case.feeds.items():
        dims = protos.dims(case.types[name])
        if name in shape_tensors and value.dtype.kind in "iu" and value.ndim <= 1:
            own = tuple(value.reshape(-1).tolist())
            ranges[name] = tuple(lows.get(name, own)), own, tuple(highs.get(name, own)), own
        elif dims is None or not all(isinstance(each, int) for each in dims):
            ranges[name] = (*case.profile.get(name, (value.shape,) * 3), value.shape)
    return ranges


def _for_polygraphy(name: str, value: str) -> str:
    if name.startswith("-"):
        raise _Inexpressible("it would take a tensor's name for a flag")
    return f"{name}:{value}"


def _for_trtexec(values: dict[str, str]) -> str:
    if any(mark in name for name in values for mark in ",'"):
        raise _Inexpressible("it cannot take a comma or an apostrophe in a tensor's name")
    return ",".join(f"{name}:{value}" for name, value in values.items())


def _number(value: float) -> str:
    return repr(value if math.isfinite(value) else _ANY_ERROR).removesuffix(".0")


def _join(variables: dict[str, str], words: list[str]) -> str:
    # Quotes tame a line break for the shell, but not for a terminal or a reader.
    if not all(word.isprintable() for word in words):
        raise _Inexpressible("a name holds control characters")
    assignments = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
    return " ".join([*assignments, shlex.join(words)])
