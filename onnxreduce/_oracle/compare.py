"""Whether one output differs from the reference's, and by how much."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxreduce._core.observation import Difference, Failure
from onnxreduce._core.options import Options, by_name

# Polygraphy's value for whichever of atol and rtol is not given.
_POLYGRAPHY_TOLERANCE = 1e-5
# What it divides by where the reference is zero.
_POLYGRAPHY_ZERO = 2.0**-52
_QUANTILE = 0.99
# Below this, a difference is underflow at most. FP16 keeps its relative precision only down to
# 2**-14, so smaller tensors are held to the limit for one of that size.
_LEAST_ERROR = {"float16": 0.02 * 2.0**-14}
_LEAST_DEFAULT = 1e-10


@dataclass(frozen=True)
class Criterion:
    """When the values of one output count as wrong."""

    rel_l2: float
    rel_max: float
    """With `rel_l2`, the default: limits on the error relative to the tensor's scale."""
    atol: float | None = None
    rtol: float | None = None
    stat: str = "elemwise"
    min_cosine: float | None = None

    @classmethod
    def of(cls, options: Options, output: str, bits: int) -> "Criterion":
        """`bits` is the shortest significand that the target computes with."""
        atol, rtol, stat = (
            by_name(setting).get(output, by_name(setting).get(""))
            for setting in (options.atol, options.rtol, options.check_error_stat)
        )
        if (atol, rtol, stat) != (None, None, None):
            atol, rtol = (_POLYGRAPHY_TOLERANCE if each is None else each for each in (atol, rtol))
        rel_l2 = max(1e-4, 10 * 2.0**-bits)
        return cls(rel_l2, 4 * rel_l2, atol, rtol, stat or "elemwise", options.min_cosine)

    @property
    def is_default(self) -> bool:
        return self.atol is None and self.min_cosine is None


def compare(name: str, expected: Any, actual: Any, criterion: Criterion) -> Failure | None:
    if isinstance(expected, list | dict):
        return _compare_parts(name, expected, actual, criterion)
    if expected is None or actual is None:
        if expected is actual:
            return None
        side = "target" if actual is None else "reference"
        return Failure("shape", "missing output", f"the {side} has no value for it", output=name)
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape:
        message = f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
        return Failure("shape", "wrong shape", message, output=name)
    if expected.dtype.kind in "OSU":
        share = float(np.mean(expected.astype(str) != actual.astype(str))) if expected.size else 0
        message = f"{share:.1%} of its strings differ"
        return Failure("values", "wrong values", message, output=name) if share else None

    difference, wrong = measure(expected, actual, criterion)
    if special := _special_values(expected, actual):
        return Failure("nonfinite", *special, output=name, difference=difference)
    if not wrong:
        return None
    message = (
        f"relative L2 error {difference.rel_l2:.3g}, max error {difference.max_abs:.3g}, "
        f"{difference.wrong_share:.1%} of its values wrong"
    )
    return Failure("values", "wrong values", message, output=name, difference=difference)


def least_error(expected: Any) -> float:
    """Up to this, the default criterion ignores an error in this output."""
    if isinstance(expected, list):
        return max(map(least_error, expected), default=_LEAST_DEFAULT)
    return _LEAST_ERROR.get(np.asarray(expected).dtype.name, _LEAST_DEFAULT)


def measure(
    expected: np.ndarray, actual: np.ndarray, criterion: Criterion
) -> tuple[Difference, bool]:
    """The figures of the difference, and whether the criterion calls it wrong."""
    is_exact = expected.dtype.kind in "iub" and actual.dtype.kind in "iub"
    want, got = _real(expected), _real(actual)
    finite = np.isfinite(want) & np.isfinite(got)
    if not finite.all():
        want, got = want[finite], got[finite]
    if not want.size:
        return Difference(0, 0, 0, 0, 1, 0), False
    with np.errstate(all="ignore"):
        error = np.abs(got - want)
        if is_exact:
            # Past 2**53, float64 cannot tell neighbours apart.
            error = np.maximum(error, (expected != actual).reshape(-1))
        # Scaled first, so that squares of float64 values cannot overflow.
        peak = float(np.abs(want).max())
        unit = max(peak, float(error.max())) or 1.0
        size, other, distance = (float(np.linalg.norm(each / unit)) for each in (want, got, error))
        product = float(np.dot(want / unit, got / unit))
        cosine = product / (size * other) if size * other else float(size == other)
        rel_l2, rel_max = _ratio(distance, size), _ratio(float(error.max()), peak)
        least = least_error(expected)

        if criterion.atol is not None and criterion.rtol is not None:
            relative = error / np.where(want == 0, _POLYGRAPHY_ZERO, np.abs(want))
            off = (error > criterion.atol) & (relative > criterion.rtol)
            wrong = (
                bool(off.any())
                if criterion.stat == "elemwise"
                else (
                    _statistic(error, criterion.stat) > criterion.atol
                    and _statistic(relative, criterion.stat) > criterion.rtol
                )
            )
        elif is_exact:
            off = error > 0
            wrong = criterion.is_default and bool(off.any())
        else:
            off = error > max(least, criterion.rel_l2 * size * unit / np.sqrt(want.size))
            exceeded = rel_l2 > criterion.rel_l2 or rel_max > criterion.rel_max
            wrong = criterion.is_default and exceeded and bool(error.max() > least)
        if criterion.min_cosine is not None:
            wrong = wrong or cosine < criterion.min_cosine
        largest, mean = (min(float(each), 1e300) for each in (error.max(), error.mean()))
    return Difference(largest, mean, rel_l2, rel_max, cosine, float(off.mean())), wrong


def _compare_parts(name: str, expected: Any, actual: Any, criterion: Criterion) -> Failure | None:
    keys = list(expected) if isinstance(expected, dict) else range(len(expected))
    if type(actual) is not type(expected) or len(actual) != len(expected):
        return Failure("shape", "wrong length", f"should hold {len(expected)} items", output=name)
    parts = (
        compare(
            name,
            expected[key],
            actual.get(key) if isinstance(actual, dict) else actual[key],
            criterion,
        )
        for key in keys
    )
    return next(filter(None, parts), None)


def _special_values(expected: np.ndarray, actual: np.ndarray) -> tuple[str, str] | None:
    want, got = _real(expected), _real(actual)
    differ = (want != got) & ~(np.isnan(want) & np.isnan(got))
    if count := int((differ & np.isfinite(want) & ~np.isfinite(got)).sum()):
        return (
            "NaN or Inf appears",
            f"{count} of {want.size} values are NaN or Inf, and should not be",
        )
    if count := int((differ & ~np.isfinite(want)).sum()):
        return (
            "NaN or Inf is lost",
            f"{count} of {want.size} values should be NaN or Inf, and differ",
        )
    return None


def _real(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "c":
        return array.astype(np.complex128).reshape(-1).view(np.float64)
    return array.astype(np.float64).reshape(-1)


def _ratio(error: float, scale: float) -> float:
    """Against a reference of zeros, any error is total."""
    return min(error / scale, 1e300) if scale else float(error > 0)


def _statistic(values: np.ndarray, stat: str) -> float:
    if stat == "quantile":
        return float(np.quantile(np.nan_to_num(values), _QUANTILE))
    return float(getattr(np, stat)(values))
