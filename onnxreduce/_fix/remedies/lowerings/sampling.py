"""Operators that read an image between its pixels, as gathers and their weights."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from onnxreduce._fix.remedies.lowerings.data_sizes import on_the_device
from onnxreduce._fix.remedies.lowerings.lowering import Form, lowering
from onnxreduce._fix.remedies.writer import FLOAT, INT64, Value, Writer, lowest

# Further out, FP32 no longer tells one pixel from the next.
_FARTHEST = 2.0**24
_HALF_PIXEL_OPSET = 16


class _Tap(NamedTuple):
    """One neighbour along one axis, for every point."""

    pixel: Value
    weight: Value | None = None
    counts: Value | None = None
    """False where it stands for a zero."""


def cubic_weight(distance: Value, a: float) -> Value:
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return distance.w.Where(distance < 1, near, distance.w.Where(distance < 2, far, 0))


def _neighbours(at: Value, mode: str) -> list[_Tap]:
    w = at.w
    at = w.Clip(at, -_FARTHEST, _FARTHEST)
    if mode == "nearest":
        return [_Tap(w.Round(at).to(INT64))]
    floor = w.Floor(at)
    low, share = floor.to(INT64), at - floor
    if mode.endswith("linear"):
        return [_Tap(low, 1 - share), _Tap(low + 1, share)]
    return [_Tap(low + step, cubic_weight(w.Abs(share - step), -0.75)) for step in (-1, 0, 1, 2)]


def _padded(tap: _Tap, size: Value, padding: str, is_aligned: int = 0) -> _Tap:
    w, pixel = size.w, tap.pixel
    if padding == "reflection":
        period = ((size - is_aligned) * 2).at_least(1)
        pixel = pixel % period
        return tap._replace(pixel=w.Where(pixel < size, pixel, period - pixel - (1 - is_aligned)))
    inside = pixel.at_least(0).at_most(size - 1)
    return _Tap(inside, tap.weight, w.Equal(inside, pixel) if padding == "zeros" else tap.counts)


def _terms(image: Value, batch: Value, axes: Sequence[Sequence[_Tap]]) -> Iterator[Value]:
    """Each neighbour's share, as [*points, channel]. `batch` says which image a point is in."""
    w, sizes = image.w, image.sizes(2)
    pixels = image.moved(1, -1).reshape(-1, image.size(1))
    for taps in itertools.product(*axes):
        row = batch
        for tap, size in zip(taps, sizes, strict=True):
            row = row * size + tap.pixel
        term = pixels.take(row)
        if counts := [tap.counts for tap in taps if tap.counts]:
            term = w.Where(reduce(operator.and_, counts).before(1), term, 0)
        weights = [tap.weight for tap in taps if tap.weight]
        yield term * reduce(operator.mul, weights).to(image.element).before(1) if weights else term


