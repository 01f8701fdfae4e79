"""A failing output's expected and actual values, as rows of plain text."""

import numpy as np

from onnxreduce._report.finding import Finding
from onnxreduce._report.wording import Rows

_FEW = 16
_WORST = 6


def are_few(finding: Finding) -> bool:
    """Whether a table can show them all, so that no statistics are needed."""
    outputs = finding.outputs
    return outputs is not None and finding.failure.kind != "shape" and outputs[0].size <= _FEW


def figures(finding: Finding) -> Rows:
    rows: Rows = []
    if finding.outputs and finding.failure.kind == "shape":
        shapes = (str(list(each.shape)) for each in finding.outputs)
        rows += zip(("Expected shape", "Actual shape"), shapes, strict=True)
    error = finding.failure.difference
    # The figures leave out NaN and Inf. Where nothing else is wrong, they would read as a pass.
    finite = " (finite values)" if finding.failure.kind == "nonfinite" else ""
    if error and (error.wrong_share or not finite) and not are_few(finding):
        rows += [
            (f"Max error{finite}", f"{error.max_abs:.4g}"),
            ("Mean error", f"{error.mean_abs:.4g}"),
            ("Relative L2", f"{error.rel_l2:.4g}"),
            ("Cosine", f"{error.cosine:.6f}"),
            (f"Share wrong{finite}", f"{100 * error.wrong_share:.3g}%"),
        ]
    return rows


def titles(finding: Finding) -> list[str]:
    return ["Index" if are_few(finding) else "Worst at", "Expected", "Actual", "Off by"]


def rows(finding: Finding) -> list[tuple[str, str, str, str]]:
    """All of a few values in their order, or else those that differ most."""
    if finding.outputs is None or finding.failure.kind == "shape":
        return []
    expected, actual = (each.reshape(-1) for each in finding.outputs)
    shape = finding.outputs[0].shape
    lost = np.ma.getmaskarray(finding.evidence.actual[finding.failure.output or ""]).reshape(-1)

    def row(at: int) -> tuple[str, str, str, str]:
        index = ", ".join(map(str, np.unravel_index(at, shape))) or "scalar"
        want, got = expected[at], actual[at]
        if lost[at]:
            return index, str(want), "not written", ""
        error = "" if str(want) == str(got) else f"{abs(float(got) - float(want)):.2g}"
        return index, str(want), str(got), error

    shown = range(expected.size) if are_few(finding) else _worst(expected, actual)
    return list(map(row, shown))


@np.errstate(all="ignore")
def _worst(expected: np.ndarray, actual: np.ndarray) -> list[int]:
    want, got = expected.astype(np.float64), actual.astype(np.float64)
    (differing,) = np.nonzero((expected != actual) & ~(np.isnan(want) & np.isnan(got)))
    error = np.nan_to_num(np.abs(got[differing] - want[differing]), nan=np.inf, posinf=np.inf)
    top = np.argpartition(-error, min(_WORST, error.size) - 1)[:_WORST]
    return [int(differing[at]) for at in sorted(top, key=lambda each: (-error[each], each))]
