"""Options that name the model's inputs or outputs, with their wildcards filled in."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onnx import ModelProto

from onnxreduce._core.options import SHAPE_OPTIONS, Options
from onnxreduce._core.patterns import matching, spelled_out
from onnxreduce._inputs.declared import required_inputs

_BY_INPUT = (*SHAPE_OPTIONS, "val_range", "freeze")
_BY_OUTPUT = ("atol", "rtol", "check_error_stat", "outputs")


def without_wildcards(options: Options, model: ModelProto) -> Options:
    """What matches nothing stays, so that the code that reads the option can say what is wrong."""
    inputs = {each.name for each in required_inputs(model)}
    outputs = {each.name for each in model.graph.output}
    changes: dict[str, Any] = {}
    for option in (*_BY_INPUT, *_BY_OUTPUT):
        value, names = getattr(options, option), inputs if option in _BY_INPUT else outputs
        if isinstance(value, Mapping):
            unmatched = {key: each for key, each in value.items() if not matching(key, names)}
            changes[option] = unmatched | spelled_out(value, names)
        elif option in ("freeze", "outputs"):
            changes[option] = [name for each in value for name in matching(each, names) or [each]]
    return replace(options, **changes)
