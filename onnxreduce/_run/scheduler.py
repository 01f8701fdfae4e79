"""When trials run."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

from onnxreduce._core.budget import Budget
from onnxreduce._core.trial import Observation, Trial
from onnxreduce._run.journal import Journal

T = TypeVar("T")
R = TypeVar("R")
_NO_TRIAL = ""


class Overtaken(Exception):
    """The whole model's first check has finished, so the scout's guess is no longer needed."""


class Scheduler:
    """Runs trials, up to `jobs` at once, and puts what they see into the journal.

    A trial that was started ahead and is no longer awaited goes on in the background.
    """

    def __init__(self, journal: Journal, budget: Budget, jobs: int = 1) -> None:
        self.journal = journal
        self.budget = budget
        self.jobs = jobs
        self.most_nodes = 0
        """Of any trial that it was given."""
        self._slots = threading.Semaphore(jobs)
        self._started: dict[str, list[Future[Any]]] = {}

    def __enter__(self) -> "Scheduler":
        return self

    def __exit__(self, *_: object) -> None:
        self.abandon()

    def expected(self, trial: Trial) -> int:
        """How many observations of the trial are in the journal, or on their way."""
        under_way = len(self._unfinished(trial.key))
        return self.journal.count(trial.key) + under_way

    def start(self, trials: Sequence[Trial]) -> list[Future[None]]:
        self.budget.enforce()
        for trial in trials:
            self.most_nodes = max(self.most_nodes, trial.size.nodes)
        return [self._submit(e.key, partial(self._observe, e), self._slots) for e in trials]

    def ahead(self, work: Callable[[], R]) -> Callable[[], R]:
        """Start work that may be needed, in a job's place. The function returned gives its result.

        If no job has come free by then, that function does the work itself.
        """
        if self.jobs == 1:
            return cache(work)
        future = self._submit(_NO_TRIAL, work, self._slots)
        return cache(lambda: work() if future.cancel() else future.result())

    def rehearse(self, work: Callable[[], object]) -> None:
        """Do in the background what will be asked for later, to have its trials in the journal.

        Its result is dropped, and so is any error, which the real thing will meet again.
        """
        if self.jobs > 1:
            self._submit(_NO_TRIAL, work, nullcontext())

    def result(self, trial: Trial, attempt: int, unless: Future[None] | None = None) -> Observation:
        """Wait for the observation. Raises `Overtaken` as soon as `unless` is done."""
        while True:
            if unless is not None and unless.done():
                raise Overtaken
            under_way = self._unfinished(trial.key)
            if observation := self.journal.get(trial.key, attempt):
                return observation
            for future in self._started.get(trial.key, ()):
                if future.done() and not future.cancelled():
                    future.result()
            under_way = under_way or self.start([trial])
            # With a time-out, since an endless wait cannot be interrupted on Windows.
            wait([*under_way, *filter(None, [unless])], 0.5, FIRST_COMPLETED)

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """For work that waits for trials: up to `jobs` of the calls are made at once."""
        if self.jobs == 1:
            return [function(item) for item in items]
        from joblib import Parallel, delayed

        return list(Parallel(self.jobs, backend="threading")(map(delayed(function), items)))

    def abandon(self) -> None:
        """End every check that is under way."""
        with self.budget.withdrawn():
            # Work that waits for trials may start one more before it sees that.
            while futures := [e for key in list(self._started) for e in self._unfinished(key)]:
                wait([future for future in futures if not future.cancel()])
        self._started.clear()

    def _unfinished(self, key: str) -> list[Future[Any]]:
        return [future for future in tuple(self._started.get(key, ())) if not future.done()]

    def _observe(self, trial: Trial) -> None:
        self.journal.add(trial, trial.run())

    def _submit(
        self, key: str, work: Callable[[], R], slot: AbstractContextManager[Any]
    ) -> Future[R]:
        future: Future[R] = Future()
        started = self._started.setdefault(key, [])
        started.append(future)
        if key == _NO_TRIAL:  # Its result may be large, and whoever needs it holds the future.
            future.add_done_callback(started.remove)

        def run() -> None:
            with slot:
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(work())
                    except BaseException as error:
                        future.set_exception(error)

        if self.jobs == 1:
            run()
        else:
            # Threads suffice: each only waits for a worker process.
            threading.Thread(target=run, daemon=True).start()
        return future
