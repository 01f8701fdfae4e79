"""What counts as the same failure, for the search, its guards, the experiments and `verify`."""

from __future__ import annotations

import re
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
# Where in a runtime's source an error was raised, which changes from release to release.
_FUNCTION = (
    r"(?:[^\s(]+ ){0,4}[^\s(]*::[^\s(]+\((?:[^()]|\([^()]*\))*\)(?: const\b)?(?: \[with .*?\])?"
)
_SOURCE_PLACE = re.compile(
    rf"(?:\b[Ii]n \S+ at )?\S+\.(?:cc|cpp|cu|h|hpp)\b\S*"
    rf"(?:(?<=\d) {_FUNCTION}| [A-Z][a-z]+[A-Z]\w*\b)?"
    r"|^\w+(?:::\w+)+:|\b[Ii]n (?:function )?\w+:"
)
# ONNX Runtime's releases give one error different classes and codes.
_WRAPPING = re.compile(r"^\w+: \[ONNXRuntimeError\] : \d+ : \w+ : (Exception during \w+: )?")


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

    def is_answered_by(self, observation: Observation) -> bool:
        """False if the check did not finish, or the reference refused the model."""
        is_excused = self.reference_refuses and observation.failures
        return not observation.unresolved and bool(is_excused or not observation.reference_error)

    def match(self, observation: Observation, outputs: Container[str] | None = None) -> Match:
        """The nearest of the observation's failures. With `outputs`, no other output counts."""
        if not self.is_answered_by(observation):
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
        if failure.rounding_untested and not self.failure.rounding_untested:
            return Match.UNKNOWN
        if failure.kind != "values" or not own or not first:
            return Match.SAME
        if failure.part and not self.failure.part:
            return Match.FAINT
        is_large = own.severity >= _KEPT_SHARE * first.severity
        is_visible = own.max_abs >= min(_NEGLIGIBLE, _KEPT_SHARE * first.max_abs)
        return Match.SAME if is_large and is_visible else Match.FAINT

    def grade_in_any_release(self, failure: Failure) -> Match:
        """As `grade`, for the same model on a release that may word its errors otherwise."""
        first = self.failure
        if first.kind == failure.kind == "error" and first.stage == failure.stage:
            gist = _gist(first.message)
            if gist and gist == _gist(failure.message):
                return Match.SAME
        return self.grade(failure)


def lasting_text(message: str, gap: str = " ") -> str:
    """An error's first statement, with `gap` for each place in the runtime's source."""
    statement = re.split(r"(?<!:)\n", re.sub(r"[ \t\r]+\n", "\n", message.strip()))[0]
    return _SOURCE_PLACE.sub(gap, " ".join(statement[:2000].split()))


def _gist(message: str) -> list[str]:
    text = lasting_text(_WRAPPING.sub("", message))
    return re.findall(r"[A-Za-z]+|[<>=!]+|(?<=[Ee]rror )\d+", text)