def _grid_sample(
    w: Writer,
    image: Value,
    grid: Value,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    axes, count = [], image.rank - 2
    for axis, size in enumerate(image.sizes(2)):
        share, length = grid.to(FLOAT).take(count - 1 - axis, -1) + 1, size.to(FLOAT)
        at = share / 2 * (length - 1) if align_corners else (share * length - 1) / 2
        axes.append([_padded(e, size, padding_mode, align_corners) for e in _neighbours(at, mode)])
    y = reduce(operator.add, _terms(image, w.range(image.size(0)).before(count), axes))
    return y.transpose(0, count + 1, *range(1, count + 1))


def _deform_conv(
    w: Writer,
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Value:
    """The points are [image and offset group, place in the kernel, *place in the result]."""
    count, kernel, result = x.rank - 2, weights.sizes(2), offsets.sizes(2)
    places = reduce(operator.mul, kernel)
    images = x.reshape(x.size(0) * offset_group, -1, *x.sizes(2))
    shifts, axes = offsets.to(FLOAT).reshape(-1, places, count, *result), []
    for axis, size in enumerate(x.sizes(2)):
        inner = w.range(places) / reduce(operator.mul, kernel[axis + 1 :], 1) % kernel[axis]
        stride, dilation = (each[axis] if each else 1 for each in (strides, dilations))
        start = (w.range(result[axis]) * stride - (pads[axis] if pads else 0)).before(
            count - 1 - axis
        )
        at = (start + inner.before(count) * dilation).to(FLOAT) + shifts.take(axis, 2)
        axes.append([_padded(each, size, "zeros") for each in _neighbours(at, "linear")])
    batch = w.range(x.size(0) * offset_group).before(count + 1)
    columns = reduce(operator.add, _terms(images, batch, axes))
    columns = columns * mask.reshape(-1, places, *result, 1) if mask else columns
    columns = columns.transpose(0, count + 2, *range(1, count + 2))
    columns = columns.reshape(x.size(0), group, weights.size(1) * places, -1)
    y = weights.reshape(group, weights.size(0) / group, -1) @ columns
    y = y.reshape(x.size(0), weights.size(0), *result)
    return y + bias.before(count) if bias else y


def _largest(counts: Value) -> Value:
    """A size that follows from the boxes, and is at least 1."""
    w = counts.w
    return on_the_device(w.ReduceMax(w.concat([counts.reshape(-1), [1]], 0), keepdims=0))


def _roi_align(
    w: Writer,
    x: Value,
    boxes: Value,
    images: Value,
    *,
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1,
    mode: str = "avg",
    coordinate_transformation_mode: str = "",
) -> Value:
    """The points are [box, row, column, sample down, sample across]."""
    is_centred = coordinate_transformation_mode != "output_half_pixel"
    is_centred = is_centred and w.scope.opset >= _HALF_PIXEL_OPSET
    corners = boxes.to(FLOAT) * spatial_scale - 0.5 * is_centred
    axes, counts, is_sampled = [], [], []
    for axis, (bins, size) in enumerate(
        zip((output_height, output_width), x.sizes(2), strict=True)
    ):
        start, end = (corners.take(each - axis, 1).before(4) for each in (1, 3))
        step = (end - start if is_centred else (end - start).at_least(1)) / bins
        count = w.constant(np.float32(sampling_ratio)) if sampling_ratio > 0 else w.Ceil(step)
        samples = w.range(sampling_ratio if sampling_ratio > 0 else _largest(count.to(INT64)))
        samples = samples.to(FLOAT).before(1 - axis)
        is_sampled.append(samples < count)
        counts.append(count.at_least(1))
        at = start + w.range(bins).to(FLOAT).before(3 - axis) * step
        at = at + (samples + 0.5) * step / counts[-1]
        is_inside = (at >= -1) & (at <= size.to(FLOAT)) & is_sampled[-1]
        taps = _neighbours(at.at_least(0).at_most(size.to(FLOAT) - 1), "linear")
        axes.append([_padded(each._replace(counts=is_inside), size, "border") for each in taps])
    terms = list(_terms(x, images.before(4), axes))
    if mode == "avg":
        y = reduce(operator.add, terms) / (counts[0] * counts[1]).to(x.element).before(1)
        return w.ReduceSum(y, axes=[3, 4], keepdims=0).transpose(0, 3, 1, 2)
    y = w.Where((is_sampled[0] & is_sampled[1]).before(1), reduce(w.Max, terms), lowest(x))
    return _peaks(y)


def _peaks(samples: Value) -> Value:
    """0 for a bin that has no sample."""
    w = samples.w
    peaks = w.ReduceMax(samples, axes=[3, 4], keepdims=0).transpose(0, 3, 1, 2)
    return w.Where(peaks > lowest(samples), peaks, 0)


def _roi_pool(
    w: Writer, x: Value, boxes: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1
) -> Value:
    scaled = boxes.to(FLOAT) * spatial_scale
    corners, axes, is_inside = w.Sign(scaled) * w.Floor(w.Abs(scaled) + 0.5), [], []
    for axis, (bins, size) in enumerate(zip(pooled_shape, x.sizes(2), strict=True)):
        first, last = (corners.take(each - axis, 1).before(4) for each in (2, 4))
        step = (last - first + 1).at_least(1) / bins
        numbers = w.range(bins).to(FLOAT).before(3 - axis)
        start = (first + w.Floor(numbers * step)).to(INT64).at_least(0)
        end = (first + w.Ceil((numbers + 1) * step)).to(INT64).at_most(size)
        pixels = start + w.range(_largest(end - start)).before(1 - axis)
        axes.append([_Tap(pixels.at_most(size - 1))])
        is_inside.append(pixels < end)
    (samples,) = _terms(x, boxes.take(0, 1).to(INT64).before(4), axes)
    return _peaks(w.Where((is_inside[0] & is_inside[1]).before(1), samples, lowest(x)))


def _affine_grid(w: Writer, theta: Value, shape: Value, *, align_corners: int = 0) -> Value:
    count = w.tensor(w.node.output[0]).rank - 2
    grid = theta.take(count, 2).unsqueeze(*range(1, count + 1))
    for axis in range(count):
        size = shape.take(axis + 2)
        places, length = w.range(size).to(FLOAT) * 2, size.to(FLOAT)
        at = places / (length - 1).at_least(1) if align_corners else (places + 1) / length
        column = theta.take(count - 1 - axis, 2).unsqueeze(*range(1, count + 1))
        grid = grid + (at - 1).to(theta.element).before(count - axis) * column
    return grid


_FORMS: dict[str, Form] = {
    "GridSample": _grid_sample,
    "com.microsoft.GridSample": _grid_sample,
    "DeformConv": _deform_conv,
    "RoiAlign": _roi_align,
    "MaxRoiPool": _roi_pool,
    "AffineGrid": _affine_grid,
}
GATHERS = lowering("gathers", "Replace {} with coordinates, gathers and their weights.", _FORMS)
