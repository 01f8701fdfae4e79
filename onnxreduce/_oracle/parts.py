"""The parts of an output that its largest values would hide: logits beside a mask, or scores beside
boxes. They are found from the reference's values alone."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from onnxreduce._core.observation import Part
from onnxreduce._oracle.compare import Criterion
from onnxreduce._runners.comparison import least_error, pieces

# Sizes are counted in octaves. A part lies this many below the values above it, and holds this
# share of them all. Single values are held to more, which the small end of a bell curve is not.
_SLICES = (4, 1 / 128)
_VALUES = (6, 1 / 8)
# With this many empty octaves above it, a part of any share counts.
_GAP = 8
# Fewer values than this can lie far below the rest by chance.
_FEWEST_APART = 4
_LEAST_OCTAVE = -1074
_MOST_PER_AXIS = 4


def parts(expected: np.ndarray, criterion: Criterion) -> Iterator[Part]:
    if "float" not in expected.dtype.name and expected.dtype.kind not in "iu":
        return
    by_value: Counter[int] = Counter()
    for values, _ in pieces(expected, expected, criterion.limits):
        by_value += _octaves(values)
    if not by_value:
        return
    # Fast exp, erf and tanh are off by a fixed amount, however small their result.
    least = max(least_error(expected), criterion.rel_l2 / 10 * 2.0 ** min(0, max(by_value)))
    yield from _below_the_rest(by_value, None, least, *_VALUES)
    for axis, length in enumerate(expected.shape):
        if 1 < length < expected.size:
            others = tuple(each for each in range(expected.ndim) if each != axis)
            peaks = np.maximum(
                expected.max(others).astype(float), -expected.min(others).astype(float)
            )
            by_slice = {size: n * expected.size // length for size, n in _octaves(peaks).items()}
            yield from _below_the_rest(by_slice, axis, least, *_SLICES)


def _octaves(values: np.ndarray) -> Counter[int]:
    """How many of the values lie just below each power of two."""
    values = values.astype(np.float64)
    counts = np.bincount(np.frexp(values[np.isfinite(values) & (values != 0)])[1] - _LEAST_OCTAVE)
    return Counter({int(each) + _LEAST_OCTAVE: int(counts[each]) for each in counts.nonzero()[0]})


def _below_the_rest(
    octaves: dict[int, int], axis: int | None, least: float, step: int, least_share: float
) -> Iterator[Part]:
    descending = sorted(octaves, reverse=True)
    top, total, found = max(octaves, default=0), sum(octaves.values()), 0
    for above, octave in pairwise(descending):
        if octave > top - step:
            continue
        count = sum(number for each, number in octaves.items() if each <= octave)
        is_apart = above - octave >= _GAP
        if 2.0**octave <= least or found == _MOST_PER_AXIS:
            return
        if is_apart or count >= least_share * total:
            top, found = octave, found + 1
            total = count if is_apart else total
            yield Part(axis, 2.0**octave, least, is_apart and count >= _FEWEST_APART)
