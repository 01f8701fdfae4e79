"""What an experiment has to work with, and what it hands back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxreduce._core.failure import Failure
from onnxreduce._core.request import Tensors
from onnxreduce._core.results import Cause, Experiment, Outcome, Workaround
from onnxreduce._core.trial import Sought
from onnxreduce._graph.case import Case
from onnxreduce._graph.rounding import Precision
from onnxreduce._graph.source import Source
from onnxreduce._judge.criterion import Criterion, differences
from onnxreduce._judge.rounding import Suspect, probe
from onnxreduce._judge.verdict import Evidence, Job, Reader, Verdict
from onnxreduce._run.sides import Sides
from onnxreduce._session.session import Session


@dataclass(frozen=True)
class Setting:
    """Other settings for the target, with which the failure is gone."""

    description: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class Answer:
    """What came of one experiment."""

    question: "Question"
    experiment: Experiment
    cause: Cause | None = None
    """Set if the experiment points to one; its evidence then leads the diagnosis."""
    remedies: Sequence[Setting] = ()
    fusions: Sequence[tuple[str, ...]] = ()
    timing_cache: bytes | None = None
    """One with which every build fails, where others pass."""
    is_finished: bool = True
    is_decisive: bool = False
    """Its cause stands whatever the others found."""
    finding: str = ""
    """What the diagnosis says of it, if that is less than all of its evidence."""


@dataclass(frozen=True)
class Question:
    name: str
    text: str

    def answer(
        self,
        outcome: Outcome,
        evidence: str,
        cause: Cause | None = None,
        remedies: Sequence[Setting] = (),
        **data: Any,
    ) -> Answer:
        experiment = Experiment(self.name, self.text, outcome, evidence, data)
        return Answer(self, experiment, cause, remedies)

    def found(
        self, finding: str, steps: Sequence[str], cause: Cause, remedies: Sequence[Setting] = ()
    ) -> Answer:
        """A cause, and the steps that led to it, which only the table of experiments shows."""
        answer = self.answer("confirmed", " ".join([finding, *steps]), cause, remedies)
        return replace(answer, finding=finding)

    def tested(
        self,
        change: str,
        verdict: Verdict,
        cause: Cause | None = None,
        remedies: Sequence[Setting] = (),
        **data: Any,
    ) -> Answer:
        """Answer by one change, as in "Without INT8". The cause holds if the failure is gone."""
        evidence = f"{change} {verdict.why}."
        if verdict.passes:
            return self.answer("confirmed", evidence, cause, remedies, **data)
        answer = self.answer("ruled-out" if verdict.fails else "untested", evidence, **data)
        return replace(answer, is_finished=not verdict.seen.unresolved)


class OtherCause(Question):
    """It asks after a cause that is no bug. Until it has finished, the runtime is not blamed."""


@dataclass
class Lab:
    """A failing model, and the means to ask the judge about it with changes."""

    session: Session
    source: Source
    """The model under study: a repro, or the whole model."""
    original: Source
    """The user's model on the sample that fails; with --all, without the faults found so far."""
    evidence: Evidence
    """Its failure, with a verbose log."""
    failure: Failure
    is_minimal: bool
    is_flaky: bool

    @property
    def case(self) -> Case:
        return self.source.case

    @property
    def sides(self) -> Sides:
        return self.session.sides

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

    @property
    def sought(self) -> Sought:
        return Sought(self.failure, bool(self.evidence.observation.reference_error))

    @property
    def tries(self) -> int:
        return self.session.judge.tries(self.is_flaky)

    def job(self, case: Case | None = None, read: Reader | None = None, **settings: Any) -> Job:
        return Job(case or self.case, settings, is_experiment=True, read=read)

    def ask(self, case: Case | None = None, **settings: Any) -> Verdict:
        """Whether the failure is gone with another model or other settings."""
        return self.session.judge.ask([self.job(case, **settings)], self.tries, self.sought)

    def observe(
        self, read: Reader, case: Case | None = None, **settings: Any
    ) -> tuple[Verdict, Any]:
        """The same for one build, with what `read` makes of its evidence."""
        verdict = self.session.judge.ask([self.job(case, read, **settings)], 1, self.sought)
        return verdict, verdict.seen.reading

    def is_rounding(self, precision: Precision | None = None, pairs: int = 0) -> bool:
        """Whether rounding explains a mismatch: in another precision, or with more probes."""
        name, seen = self.failure.output or "", self.evidence
        suspect = Suspect(self.failure, seen.expected[name], seen.actual[name], self.criterion)
        probe(self.case, [suspect], self.sides, precision, pairs)
        return suspect.is_explained

    def error_of(
        self, outputs: Tensors, against: Tensors | None = None, name: str | None = None
    ) -> float | None:
        """The relative L2 error of an output: by default the failing one, against the reference."""
        name = name or self.failure.output or ""
        expected = self.evidence.expected if against is None else against
        criteria = {name: self.criterion} if name in expected else {}
        measured = differences(expected, outputs, criteria)
        return measured[name].rel_l2 if measured else None


Workarounds = Callable[[Lab, Sequence[Setting], Path | None], tuple[Workaround, ...]]
"""From the settings that helped: what makes the whole model pass. A folder gets any model."""
