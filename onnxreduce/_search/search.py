"""The state of one reduction."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.failure import BUILD_STAGES, Failure, Match
from onnxreduce._core.repro_pattern import Pattern
from onnxreduce._core.trial import Observation, Sought, Trial
from onnxreduce._run.cursor import JournalCursor
from onnxreduce._search.flakiness import Flakiness
from onnxreduce._search.space import Space

Milestone = Literal["likely nodes", "nodes", "repro"]
"""What a search has found. Each may yet change, but what follows the search can start on it."""


class Proposal(NamedTuple):
    """A candidate for the best. For `controls`, see `Rewrite`."""

    candidate: Candidate | None
    controls: Callable[[], Sequence[Candidate | None]] = tuple


class Guard:
    """A rule against false repros. Override the hooks that it needs; none may change a step."""

    def amend(self, search: Search, candidate: Candidate) -> Candidate | None:
        """Before a check: what to check in the candidate's place, or None to skip it."""
        return candidate

    def vetoes(self, search: Search, proposal: Proposal) -> bool:
        """After a check that showed the failure: whether to refuse the step all the same."""
        return False


class ControlGuard(Guard):
    """Refuses a rewrite unless its control fails too: it may fail by how it was rewritten."""

    def vetoes(self, search: Search, proposal: Proposal) -> bool:
        # An error's message already says that it is the same one.
        enough = (Match.SAME, Match.UNKNOWN) if search.failure.kind == "error" else (Match.SAME,)
        controls = proposal.controls()
        search.run_ahead(filter(None, controls))
        matches = (search.match(c, c.outputs) if c else Match.UNKNOWN for c in controls)
        return any(each not in enough for each in matches)


GUARDS: list[Guard] = [ControlGuard()]
"""Those that every search starts with."""


@dataclass(frozen=True)
class Step:
    """A candidate that became the best."""

    candidate: Candidate
    trial: Trial
    failure: Failure
    sought: Sought
    phase: str
    checks: int

    @property
    def nodes(self) -> int:
        return self.trial.size.nodes


