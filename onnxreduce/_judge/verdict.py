"""What the judge is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxreduce._core.failure import Failure, Match
from onnxreduce._core.request import Tensors
from onnxreduce._core.trial import Observation, Sought
from onnxreduce._graph.case import Case
from onnxreduce._judge.criterion import Criterion, compare

Reader = Callable[["Evidence"], Any]
"""Boils evidence down to the JSON that an experiment needs of it, for the journal to keep."""


@dataclass(frozen=True)
class Job:
    """A model with its feeds, and how the target is to run it."""

    case: Case
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Those that differ from the run's own."""
    is_whole: bool = False
    """It is built as the user would build it, and not from the search's timing cache."""
    is_reviewed: bool = False
    """For a whole model: saved outputs have the last word on each run, and not the baseline."""
    is_experiment: bool = False
    read: Reader | None = None
    original: Case | None = None
    """If the case is a changed model: the sample whose outputs it has to give."""
    conversion: Case | None = None
    """If it is converted too: the plain conversion, whose precision sets the tolerance."""
    typed: Case | None = None
    """The sample with the types that inference misses, without which a tensor gets no noise."""
    forgives_rounding: bool = False
    """For a changed model: whatever rounding explains passes, however large it is."""
    path: Path | None = None
    """A file that holds the case already."""

    @property
    def sample(self) -> Case:
        return self.original or self.case


@dataclass(frozen=True)
class Evidence:
    """An observation with what it was drawn from."""

    observation: Observation
    expected: Tensors = field(default_factory=dict)
    actual: Tensors = field(default_factory=dict)
    log: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    criteria: dict[str, Criterion] = field(default_factory=dict)
    """By output, for those that were compared."""
    remark: str = ""
    """What the reference has to tell the user about itself."""

    def seeing(self, **changes: Any) -> Evidence:
        """The same evidence with these fields of its observation changed."""
        return replace(self, observation=replace(self.observation, **changes))

    def mismatch(self, output: str, criterion: Criterion) -> Failure | None:
        return compare(output, self.expected[output], self.actual.get(output), criterion)


@dataclass(frozen=True)
class Verdict:
    """Pass, fail or unknown, from the last of some runs. Unknown is never evidence either way."""

    sample: Case
    seen: Observation
    sought: Sought | None = None
    """If one is given, passing means that this failure is gone, and another one is unknown."""
    evidence: Evidence | None = None
    """None if the journal stood in for the run."""
    builds: int = 1
    failed_builds: int = 0
    error: float | None = None
    """For a changed model: the largest relative L2 error of any run, if values were compared."""
    has_margin: bool = False
    """For a changed model: every run passed with room for other inputs."""
    score: float | None = None
    """With --metric: that of all samples together."""

    @property
    def answer(self) -> bool | None:
        """True for pass, False for fail, and None for unknown."""
        if self.sought is None:
            return False if self.seen.failures else self.seen.passed or None
        match = self.sought.match(self.seen)
        return False if match < Match.DIFFERENT else match is Match.ABSENT or None

    @property
    def passes(self) -> bool:
        return self.answer is True

    @property
    def fails(self) -> bool:
        return self.answer is False

    @property
    def failure(self) -> Failure | None:
        """The leading failure; or the one that is sought, unless it has become far fainter."""
        if self.sought:
            return self.sought.find(self.seen)
        return next(iter(self.seen.failures), None)

    @property
    def why(self) -> str:
        """A clause for a report. It holds no name from the model."""
        if self.passes:
            return "the failure is gone" if self.sought else "it passes"
        if self.fails:
            return "the model still fails" if self.sought else "it fails"
        if self.seen.unresolved:
            return f"the model could not be checked ({self.seen.unresolved.partition(':')[0]})"
        return (
            "the model fails in another way"
            if self.seen.failures
            else "the reference cannot run it"
        )
