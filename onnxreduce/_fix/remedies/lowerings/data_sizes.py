"""Operators whose result has a size that depends on the data.

Each is computed at its largest size, and then cut down by a count that TensorRT reads back from the
GPU. So the result is the operator's own, with no bound and no padding.
"""

from functools import partial
from typing import Any

import numpy as np
import onnx.parser

from onnxreduce._fix.remedies.lowerings.bounds import follows_from_shapes
from onnxreduce._fix.remedies.lowerings.lowering import Form, lowering
from onnxreduce._fix.remedies.writer import BOOL, FLOAT, INT32, INT64, Value, Writer
from onnxreduce._graph import ops
from onnxreduce._graph.scope import Inapplicable


def on_the_device(sizes: Value) -> Value:
    """The same values, from a node that TensorRT cannot run on the host.

    Otherwise all that they are computed from would have to be a shape tensor.
    """
    return sizes.w.CumSum(sizes.unsqueeze(0), np.int64(0)).squeeze(0)


def _positions(mask: Value) -> Value:
    """Where a 1-D mask is true."""
    w, length = mask.w, mask.size(0)
    # The 0 in front gives an empty mask a count too.
    seen = w.CumSum(w.concat([np.zeros(1, np.int32), mask.to(INT32)], 0), np.int64(0)).to(INT64)
    slots = w.Where(mask, seen.slice(0, 0, -1), length)
    packed = w.ScatterElements(w.full([length + 1], np.int64(0)), slots, w.range(length), axis=0)
    return packed.slice(0, 0, seen.take(length))


def _unravelled(flat: Value, sizes: list[Value]) -> list[Value]:
    indices = []
    for size in reversed(sizes[1:]):
        quotient = flat / size.at_least(1)
        indices.append(flat - quotient * size)
        flat = quotient
    return [flat, *reversed(indices)]


def _nonzero(w: Writer, x: Value) -> Value:
    indices = _unravelled(_positions(x.to(BOOL).reshape(-1)), x.sizes())
    return w.concat([each.unsqueeze(0) for each in indices], 0)


def _compress(w: Writer, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis)
    return x.take(_positions(condition.slice(0, 0, x.size(axis))), axis)


def _unique(w: Writer, x: Value, *, sorted: int = 1, axis: int | None = None) -> list[Value]:
    """Every value is compared with every other."""
    if axis is not None and x.rank > 1:
        raise Inapplicable("it has an axis")
    values = x.reshape(-1)
    places = w.range(values.size(0))
    is_same = w.Equal(values.before(1), values)
    is_first = w.Equal((is_same & (places < places.before(1))).to(INT32).sum(1), 0)
    first = w.ArgMax(is_same.to(FLOAT), axis=1, keepdims=0)
    key = values if sorted else first
    ranks = (is_first & (key < key.before(1))).to(INT64).sum(1)
    kept = _positions(is_first)
    ordered = w.ScatterElements(places, ranks, first, axis=0).slice(0, 0, kept.size(0))
    return [values.take(ordered), ordered, ranks, is_same.to(INT64).sum(1).take(ordered)]


_GREEDY = onnx.parser.parse_graph("""
greedy (steps, scores, numbers, top, left, bottom, right, areas, most)
=> (int64[?, ?, ?, 1] picks, float[?, ?, ?, 1] bests)
<bool yes = {1}, float zero = {0}, float none = {-inf}> {
    rest, picks, bests = Loop(steps, yes, scores) <body = step (
        int64 step, bool going, float[?, ?, ?] open
    ) => (bool on, float[?, ?, ?] next, int64[?, ?, 1] pick, float[?, ?, 1] best) {
        on = Identity(going)
        pick = ArgMax<axis = 2>(open)
        best = GatherElements<axis = 2>(open, pick)
        its_top = GatherElements<axis = 2>(top, pick)
        its_left = GatherElements<axis = 2>(left, pick)
        its_bottom = GatherElements<axis = 2>(bottom, pick)
        its_right = GatherElements<axis = 2>(right, pick)
        its_area = GatherElements<axis = 2>(areas, pick)
        shared_top = Max(top, its_top)
        shared_left = Max(left, its_left)
        shared_bottom = Min(bottom, its_bottom)
        shared_right = Min(right, its_right)
        down = Sub(shared_bottom, shared_top)
        across = Sub(shared_right, shared_left)
        height = Max(down, zero)
        width = Max(across, zero)
        shared = Mul(height, width)
        both = Add(areas, its_area)
        either = Sub(both, shared)
        overlap = Div(shared, either)
        is_covered = Greater(overlap, most)
        is_picked = Equal(numbers, pick)
        is_closed = Or(is_covered, is_picked)
        next = Where(is_closed, none, open)
    }>
}""")


