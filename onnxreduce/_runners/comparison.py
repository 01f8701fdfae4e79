"""Whether an output differs from the reference's, and by how much.

A mismatch is its signature, a message, and the figures of `measure` or None. `limits` holds
`rel_l2` and `rel_max`, which `atol` (with `rtol` and `stat`) and `min_cosine` replace. With `part`
or `unpadded`, only some of the values are compared.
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
    mask, actual = np.ma.getmask(actual), np.asarray(actual)
    if expected.shape != actual.shape:
        message = f"has the shape {list(actual.shape)}, not {list(expected.shape)}"
        return "wrong shape", message, None
    if unwritten := (mask & limits.get("unpadded", True)).sum():
        message = f"{unwritten} of {expected.size} values keep what the buffer held before the run"
        return "never written", message, None
    figures, wrong = measure(expected, actual, limits)
    appeared = lost = 0
    for want, got in pieces(expected, actual, limits):
        differ = (want != got) & ~(np.isnan(want) & np.isnan(got))
        appeared += (differ & np.isfinite(want) & ~np.isfinite(got)).sum()
        lost += (differ & ~np.isfinite(want)).sum()
    if appeared:
        message = f"{appeared} of {expected.size} values are NaN or Inf, and should not be"
        return "NaN or Inf appears", message, figures
    if lost:
        message = f"{lost} of {expected.size} values should be NaN or Inf, and differ"
        return "NaN or Inf is lost", message, figures
    message = "relative L2 error {rel_l2:.3g}, max error {max_abs:.3g}, {wrong_share:.1%} of its"
    return ("wrong values", message.format(**figures) + " values wrong", figures) if wrong else None


@np.errstate(all="ignore")
def measure(expected: Any, actual: Any, limits: Any) -> tuple[dict[str, float], bool]:
    """Figures over the values that are finite in both, and whether they exceed the limits."""
    is_exact = expected.dtype.kind in "iub" and actual.dtype.kind in "iub"

    def errors() -> Any:
        for want, got in pieces(expected, actual, limits):
            differ, want, got = want != got, real_values(want), real_values(got)
            if not (finite := np.isfinite(want) & np.isfinite(got)).all():
                want, got = want[finite], got[finite]
            # Past 2**53, float64 cannot tell neighbouring integers apart.
            yield want, got, np.maximum(np.abs(got - want), differ if is_exact else 0)

    count, peak, worst = 0, 0.0, 0.0
    for want, _, error in errors():
        count, peak, worst = (
            count + want.size,
            np.abs(want).max(initial=peak),
            error.max(initial=worst),
        )
    unit, sums = max(peak, worst) or 1.0, np.zeros(5)
    for values in errors():
        want, got, error = (each / unit for each in values)  # So that no square overflows.
        pairs = (want, want), (got, got), (error, error), (want, got)
        # Not `@`, whose BLAS threads go on spinning, and slow every build beside them.
        sums += *(np.einsum("i,i", *each) for each in pairs), error.sum()
    (size, other, distance), count = np.sqrt(sums[:3]), count or 1
    cosine = sums[3] / (size * other) if size * other and distance else not distance
    # Against a reference of zeros, any error is total.
    rel_l2 = distance / size if size else distance > 0
    rel_max = worst / peak if peak else worst > 0
    least = limits.get("least", least_error(expected))
    typical = 0 if is_exact else max(least, limits["rel_l2"] * size * unit / count**0.5)
    off = sum((error > typical).sum() for _, _, error in errors())
    exceeds = rel_l2 > limits["rel_l2"] or rel_max > limits["rel_max"]
    wrong = worst > 0 if is_exact else exceeds and worst > least
    if "atol" in limits:
        off, wrong = beyond_tolerances(errors(), limits)
    if "min_cosine" in limits:
        wrong = cosine < limits["min_cosine"] or ("atol" in limits and wrong)
    figures = {"max_abs": worst, "mean_abs": sums[4] / count * unit, "rel_l2": rel_l2}
    figures.update(rel_max=rel_max, cosine=cosine, wrong_share=off / count)
    return {name: min(float(each), 1e300) for name, each in figures.items()}, bool(wrong)


def pieces(expected: Any, actual: Any, limits: Any) -> Any:
    """The values to compare, a few at a time, so that a large output is never copied."""
    chosen = limits.get("unpadded", True)
    if "part" in limits:
        chosen = chosen & in_part(expected, **limits["part"])
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for want, got, is_chosen in np.nditer([expected, actual, chosen], flags, buffersize=1 << 16):
        yield (want, got) if chosen is True else (want[is_chosen], got[is_chosen])


def in_part(values: Any, axis: int | None, below: float) -> Any:
    """Which values lie below this size; or with an axis, which slices along it wholly do."""
    small = (values < below) & (values > -below)
    others = tuple(each for each in range(values.ndim) if axis not in (each, None))
    return small.all(others, keepdims=True)


def beyond_tolerances(errors: Any, limits: Any) -> tuple[int, bool]:
    """As in Polygraphy, an error has to exceed both `atol` and `rtol`."""
    off, absolute, relative = 0, [np.zeros(0, np.float32)], [np.zeros(0, np.float32)]
    for want, _, error in errors:
        share = error / np.where(want == 0, 2.0**-52, np.abs(want))
        off += ((error > limits["atol"]) & (share > limits["rtol"])).sum()
        if limits["stat"] != "elemwise":
            absolute.append(np.nan_to_num(error.astype(np.float32)))
            relative.append(np.nan_to_num(share.astype(np.float32)))
    if len(absolute) == 1 or not sum(map(len, absolute)):
        return off, off > 0
    quantile = {"max": 1, "median": 0.5, "quantile": 0.99}.get(limits["stat"])
    found = (
        each.mean(dtype=float) if quantile is None else np.quantile(each, quantile)
        for each in map(np.concatenate, (absolute, relative))
    )
    return off, next(found) > limits["atol"] and next(found) > limits["rtol"]


def least_error(expected: Any) -> float:
    """Up to this, an error is underflow. FP16 keeps its relative precision down to 2**-14."""
    return 0.02 * 2.0**-14 if expected.dtype == np.float16 else 1e-10


def real_values(array: Any) -> Any:
    wide = np.complex128 if array.dtype.kind == "c" else np.float64
    return array.astype(wide).reshape(-1).view(np.float64)
