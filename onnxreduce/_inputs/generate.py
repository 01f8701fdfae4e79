"""Seeded random inputs that suit each input's type and use."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto

from onnxreduce._core.errors import InputError
from onnxreduce._core.options import Options, Shapes, by_name
from onnxreduce._core.request import Tensors
from onnxreduce._core.words import quoted
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._inputs.convert import limits
from onnxreduce._inputs.declared import dtype_of, required_inputs
from onnxreduce._inputs.given import require_size
from onnxreduce._inputs.shapes import Dimensions

_RESHAPING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


def generate(model: ModelProto, options: Options) -> list[Tensors]:
    inputs, shapes = required_inputs(model), Dimensions(model).guessed(options)
    ranges, count = by_name(options.val_range), options.iterations or 1
    for name in ranges:
        if name and name not in shapes:
            raise InputError(
                f"--val-range names {name!r}, but the inputs are {quoted(list(shapes))}."
            )
    size = sum(math.prod(shapes[each.name]) * dtype_of(each).itemsize for each in inputs)
    largest = max(shapes, key=lambda name: math.prod(shapes[name]), default="")
    require_size(f"Random inputs, with {largest!r} as {shapes.get(largest)},", count * size)
    random = np.random.default_rng(options.seed)

    def draw(declared: ValueInfoProto) -> np.ndarray:
        bounds = ranges.get(declared.name, ranges.get(""))
        if bounds is None or dtype_of(declared).kind == "O":
            return _values(model, declared, shapes[declared.name], random)
        return _values_between(declared, shapes[declared.name], random, *bounds)

    return [{each.name: draw(each) for each in inputs} for _ in range(count)]


def other_sizes(first: Case, options: Options) -> Sequence[Shapes]:
    """Each corner of the profile, and a batch of 2 where 1 was only a guess."""
    own = {name: value.shape for name, value in first.feeds.items()}
    corners = [own | {n: shapes[i] for n, shapes in first.profile.items()} for i in range(3)]
    doubled = Dimensions(first.model).guessed(options, batch=2)
    every = [own, *corners, {name: tuple(shape) for name, shape in doubled.items()}]
    return [each for index, each in enumerate(every) if each not in every[:index]][1:]


def sample_at(shapes: Shapes, first: Case, options: Options) -> Case:
    """With the first sample's profile, so that one engine serves both."""
    fixed = replace(options, input_shapes=shapes, iterations=1)
    (feeds,) = generate(first.model, fixed)
    return Case(first.model, feeds, first.profile)


def _values(
    model: ModelProto, declared: ValueInfoProto, shape: list[int], random: np.random.Generator
) -> np.ndarray:
    dtype = dtype_of(declared)
    name = declared.name.lower()
    if dtype.kind == "O":
        return np.asarray(random.integers(0, 10, shape)).astype(str).astype(object)
    values: np.ndarray
    if "mask" in name:
        values = np.ones(shape)
    elif name == "use_cache_branch":
        values = np.ones(shape)  # A merged decoder ignores its cache otherwise.
    elif dtype.kind == "b":
        values = random.integers(0, 2, shape)
    elif "int" not in dtype.name:
        values = random.random(shape)
    elif "position" in name and shape:
        values = np.broadcast_to(np.arange(shape[-1]), shape)
    elif rows := _rows_indexed(model, declared.name):
        values = random.integers(0, rows, shape)
    elif dtype.itemsize == 1:
        values = random.integers(0, 128 if dtype.kind in "iu" else 2, shape)
    else:
        # An integer of unknown use may be a count, a size or a divisor, for which 1 is safe.
        values = np.ones(shape) if np.prod(shape) <= 8 else random.integers(0, 2, shape)
    return np.asarray(values).astype(dtype, order="C")


def _values_between(
    declared: ValueInfoProto, shape: list[int], random: np.random.Generator, low: float, high: float
) -> np.ndarray:
    """Both ends count, as in Polygraphy."""
    dtype = dtype_of(declared)
    is_whole = dtype.kind == "b" or "int" in dtype.name
    if dtype.kind == "b":
        # A range meant for all inputs need not suit a mask.
        low, high = min(max(low, 0), 1), min(max(high, 0), 1)
    least, most = limits(dtype)
    if low < least or high > most or (is_whole and math.ceil(low) > high):
        raise InputError(
            f"--val-range [{low:g},{high:g}] does not suit the input {declared.name!r}, which is "
            f"{dtype.name}. Give it a range of its own, as in {declared.name}:[0,1]."
        )
    values: Any
    if is_whole:
        wide = np.uint64 if dtype.kind == "u" else np.int64
        values = random.integers(math.ceil(low), math.floor(high), shape, wide, endpoint=True)
    else:
        share = random.random(shape)
        values = np.clip(low * (1 - share) + high * share, low, high)
    return np.asarray(values).astype(dtype, order="C")


def _rows_indexed(model: ModelProto, name: str) -> int:
    """The size of the smallest table that the input indexes, as token ids do; else 0."""
    tables = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    aliases, sizes = {name}, []
    for node in model.graph.node:
        data, indices, *_ = (*node.input, "", "")
        if node.op_type in _RESHAPING and data in aliases:
            aliases.update(node.output)
        elif node.op_type == "Gather" and indices in aliases and data in tables:
            sizes += tables[data][protos.attribute(node, "axis", 0) :][:1]
    return int(min(sizes, default=0))
