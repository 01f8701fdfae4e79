"""Replace weights and inputs by made-up values, which keep only their order of magnitude."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from onnx import helper, numpy_helper

from onnxreduce._graph import protos, weights
from onnxreduce._graph.case import Case, Edits
from onnxreduce._graph.source import Source

# A tensor is known by its name if it is an input, and else by its place among all tensors.
_Key = str | int
_FLAVOURS = 3
_PLAIN_CONSTANTS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_string": object,
    "value_strings": object,
}


def edits(source: Source) -> Edits:
    source = _with_tensor_constants(source)
    originals = _originals(source)
    keys = [key for key, _, value in originals if isinstance(key, str) or not is_setting(value)]
    for flavour in range(_FLAVOURS):
        for group in dict.fromkeys([tuple(keys), *((key,) for key in keys)]):
            if group:
                yield (flavour, group), partial(_replaced, source, group, flavour)


def remaining(source: Source) -> list[tuple[str, np.ndarray]]:
    """The names and values of the tensors that are not made up."""
    return [(name, value) for _, name, value in _originals(_with_tensor_constants(source))]


def _with_tensor_constants(source: Source) -> Source:
    """A Constant may hold its values as a plain list, which would go unseen."""
    model = protos.copy(source.case.model)
    for node in protos.all_nodes(model):
        for each in node.attribute if node.op_type == "Constant" else ():
            if each.name in _PLAIN_CONSTANTS and not each.ref_attr_name:
                value = np.array(helper.get_attribute_value(each), _PLAIN_CONSTANTS[each.name])
                each.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(value)))
    return source.derived(Case(model, source.case.feeds, source.case.profile))


def _originals(source: Source) -> Iterator[tuple[_Key, str, np.ndarray]]:
    tensors = enumerate(protos.all_tensors(source.case.model))
    every: list[tuple[_Key, str, np.ndarray]] = [(k, k, v) for k, v in source.case.feeds.items()]
    every += [(i, each.name, weights.array(each, source.scratch.folder)) for i, each in tensors]
    for place, (key, name, value) in enumerate(every):
        made_up = (_made_up(value, flavour, place) for flavour in range(_FLAVOURS))
        if value.size and not any(np.array_equal(value, each) for each in made_up):
            yield key, name, value


def is_setting(value: np.ndarray) -> bool:
    """Whether a constant holds a shape, axes or pads, which are part of the graph."""
    return value.dtype.name in ("int32", "int64") and value.size <= 8


def _replaced(source: Source, keys: Sequence[_Key], flavour: int) -> Case:
    model, feeds = protos.copy(source.case.model), dict(source.case.feeds)
    for place, name in enumerate(feeds):
        if name in keys:
            feeds[name] = _made_up(feeds[name], flavour, place)
    for index, tensor in enumerate(protos.all_tensors(model)):
        if index in keys:
            value = weights.array(tensor, source.scratch.folder)
            value = _made_up(value, flavour, len(feeds) + index)
            tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))
    return Case(model, feeds, source.case.profile)


def _made_up(value: np.ndarray, flavour: int, seed: int) -> np.ndarray:
    """Applied to its own result, this changes nothing, which is how such values are recognised."""
    random = np.random.default_rng(seed)
    if value.dtype.kind == "O":
        return np.full(value.shape, "text", object)
    if "float" not in value.dtype.name:
        return np.asarray(random.integers(0, (8, 2, 1)[flavour], value.shape)).astype(value.dtype)
    noise = np.round(random.uniform(0.5, 3, value.shape), 1)
    pattern = (noise * random.choice([-1, 1], value.shape), noise, np.ones(value.shape))[flavour]
    sizes = np.abs(value.astype(np.float64))
    peak = sizes[np.isfinite(sizes)].max(initial=0)
    power = round(math.log10(peak / np.abs(pattern).max())) if peak else 0
    with np.errstate(over="ignore"):
        return np.asarray(pattern * 10.0**power).astype(value.dtype)
