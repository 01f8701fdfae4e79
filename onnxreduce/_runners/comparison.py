"""Whether an output differs from the reference's, and by how much.

A mismatch is its signature, a message, and the figures of `measure` or None. `limits` holds
`rel_l2` and `rel_max`, which `atol` (with `rtol` and `stat`) and `min_cosine` replace.
"""

from __future__ import annotations

from typing import Any

import numpy as np


def compare_outputs(expected: Any, actual: Any, limits: Any) -> Any:
    """The mismatch in an output of any type, or None."""
    if isinstance(expected, (list, dict)):
        if type(actual) is not type(expected) or len(actual) != len(expected):
            return "wrong length", f"should hold {len(expected)} items", None
        if isinstance(expected, dict) and isinstance(actual, dict):
            expected, actual = list(expected.values()), list(map(actual.get, expected))
        parts = zip(expected, actual)
        return next(filter(None, (compare_outputs(*part, limits) for part in parts)), None)
    if expected is None:
        message = "the reference has no value for it"
        return None if actual is None else ("missing output", message, None)
    expected = np.asarray(expected)
    if expected.dtype.kind in "OSU" and actual is not None and np.shape(actual) == expected.shape:
        share = np.mean(expected.astype(str) != np.asarray(actual, str)) if expected.size else 0
        return ("wrong values", f"{share:.1%} of its strings differ", None) if share else None
    return compare_numbers(expected, actual, limits)


def compare_numbers(expected: Any, actual: Any, limits: Any) -> Any:
    if actual is None:
        return "missing output", "the target has no value for it", None
    actual = np.asarray(actual)
    if expected.shape != actual.shape:
        message = f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
        return "wrong shape", message, None
    figures, wrong = measure(expected, actual, limits)
    want, got = real_values(expected), real_values(actual)
    differ = (want != got) & ~(np.isnan(want) & np.isnan(got))
    if count := (differ & np.isfinite(want) & ~np.isfinite(got)).sum():
        message = f"{count} of {want.size} values are NaN or Inf, and should not be"
        return "NaN or Inf appears", message, figures
    if count := (differ & ~np.isfinite(want)).sum():
        message = f"{count} of {want.size} values should be NaN or Inf, and differ"
        return "NaN or Inf is lost", message, figures
    message = "relative L2 error {rel_l2:.3g}, max error {max_abs:.3g}, {wrong_share:.1%} of its"
    return ("wrong values", message.format(**figures) + " values wrong", figures) if wrong else None


@np.errstate(all="ignore")
def measure(expected: Any, actual: Any, limits: Any) -> tuple[dict[str, float], bool]:
    """Figures over the values that are finite in both, and whether they exceed the limits."""
    want, got = real_values(expected), real_values(actual)
    finite = np.isfinite(want) & np.isfinite(got)
    if not (finite.size and finite.all()):
        want, got = (each[finite] if finite.any() else np.zeros(1) for each in (want, got))
    error = np.abs(got - want)
    is_exact = expected.dtype.kind in "iub" and actual.dtype.kind in "iub" and expected.size
    if is_exact:  # Past 2**53, float64 cannot tell neighbours apart.
        error = np.maximum(error, (expected != actual).reshape(-1))
    peak, worst = float(np.abs(want).max()), float(error.max())
    unit = max(peak, worst) or 1.0  # Scaled first, so that no square overflows.
    size, other, distance = (float(np.linalg.norm(each / unit)) for each in (want, got, error))
    product = float(np.dot(want / unit, got / unit))
    cosine = product / (size * other) if size * other else float(size == other)
    # Against a reference of zeros, any error is total.
    rel_l2 = min(distance / size, 1e300) if size else float(distance > 0)
    rel_max = min(worst / peak, 1e300) if peak else float(worst > 0)
    least = least_error(expected)
    off = error > (0 if is_exact else max(least, limits["rel_l2"] * size * unit / want.size**0.5))
    exceeds = rel_l2 > limits["rel_l2"] or rel_max > limits["rel_max"]
    wrong = worst > 0 if is_exact else exceeds and worst > least
    if "atol" in limits:
        off, wrong = beyond_tolerances(want, error, limits)
    if "min_cosine" in limits:
        wrong = cosine < limits["min_cosine"] or ("atol" in limits and wrong)
    figures = {"max_abs": min(worst, 1e300), "mean_abs": min(float(error.mean()), 1e300)}
    figures.update(rel_l2=rel_l2, rel_max=rel_max, cosine=cosine, wrong_share=float(off.mean()))
    return figures, bool(wrong)


def beyond_tolerances(want: Any, error: Any, limits: Any) -> tuple[Any, bool]:
    """As in Polygraphy, an error has to exceed both `atol` and `rtol`."""
    relative = error / np.where(want == 0, 2.0**-52, np.abs(want))
    off = (error > limits["atol"]) & (relative > limits["rtol"])
    if limits["stat"] == "elemwise":
        return off, off.any()
    if limits["stat"] == "quantile":
        error, relative = (np.quantile(np.nan_to_num(each), 0.99) for each in (error, relative))
    else:
        error, relative = map(getattr(np, limits["stat"]), (error, relative))
    return off, error > limits["atol"] and relative > limits["rtol"]


def least_error(expected: Any) -> float:
    """Up to this, an error is underflow. FP16 keeps its relative precision down to 2**-14."""
    return 0.02 * 2.0**-14 if expected.dtype == np.float16 else 1e-10


def real_values(array: Any) -> Any:
    wide = np.complex128 if array.dtype.kind == "c" else np.float64
    return array.astype(wide).reshape(-1).view(np.float64)
