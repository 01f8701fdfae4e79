"""What one job of a batch leaves to the next in the same process: workers and timings."""

from collections.abc import Iterable
from pathlib import Path

from onnxreduce._core.request import Run
from onnxreduce._core.side import TARGETS, Side
from onnxreduce._run.worker import Worker

_MOST_GROWTH_BYTES = 2 << 30
# All of it goes to the worker and back with every build.
_MOST_TIMING_BYTES = 64 << 20


class Stock:
    """Warm workers between two jobs. Starting one costs more than a small model's check."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        """For the workers' logs, which have to outlast a job's own scratch folder."""
        self.timings: dict[str, bytes] = {}
        """Timing caches, by the settings and the number of the repeat."""
        self.shares_timings = True
        self._idle: dict[object, list[Worker]] = {}

    @staticmethod
    def can_keep(side: Side) -> bool:
        """A user's plugin may hold any state, and another Python's link ends with its job."""
        return side.runtime in TARGETS and not (side.python or side.settings.plugins)

    def take(self, side: Side) -> Worker | None:
        if not (idle := self._idle.get(side.pool)):
            return None
        idle[-1].test_with(side)
        return idle.pop()

    def refill(self, idle: Iterable[tuple[object, Worker]]) -> None:
        """Keep these workers, each with its pool. Those that the job left here are not needed."""
        self.close()
        for pool, worker in idle:
            if worker.has_answered and worker.forget() and worker.growth < _MOST_GROWTH_BYTES:
                worker.is_inherited = True
                self._idle.setdefault(pool, []).append(worker)
            else:
                worker.close()

    def note_timings(self, key: str, run: Run) -> None:
        """Wrong tactics stay too. With only right ones kept, later models would pass by them."""
        if "timings" in run.details:
            self.timings[key] = run.details["timings"]
        elif run.problem in ("crash", "hang"):
            self.shares_timings = False  # It took its tactics along.
        if sum(map(len, self.timings.values())) > _MOST_TIMING_BYTES:
            self.timings.clear()

    def close(self) -> None:
        while self._idle:
            for worker in self._idle.popitem()[1]:
                worker.close()
