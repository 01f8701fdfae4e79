"""The state of one reduction: the best candidate so far, and how far checks can be trusted."""

import math
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Set
from dataclasses import dataclass, replace
from typing import Protocol

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.observation import Failure, Observation
from onnxreduce._core.trial import Trial
from onnxreduce._search.checker import Checker

# Once checks disagree with themselves, a sequential test weighs "fails at the model's rate"
# against "fails spuriously". These are its assumed rates and its bounds, as odds.
_ASSUMED_RATE = 0.7
_SPURIOUS_RATE = 0.1
_ACCEPT_ODDS = 1e3
# The best was picked for its luck, from among many, so it has to clear a far higher bar.
_CONFIRM_ODDS = 1e7
_RAREST_RATE = 0.2


class Space(Protocol):
    def rebase(self, candidate: Candidate) -> Candidate:
        """The same model as a source of its own, so that later cuts use its current values."""

    def rewrites(
        self, candidate: Candidate, kind: str
    ) -> Iterator[tuple[Hashable, Callable[[], Candidate | None]]]:
        """Labelled ways to make a simpler candidate; see `_graph.rewrites`."""

    def control(self, candidate: Candidate, kind: str, label: Hashable) -> Candidate | None:
        """A model that has to fail too, if that rewrite is to count."""

    def readers_in_bodies(self, candidate: Candidate) -> Counter[tuple[str, str]]:
        """By body and name, how often each tensor inside an If, Loop or Scan is read."""

    def with_extra_readers(self, candidate: Candidate, names: Set[str]) -> Candidate | None:
        """The same values, with one more reader for each of these tensors, wherever it is."""


@dataclass(frozen=True)
class Step:
    """A candidate that became the best."""

    candidate: Candidate
    failure: Failure
    phase: str
    nodes: int
    checks: int


