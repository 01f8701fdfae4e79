"""The criterion for an output, and the comparison's answers as our own types."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from onnxreduce._core import thresholds
from onnxreduce._core.failure import Difference, Failure, Kind, Part
from onnxreduce._core.options import Options, by_name
from onnxreduce._core.request import Tensors
from onnxreduce._runners import comparison

_KINDS: dict[str, Kind] = {
    "wrong values": "values",
    "NaN or Inf appears": "nonfinite",
    "NaN or Inf is lost": "nonfinite",
    "never written": "unwritten",
}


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
    part: Part | None = None
    padding: str | None = None
    """The input that is 0 at padded positions, if those are left out."""
    unpadded: np.ndarray | None = field(default=None, compare=False, repr=False)
    """Where that input is not 0, with the output's rank."""

    @classmethod
    def of(cls, options: Options, output: str, bits: int) -> "Criterion":
        """`bits` is the shortest significand that the target computes with."""
        settings = map(by_name, (options.atol, options.rtol, options.check_error_stat))
        atol, rtol, stat = (each.get(output, each.get("")) for each in settings)
        if (atol, rtol, stat) != (None, None, None):
            atol, rtol = (
                thresholds.DEFAULT_ATOL_AND_RTOL if each is None else each for each in (atol, rtol)
            )
        stat, cosine = stat or "elemwise", options.min_cosine
        return replace(cls.usual(bits), atol=atol, rtol=rtol, stat=stat, min_cosine=cosine)

    @classmethod
    def usual(cls, bits: int) -> "Criterion":
        rel_l2 = max(thresholds.LEAST_TOLERANCE, thresholds.TOLERATED_ULPS * 2.0**-bits)
        return cls(rel_l2, thresholds.PEAK_TOLERANCE_FACTOR * rel_l2)

    @property
    def is_default(self) -> bool:
        return self.atol is None and self.min_cosine is None

    def within(self, part: Part | None) -> "Criterion":
        slack = 1 if part is None or part.is_apart else thresholds.PART_SLACK
        return replace(self, rel_l2=slack * self.rel_l2, rel_max=slack * self.rel_max, part=part)

    def with_margin(self) -> "Criterion":
        """Tighter limits, which leave room for other inputs."""
        return replace(
            self,
            rel_l2=thresholds.FIX_MARGIN * self.rel_l2,
            rel_max=thresholds.FIX_MARGIN * self.rel_max,
            atol=self.atol and thresholds.FIX_MARGIN * self.atol,
            rtol=self.rtol and thresholds.FIX_MARGIN * self.rtol,
            min_cosine=self.min_cosine and 1 - thresholds.FIX_MARGIN * (1 - self.min_cosine),
        )

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "unpadded"}

    @property
    def limits(self) -> dict[str, Any]:
        """As `comparison` takes it."""
        given = vars(self) | {"stat": None if self.atol is None else self.stat, "padding": None}
        if part := self.part:
            given |= {"part": {"axis": part.axis, "below": part.below}, "least": part.least}
        return {name: value for name, value in given.items() if value is not None}


def compare(name: str, expected: Any, actual: Any, criterion: Criterion) -> Failure | None:
    if (mismatch := comparison.compare_outputs(expected, actual, criterion.limits)) is None:
        return None
    signature, message, figures = mismatch
    difference = figures and Difference(**figures)
    message = f"in {criterion.part}, {message}" if criterion.part else message
    kind = _KINDS.get(signature, "shape")
    return Failure(kind, signature, message, "", name, difference, part=criterion.part)


def measure(expected: np.ndarray, actual: np.ndarray, criterion: Criterion) -> Difference:
    return Difference(**comparison.measure(expected, actual, criterion.limits)[0])


def differences(
    expected: Tensors, actual: Tensors, criteria: Mapping[str, Criterion]
) -> dict[str, Difference]:
    """Of the outputs that hold numbers, and have the same shape on both sides."""
    return {
        name: measure(value, actual[name], criterion)
        for name, criterion in criteria.items()
        if isinstance(value := expected[name], np.ndarray)
        and value.dtype != object
        and getattr(actual.get(name), "shape", None) == value.shape
        and not np.ma.is_masked(actual[name])
    }
