"""Shrink batch, spatial, sequence and channel sizes."""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from onnxreduce._graph.case import Case, Edit, Edits
from onnxreduce._graph.rewrites import synthetic
from onnxreduce._graph.rewrites.resizing import Axis, resize
from onnxreduce._graph.source import Source

# With this few values a repro fits on a screen, and more checks would buy nothing.
_READABLE = 24
_ALL = ()
_TINY = (1, 2, 4)
_FACTORS_BETWEEN = (2, 8, 32)


def edits(source: Source) -> Edits:
    """To tiny sizes. A label is the axes, their new size, and whether their end is kept."""
    groups = _groups_to_shrink(source)
    # Most faults care for no size at all, and then one check does the work of many.
    for smaller in _TINY:
        if any(size > smaller for _, size in groups):
            yield _crop(source, _ALL, smaller)
    for axes, size in groups:
        yield from (_crop(source, axes, smaller) for smaller in _TINY if smaller < size)


def ends(source: Source) -> Edits:
    """To the last value or the last half of an axis, where all that matters may lie."""
    groups = _groups_to_shrink(source)
    yield from (_crop(source, axes, 1, from_end=True) for axes, _ in groups)
    yield from (_crop(source, e, (size + 1) // 2, from_end=True) for e, size in groups if size > 2)


def fractions(source: Source) -> Edits:
    for axes, size in _groups_to_shrink(source):
        yield from (_crop(source, axes, smaller) for smaller in _fractions(size))


def _crop(
    source: Source, axes: Sequence[Axis], size: int, from_end: bool = False
) -> tuple[Hashable, Edit]:
    return (axes, size, from_end), partial(_cropped, source, axes, size, from_end)


def _groups_to_shrink(source: Source) -> list[tuple[tuple[Axis, ...], int]]:
    shapes = _leaves(source)
    return list(_axes(source, shapes)) if sum(map(math.prod, shapes.values())) > _READABLE else []


def between(source: Source, axes: Sequence[Axis], smaller: int, from_end: bool) -> Iterator[Edit]:
    """Some sizes above the new one. They are odd if the old one is, as kernels often care."""
    shapes = _leaves(source)
    old = max(shapes[name][axis] for name, axis in axes or _longer_than(source, smaller))
    for size in (factor * smaller + old % 2 for factor in _FACTORS_BETWEEN):
        if size < old:
            yield partial(_cropped, source, axes, size, from_end)


def _cropped(source: Source, axes: Sequence[Axis], size: int, from_end: bool) -> Case | None:
    return resize(source, axes or _longer_than(source, size), size, from_end=from_end)


def _longer_than(source: Source, limit: int) -> list[Axis]:
    groups = _axes(source, _leaves(source))
    return sorted({axis for axes, size in groups if size > limit for axis in axes})


def _leaves(source: Source) -> dict[str, tuple[int, ...]]:
    return {name: source.recording.shape(name) or () for name in source.case.leaves}


def _axes(
    source: Source, shapes: dict[str, tuple[int, ...]]
) -> Iterator[tuple[tuple[Axis, ...], int]]:
    """Sets of axes to shrink together, with their size. Equal sizes are often tied."""
    case = source.case
    by_size: dict[int, list[Axis]] = {}
    for name, shape in shapes.items():
        bounds = case.profile.get(name)
        # The length of a shape, of axes or of pads is no size to choose.
        is_setting = name not in case.feeds and len(shape) == 1
        is_setting = is_setting and synthetic.is_setting(source.value(name))
        for axis, size in enumerate(shape):
            if size > 1 and not is_setting and (not bounds or bounds.min[axis] == bounds.max[axis]):
                by_size.setdefault(size, []).append((name, axis))
    for size in sorted(by_size, reverse=True):
        every = tuple(by_size[size])
        inputs = tuple(each for each in every if each[0] in case.feeds)
        singles = [(each,) for each in every if each in inputs or len(shapes[each[0]]) > 1]
        for axes in dict.fromkeys([every, inputs, *singles]):
            if axes:
                yield axes, size


def _fractions(size: int) -> list[int]:
    least_factor = next((each for each in range(2, 12) if size % each == 0), 2)
    sizes = {size // 8, size // least_factor, (size + 1) // 2}
    return sorted(each for each in sizes if 0 < each < size and each not in _TINY)
