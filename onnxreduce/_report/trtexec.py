"""The trtexec commands that show a failure, and that build a fixed model."""

from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
from packaging.version import Version

from onnxreduce._core import io_formats
from onnxreduce._core.builder_names import LAYER_TYPES
from onnxreduce._core.io_formats import IOFormat
from onnxreduce._core.request import ShapeRange
from onnxreduce._core.settings import TRT, Settings
from onnxreduce._core.side import Side
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._report.command_line import (
    Inexpressible,
    ReproCommand,
    command_line,
    is_dynamic_plugin,
    number,
    ranges_of,
    shape_inputs_of,
    spelled,
    tolerances,
    variables_for,
    with_every_switch,
)
from onnxreduce._report.finding import Finding
from onnxreduce._report.target_setup import TargetSetup
from onnxreduce._run.layer_settings import io_type

EXPECTED_BIN = "expected.bin"
_TRTEXEC_8_5 = {"--staticPlugins": "--plugins", "--skipInference": "--buildOnly"}
_FIRST_TO_COMPARE = Version("11.1")
_COMPARED_BY_TRTEXEC = ("float32", "float16", "int32", "int8")


def trtexec_command(tool: str, finding: Finding, side: Side) -> ReproCommand:
    variables, flags = _build_flags(finding, side)
    case, words = finding.case, [tool, "--onnx=repro.onnx", *flags]
    files = binary_inputs(case) if finding.needs_a_run else {}
    # --shapes has the values of a shape input. Releases disagree on the type of its file.
    files = {name: file for name, file in files.items() if name not in shape_inputs_of(case, side)}
    words += [f"--loadInputs={_for_trtexec(files)}"] if files else []
    words += [] if finding.needs_a_run else ["--skipInference"]
    reads, remark = list(files.values()), "This command should fail with the same symptom."
    if comparison := files and _trtexec_comparison(finding):
        words += comparison
        reads.append(EXPECTED_BIN)
        remark = "This command should fail its accuracy check."
    elif finding.is_mismatch:
        words.append("--dumpOutput")
        remark = (
            "trtexec does not check the values. Compare the output that it prints with "
            "expected.npz."
        )
    if finding.target["tf32"]:
        remark += " TF32 is on by default."
    line = _line(finding, variables, [*words, "--verbose"])
    return ReproCommand(tool, line, remark, tuple(reads))


def build_command(setup: TargetSetup, model: str) -> str:
    """The line that builds an engine as the setup did. Empty if trtexec cannot say that."""
    side = setup.side
    # Its names for layers are known only from a build, and a list of them fits no line.
    if side is None or _has_pins(side.settings):
        return ""
    try:
        variables, words = _build_flags(setup, with_every_switch(side, setup.traits))
        files = f"--onnx={model}", f"--saveEngine={PurePath(model).stem}.engine"
        return _line(setup, variables, [trtexec_of(setup), *files, *words, "--skipInference"])
    except Inexpressible:
        return ""


def trtexec_of(setup: TargetSetup) -> str:
    return "tensorrt_rtx" if setup.is_rtx else "trtexec"


def _build_flags(setup: TargetSetup, side: Side) -> tuple[dict[str, str], list[str]]:
    """The variables and the flags for the builder's settings, the I/O formats and the profile."""
    case, settings, words = setup.case, side.settings, list[str]()
    if _has_pins(settings) and settings.precision_constraints == "none":
        raise Inexpressible("it sets a layer's type only with --precisionConstraints")
    has_routes = bool(setup.traits.get("switches"))
    variables = setup.variables if has_routes else variables_for(setup, side)
    side = side if has_routes else side.having(build_route="")
    # TensorRT-RTX has a flag for neither.
    side = side.having(tf32=True, strongly_typed=False) if setup.is_rtx else side
    # Each is the default of the releases that lack its flag.
    lacked = "plugin_instance_norm" if setup.before_tensorrt_10 else "native_instance_norm"
    for flag, values in spelled(side.having(**{lacked: False}), lambda row: row.trtexec):
        flags = ("--dynamicPlugins" if is_dynamic_plugin(setup, e) else flag for e in values)
        words += [f"{own}={each}" for own, each in zip(flags, values, strict=True)] or [flag]
    words += _io_formats(setup, side)
    if ranges := ranges_of(case, side):
        bounds = [f"--{bound}Shapes" for bound in ShapeRange._fields]
        for index, flag in enumerate([*bounds, "--shapes"] if setup.needs_a_run else bounds):
            dims = {n: "x".join(map(str, each[index])) or "scalar" for n, each in ranges.items()}
            words.append(f"{flag}={_for_trtexec(dims)}")
        words += ["--specializeStrategyDS=eager"] if setup.is_rtx else []
    return variables, words


def _has_pins(settings: Settings) -> bool:
    return bool(settings.layer_precisions or settings.layer_output_types)


