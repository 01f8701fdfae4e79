"""What an experiment has to work with, and what it hands back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np

from onnxreduce._core.observation import Failure
from onnxreduce._core.results import Experiment, Outcome, Verdict
from onnxreduce._core.sameness import Match, Sought
from onnxreduce._graph.case import Case
from onnxreduce._graph.source import Source
from onnxreduce._oracle.compare import Criterion, measure
from onnxreduce._oracle.oracle import Evidence
from onnxreduce._oracle.sides import Sides
from onnxreduce._oracle.trials import Reader, Trials
from onnxreduce._search.scheduler import Scheduler

T = TypeVar("T")
R = TypeVar("R")
Effect = Literal["gone", "same", "other"]
OUTCOMES: dict[Effect, Outcome] = {"gone": "confirmed", "same": "ruled-out", "other": "untested"}


@dataclass(frozen=True)
class Setting:
    """Other settings for the target, with which the failure is gone."""

    description: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class Answer:
    """What came of one experiment."""

    experiment: Experiment
    verdict: Verdict | None = None
    """Set if the experiment points to a cause; its evidence then leads the diagnosis."""
    remedies: Sequence[Setting] = ()
    fusions: Sequence[tuple[str, ...]] = ()
    timing_cache: bytes | None = None
    """One with which every build fails, where others pass."""
    is_finished: bool = True
    is_decisive: bool = False
    """Its verdict stands whatever the others found, as they took the reference for right."""


@dataclass(frozen=True)
class Question:
    name: str
    text: str

    def answer(
        self,
        outcome: Outcome,
        evidence: str,
        verdict: Verdict | None = None,
        remedies: Sequence[Setting] = (),
        **data: Any,
    ) -> Answer:
        experiment = Experiment(
            name=self.name, question=self.text, outcome=outcome, evidence=evidence, data=data
        )
        return Answer(experiment, verdict, remedies)


@dataclass
class Lab:
    """A failing model, and the means to build it with changes. Builds go through the journal."""

    sides: Sides
    trials: Trials
    scheduler: Scheduler
    source: Source
    """The model under study: a repro, or the whole model."""
    original: Source
    """The user's model on the sample that fails; with --all, without the faults found so far."""
    evidence: Evidence
    """Its failure, with a verbose log."""
    failure: Failure
    is_minimal: bool
    samples: Sequence[Case]
    inputs_generated: bool
    tries: int
    """The builds that must all pass for a failure to count as gone."""
    repeats: int

    @property
    def case(self) -> Case:
        return self.source.case

    @property
    def target_name(self) -> str:
        return str(self.sides.target_details["runtime"])

    @property
    def is_mismatch(self) -> bool:
        return self.failure.output is not None

    @property
    def criterion(self) -> Criterion:
        """What the failing output of a mismatch is held to."""
        return self.evidence.criteria[self.failure.output or ""].within(self.failure.part)

    def observe(
        self, read: Reader | None, case: Case | None = None, attempt: int = 0, **settings: Any
    ) -> tuple[Effect, Any]:
        """One build's effect on the failure, and what `read` makes of its evidence."""
        if attempt and self.sides.times_tactics:
            settings["retime"] = True  # Or it would be the same engine again.
        trial = self.trials.experiment(case or self.case, settings, read)
        observation = self.scheduler.result(trial, attempt)
        sought = Sought(self.failure, bool(self.evidence.observation.reference_error))
        match = sought.match(observation)
        effect: Effect = "same" if match < Match.DIFFERENT else "other"
        return "gone" if match is Match.ABSENT else effect, observation.reading

    def effect(self, case: Case | None = None, **settings: Any) -> Effect:
        """What becomes of the failure with another model or other settings."""
        effects = (self.observe(None, case, n, **settings)[0] for n in range(self.tries))
        return next((each for each in effects if each != "gone"), "gone")

    def error_of(
        self,
        outputs: dict[str, Any],
        against: dict[str, Any] | None = None,
        name: str | None = None,
    ) -> float | None:
        """The relative L2 error of an output: by default the failing one, against the reference."""
        name = name or self.failure.output or ""
        expected = (self.evidence.expected if against is None else against).get(name)
        value = outputs.get(name)
        if not isinstance(expected, np.ndarray) or getattr(value, "shape", None) != expected.shape:
            return None
        return measure(expected, outputs[name], self.criterion).rel_l2

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return self.scheduler.each(function, items)


def fewest(items: Sequence[T], suffices: Callable[[list[T]], bool], limit: int = 8) -> list[T]:
    """A subset that suffices, given that all the items do. Minimal if it is within `limit`."""
    needed: list[T] = []
    rest = list(items)
    while rest and len(needed) < limit:
        # The shortest prefix that suffices ends in an item that is needed.
        low, high = (0 if needed else 1), len(rest)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if suffices(needed + rest[:middle]) else (middle + 1, high)
        if not high:
            return needed
        needed.append(rest[high - 1])
        rest = rest[: high - 1]
    return needed + rest
