"""When trials run."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

from onnxreduce._core.budget import Budget
from onnxreduce._core.trial import Observation, Trial
from onnxreduce._run.journal import Journal

T = TypeVar("T")
R = TypeVar("R")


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
        self._started: dict[str, list[Future[None]]] = {}

    def __enter__(self) -> "Scheduler":
        return self

    def __exit__(self, *_: object) -> None:
        self.abandon()

    def expected(self, trial: Trial) -> int:
        """How many observations of the trial are in the journal, or on their way."""
        under_way = len(self._unfinished(trial))
        return self.journal.count(trial.key) + under_way

    def start(self, trials: Sequence[Trial]) -> list[Future[None]]:
        self.budget.enforce()
        tasks: list[tuple[Trial, Future[None]]] = [(trial, Future()) for trial in trials]
        for trial, future in tasks:
            self._started.setdefault(trial.key, []).append(future)
            self.most_nodes = max(self.most_nodes, trial.size.nodes)
        if self.jobs == 1:
            for task in tasks:
                self._run(*task)
        else:
            from joblib import Parallel, delayed

            # Threads suffice: each only waits for a worker process.
            parallel = Parallel(len(tasks), backend="threading")
            calls = [delayed(self._run)(*task) for task in tasks]
            threading.Thread(target=parallel, args=(calls,), daemon=True).start()
        return [future for _, future in tasks]

    def result(self, trial: Trial, attempt: int, unless: Future[None] | None = None) -> Observation:
        """Wait for the observation. Raises `Overtaken` as soon as `unless` is done."""
        while True:
            if unless is not None and unless.done():
                raise Overtaken
            under_way = self._unfinished(trial)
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
        futures = [future for started in self._started.values() for future in started]
        with self.budget.withdrawn():
            wait([future for future in futures if not future.cancel()])
        self._started.clear()

    def _unfinished(self, trial: Trial) -> list[Future[None]]:
        return [future for future in self._started.get(trial.key, ()) if not future.done()]

    def _run(self, trial: Trial, future: Future[None]) -> None:
        with self._slots:
            if not future.set_running_or_notify_cancel():
                return
            try:
                self.journal.add(trial, trial.run())
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(None)