def _line(setup: TargetSetup, variables: dict[str, str], words: list[str]) -> str:
    if setup.target["version"].startswith("8.5."):
        parts = (word.partition("=") for word in words)
        words = [_TRTEXEC_8_5.get(flag, flag) + equals + rest for flag, equals, rest in parts]
    return command_line(variables, words)


def trtexec_settings(settings: Mapping[str, Any]) -> list[str]:
    """Its flags for these settings alone; none if it cannot take them."""
    try:
        flags = list(spelled(Side(TRT).having(**settings), lambda row: row.trtexec))
    except Inexpressible:
        return []
    return [word for flag, values in flags for word in [f"{flag}={e}" for e in values] or [flag]]


def with_the_parsers_layers(side: Side, details: Mapping[str, Any]) -> Side:
    """The side with each layer that a run of it gave a type, as the other tools know no nodes."""
    words = {each.tensorrt: each.trtexec for each in LAYER_TYPES.values()}
    for setting, types in details.get("layer_types", {}).items():
        if getattr(side.settings, setting):
            side = side.having(**{setting: {n: words[each] for n, each in types.items()} or None})
    return side


def binary_inputs(case: Case) -> dict[str, str]:
    """By input, the file that trtexec reads. Names from a model make no safe file names."""
    return {name: f"input_{index}.bin" for index, name in enumerate(case.feeds)}


def raw_type(finding: Finding, name: str, value: np.ndarray) -> np.dtype:
    """trtexec copies bytes, so they must be of the type that the engine has for the tensor."""
    settings: Any = finding.side.settings if finding.side else Settings()
    formats = {**(settings.input_formats or {}), **(settings.output_formats or {})}
    if kind := IOFormat.of(formats.get(name, "")).type:
        return np.dtype(io_formats.TYPES[kind].numpy)
    narrow = {"float64": "float32"} | ({"int64": "int32"} if finding.before_tensorrt_10 else {})
    return np.dtype(narrow.get(value.dtype.name, value.dtype))


def _trtexec_comparison(finding: Finding) -> list[str]:
    """The flags with which it fails on these outputs, if it can. It lets NaN pass, for one."""
    can_compare = not finding.is_rtx and Version(finding.target["version"]) >= _FIRST_TO_COMPARE
    can_compare &= not finding.result.environment["os"].startswith("Windows")
    limits, name = finding.limits, finding.failure.output or ""
    if not (can_compare and limits and finding.outputs and finding.failure.kind == "values"):
        return []
    expected, actual = finding.outputs
    is_plain = limits.stat == "elemwise" and limits.min_cosine is None and not limits.padding
    if not is_plain or raw_type(finding, name, expected).name not in _COMPARED_BY_TRTEXEC:
        return []
    atol, rtol = tolerances(finding, limits)
    with np.errstate(invalid="ignore"):
        if not (abs(actual - expected.astype(float)) > atol + rtol * abs(expected)).any():
            return []
    # l0 is the share of values beyond the tolerance, and a threshold of 0 turns the check off.
    threshold = float(f"{0.5 / expected.size:.1g}")
    return [
        f"--loadRefOutputs={_for_trtexec({name: EXPECTED_BIN})}",
        "--accuracyAlgorithm=l0",
        f"--atol={number(atol)}",
        f"--rtol={number(rtol)}",
        f"--accuracyThreshold={number(threshold)}",
    ]


def _io_formats(setup: TargetSetup, side: Side) -> Iterator[str]:
    """trtexec wants a format for each input, or each output, if any has one."""
    case, graph = setup.case, setup.case.model.graph
    inputs = [name for name in protos.names(graph.input) if name in case.feeds]
    # Early releases make an INT8 input FP32 unless they are told.
    is_weak = not setup.target["strongly_typed"]
    has_int8 = is_weak and any(case.feeds[name].dtype == np.int8 for name in inputs)
    for which, names in (("input", inputs), ("output", protos.names(graph.output))):
        given = getattr(side.settings, f"{which}_formats") or {}
        if given or (has_int8 and which == "input"):
            formats = (_io_format(setup, name, given.get(name, "chw")) for name in names)
            yield f"--{which}IOFormats={','.join(formats)}"


def _io_format(setup: TargetSetup, name: str, text: str) -> str:
    own = IOFormat.of(text)
    if setup.needs_a_run and not own.is_linear:
        raise Inexpressible("the files for it are written only in the layout chw")
    kind, layouts = own.type or io_type(setup.case, name) or "", "+".join(own.layouts)
    if not (setup.is_rtx or setup.traits.get("has_weak_typing", True)):
        return layouts  # From 11 on, it takes no type.
    if setup.before_tensorrt_10:
        kind = {"int64": "int32", "bf16": "", "uint8": "", "bool": ""}.get(kind, kind)
    if not kind:
        raise Inexpressible("it has no format for one of the inputs or outputs")
    return f"{kind}:{layouts}"


def _for_trtexec(values: dict[str, str]) -> str:
    if any(mark in name for name in values for mark in ",'"):
        raise Inexpressible("it cannot take a comma or an apostrophe in a tensor's name")
    return ",".join(f"{name}:{value}" for name, value in values.items())
