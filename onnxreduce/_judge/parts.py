"""The parts of an output that its largest values would hide: logits beside a mask, or scores beside
boxes. They are found from the reference's values alone."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from onnxreduce._core import thresholds
from onnxreduce._core.failure import Part
from onnxreduce._judge.criterion import Criterion
from onnxreduce._runners.comparison import least_error, pieces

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
    fixed_error = criterion.rel_l2 / thresholds.TOLERATED_ULPS * 2.0 ** min(0, max(by_value))
    least = max(least_error(expected), fixed_error)
    yield from _below_the_rest(by_value, None, least, *thresholds.PART_OF_VALUES)
    for axis, length in enumerate(expected.shape):
        if 1 < length < expected.size:
            others = tuple(each for each in range(expected.ndim) if each != axis)
            highest, lowest = expected.max(others).astype(float), expected.min(others).astype(float)
            peaks = np.maximum(highest, -lowest)
            by_slice = {size: n * expected.size // length for size, n in _octaves(peaks).items()}
            yield from _below_the_rest(by_slice, axis, least, *thresholds.PART_OF_SLICES)


def _octaves(values: np.ndarray) -> Counter[int]:
    """How many of the values lie just below each power of two."""
    values = values.astype(np.float64)
    counts = np.bincount(np.frexp(values[np.isfinite(values) & (values != 0)])[1] - _LEAST_OCTAVE)
    return Counter({int(each) + _LEAST_OCTAVE: int(counts[each]) for each in counts.nonzero()[0]})


def _below_the_rest(
    octaves: dict[int, int], axis: int | None, least: float, step: int, least_share: float
) -> Iterator[Part]:
    descending = sorted(octaves, reverse=True)
    top, total, yielded = max(octaves, default=0), sum(octaves.values()), 0
    for above, octave in pairwise(descending):
        if octave > top - step:
            continue
        count = sum(number for each, number in octaves.items() if each <= octave)
        is_apart = above - octave >= thresholds.PART_GAP
        if 2.0**octave <= least or yielded == _MOST_PER_AXIS:
            return
        if is_apart or count >= least_share * total:
            top, yielded = octave, yielded + 1
            total = count if is_apart else total
            yield Part(
                axis, 2.0**octave, least, is_apart and count >= thresholds.FEWEST_VALUES_APART
            )
