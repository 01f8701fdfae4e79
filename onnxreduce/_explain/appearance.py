"""What wrong values look like beside the right ones, which is often the whole diagnosis.

A repro has few values, so each pattern is claimed only where chance would hardly give it.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxreduce._core.failure import Failure
from onnxreduce._judge.verdict import Evidence

# A value is wrong if its error is this share of the largest. A pattern has to fit as closely.
_CLOSE = 0.02
_MOST_VALUES = 1 << 24
_MOST_AXES = 5
_FEWEST_ALIKE = 4


@dataclass(frozen=True)
class _Values:
    expected: np.ndarray
    actual: np.ndarray
    slack: float
    wrong: np.ndarray

    def fit(self, first: Any, second: Any) -> bool:
        return bool((np.abs(first - second) <= self.slack).all())

    def distinct(self, values: np.ndarray) -> int:
        sample = np.sort(values, axis=None)[:: values.size // 64 + 1]
        return 1 + int((np.diff(sample) > self.slack).sum())


def appearance_in(evidence: Evidence | None, failure: Failure | None) -> str:
    if evidence is None or failure is None or (name := failure.output) is None:
        return ""
    return appearance(failure, evidence.expected.get(name), evidence.actual.get(name))


@np.errstate(all="ignore")
def appearance(failure: Failure, expected: Any, actual: Any) -> str:
    """A sentence or two; empty if no pattern fits."""
    pair = [each for each in (expected, actual) if isinstance(each, np.ndarray)]
    if failure.kind != "values" or len(pair) < 2:
        return ""
    if any(each.dtype.kind in "OSUc" or each.size > _MOST_VALUES for each in pair):
        return ""
    want, got = (each.astype(np.float64) for each in pair)
    if want.shape != got.shape or not np.isfinite(error := np.abs(got - want)).all():
        return ""
    slack = _CLOSE * float(error.max(initial=0))
    values = _Values(want, got, slack, error > slack)
    if not slack:
        return ""
    patterns = (_reordered, _constant, _repeated, _scaled, _shifted)
    what = next(filter(None, (each(values) for each in patterns)), "")
    return f"{what} {_where(values)}".strip()


def _constant(values: _Values) -> str:
    wrong = values.actual[values.wrong]
    if wrong.size < _FEWEST_ALIKE:
        return ""
    if not wrong.any():
        subject = "The wrong values are" if values.actual.any() else "The output is"
        return f"{subject} all zeros."
    if np.ptp(wrong) == 0 and values.distinct(values.expected[values.wrong]) > 1:
        return f"The wrong values are all {wrong[0]:.6g}."
    return ""


def _reordered(values: _Values) -> str:
    want, got = values.expected, values.actual
    gaps = np.sort(want, axis=None) - np.sort(got, axis=None)
    if values.distinct(want) < 2 or not values.fit(gaps, 0):
        return ""
    same = "The output has the right values in another order"
    axes = tuple(range(want.ndim))
    for order in itertools.permutations(axes) if want.ndim <= _MOST_AXES else ():
        keeps_single_axes = all(order[axis] == axis for axis in axes if want.shape[axis] == 1)
        if keeps_single_axes and values.fit(want.transpose(order).reshape(want.shape), got):
            return f"{same}: as if transposed with perm={list(order)}."
    # Once sorted, two large samples of one distribution agree to about this.
    chance = want.std() / math.sqrt(want.size)
    return f"{same}." if math.sqrt(np.mean(gaps**2)) < 0.05 * chance else ""


def _repeated(values: _Values) -> str:
    want, got = values.expected, values.actual
    for axis, size in enumerate(want.shape):
        first = got.take([0], axis)
        if size > 1 and values.distinct(first) > 2 and values.fit(got, first):
            for index in sorted({0, size - 1}):
                if values.fit(want.take([index], axis), first):
                    place = f"index {index} on axis {axis}"
                    return f"The right values for {place} are repeated along it."
            if not values.fit(want, want.take([0], axis)):
                return f"One slice is repeated along axis {axis}."
    return ""


def _scaled(values: _Values) -> str:
    want, got = values.expected[values.wrong], values.actual[values.wrong]
    factor = (want @ got) / (want @ want)
    if _vary(values) and values.fit(factor * want, got):
        return f"The wrong values are the right ones times {factor:.4g}."
    return ""


def _shifted(values: _Values) -> str:
    offsets = (values.actual - values.expected)[values.wrong]
    if _vary(values) and values.fit(offsets, offset := offsets.mean()):
        sign = "minus" if offset < 0 else "plus"
        return f"The wrong values are the right ones {sign} {abs(offset):.4g}."
    return ""


def _vary(values: _Values) -> bool:
    """Among values of about one size, any error is both a factor and an offset."""
    want = values.expected[values.wrong]
    return values.distinct(want) > 2 and bool(np.ptp(want) > 0.2 * np.abs(want).max())


def _where(values: _Values) -> str:
    """Such as a batch of which only the first sample is right."""
    wrong = values.wrong
    for axis, size in enumerate(wrong.shape):
        shares = np.moveaxis(wrong, axis, 0).reshape(size, -1).mean(axis=1)
        (bad,) = np.nonzero(shares)
        first, last = bad[0], bad[-1]
        is_one_range = last - first + 1 == bad.size < size
        if is_one_range and wrong.size >= 4 * size and shares[bad].min() > 0.5:
            span = f"index {first}" if first == last else f"indices {first} to {last}"
            return f"The large errors are all at {span} on axis {axis}."
    return ""
