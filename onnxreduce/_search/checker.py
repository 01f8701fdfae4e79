"""A search's questions, answered from the journal where it can and by new checks where not."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Protocol

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.observation import Observation
from onnxreduce._core.trial import Trial
from onnxreduce._search.runner import Runner


class Oracle(Protocol):
    def prepare(self, candidate: Candidate) -> Trial | None:
        """None if the candidate cannot be built."""


class Checker:
    """The n-th question about a candidate always gets the n-th answer in the journal.

    So a resumed search retraces its steps, and checks made ahead change nothing until their turn.
    """

    def __init__(self, oracle: Oracle, runner: Runner, until: Future[None] | None = None) -> None:
        """Once `until` is done, questions raise `Overtaken`."""
        self.oracle = oracle
        self.runner = runner
        self.journal = runner.journal
        self.budget = runner.budget
        self.before_running: Callable[[], None] = lambda: None
        self._until = until
        self._asked: Counter[str] = Counter()

    @property
    def questions(self) -> int:
        return self._asked.total()

    def observe_each(
        self, candidates: Iterable[Candidate | None], wanted: int = 1
    ) -> Iterator[tuple[int, Candidate, Trial, Observation]]:
        """The first observation of each candidate, with its position, in order.

        `wanted` is how many of each the caller is likely to ask for in all.
        """
        jobs = self.runner.jobs
        wanted = wanted if jobs > 1 else 1
        prepared = (
            (position, candidate, trial)
            for position, candidate in enumerate(candidates)
            if candidate is not None and (trial := self.oracle.prepare(candidate))
        )
        for first in prepared:
            batch, missing = [first], {}
            while True:
                trial = batch[-1][2]
                if self.runner.expected(trial) < wanted:
                    missing[trial.key] = trial
                if not 0 < len(missing) < jobs or (following := next(prepared, None)) is None:
                    break
                batch.append(following)
            started = self._start(list(missing.values()))
            try:
                for entry in batch:
                    observation = self.runner.result(entry[2], 0, self._until)
                    self._asked[entry[2].key] = self._asked[entry[2].key] or 1
                    yield *entry, observation
            except GeneratorExit:
                for future in started:
                    future.cancel()
                raise

    def observe_again(self, trial: Trial, ahead: int = 1) -> Observation:
        """An observation not used before. Up to `ahead` of them are made at once."""
        attempt = self._asked[trial.key]
        if self.runner.expected(trial) <= attempt:
            self._start([trial] * min(ahead, self.runner.jobs))
        observation = self.runner.result(trial, attempt, self._until)
        self._asked[trial.key] += 1
        return observation

    def history(self, trial: Trial) -> list[Observation]:
        """The observations of the trial that this search has used so far."""
        return [self.runner.result(trial, attempt) for attempt in range(self._asked[trial.key])]

    def _start(self, trials: list[Trial]) -> list[Future[None]]:
        if not trials:
            return []
        self.before_running()
        return self.runner.start(trials)