class Search:
    def __init__(
        self, checker: Checker, space: Space, start: Candidate, first: Observation, repeats: int
    ) -> None:
        """`first` is the failure of `start` to hold on to. `repeats` of 1 trusts every check."""
        self.checker = checker
        self.space = space
        self.first = first
        self.repeats = repeats
        self.phase = "first check"
        trial = self._trial(start)
        self.steps = [self._step(start, first.failures[0], trial)]
        self.flaky = not all(each.repeat_of(first) for each in checker.history(trial))
        self.patient = False
        """While set, a candidate that passes is tried again."""
        self.others: dict[str, tuple[Failure, Candidate]] = {}
        """The smallest candidate seen for each other signature."""
        self.neighbour: Candidate | None = None
        """A candidate near the best one that passes."""
        self.amend: Callable[[Candidate], Candidate | None] | None = None
        """While set, every candidate goes through this before it is checked."""
        self.veto: Callable[[Candidate], bool] | None = None
        """While set, a rewrite that it objects to is refused, even if the failure survives."""
        self._rate = _ASSUMED_RATE
        self._neighbour_of: Step | None = None

    @property
    def best(self) -> Candidate:
        return self.steps[-1].candidate

    @property
    def failure(self) -> Failure:
        return self.steps[-1].failure

    def adopt_first(self, candidates: Iterable[Candidate | None]) -> int | None:
        """Make the first candidate that fails the same way the best, and return its position."""
        ahead = 2 if self.patient and self.repeats > 1 else 1
        amended = map(self._amended, candidates)
        for position, candidate, trial, observation in self.checker.observe_each(amended, ahead):
            if failure := self._judge(trial):
                self.steps.append(self._step(candidate, failure, trial))
                return position
            self._set_aside(candidate, observation)
        return None

    def fails(self, candidate: Candidate) -> bool:
        """Whether the candidate shows the failure. It does not become the best."""
        return any(self._judge(each[2]) for each in self.checker.observe_each([candidate]))

    def spares(self, candidate: Candidate, outputs: Container[str]) -> bool:
        """Whether the check shows the candidate to be free of the failure, at these outputs."""
        for _, _, trial, seen in self.checker.observe_each([candidate]):
            failure = self._judge(trial)
            if failure is None:
                return not (seen.unresolved or seen.reference_error) and all(
                    each.output for each in seen.failures
                )
            return failure.output is not None and not any(
                each.output in outputs and each.repeats(self.first.failures[0])
                for observation in self.checker.history(trial)
                for each in observation.failures
            )
        return False

    def rebase(self) -> None:
        if (candidate := self.space.rebase(self.best)) != self.best:
            self.assume(candidate)

    def assume(self, candidate: Candidate) -> None:
        """Make a candidate the best with no check, as the same model in another guise."""
        self.steps.append(replace(self.steps[-1], candidate=candidate))

    def confirm(self, again: int) -> bool:
        """Check the best `again` more times. If it does not hold up, go back to one that does."""
        if self.repeats == 1:
            return True
        trial = self._trial(self.best)
        while (missing := again + 1 - len(self.checker.history(trial))) > 0:
            self.checker.observe_again(trial, ahead=missing)
        self.flaky |= not all(each.repeat_of(self.first) for each in self.checker.history(trial))
        if not self.flaky or self._is_real(trial, _CONFIRM_ODDS):
            return True
        self.roll_back()
        return False

    def roll_back(self) -> None:
        """Drop the best step, and those before it that do not fail when checked again."""
        self.flaky = True
        while len(self.steps) > 1:
            self.steps.pop()
            if self._is_real(self._trial(self.best)):
                return
        # Not even the whole model fails as often as assumed: go by the rate that it shows.
        trial = self._trial(self.best)
        while len(self.checker.history(trial)) < 5 * self.repeats:
            self.checker.observe_again(trial)
        failed, total = self.tally(self.best)
        self._rate = max(_RAREST_RATE, min(self._rate, failed / total))

    def tally(self, candidate: Candidate) -> tuple[int, int]:
        """How many of the candidate's checks showed the failure, and how many there were."""
        history = self.checker.history(self._trial(candidate))
        return sum(bool(each.repeat_of(self.first)) for each in history), len(history)

    def _amended(self, candidate: Candidate | None) -> Candidate | None:
        if candidate is None or self.amend is None:
            return candidate
        candidate, best = self.amend(candidate), self.best
        if candidate is None:
            return None
        is_best = replace(candidate, outputs=best.outputs) == best
        return None if is_best and set(candidate.outputs) >= set(best.outputs) else candidate

    def _judge(self, trial: Trial) -> Failure | None:
        def latest() -> Failure | None:
            seen = (each.repeat_of(self.first) for each in reversed(self.checker.history(trial)))
            return next(filter(None, seen), None)

        tries = 1
        if self.patient and self.repeats > 1:
            # With the default effort, enough tries that a failure is missed 1 time in 400.
            tries = math.ceil(-1.5 * self.repeats / math.log(1 - self._rate)) if self.flaky else 2
        while not latest() and len(self.checker.history(trial)) < tries:
            self.flaky |= bool(self.checker.observe_again(trial).repeat_of(self.first))
        return latest() if latest() and (not self.flaky or self._is_real(trial)) else None

    def _is_real(self, trial: Trial, accept_odds: float = _ACCEPT_ODDS) -> bool:
        rate, spurious = self._rate, min(_SPURIOUS_RATE, self._rate / 6)
        reject_odds = 1 / (_ACCEPT_ODDS if self.patient else 10)
        while True:
            history = self.checker.history(trial)
            failed = sum(bool(each.repeat_of(self.first)) for each in history)
            odds = (rate / spurious) ** failed
            odds *= ((1 - rate) / (1 - spurious)) ** (len(history) - failed)
            if odds >= accept_odds or odds <= reject_odds or len(history) >= 25 * self.repeats:
                return bool(odds >= accept_odds)
            self.checker.observe_again(trial)

    def _set_aside(self, candidate: Candidate, observation: Observation) -> None:
        if observation.passed:
            closer = self.neighbour is None or len(candidate.nodes) > len(self.neighbour.nodes)
            if closer or self._neighbour_of is not self.steps[-1]:
                self.neighbour, self._neighbour_of = candidate, self.steps[-1]
        if observation.reference_error:
            return
        for failure in observation.failures:
            known = self.others.get(failure.signature)
            is_new = not failure.rounding and failure.signature != self.failure.signature
            if is_new and (known is None or len(candidate.nodes) < len(known[1].nodes)):
                self.others[failure.signature] = failure, candidate

    def _step(self, candidate: Candidate, failure: Failure, trial: Trial) -> Step:
        return Step(candidate, failure, self.phase, trial.nodes, self.checker.questions)

    def _trial(self, candidate: Candidate) -> Trial:
        trial = self.checker.oracle.prepare(candidate)
        assert trial is not None
        return trial
