"""Small charts, as coordinates for the HTML template to draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from onnxreduce._core.results import Result
from onnxreduce._core.words import activity, count
from onnxreduce._report.wording import line

WIDTH, HEIGHT = 440, 230
LEFT, RIGHT, TOP, BOTTOM = 58, 422, 12, 188
_MOST_DOTS = 400
# Fewer say more in a table.
_FEWEST_VALUES = 64
_BINS_PER_DECADE = 4


class Axis:
    def __init__(
        self, label: str, values: Sequence[float], span: tuple[int, int], *, log: bool = False
    ) -> None:
        self.label, self._span, self._log = label, span, log
        low, high = (self._scaled(each(values)) for each in (min, max))
        if high - low <= 1e-9 * abs(high):
            low, high = low - (not log) * (abs(low) or 1), high + (abs(high) or 1)
        unit = 10.0 ** math.floor(math.log10((high - low) / 5))
        step = next(unit * each for each in (1, 2, 5, 10) if (high - low) / (unit * each) <= 5)
        if log or all(isinstance(each, int) for each in values):
            step = max(1, step)
        first, last = math.floor(low / step), math.ceil(high / step)
        self._low, self._high = first * step, last * step
        marks = [10.0 ** (i * step) if log else i * step for i in range(first, last + 1)]
        self.ticks = [(self.at(each), f"{each:g}") for each in marks]

    def at(self, value: float) -> float:
        share = (self._scaled(value) - self._low) / (self._high - self._low)
        return round(self._span[0] + share * (self._span[1] - self._span[0]), 1)

    def _scaled(self, value: float) -> float:
        return math.log10(min(max(value, 1e-30), 1e30)) if self._log else value


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x: Axis
    y: Axis
    bars: list[tuple[float, float, float]] = field(default_factory=list)
    """Left, right and top."""
    dots: list[tuple[float, float, str]] = field(default_factory=list)
    """With a tooltip each."""
    line: str = ""


_across, _up = partial(Axis, span=(LEFT, RIGHT)), partial(Axis, span=(BOTTOM, TOP))


def errors(expected: np.ndarray, actual: np.ndarray) -> list[Chart]:
    """How the errors of one output are distributed, and where they lie."""
    if expected.shape != actual.shape or expected.size < _FEWEST_VALUES:
        return []
    want, got = (each.astype(np.float64).reshape(-1) for each in (expected, actual))
    drawable = (np.abs(want) < 1e300) & (np.abs(got) < 1e300)
    want, got = want[drawable], got[drawable]
    error = np.abs(got - want)
    if error.max(initial=0) < 1e-300:
        return []
    return [_histogram(error, expected.size), _scatter(want, got, error)]


def _histogram(error: np.ndarray, size: int) -> Chart:
    decades = np.log10(np.clip(error[error > 0], 1e-30, 1e29))
    bins, counts = np.unique(np.floor(decades * _BINS_PER_DECADE), return_counts=True)
    starts, ends = (10 ** ((bins + side) / _BINS_PER_DECADE) for side in (0, 1))
    x = _across("absolute error", [starts[0], ends[-1]], log=True)
    y = _up("values", [0, int(counts.max())])
    bars = [(x.at(a), x.at(b), y.at(n)) for a, b, n in zip(starts, ends, counts, strict=True)]
    caption = f"Of {count(size, 'value')}, {error.size - decades.size:,} are exact"
    caption += f" and {size - error.size:,} NaN or Inf." if size > error.size else "."
    return Chart("Distribution of the error", caption, x, y, bars=bars)


def _scatter(want: np.ndarray, got: np.ndarray, error: np.ndarray) -> Chart:
    shown = np.arange(error.size)
    caption = "Correct values lie on the line."
    if error.size > _MOST_DOTS:
        worst = np.argpartition(error, -_MOST_DOTS // 8)[-_MOST_DOTS // 8 :]
        shown = np.union1d(worst, np.random.default_rng(0).choice(error.size, _MOST_DOTS))
        caption += " The chart shows the worst values and a sample of the rest."
    low, high = float(min(want.min(), got.min())), float(max(want.max(), got.max()))
    x, y = _across("expected", [low, high]), _up("actual", [low, high])
    dots = [(x.at(want[i]), y.at(got[i]), f"{got[i]:g} for {want[i]:g}") for i in shown]
    diagonal = f"M{LEFT},{BOTTOM} L{RIGHT},{TOP}"
    return Chart("Actual against expected", caption, x, y, dots=dots, line=diagonal)


def course(result: Result) -> list[Chart]:
    steps = result.history
    if not steps:
        return []
    last = max(1, result.checks, *(step.checks for step in steps))
    x = _across("checks", [0, last])
    sizes = [max(1, step.nodes) for step in steps]
    is_wide = max(sizes) > 30 * min(sizes)
    y = _up("nodes", [int(is_wide), *sizes], log=is_wide)
    dots = [
        (x.at(step.checks), y.at(size), f"{activity(step.phase)}: {count(step.nodes, 'node')}")
        for step, size in zip(steps, sizes, strict=True)
    ]
    moves = (f"H{a} V{b}" for a, b, _ in dots)
    path = " ".join([f"M{LEFT},{dots[0][1]}", *moves, f"H{x.at(last)}"])
    caption = (
        f"{count(result.checks, 'check')} in {result.seconds:,.1f} s. Together they built as many "
        f"nodes as {result.work:.1f} whole models."
    )
    return [Chart("Progress of the reduction", caption, x, y, dots=dots[-_MOST_DOTS:], line=path)]


def drift(result: Result) -> list[Chart]:
    experiments = result.diagnosis.experiments if result.diagnosis else ()
    growth = next((e.data.get("growth", ()) for e in experiments if e.name == "drift"), ())
    points = sorted((at, e, name) for name, at, e in growth if at is not None and 0 < e < math.inf)
    if not points:
        return []
    x = _across("position of the node", [0, max(1, points[-1][0])])
    y = _up("relative L2 error", [error for _, error, _ in points], log=True)
    points = points[:: math.ceil(len(points) / _MOST_DOTS)]
    dots = [(x.at(at), y.at(error), f"{line(name)}: {error:.3g}") for at, error, name in points]
    path = "M" + " L".join(f"{a},{b}" for a, b, _ in dots)
    caption = "A jump points to one node. A steady slope is rounding error that adds up."
    return [Chart("Growth of the error", caption, x, y, dots=dots, line=path)]
