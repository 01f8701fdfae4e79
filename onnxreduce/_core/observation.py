"""What one check saw, and whether that is the failure being hunted."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["values", "nonfinite", "shape", "error", "crash", "hang", "check"]

# Later nodes amplify an error, so a candidate need keep only this share of the first one.
_KEPT_SHARE = 0.1
# Approximations of exp, erf and tanh are off by about this much where they should give zero.
_NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class Difference:
    """How far one output is from the reference, over the elements that are finite in both."""

    max_abs: float
    mean_abs: float
    rel_l2: float
    rel_max: float
    """`max_abs` as a share of the reference's largest magnitude."""
    cosine: float
    wrong_share: float

    @property
    def severity(self) -> float:
        return min(1.0, max(self.rel_l2, self.rel_max))


@dataclass(frozen=True)
class Failure:
    kind: Kind
    signature: str
    """Equal for two failures of the same sort: it holds no names and no numbers."""
    message: str
    stage: str = ""
    """Where an error, crash or hang happened: parse, build, load or run."""
    output: str | None = None
    difference: Difference | None = None
    rounding: bool = False
    """Rounding in the precisions in use moves the reference itself about as far."""

    def repeats(self, first: Failure) -> bool:
        """Whether this is the same failure as `first`, and not a faint echo of it."""
        if self.signature != first.signature or (self.rounding and not first.rounding):
            return False
        if self.kind != "values" or not self.difference or not first.difference:
            return True
        own, anchor = self.difference, first.difference
        return own.severity >= _KEPT_SHARE * anchor.severity and own.max_abs >= min(
            _NEGLIGIBLE, _KEPT_SHARE * anchor.max_abs
        )

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Failure:
        difference = data["difference"] and Difference(**data["difference"])
        return cls(**{**data, "difference": difference})


@dataclass(frozen=True)
class Observation:
    failures: tuple[Failure, ...] = ()
    """The most telling comes first."""
    unresolved: str = ""
    """Why the check says nothing either way, such as a lack of memory."""
    reference_error: str = ""
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return not (self.failures or self.unresolved or self.reference_error)

    def repeat_of(self, first: Observation) -> Failure | None:
        """The failure here that repeats the leading one of `first`, if there is one."""
        if self.reference_error and not first.reference_error:
            return None
        return next((each for each in self.failures if each.repeats(first.failures[0])), None)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Observation:
        return cls(**{**data, "failures": tuple(map(Failure.from_json, data["failures"]))})
