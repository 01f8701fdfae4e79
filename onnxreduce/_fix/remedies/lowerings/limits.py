"""Operators that TensorRT has, beyond the ranks, sizes and attributes that it takes."""

import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from onnxreduce._fix.remedies.lowerings.bounds import bound
from onnxreduce._fix.remedies.lowerings.lowering import lowering
from onnxreduce._fix.remedies.writer import FLOAT, INT64, Value, Writer, lowest
from onnxreduce._graph import ops, protos
from onnxreduce._graph.scope import Inapplicable

MOST_K = 3840


def _as_a_row(
    w: Writer, x: Value, *others: Value, axis: int = 0, **more: Any
) -> list[Value] | None:
    if x.rank != 1:
        return None
    results = w.several(len(w.node.output), w.node.op_type, x.unsqueeze(0), *others, axis=1, **more)
    return [each.squeeze(0) for each in results]


TWO_DIMENSIONS = lowering(
    "two-dimensions",
    "Give {} a matrix of one row in place of its 1-D input.",
    dict.fromkeys(("ArgMax", "ArgMin", "TopK", "Hardmax"), _as_a_row),
)


def _top_k(
    w: Writer, x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value] | None:
    """Each round takes the best of what is left, and then puts those below all others."""
    most = bound(k, *[x.size(axis)] * isinstance(x.dims[axis], int))
    if most <= MOST_K:
        return None
    axis, is_float = axis % x.rank, x.element in ops.SIGNIFICANT_BITS
    taken = np.array(-np.inf, x.dtype) if is_float else lowest(x)
    keys = (x if largest else -x if is_float else -1 - x).at_least(lowest(x) + (not is_float))
    if k.known is None:  # Every round needs enough values, however short the axis is.
        pads = [0] * (x.rank + axis) + [most] + [0] * (x.rank - 1 - axis)
        keys = w.Pad(keys, pads, taken)
    rounds = []
    for start in range(0, most, MOST_K):
        values, indices = w.several(2, "TopK", keys, [min(MOST_K, most - start)], axis=axis)
        keys = w.ScatterElements(keys, indices, w.full(values.shape, taken), axis=axis)
        rounds.append(indices)
    indices = w.concat(rounds, axis)
    indices = indices if k.known is not None else indices.slice(axis, 0, k)
    return [w.GatherElements(x, indices, axis=axis), indices]


TOP_K = lowering(
    "top-k-in-rounds",
    f"Compute {{}} in rounds of {MOST_K:,}, up to the largest K that the profile leads to.",
    {"TopK": _top_k},
)


def _squeeze(w: Writer, x: Value, given: Value | None = None, **attributes: Any) -> Value | None:
    if given or attributes:
        return None
    inputs = {dim for name in protos.names(w.scope.graph.input) for dim in w.scope.dims(name) or ()}
    shapes, axes = [each.shape for each in w.scope.seen(x.name)], []
    for axis, dim in enumerate(x.dims):
        sizes = [dim] if isinstance(dim, int) else [shape[axis] for shape in shapes]
        if not sizes:
            raise Inapplicable("the sizes of its input are unknown")
        # Without a profile, an input's own dynamic size may be anything.
        may_vary = isinstance(dim, str) and dim in inputs and len(sizes) == 1
        if sizes[0] == 1 and (may_vary or set(sizes) != {1}):
            raise Inapplicable(f"axis {axis} has size 1 in the sample only, so its rank varies")
        axes += [axis] * (sizes[0] == 1)
    return x.squeeze(*axes)


SQUEEZE = lowering(
    "explicit-axes",
    "Name the axes that {} removes. A dynamic axis then stays even where its size is 1.",
    {"Squeeze": _squeeze},
)

_REDUCTIONS = {
    "add": ("ReduceSum", "Add"),
    "mul": ("ReduceProd", "Mul"),
    "max": ("ReduceMax", "Max"),
    "min": ("ReduceMin", "Min"),
}


def _combined(data: Value, hits: Value, updates: Value, axis: int, reduction: str) -> Value:
    """`hits` and `updates` have one more axis than the data, which numbers the updates."""
    w, (over_all, of_two) = data.w, _REDUCTIONS[reduction]
    # The data itself is neutral to a maximum and to a minimum.
    neutral = {"add": 0, "mul": 1}.get(reduction, data.unsqueeze(axis))
    return w.op(
        of_two, data, w.op(over_all, w.Where(hits, updates, neutral), axes=[axis], keepdims=0)
    )


def _scatter_elements(
    w: Writer,
    data: Value,
    indices: Value,
    updates: Value,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Value | None:
    if reduction == "none":
        return None
    axis, size = axis % data.rank, data.size(axis)
    others = [at for at in range(data.rank) if at != axis]
    # Indices may be smaller than the data, and no slot has the number that fills them up.
    after = [data.size(at) - indices.size(at) if at in others else 0 for at in range(data.rank)]
    slots = indices.to(INT64) % size
    if any(each.known != 0 for each in after if isinstance(each, Value)):
        pads = [0] * data.rank + after
        slots, updates = w.Pad(slots, pads, -1), w.Pad(updates, pads)
    hits = w.Equal(slots.unsqueeze(axis), w.range(size).before(data.rank - axis))
    return _combined(data, hits, updates.unsqueeze(axis), axis + 1, reduction)


def _scatter_nd(
    w: Writer, data: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value | None:
    if reduction == "none":
        return None
    depth = int(indices.size(-1).constant("the length of an index"))
    rows: Any = 0
    for axis, size in enumerate(data.sizes(0, depth)):
        rows = rows * size + indices.take(axis, -1).reshape(-1) % size
    count, width = (reduce(operator.mul, e, 1) for e in (data.sizes(0, depth), data.sizes(depth)))
    hits = w.Equal(rows, w.range(count).before(1)).before(1)
    flat = _combined(data.reshape(count, width), hits, updates.reshape(-1, width), 1, reduction)
    return w.Reshape(flat, data.shape)


ONE_HOT = lowering(
    "one-hot",
    "Replace {} with a reduction over one-hot indices.",
    {"ScatterElements": _scatter_elements, "ScatterND": _scatter_nd},
)


def _fourier(
    w: Writer,
    x: Value,
    length: Value | None = None,
    along: Value | None = None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    if inverse and onesided:
        raise Inapplicable("it is an inverse of one side")
    usual = 1 if w.scope.opset < 20 else -2
    axis = int(along.constant("its axis")) if along else usual if axis is None else axis
    count = length.to(INT64).reshape() if length else x.size(axis)
    signal = x.moved(axis, -2).slice(-2, 0, count)
    turns = w.range(signal.size(-2)).before(1) * w.range(count / 2 + 1 if onesided else count)
    angles = (turns % count).to(FLOAT) * (2 * math.pi * (1 if inverse else -1)) / count.to(FLOAT)
    cos, sin = (w.op(op, angles).to(x.element) for op in ("Cos", "Sin"))
    parts = [signal.take(0, -1) @ cos, signal.take(0, -1) @ sin]
    if x.size(-1).constant("its last size") == 2:
        parts = [parts[0] - signal.take(1, -1) @ sin, parts[1] + signal.take(1, -1) @ cos]
    y = w.concat([each.before(1) for each in parts], -1).moved(-2, axis)
    return y / count.to(x.element) if inverse else y


FOURIER = lowering("dft-matrix", "Compute {} as a product with its matrix.", {"DFT": _fourier})
