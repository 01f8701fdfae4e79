"""What counts as the same failure, for the search, its guards, the experiments and `verify`."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxreduce._core.observation import Failure, Observation

# Later nodes amplify an error, so a candidate need keep only this share of the first one.
_KEPT_SHARE = 0.1
# Approximations of exp, erf and tanh are off by about this much where they should give zero.
_NEGLIGIBLE = 1e-6


class Match(IntEnum):
    """How what a check saw relates to the failure that is sought, from nearest to farthest."""

    SAME = auto()
    FAINT = auto()
    """Wrong values too, but by far less."""
    ROUNDING = auto()
    """Wrong values too, but by no more than rounding explains."""
    DIFFERENT = auto()
    """The model ran, and an output is wrong in another way."""
    ABSENT = auto()
    UNKNOWN = auto()
    """No evidence: the check is unresolved, the reference refuses, or another error came first."""


@dataclass(frozen=True)
class Sought:
    """The failure that is being hunted."""

    failure: Failure
    reference_refuses: bool = False
    """The reference could not run the model that showed it, and so need not run smaller ones."""

    @classmethod
    def leading(cls, observation: Observation) -> Sought:
        return cls(observation.failures[0], bool(observation.reference_error))

    def find(self, observation: Observation) -> Failure | None:
        """The failure in the observation that is the same as this one."""
        if self.match(observation) is not Match.SAME:
            return None
        return next(each for each in observation.failures if self.grade(each) is Match.SAME)

    def match(self, observation: Observation, outputs: Container[str] | None = None) -> Match:
        """The nearest of the observation's failures. With `outputs`, no other output counts."""
        is_excused = self.reference_refuses and observation.failures
        if observation.unresolved or (observation.reference_error and not is_excused):
            return Match.UNKNOWN
        counted = (
            each
            for each in observation.failures
            if outputs is None or each.output is None or each.output in outputs
        )
        return min(map(self.grade, counted), default=Match.ABSENT)

    def grade(self, failure: Failure) -> Match:
        own, first = failure.difference, self.failure.difference
        if failure.signature != self.failure.signature:
            return Match.UNKNOWN if failure.output is None else Match.DIFFERENT
        if failure.rounding and not self.failure.rounding:
            return Match.ROUNDING
        if failure.kind != "values" or not own or not first:
            return Match.SAME
        is_large = own.severity >= _KEPT_SHARE * first.severity
        is_visible = own.max_abs >= min(_NEGLIGIBLE, _KEPT_SHARE * first.max_abs)
        return Match.SAME if is_large and is_visible else Match.FAINT
