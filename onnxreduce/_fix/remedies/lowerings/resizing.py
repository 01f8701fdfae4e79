"""A Resize of any mode, one axis at a time: gather each pixel's neighbours, and weigh them."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from onnxreduce._fix.remedies.lowerings.data_sizes import on_the_device
from onnxreduce._fix.remedies.lowerings.lowering import lowering
from onnxreduce._fix.remedies.lowerings.sampling import cubic_weight
from onnxreduce._fix.remedies.writer import FLOAT, INT64, Value, Writer
from onnxreduce._graph import ops
from onnxreduce._graph.scope import Inapplicable

_CROP = "tf_crop_and_resize"


def _coordinates(mode: str, old: Value, new: Value, scale: Value, crop: Sequence[Value]) -> Value:
    """Where each new pixel lies among the old ones."""
    w = old.w
    at, old, new = w.range(new).to(FLOAT), old.to(FLOAT), new.to(FLOAT)
    if mode == _CROP:
        spread = crop[0] * (old - 1) + at * (crop[1] - crop[0]) * (old - 1) / (new - 1).at_least(1)
        return w.Where(new > 1, spread, (crop[0] + crop[1]) * 0.5 * (old - 1))
    if mode == "align_corners":
        return at * (old - 1) / (new - 1).at_least(1)
    if mode == "asymmetric":
        return at / scale
    centres = (at + 0.5) / scale
    if mode == "tf_half_pixel_for_nn":
        return centres
    if mode == "half_pixel_symmetric":
        return old / 2 * (1 - new / (scale * old)) + centres - 0.5
    return w.Where(new > 1, centres - 0.5, 0) if mode == "pytorch_half_pixel" else centres - 0.5


def _nearest(at: Value, mode: str) -> Value:
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(mode, 0)
    return at.w.op("Ceil" if mode in ("ceil", "round_prefer_floor") else "Floor", at + shift)


def _sizes_and_scales(
    old: list[Value], scales: Value | None, sizes: Value | None, policy: str
) -> tuple[list[Value], list[Value]]:
    w, lengths = old[0].w, [each.to(FLOAT) for each in old]
    if sizes:
        new = [sizes.take(at) for at in range(len(old))]
        factors = [each.to(FLOAT) / length for each, length in zip(new, lengths, strict=True)]
        if policy == "stretch":
            return new, factors
        common = reduce(w.Min if policy == "not_larger" else w.Max, factors)
        return [w.Floor(each * common + 0.5).to(INT64) for each in lengths], [common] * len(old)
    if scales is None:
        raise Inapplicable("it has neither scales nor sizes")
    factors = [scales.take(at) for at in range(len(old))]
    new = [(each * factor).to(INT64) for each, factor in zip(lengths, factors, strict=True)]
    return new if scales.is_fixed else list(map(on_the_device, new)), factors


def _unchanged(w: Writer, x: Value, sizes: Value | None) -> int:
    """How many of the first sizes are the input's own, which is how exporters keep a batch."""
    concat = sizes and w.scope.producer(sizes.name, "Concat")
    if not concat or not (first := w.scope.producer(concat.input[0], "Shape", "Slice")):
        return 0
    shape = w.scope.producer(first.input[0], "Shape") if first.op_type == "Slice" else first
    starts = [w.scope.value(name) for name in first.input[1:2]]
    starts += [np.array(e.i) for e in (shape.attribute if shape else ()) if e.name == "start"]
    is_own = shape and shape.input[0] == x.name and all(e is not None and e == 0 for e in starts)
    (count,) = w.tensor(concat.input[0]).dims
    return count if is_own and isinstance(count, int) else 0


def _resize(
    w: Writer,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    axes: Sequence[int] = (),
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value | None:
    if mode != "nearest" and x.element not in ops.SIGNIFICANT_BITS:
        return None
    rank, crops, y = x.rank, coordinate_transformation_mode == _CROP, x
    skipped = 0 if axes or keep_aspect_ratio_policy != "stretch" else _unchanged(w, x, sizes)
    axes = [axis % rank for axis in axes or range(rank)]
    old = list(map(x.size, axes))
    new, factors = _sizes_and_scales(old, scales, sizes, keep_aspect_ratio_policy)
    is_outside = []
    for at, axis in list(enumerate(axes))[skipped:]:
        if factors[at].known == 1:
            continue
        crop = [roi.to(FLOAT).take(e) for e in (at, at + len(axes))] if roi and crops else []
        last, later = old[at] - 1, rank - 1 - axis
        places = _coordinates(coordinate_transformation_mode, old[at], new[at], factors[at], crop)
        # ONNX Runtime leaves an axis with a scale of 1 as it is, in every mode.
        places = w.Where(w.Equal(factors[at], 1), w.range(new[at]).to(FLOAT), places)
        is_outside += [((places < 0) | (places > last.to(FLOAT))).before(later)] * crops
        if mode == "nearest":
            y = y.take(_nearest(places, nearest_mode).to(INT64).at_least(0).at_most(last), axis)
            continue
        # Antialiasing widens the filter by as much as the image shrinks.
        density = factors[at].at_most(1) if antialias else w.constant(np.float32(1))
        reach = w.Ceil((2 if mode == "cubic" else 1) / density).to(INT64)
        reach = on_the_device(reach) if antialias and scales and not scales.is_fixed else reach
        pixels = w.Floor(places).to(INT64).before(1) + (w.range(reach * 2) + 1 - reach)
        distance = w.Abs(pixels.to(FLOAT) - places.before(1)) * density
        weights = cubic_weight(distance, cubic_coeff_a) if mode == "cubic" else w.Relu(1 - distance)
        inside = pixels.at_least(0).at_most(last)
        weights = w.Where(w.Equal(inside, pixels), weights, 0) if exclude_outside else weights
        weights = (weights / weights.sum(1, keep=True)).to(x.element)
        y = (y.take(inside, axis) * weights.before(later)).sum(axis + 1)
    for each in is_outside:
        y = w.Where(each, extrapolation_value, y)
    return y


RESIZE = lowering(
    "resize-by-axis",
    "Compute {} one axis at a time, with gathers and weights.",
    {"Resize": _resize},
)
