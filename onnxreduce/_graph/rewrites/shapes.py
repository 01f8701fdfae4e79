"""Shrink batch, spatial, sequence and channel sizes."""

import math
from collections.abc import Iterator
from functools import partial

from onnxreduce._graph.case import Edits
from onnxreduce._graph.rewrites import synthetic
from onnxreduce._graph.rewrites.resizing import Axis, resize
from onnxreduce._graph.source import Source

# With this few values a repro fits on a screen, and more checks would buy nothing.
_READABLE = 24


def edits(source: Source) -> Edits:
    case = source.case
    leaves = [*case.feeds, *(tensor.name for tensor in case.model.graph.initializer)]
    shapes = {name: source.recording.shape(name) or () for name in leaves}
    if sum(map(math.prod, shapes.values())) <= _READABLE:
        return
    groups = list(_axes(source, shapes))
    # Most faults care for no size at all, and then one check does the work of many.
    for smaller in (1, 2, 4):
        if every := sorted({axis for axes, size in groups if size > smaller for axis in axes}):
            yield smaller, partial(resize, source, every, smaller, from_end=False)
    for axes, size in groups:
        for smaller in _smaller(size):
            yield (axes, smaller), partial(resize, source, axes, smaller, from_end=False)
        # The values that matter may all lie in the other half.
        half = (size + 1) // 2
        yield (axes, half, "end"), partial(resize, source, axes, half, from_end=True)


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


def _smaller(size: int) -> list[int]:
    least_factor = next((each for each in range(2, 12) if size % each == 0), 2)
    sizes = {1, 2, 4, size // 8, size // least_factor, (size + 1) // 2}
    return sorted(each for each in sizes if 0 < each < size)
