"""How far the search has read the journal."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

from onnxreduce._core.trial import Observation, Trial
from onnxreduce._run.scheduler import Scheduler

T = TypeVar("T")
# Checks that run ahead may be wasted. They may have this share of the largest model's nodes, or as
# many as the checks before them had: the more candidates have passed, the more run at once.
_AHEAD_SHARE = 1 / 8
_LEAST_AHEAD_NODES = 24
_MOST_AHEAD_VALUES = 1 << 22


class JournalCursor:
    """Gives the n-th question about a trial the n-th answer in the journal, running it if need be.

    So a resumed search retraces its steps, and trials run ahead change nothing until their turn.
    """

    def __init__(self, scheduler: Scheduler, until: Future[None] | None = None) -> None:
        """Once `until` is done, questions raise `Overtaken`."""
        self.scheduler = scheduler
        self._until = until
        self._asked: Counter[str] = Counter()
        self.announce: Callable[[], None] = lambda: None

    @property
    def questions(self) -> int:
        return self._asked.total()

    @contextmanager
    def announcing(self, announce: Callable[[], None]) -> Iterator[None]:
        """Within this, `announce` is called whenever the journal has no answer and trials start."""
        before, self.announce = self.announce, announce
        try:
            yield
        finally:
            self.announce = before

    def observe_each(
        self, items: Iterable[tuple[T, Trial]], wanted: int = 1, *, likely_first: bool = False
    ) -> Iterator[tuple[T, Trial, Observation]]:
        """Each item with the first observation of its trial, in order.

        `wanted` is how many observations of each the caller is likely to ask for in all. With
        `likely_first`, it will probably stop at the first, so that one runs alone.
        """
        scheduler, remaining = self.scheduler, iter(items)
        wanted = wanted if scheduler.jobs > 1 else 1
        allowed = max(_LEAST_AHEAD_NODES, _AHEAD_SHARE * scheduler.most_nodes)
        allowed = 0 if likely_first else allowed
        for first in remaining:
            batch, missing, nodes = [first], {}, 0
            while True:
                trial = batch[-1][1]
                if scheduler.expected(trial) < wanted:
                    missing[trial.key] = trial
                    nodes += trial.size.nodes
                has_room = 0 < len(missing) < scheduler.jobs and (nodes < allowed or wanted > 1)
                # Even to prepare a candidate with that many values takes seconds.
                has_room &= not (likely_first and trial.size.values > _MOST_AHEAD_VALUES)
                if not has_room or not (item := next(remaining, None)):
                    break
                batch.append(item)
            allowed += nodes
            started = self._start(list(missing.values()))
            try:
                for subject, trial in batch:
                    observation = scheduler.result(trial, 0, self._until)
                    self._asked[trial.key] = self._asked[trial.key] or 1
                    yield subject, trial, observation
            except GeneratorExit:
                for future in started:
                    future.cancel()
                raise

    def run_ahead(self, trials: Iterable[Trial]) -> None:
        """Start those that have no answer yet, if they will be asked for and jobs allow it."""
        if self.scheduler.jobs > 1:
            self._start([*{e.key: e for e in trials if not self.scheduler.expected(e)}.values()])

    def observe(self, trial: Trial) -> Observation:
        """The trial's first observation."""
        ((_, _, observation),) = self.observe_each([(None, trial)])
        return observation

    def observe_again(self, trial: Trial, ahead: int = 1) -> Observation:
        """An observation not used before. Up to `ahead` of them are made at once."""
        attempt = self._asked[trial.key]
        if self.scheduler.expected(trial) <= attempt:
            self._start([trial] * min(ahead, self.scheduler.jobs))
        observation = self.scheduler.result(trial, attempt, self._until)
        self._asked[trial.key] += 1
        return observation

    def history(self, trial: Trial) -> list[Observation]:
        """The observations of the trial that have been used so far."""
        return [self.scheduler.result(trial, attempt) for attempt in range(self._asked[trial.key])]

    def _start(self, trials: list[Trial]) -> list[Future[None]]:
        if not trials:
            return []
        self.announce()
        return self.scheduler.start(trials)
