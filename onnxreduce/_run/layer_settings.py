"""Settings that name the model's layers or tensors, kept in step with its cuts and new names."""

from collections.abc import Container, Mapping, Set
from dataclasses import replace
from typing import Any

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from onnxreduce._core import io_formats
from onnxreduce._core.calibration import Calibration
from onnxreduce._core.errors import InputError
from onnxreduce._core.io_formats import IOFormat
from onnxreduce._core.patterns import matching, spelled_out
from onnxreduce._core.settings import (
    DEFAULTS,
    FORMAT_SETTINGS,
    ROWS,
    BuilderSettings,
    Settings,
    flag_of,
)
from onnxreduce._core.side import Side
from onnxreduce._core.words import suggestion
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case

LAYER_SETTINGS = [name for name in DEFAULTS if ROWS[name].holds_layers]
VALUE_BOUNDS = ("min_values", "max_values")


def admitted(case: Case, side: Side) -> tuple[Side, list[str]]:
    """The side with its calibration read, and any notes. Raises if a setting misses the model."""
    settings = side.settings
    has_pins = settings.layer_precisions or settings.layer_output_types
    layers = layer_names(case) if has_pins else set()
    for setting in LAYER_SETTINGS:
        for pattern in getattr(settings, setting) or ():
            if not matching(pattern, layers):
                raise InputError(
                    f"{flag_of(setting)} names {pattern!r}, but no node or weight is called that."
                    + suggestion(pattern, sorted(layers))
                    + " Layers that the parser names by number cannot be tracked as the model "
                    "shrinks."
                )
    for setting in VALUE_BOUNDS:
        for name, values in (getattr(settings, setting) or {}).items():
            if np.size(case.feeds.get(name, ())) != len(values):
                raise InputError(
                    f"{flag_of(setting)} gives {name!r} {list(values)}, but the model has no input "
                    "of that name and length."
                )
    if settings.int8 and ops.has_qdq(case.model) == bool(settings.calibration_cache):
        raise InputError(
            "A model with Q/DQ nodes holds its own scales. Leave --calibration-cache out."
            if settings.calibration_cache
            else "--int8 needs a model with Q/DQ nodes, or the --calibration-cache of your build."
        )
    if settings.calibration_cache:
        names = protos.all_names(case.model)
        side = side.having(calibration=Calibration.read(str(settings.calibration_cache), names))
    is_ignored = bool(layers) and settings.precision_constraints == "none"
    note = "Without --precision-constraints, TensorRT need not follow the layers' precisions."
    return side, [note] if is_ignored else []


def suited_to(case: Case, side: Side) -> Side:
    """The side with only those layers, scales and flags that the case has a use for."""
    settings = side.settings
    for setting in LAYER_SETTINGS:
        if types := getattr(settings, setting):
            side = side.having(**{setting: within(types, layer_names(case)) or None})
    for setting in VALUE_BOUNDS:
        if bounds := getattr(settings, setting):
            side = side.having(**{setting: bounds_of(case.feeds, bounds)})
    for setting in FORMAT_SETTINGS:
        if formats := getattr(settings, setting):
            side = side.having(**{setting: formats_within(case, setting, formats, settings)})
    if not (side.settings.layer_precisions or side.settings.layer_output_types):
        side = side.having(exact_layers=False)
    if settings.calibration:
        calibration = settings.calibration.within(protos.all_names(case.model))
        if calibration.scales and settings.calibration_cache:
            return side.having(calibration=calibration)
        side = side.having(calibration=None, calibration_cache=None)
    # With neither Q/DQ nor scales, INT8 would ask for a calibrator.
    return side.having(int8=False) if settings.int8 and not ops.has_qdq(case.model) else side


def formats_within(
    case: Case, setting: str, formats: Mapping[str, str], flags: BuilderSettings
) -> dict[str, str] | None:
    """Those for the case's own inputs or outputs. A lower precision goes when its flag does."""
    graph = case.model.graph
    kept = {}
    for name in protos.names(graph.input if setting == "input_formats" else graph.output):
        if name in formats:
            kind = IOFormat.of(formats[name]).type
            if kind not in ("fp16", "bf16") or getattr(flags, kind) or kind == io_type(case, name):
                kept[name] = formats[name]
    return kept or None


def io_type(case: Case, name: str) -> str | None:
    """The type of an input or output as an I/O format names it."""
    element = case.element_type(name)
    return io_formats.type_for(tensor_dtype_to_np_dtype(element).name) if element else None


def bounds_of(inputs: Container[str], bounds: Mapping[str, Any]) -> dict[str, Any] | None:
    """A setting that goes by tensor, for a model with only these inputs or outputs."""
    return {name: values for name, values in bounds.items() if name in inputs} or None


def renamed(side: Side, new_names: Mapping[str, str]) -> Side:
    """The side for a model with other names. A pattern gives way to the names that it matched."""
    for setting in LAYER_SETTINGS:
        if types := getattr(side.settings, setting):
            pins = spelled_out(types, new_names.keys())
            pins = {new_names[old]: each for old, each in pins.items()}
            side = side.having(**{setting: pins or None})
    for setting in (*VALUE_BOUNDS, *FORMAT_SETTINGS):
        if bounds := getattr(side.settings, setting):
            side = side.having(
                **{setting: {new_names[n]: bounds[n] for n in bounds if n in new_names}}
            )
    if calibration := side.settings.calibration:
        scales = {new_names[old]: s for old, s in calibration.scales.items() if old in new_names}
        side = side.having(calibration=replace(calibration, scales=scales, inner={}))
    return side


def fp32_pins(case: Case, names: Set[str], own: Settings) -> dict[str, Any]:
    """The settings that hold a weakly typed build to FP32 at these nodes and weights."""
    graph = case.model.graph
    nodes = [node for node in graph.node if node.name in names]
    # The parser names a weight's layer after it. The type of an output is the model's to say.
    constants = [each.name for each in graph.initializer if each.name in names]
    passed_on = {name for node in nodes for name in node.input}
    passed_on -= {each.name for each in graph.output}
    makers = [node.name for node in nodes if not passed_on.isdisjoint(node.output)]
    layers = dict.fromkeys([*(node.name for node in nodes), *constants], "fp32")
    outputs = dict.fromkeys([*makers, *constants], "fp32")
    return {
        "precision_constraints": "obey",
        "layer_precisions": {**(own.layer_precisions or {}), **layers},
        "layer_output_types": {**(own.layer_output_types or {}), **outputs} or None,
        **({"exact_layers": False} if own.exact_layers else {}),
    }


def layer_names(case: Case) -> set[str]:
    """The parser names a layer after its node, and a constant after its weight."""
    weights = (protos.constant_names(graph) for graph in protos.all_graphs(case.model))
    return {node.name for node in protos.all_nodes(case.model)}.union(*weights)


def within(types: Mapping[str, str], layers: Set[str]) -> dict[str, str]:
    return {pattern: kind for pattern, kind in types.items() if matching(pattern, layers)}
