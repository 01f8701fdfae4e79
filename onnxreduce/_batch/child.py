"""A job's process: it takes turns for as long as its parent lives."""

import contextlib
import functools
import signal
import threading
import time

from onnxreduce._batch.attempt import attempt
from onnxreduce._batch.task import Task
from onnxreduce._core.child import Parent

_POLL_SECONDS = 0.2


def main(parent: Parent) -> None:
    stop = threading.Event()
    # Slurm and systemd signal every process, not only the batch's own.
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    current: list[Task] = []
    threading.Thread(target=_watch, args=(current, stop), daemon=True).start()
    while True:
        task, seconds = parent.receive()
        stop.clear()
        current[:] = [task]
        parent.send(attempt(task, seconds, stop, functools.partial(_report, task)))


def _report(task: Task, progress: str) -> None:
    with contextlib.suppress(OSError):
        task.progress_file.write_text(progress, encoding="utf-8")


def _watch(current: list[Task], stop: threading.Event) -> None:
    while True:
        if any(task.is_called_off for task in current):
            stop.set()
        time.sleep(_POLL_SECONDS)
