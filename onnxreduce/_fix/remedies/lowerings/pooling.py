"""Operators on windows, one axis at a time: gather each window's values, and reduce them."""

import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from onnxreduce._fix.remedies.lowerings.lowering import Form, lowering
from onnxreduce._fix.remedies.writer import Value, Writer, in_float, lowest


class _Windows(NamedTuple):
    """Along one axis. The tensors are [window, place in it], and broadcast along later axes."""

    axis: int
    pixels: Value
    is_inside: Value
    is_inside_the_pads: Value

    def of(self, x: Value, outside: Any) -> Value:
        return x.w.Where(self.is_inside, x.take(self.pixels, self.axis), outside)


def _windows(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Iterator[_Windows]:
    """The last axis comes first, so that of equal values the first in memory wins."""
    w, count = x.w, len(kernel_shape)
    for at in reversed(range(count)):
        stride, dilation = (each[at] if each else 1 for each in (strides, dilations))
        size, span = x.size(at + 2), (kernel_shape[at] - 1) * dilation + 1
        before: Any
        after: Any
        before, after = pads[at::count] if pads and auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):
            needed = ((size - 1) / stride * stride + span - size).at_least(0)
            before = (needed + int(auto_pad == "SAME_LOWER")) / 2
            after = needed - before
        last = (size + before + after - span + ceil_mode * (stride - 1)) / stride
        # No window starts in the padding at the end.
        last = last.at_most((size + before - 1) / stride) if ceil_mode else last
        pixels = (w.range(last + 1) * stride - before).before(1) + np.arange(0, span, dilation)
        inside, later = pixels.at_least(0).at_most(size - 1), count - 1 - at
        masks = w.Equal(inside, pixels), pixels < size + after
        yield _Windows(at + 2, inside, *(each.before(later) for each in masks))


def _max_pool(w: Writer, x: Value, *, storage_order: int = 0, **window: Any) -> list[Value] | None:
    if x.dtype.kind in "iu":
        return None
    sizes, y = x.sizes(), x
    order = [0, 1, *reversed(range(2, x.rank))] if storage_order else list(range(x.rank))
    numbers = w.range(reduce(operator.mul, sizes)).reshape(*(sizes[axis] for axis in order))
    indices = numbers.transpose(*order)
    for each in _windows(x, **window):
        values, inner = each.of(y, lowest(x)), each.axis + 1
        y = w.ReduceMax(values, axes=[inner], keepdims=0)
        best, candidates = w.ArgMax(values, axis=inner), indices.take(each.pixels, each.axis)
        indices = w.GatherElements(candidates, best, axis=inner).squeeze(inner)
    return [y, indices]


def _average_pool(w: Writer, x: Value, *, count_include_pad: int = 0, **window: Any) -> Value:
    y = in_float(x)
    for each in _windows(x, **window):
        counted = each.is_inside_the_pads if count_include_pad else each.is_inside
        y = each.of(y, 0).sum(each.axis + 1) / counted.to(y.element).sum(1).at_least(1)
    return y.to(x.element)


def _lp_pool(w: Writer, x: Value, *, p: int = 2, **window: Any) -> Value:
    y = w.Pow(w.Abs(in_float(x)), float(p))
    for each in _windows(x, **window):
        y = each.of(y, 0).sum(each.axis + 1)
    return w.Pow(y, 1 / p).to(x.element)


def _global_lp_pool(w: Writer, x: Value, *, p: int = 2) -> Value:
    total = w.ReduceSum(w.Pow(w.Abs(in_float(x)), float(p)), axes=list(range(2, x.rank)))
    return w.Pow(total, 1 / p).to(x.element)


def _unpool(
    w: Writer,
    x: Value,
    indices: Value,
    shape: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Value:
    count, sizes = len(kernel_shape), x.sizes(0, 2)
    for at, kernel in enumerate(kernel_shape):
        reach = (x.size(at + 2) - 1) * (strides[at] if strides else 1) + kernel
        sizes.append(reach - sum(pads[at::count]))
    sizes = [shape.take(axis) for axis in range(x.rank)] if shape else sizes
    zeros = w.full([reduce(operator.mul, sizes)], np.zeros((), x.dtype))
    return w.ScatterElements(zeros, indices.reshape(-1), x.reshape(-1), axis=0).reshape(*sizes)


def _col2im(
    w: Writer,
    x: Value,
    image: Value,
    block: Value,
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Value:
    """Each pixel looks up the blocks that cover it, so nothing is scattered."""
    count = w.tensor(w.node.output[0]).rank - 2
    kernel, counts, lookups = [block.take(at) for at in range(count)], [], []
    for at in range(count):
        stride, dilation = (each[at] if each else 1 for each in (strides, dilations))
        size, (before, after) = image.take(at), pads[at::count] or (0, 0)
        counts.append((size + before + after - (kernel[at] - 1) * dilation - 1) / stride + 1)
        start = w.range(size).before(1) + before - w.range(kernel[at]) * dilation
        number = start.at_least(0) / stride
        covers = w.Equal(number * stride, start) & (number < counts[at])
        lookups.append((w.range(kernel[at]) * counts[at] + w.Where(covers, number, 0), covers))
    order = [0, *(axis + side for axis in range(1, count + 1) for side in (0, count))]
    y = x.reshape(-1, *kernel, *counts).transpose(*order)
    y = y.reshape(0, *map(operator.mul, kernel, counts))
    for axis, (index, covers) in enumerate(lookups, 1):
        y = w.Where(covers.before(count - axis), y.take(index, axis), 0).sum(axis + 1)
    return y.reshape(x.size(0), x.size(1) / reduce(operator.mul, kernel), image)


_FORMS: dict[str, Form] = {
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "LpPool": _lp_pool,
    "GlobalLpPool": _global_lp_pool,
    "MaxUnpool": _unpool,
    "Col2Im": _col2im,
}
WINDOWS = lowering("gathered-windows", "Compute {} from the indices of its windows.", _FORMS)
