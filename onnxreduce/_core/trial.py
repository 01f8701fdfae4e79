"""A check that is ready to run, what it saw, and how that relates to the sought failure."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from onnxreduce._core.failure import Failure, Match, match

Standing = Literal["confirmed", "inconclusive", "doubtful", "refuted"]
"""From best to worst. "Inconclusive": evidence could not be had. "Doubtful": it points away from
the repro without ruling it out, so the search looks for a better one."""


@dataclass(frozen=True)
class Score:
    """How well one output does the user's task."""

    output: str
    value: float
    rows: int
    """Its weight in the mean over several samples."""


@dataclass(frozen=True)
class Observation:
    """What one run of a trial saw. The journal stores it."""

    failures: tuple[Failure, ...] = ()
    """The most telling comes first."""
    unresolved: str = ""
    """Why the check says nothing either way, such as a lack of memory."""
    reference_error: str = ""
    seconds: float = 0.0
    forgiven: Sequence[str] = ()
    """The outputs that exceed the default limits, but by little and by what rounding explains."""
    void: str = ""
    """Why no value could be compared, though both sides ran."""
    is_cut_short: bool = False
    """The build was stopped on purpose, having got past where the sought error comes."""
    fused: Sequence[Sequence[str]] = ()
    """For a whole model that fails: the names of the nodes in each layer that has several."""
    stand_in: str = ""
    """What gave the right outputs, if the reference lacks a kernel for this model."""
    pinned: Sequence[str] = ()
    """The inputs for whose present values alone the engine was built."""
    refused: Sequence[Sequence[str]] = ()
    """Each node that the parser has an error for, with that error."""
    scores: Sequence[Score] = ()
    """With --metric, for the whole model. The `failures` still say what the tolerance does."""
    reading: Any = None
    """What an experiment measured beside the verdict, as JSON."""

    @property
    def passed(self) -> bool:
        return not (self.failures or self.unresolved or self.reference_error or self.is_cut_short)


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
        failures = observation.failures
        counted = (
            e for e in failures if outputs is None or e.output is None or e.output in outputs
        )
        return min(map(self.grade, counted), default=Match.ABSENT)

    def grade(self, failure: Failure) -> Match:
        return match(failure, self.failure)


class Size(NamedTuple):
    """What "smaller" means. Earlier fields weigh more, so inlining may add nodes."""

    functions: int = 0
    bodies: int = 0
    nodes: int = 0
    outputs: int = 0
    dynamic_dims: int = 0
    values: int = 0


@dataclass(frozen=True)
class Trial:
    """A model, its feeds and the side that runs them."""

    key: str
    """Equal where all three are. The journal stores observations under it."""
    size: Size
    run: Callable[[], Observation]
    is_experiment: bool = False
    """It serves the diagnosis, and does not count as a check or as the search's work."""
    stopping_after: Callable[[str], Trial | None] = lambda stage: None
    """The same trial up to the end of a stage, if the target can stop there."""


def short_key(text: str) -> str:
    """For a part of a trial's key. Journals store these, so it must not change."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Assessment:
    standing: Standing
    evidence: str
    """Sentences for the report. They hold no name from the model."""
    share: float | None = None
    """How much of the wrong output's error the repro's nodes explain, at all of their sites."""
    wrong_sites: Sequence[bool] = ()
    """For as many of the other sites as were tested, whether they are wrong too."""