class Search:
    """Owns the steps from the whole model to the best candidate. Only its methods change them.

    The last step always shows the failure and has got past every guard's veto, so a search can be
    stopped at any moment. To try something that may turn out wrong, use `fork`.
    """

    def __init__(
        self,
        cursor: JournalCursor,
        space: Space,
        start: Candidate,
        first: Observation,
        repeats: int,
        patterns: Sequence[Pattern] = (),
    ) -> None:
        """Hunt the leading failure of `first`, which `cursor` has seen in `start`."""
        trial, sought = space.trial(start), Sought.leading(first)
        assert trial is not None
        self.space = space
        self.patterns = patterns
        """Those of known repros, which say where to look first."""
        self.fused = [tuple(each) for each in first.fused]
        alike = (each for each in first.failures if sought.grade(each) is Match.SAME)
        self.wrong_outputs = {each.output for each in alike if each.output is not None}
        """Those in which the whole model shows the failure."""
        self.on_milestone: Callable[[Search, Milestone], None] = lambda search, milestone: None
        # Forks share these, so that what one learns, all know.
        self._cursor = cursor
        self._flakiness = Flakiness(cursor, repeats)
        self._flakiness.expect_failure(trial, sought)
        self._others: dict[str, tuple[Failure, Candidate]] = {}
        # A fork has its own of these.
        self._phase = "first check"
        self._steps = [Step(start, trial, sought.failure, sought, self._phase, cursor.questions)]
        self._guards = list(GUARDS)
        self._patient = False
        self._stop_after = ""
        self._neighbour: tuple[Candidate, Step] | None = None
        self._fork: Search | None = None

    @property
    def steps(self) -> Sequence[Step]:
        return self._steps

    @property
    def best(self) -> Candidate:
        return self._steps[-1].candidate

    @property
    def failure(self) -> Failure:
        return self._steps[-1].failure

    @property
    def sought(self) -> Sought:
        return self._steps[-1].sought

    @property
    def flaky(self) -> bool:
        return self._flakiness.detected

    @property
    def tries(self) -> int:
        """How many runs of a model must all miss the failure for it to count as gone."""
        return 2 * self._flakiness.repeats if self.flaky else 1

    @property
    def others(self) -> list[tuple[Failure, Candidate]]:
        """The other failures that were met, each with the smallest candidate that showed it."""
        return list(self._others.values())

    @property
    def neighbour(self) -> Candidate | None:
        """A candidate near the best one that passes."""
        return self._neighbour[0] if self._neighbour else None

    @property
    def activity(self) -> tuple[str, int]:
        """The phase, and the nodes that are left, of the innermost fork."""
        return self._fork.activity if self._fork else (self._phase, self._steps[-1].nodes)

    def enter(self, phase: str) -> None:
        self._phase = phase

    def stop_builds_early(self) -> None:
        """From now on, take candidates no further than the stage in which the failure comes."""
        stage, first = self.failure.stage, self._steps[0]
        self._stop_after = stage if stage in BUILD_STAGES else ""
        # Most of a build is timing tactics, and many errors come before that.
        can_be_early = stage == "build" and self.failure.kind != "hang"
        trial = first.trial.stopping_after("optimize") if can_be_early else None
        if trial and first.sought.find(self._cursor.observe(trial)):
            self._stop_after = "optimize"

    @property
    def stop_after(self) -> str:
        return self._stop_after

    def trial(self, candidate: Candidate, *, is_final: bool = False) -> Trial | None:
        """The check for a candidate. Final ones are whole, for a neighbour that is known to pass.

        But where builds stop before tactics are timed, a whole one could outlast the search.
        """
        trial = self.space.trial(candidate)
        if trial is None or not self._stop_after or (is_final and self._stop_after != "optimize"):
            return trial
        return trial.stopping_after(self._stop_after) or trial

    def adopt_first(
        self, proposals: Iterable[Candidate | Proposal | None], *, likely_first: bool = False
    ) -> int | None:
        """Make the first candidate that fails the same way the best, and return its position.

        `likely_first` says that checks of later ones, if made at the same time, would be wasted.
        """
        cursor = self._cursor
        wanted = 2 if self._patient and self._flakiness.repeats > 1 else 1
        checked = cursor.observe_each(self._prepared(proposals), wanted, likely_first=likely_first)
        for (position, candidate, proposal), trial, observation in checked:
            if (failure := self._failure_in(trial)) is None:
                self._learn_from(candidate, observation)
                continue
            step = Step(candidate, trial, failure, self.sought, self._phase, cursor.questions)
            if not any(guard.vetoes(self, proposal) for guard in self._guards):
                self._steps.append(step)
                return position
        return None

    def run_ahead(self, candidates: Iterable[Candidate]) -> None:
        """For guards: start the checks that `match` is about to ask for, side by side."""
        self._cursor.run_ahead(filter(None, map(self.trial, candidates)))

    def match(self, candidate: Candidate, outputs: Container[str] | None = None) -> Match:
        """For guards: check a candidate without adopting it, repeating the check if need be."""
        if (trial := self.trial(candidate)) is None:
            return Match.UNKNOWN
        cursor = self._cursor
        first = self.sought.match(cursor.observe(trial), outputs)
        if self._failure_in(trial) is None:
            return Match.ABSENT if first is Match.SAME else first
        return min(self.sought.match(each, outputs) for each in cursor.history(trial))

    def failure_of(self, candidate: Candidate) -> Failure | None:
        """For guards: what the checks of a candidate so far have shown of the sought failure."""
        history = self._cursor.history(trial) if (trial := self.trial(candidate)) else []
        return next(filter(None, map(self.sought.find, history)), None)

    def spares(self, candidate: Candidate, outputs: Container[str]) -> bool:
        """For guards: whether a check shows that these outputs do not have the failure."""
        return self.match(candidate, outputs) not in (Match.SAME, Match.UNKNOWN)

    def experiment(self, trial: Trial, is_enough: Callable[[Observation], bool]) -> Observation:
        """Run a trial that is no candidate, until it shows enough or has had its `tries`."""
        self._cursor.announce()
        for attempt in range(self.tries):
            seen = self._cursor.scheduler.result(replace(trial, is_experiment=True), attempt)
            if is_enough(seen):
                break
        return seen

    def got_no_answer(self, candidate: Candidate) -> bool:
        """Whether the candidate cannot be built, or each of its checks so far said nothing."""
        if (trial := self.trial(candidate, is_final=True)) is None:
            return True
        history = self._cursor.history(trial)
        return bool(history) and not any(map(self.sought.is_answered_by, history))

    def tally(self) -> tuple[int, int]:
        """How many of the best's checks showed the failure, and how many there were."""
        return self._flakiness.tally(self._steps[-1].trial, self.sought)

    def rebase(self) -> None:
        """Let later cuts take their values from the best itself, not from what it was cut from."""
        if (candidate := self.space.rebase(self.best)) != self.best:
            self._steps[-1] = replace(self._steps[-1], candidate=candidate)

    def rewind(self, steps: int) -> None:
        """Keep only this many steps. The first, which is the whole model, always stays."""
        assert 0 < steps <= len(self._steps)
        del self._steps[steps:]

    @contextmanager
    def fork(self, sought: Sought | None = None) -> Iterator[Search]:
        """A search that goes on from here, and whose steps are lost unless they are taken over."""
        fork = copy.copy(self)
        fork._steps = [*self._steps[:-1], replace(self._steps[-1], sought=sought or self.sought)]
        fork._guards, self._fork = self._guards[:], fork
        try:
            yield fork
        finally:
            self._fork = None

    def rehearse(self, work: Callable[[Search], object]) -> None:
        """Have `work` make its experiments in the background, on the search as it stands now."""
        frozen = copy.copy(self)
        frozen._steps, frozen._cursor = self._steps[:], JournalCursor(self._cursor.scheduler)
        self._cursor.scheduler.rehearse(partial(work, frozen))

    def take_over(self, fork: Search) -> None:
        assert fork is self._fork
        # The steps that both have keep what this search sought in them.
        own = {id(step.trial): step for step in self._steps}
        self._steps = [own.get(id(step.trial), step) for step in fork._steps]
        self._neighbour = fork._neighbour

    @contextmanager
    def guarded(self, guard: Guard) -> Iterator[None]:
        """Add a guard to the list for the length of a `with` block."""
        self._guards.append(guard)
        try:
            yield
        finally:
            self._guards.remove(guard)

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """Within this, a candidate that passes is checked again, in case that was by chance."""
        before, self._patient = self._patient, True
        try:
            yield
        finally:
            self._patient = before

    def confirm(self, *, fully: bool) -> bool:
        """Check the best again, once or `repeats` times. If it was a fluke, go back."""
        self.enter("confirm")
        flakiness, steps, patient = self._flakiness, self._steps, self._patient
        again = flakiness.repeats if fully else 1
        if flakiness.holds_up(steps[-1].trial, self.sought, again, patient=patient):
            return True
        while len(steps) > 1:
            steps.pop()
            if flakiness.is_real(steps[-1].trial, self.sought, patient=patient):
                return False
        # Not even the whole model fails as often as was assumed.
        flakiness.take_rate_from(steps[0].trial, self.sought)
        return False

    def set_aside(self, reason: str) -> None:
        """Keep the best among the other failures, in place of any kept for the same reason."""
        self._others[reason] = self.failure, self.best

    def _prepared(
        self, proposals: Iterable[Candidate | Proposal | None]
    ) -> Iterator[tuple[tuple[int, Candidate, Proposal], Trial]]:
        limit, visited = self._steps[-1].trial.size, {step.trial.key for step in self._steps}
        for position, each in enumerate(proposals):
            proposal = each if isinstance(each, Proposal) else Proposal(each)
            candidate = proposal.candidate
            for guard in self._guards:
                candidate = candidate and guard.amend(self, candidate)
            if (
                candidate is None
                or (trial := self.trial(candidate, is_final=self._patient)) is None
            ):
                continue
            # A guard may add outputs to a candidate, but a pass may never propose a larger one.
            assert trial.size <= limit or candidate != proposal.candidate, f"{self._phase} grew it"
            if trial.size <= limit and trial.key not in visited:
                yield (position, candidate, proposal._replace(candidate=candidate)), trial

    def _failure_in(self, trial: Trial) -> Failure | None:
        return self._flakiness.failure_in(trial, self.sought, patient=self._patient)

    def _learn_from(self, candidate: Candidate, observation: Observation) -> None:
        """Remember a candidate that is the nearest to pass, or that shows another failure."""
        if observation.passed:
            known, step = self._neighbour or (candidate, None)
            if step is not self._steps[-1] or len(candidate.nodes) > len(known.nodes):
                self._neighbour = candidate, self._steps[-1]
        for failure in () if observation.reference_error else observation.failures:
            _, smallest = self._others.get(failure.signature, (None, None))
            is_new = not failure.rounding and self.sought.grade(failure) >= Match.DIFFERENT
            if is_new and (smallest is None or len(candidate.nodes) < len(smallest.nodes)):
                self._others[failure.signature] = failure, candidate
