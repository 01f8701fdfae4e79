"""Settings whose meaning depends on the model or the GPU, spelled out once those are known."""

from collections.abc import Mapping
from typing import Any

from onnx import ModelProto

from onnxreduce._core import files
from onnxreduce._core.calibration import Calibration
from onnxreduce._core.errors import InputError
from onnxreduce._core.io_formats import IOFormat
from onnxreduce._core.options import Options
from onnxreduce._core.settings import FORMAT_SETTINGS, flag_of
from onnxreduce._core.words import count, quoted
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._inputs.declared import required_inputs
from onnxreduce._run.layer_settings import io_type
from onnxreduce._run.sides import Sides

# trtexec's ranges for INT8 with no calibration.
_INPUT_RANGE, _OTHER_RANGE = 2, 4
_PLACEHOLDERS = (
    f"INT8 has no scales, so as in trtexec the inputs are clipped at {_INPUT_RANGE} and all other "
    f"tensors at {_OTHER_RANGE}. The values say nothing about a calibrated engine."
)
_AMPERE = 8.0
_INTERCHANGEABLE = ({"fp32", "fp16", "bf16"}, {"int32", "int64"})


def implied_settings(
    options: Options, model: ModelProto, sides: Sides
) -> tuple[dict[str, Any], list[str]]:
    """The settings that take the place of the given ones, and any notes."""
    implied: dict[str, Any] = {"placeholder_scales": False} if options.placeholder_scales else {}
    notes = []
    if options.best:
        is_recent = float(sides.target_details["compute_capability"]) >= _AMPERE
        bf16 = options.bf16 or (sides.traits["has_bf16"] and is_recent)
        implied |= {"best": False, "fp16": True, "bf16": bf16, "int8": True}
    may_make_up = options.best or (options.int8 and options.placeholder_scales)
    if may_make_up and sides.is_tensorrt and not (options.calibration_cache or ops.has_qdq(model)):
        implied["calibration_cache"] = _placeholder_cache(model, sides)
        notes.append(_PLACEHOLDERS)
    flags = {kind: implied.get(kind, getattr(options, kind)) for kind in ("fp16", "bf16")}
    boundaries = protos.names(required_inputs(model)), protos.names(model.graph.output)
    for setting, names in zip(FORMAT_SETTINGS, boundaries, strict=True):
        if given := getattr(options, setting):
            implied[setting] = formats = _by_name(setting, given, names)
            for name, text in formats.items():
                own, kind = io_type(Case(model, {}), name), IOFormat.of(text).type
                if reason := _why_not(own, kind, flags, sides):
                    raise InputError(
                        f"{flag_of(setting)} makes {name!r} {kind}, and in the model it is {own}. "
                        + reason
                    )
    return implied, notes


def _placeholder_cache(model: ModelProto, sides: Sides) -> str:
    limits = {
        name: _OTHER_RANGE for node in protos.all_nodes(model) for name in node.output if name
    }
    limits |= dict.fromkeys(protos.names(required_inputs(model)), _INPUT_RANGE)
    path = sides.scratch.folder / "placeholder.cache"
    files.write_text(path, Calibration.made_up(sides.target_details["version"], limits).text)
    return str(path)


def _by_name(setting: str, given: Any, names: list[str]) -> dict[str, str]:
    if isinstance(given, Mapping):
        if unknown := sorted(given.keys() - names):
            raise InputError(f"{flag_of(setting)} names {quoted(unknown)}, not {quoted(names)}.")
        return dict(given)
    if len(given) not in (1, len(names)):
        raise InputError(
            f"{flag_of(setting)} has {count(len(given), 'format')}. Give one for all, or one for "
            f"each of {quoted(names)}."
        )
    return dict(zip(names, given * len(names), strict=False))


def _why_not(own: str | None, kind: str, flags: Mapping[str, bool], sides: Sides) -> str:
    """Why an input or output cannot have this type in place of its own. Empty if it can."""
    if not kind or kind == own:
        return ""
    if not any({own, kind} <= family for family in _INTERCHANGEABLE):
        return "Its values would not be the model's, so there is nothing to compare them with."
    if sides.target_details["strongly_typed"]:
        return "A strongly typed network keeps the model's types."
    return "" if flags.get(kind, True) else f"Add --{kind}."
