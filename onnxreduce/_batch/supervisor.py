"""Runs turns in a process of their own, so that a segfault, a hang or a kill costs one job."""

import contextlib
import math
import os
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO

from filelock import FileLock

from onnxreduce._batch.task import Task, Turn
from onnxreduce._core.child import Child
from onnxreduce._core.errors import OnnxReduceError
from onnxreduce._core.options import metric_script
from onnxreduce._run import folder as run_folder

_POLL_SECONDS = 0.2
# Starting costs more than a small model's check, so a process serves on until it has grown.
_MOST_KEPT_BYTES = 400 << 20


class Supervisor:
    """Hands one turn at a time to a process, and replaces the process if it dies or grows."""

    def __init__(self) -> None:
        self._child: _JobProcess | None = None

    @property
    def is_warm(self) -> bool:
        return self._child is not None

    def run(self, task: Task, variables: Mapping[str, str]) -> Turn:
        """The workers that it keeps have the `variables` of the turn that started them."""
        started = time.monotonic()
        if task.is_called_off or task.is_late:
            return Turn(task.record)
        try:
            task.progress_file.write_text("loading", encoding="utf-8")
            _wait_for_folder(task)
            turn = self._run(task, variables)
        except OSError as error:
            self.close()
            turn = Turn(task.failed(f"The job could not start: {error}"))
        with contextlib.suppress(OSError):
            task.progress_file.unlink()
        spent = time.monotonic() - started
        record = replace(turn.record, seconds=round(task.record.seconds + spent, 1))
        return replace(turn, record=record, seconds=spent)

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
        self._child = None

    def _run(self, task: Task, variables: Mapping[str, str]) -> Turn:
        if self._child is None or not self._child.can_serve(task):
            self.close()
            self._child = _JobProcess(task.work, variables)
        options = task.job.options
        try:
            turn = self._child.call(task, variables)
        except TimeoutError:
            note = f"It was killed {task.grace:g} s after it should have stopped."
            turn = Turn(replace(task.cut_short(), notes=[note]))
        except EOFError:
            turn = Turn(task.failed(self._child.last_words()), lacks_memory=self._child.was_killed)
        else:
            # A user's script that ran in the process may have left anything behind.
            if not (options.data_loader_script or metric_script(options.metric)):
                return turn
        self.close()
        if task.directory.exists():
            # Claiming the folder clears what a dead process left, such as a copy of the weights.
            with contextlib.suppress(OnnxReduceError, OSError), run_folder.claim(task.directory):
                pass
        return turn


def _wait_for_folder(task: Task) -> None:
    """On a cluster, a job of a killed batch or worker may still be putting its files away."""
    lock = task.directory / run_folder.LOCK
    if lock.exists():
        with FileLock(lock, timeout=task.grace):
            pass


class _JobProcess:
    def __init__(self, work: Path, variables: Mapping[str, str]) -> None:
        self._work = work
        self._log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = Child("onnxreduce._batch.attempt", [str(work)], variables, self._log)

    def can_serve(self, task: Task) -> bool:
        return task.work == self._work and 0 < self._child.resident_bytes() < _MOST_KEPT_BYTES

    def call(self, task: Task, variables: Mapping[str, str]) -> Turn:
        """Raises `EOFError` if the process dies, and `TimeoutError` if it does not stop in time."""
        self._child.send((task, variables))
        seconds = task.seconds()
        due = time.monotonic() + (math.inf if seconds is None else seconds)
        while time.monotonic() < due + task.grace:
            turn: Turn | None = self._child.receive(_POLL_SECONDS)
            if turn:
                return turn
            if task.is_called_off:
                due = min(due, time.monotonic())
        raise TimeoutError

    @property
    def was_killed(self) -> bool:
        return self._child.cause_of_death() == "SIGKILL"

    def last_words(self) -> str:
        cause = self._child.cause_of_death()
        hint = ", perhaps for lack of memory" if self.was_killed else ""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 1000))
        log = self._log.read().decode(errors="replace")
        return f"The job's process died ({cause}{hint}). {log}".strip()

    def close(self) -> None:
        self._child.close()
        self._log.close()