def _suppression(
    w: Writer,
    boxes: Value,
    scores: Value,
    most_boxes: Value | None = None,
    most_overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """Each step of a Loop picks one box for every image and class."""
    if most_boxes is None:
        return w.constant(np.zeros((0, 3), np.int64))
    first, second = boxes.slice(2, 0, 2), boxes.slice(2, 2)
    if center_point_box:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = w.Min(first, second), w.Max(first, second)
    sides = [each.take(axis, 2) for each in (low, high) for axis in (0, 1)]
    sides.append((sides[2] - sides[0]) * (sides[3] - sides[1]))
    steps = most_boxes.reshape().at_most(scores.size(2))
    open_ = w.Where(scores > least_score, scores, -np.inf) if least_score else scores
    spread = (w.Expand(each.unsqueeze(1), scores.shape) for each in sides)
    most = most_overlap or w.constant(np.float32(0))
    picks, bests = w.inline(_GREEDY, [steps, open_, w.range(scores.size(2)), *spread, most])
    picks, bests = (each.transpose(1, 2, 0, 3).reshape(-1) for each in (picks, bests))
    found = _positions(bests > -np.inf)
    images, classes, _ = _unravelled(found, [*scores.sizes(0, 2), steps])
    return w.concat([each.before(1) for each in (images, classes, picks.take(found))], 1)


_FORMS: dict[str, Form] = {
    "NonZero": _nonzero,
    "Compress": _compress,
    "Unique": _unique,
    "NonMaxSuppression": _suppression,
}
COMPACTED = lowering(
    "compacted", "Compute {} at the largest possible size, then slice to the real one.", _FORMS
)


def _range(w: Writer, start: Value, limit: Value, step: Value) -> Value | None:
    """The count is an integer, since TensorRT cannot bound one that it has in floats."""
    is_fixed = start.is_fixed and limit.is_fixed and step.is_fixed
    if is_fixed and start.element in (INT32, INT64):
        return None
    if start.known == 0 and step.known == 1 and start.element == INT64:
        return w.range(on_the_device(limit)) if _is_computed_on_the_host(limit) else None
    if start.element in ops.SIGNIFICANT_BITS:
        cast = (
            w.scope.producer(limit.name, "Cast") if start.known == 0 and step.known == 1 else None
        )
        is_whole = cast is not None and w.scope.element(cast.input[0]) in (INT32, INT64)
        count = (
            w.tensor(cast.input[0]) if cast and is_whole else w.Ceil((limit - start) / step)
        ).to(INT64)
    else:
        count = ((limit - start + step - w.Sign(step)) / step).to(INT64)
    count = count.at_least(0).reshape()
    return w.range(count if is_fixed else on_the_device(count)).to(start.element) * step + start


def _is_computed_on_the_host(sizes: Value) -> bool:
    squeeze = sizes.w.scope.producer(sizes.name, "Squeeze")
    is_moved = squeeze and sizes.w.scope.producer(squeeze.input[0], "CumSum")
    return sizes.element == INT64 and not (
        is_moved or follows_from_shapes(sizes.w.scope, sizes.name)
    )


def _sized(first: int, w: Writer, *operands: Value | None, **_: Any) -> list[Value] | None:
    """The operands from `first` on give sizes."""
    moved = [
        on_the_device(e) if e and at >= first and _is_computed_on_the_host(e) else e
        for at, e in enumerate(operands)
    ]
    return w.emit(w.node, moved) if moved != list(operands) else None


SIZE_ON_DEVICE = lowering(
    "size-on-device",
    "Have the GPU compute the size for {}, so that it is no shape tensor.",
    {
        "Range": _range,
        "ConstantOfShape": partial(_sized, 0),
        **dict.fromkeys(("Expand", "Pad", "Reshape", "Slice", "Tile"), partial(_sized, 1)),
    },
)
