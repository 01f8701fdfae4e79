"""When a run has to stop."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from onnxreduce._core.errors import Stopped


class Budget:
    """The time limit and the stop signal, which every wait for a worker checks."""

    def __init__(
        self,
        seconds: float | None = None,
        stop: threading.Event | None = None,
        pause: threading.Event | None = None,
    ) -> None:
        """Setting `pause` ends the run too, but lets the checks that are under way finish."""
        self._started = time.monotonic()
        self._seconds = seconds
        self._stop, self._pause = stop, pause
        self._withdrawn = False
        self._in_overtime = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def spent(self) -> str:
        """Why the run must stop, or an empty string while it may go on."""
        is_paused = self._pause is not None and self._pause.is_set() and not self._in_overtime
        return self._spent_at_once or ("out of time" if is_paused else "")

    @property
    def _spent_at_once(self) -> str:
        if not self._in_overtime:
            if self._stop is not None and self._stop.is_set():
                return "interrupted"
            if self._seconds is not None and self.elapsed >= self._seconds:
                return "out of time"
        return "no longer needed" if self._withdrawn else ""

    @contextmanager
    def withdrawn(self) -> Iterator[None]:
        """Within this the budget counts as spent, which ends the work of other threads."""
        self._withdrawn = True
        try:
            yield
        finally:
            self._withdrawn = False

    @contextmanager
    def overtime(self) -> Iterator[None]:
        """Within this neither time nor a signal stops the work, for checks that a result needs."""
        self._in_overtime = True
        try:
            yield
        finally:
            self._in_overtime = False

    def enforce(self) -> None:
        if reason := self.spent:
            raise Stopped(reason)

    def enforce_within_a_check(self) -> None:
        if reason := self._spent_at_once:
            raise Stopped(reason)
