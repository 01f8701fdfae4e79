"""What an experiment has to work with, and what it hands back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import numpy as np

from onnxreduce._core.observation import Failure, Observation
from onnxreduce._core.results import Experiment, Outcome, Verdict
from onnxreduce._graph.case import Case
from onnxreduce._graph.source import Source
from onnxreduce._oracle.bench import Bench
from onnxreduce._oracle.compare import measure
from onnxreduce._oracle.differential import Differential, Evidence

T = TypeVar("T")
R = TypeVar("R")
Effect = Literal["gone", "same", "other"]
OUTCOMES: dict[Effect, Outcome] = {"gone": "confirmed", "same": "ruled-out", "other": "untested"}


@dataclass(frozen=True)
class Remedy:
    """A change to try on the original model. Names in `description` are quoted with `!r`."""

    description: str
    settings: dict[str, Any] = field(default_factory=dict)
    rewrite: Callable[[Source], Case | None] | None = None


@dataclass(frozen=True)
class Answer:
    experiment: Experiment
    verdict: Verdict | None = None
    """Set if the experiment points to a cause; its evidence then leads the diagnosis."""
    remedies: Sequence[Remedy] = ()
    fusions: Sequence[tuple[str, ...]] = ()
    timing_cache: bytes | None = None


@dataclass(frozen=True)
class Question:
    name: str
    text: str

    def answer(
        self,
        outcome: Outcome,
        evidence: str,
        verdict: Verdict | None = None,
        remedies: Sequence[Remedy] = (),
        **data: Any,
    ) -> Answer:
        experiment = Experiment(
            name=self.name, question=self.text, outcome=outcome, evidence=evidence, data=data
        )
        return Answer(experiment, verdict, remedies)


@dataclass
class Lab:
    bench: Bench
    examiner: Differential
    source: Source
    """The model under study: a repro, or the whole model."""
    evidence: Evidence
    """Its failure, with a verbose log."""
    failure: Failure
    is_minimal: bool
    inputs_generated: bool
    tries: int
    """The builds that must all pass for a failure to count as gone."""
    repeats: int
    jobs: int

    @property
    def case(self) -> Case:
        return self.source.case

    @property
    def target_name(self) -> str:
        return str(self.bench.target_details["runtime"])

    @property
    def is_mismatch(self) -> bool:
        return self.failure.output is not None

    def examine(self, case: Case | None = None, **settings: Any) -> Evidence:
        return self.examiner.examine(
            case or self.case, settings=replace(self.bench.target, **settings)
        )

    def effect(self, case: Case | None = None, **settings: Any) -> Effect:
        """What becomes of the failure with another model or other settings."""
        for _ in range(self.tries):
            if (effect := self.classify(self.examine(case, **settings).observation)) != "gone":
                break
        return effect

    def classify(self, observation: Observation) -> Effect:
        if observation.passed:
            return "gone"
        same = (each.signature == self.failure.signature for each in observation.failures)
        return "same" if any(same) else "other"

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
        return measure(expected, outputs[name], self.examiner.criterion(self.case, name))[0].rel_l2

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        if self.jobs == 1:
            return [function(item) for item in items]
        from joblib import Parallel, delayed

        return list(Parallel(self.jobs, backend="threading")(map(delayed(function), items)))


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


def quoted(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more
