"""A Dask cluster as a place to run jobs.

This uses Dask's own client. joblib's backend for it would run the jobs here on a cluster of one
worker, and wait for ever for a task that Dask gives up on.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from onnxreduce._batch.supervisor import Supervisor
from onnxreduce._batch.task import Task, Turn
from onnxreduce._core.errors import SetupError

_CONNECT_SECONDS = 30
_IDLE_SECONDS = 20
# In a Dask worker: the job processes that wait for a turn, each with the time since when.
_idle: dict[Supervisor, float] = {}
_lock = threading.Lock()


class Cluster:
    """Runs turns on the workers of a Dask scheduler."""

    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise SetupError("--scheduler needs Dask: pip install 'onnxreduce[dask]'.") from None
        # It would print a traceback for a lost scheduler, which `require_alive` reports.
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        self._address = address
        self._futures: set[Any] = set()
        try:
            is_file = address.endswith(".json")
            where = {"scheduler_file": _once_written(address)} if is_file else {"address": address}
            self._client = Client(**where, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise SetupError(f"No Dask scheduler answers at {address}: {error}") from error

    def describe(self) -> str:
        threads = self._threads()
        now = f"{threads} at a time" if threads else "waiting for a worker"
        return f"{now}, on the Dask cluster at {self._address}"

    def has_room(self, task: Task) -> bool:
        """With no worker yet, one turn waits for the first."""
        return len(self._futures) < max(1, self._threads())

    def start(self, task: Task, done: Callable[[Turn | Exception], None]) -> None:
        def finish(future: Any) -> None:
            outcome = _outcome(future, task)
            self._futures.discard(future)
            done(outcome)

        future = self._client.submit(_run_on_a_worker, task, pure=False)
        self._futures.add(future)
        future.add_done_callback(finish)

    def require_alive(self) -> None:
        if self._client.status != "running":
            raise SetupError(
                f"The Dask scheduler at {self._address} is gone. Restart it, then run the same "
                "command to resume."
            )

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._client.status == "running":
                self._client.run(_close_idle, on_error="ignore")
            self._client.close(_CONNECT_SECONDS)

    def _threads(self) -> int:
        return int(sum(self._client.nthreads().values()))


def _outcome(future: Any, task: Task) -> Turn | Exception:
    try:
        if future.status == "error":
            return Turn(task.failed(f"Dask gave up on the job: {future.exception()}"))
        if future.status == "cancelled":
            return SetupError("Dask cancelled the jobs. Run the same command to resume.")
        return cast(Turn, future.result())
    except Exception as error:
        return error


def _run_on_a_worker(task: Task) -> Turn:
    """The worker's own environment pins the job to a GPU and to cores."""
    if not task.batch.is_dir():
        return Turn(task.failed(f"A worker cannot see {task.batch}. Use a shared file system."))
    with _lock:
        supervisor = _idle.popitem()[0] if _idle else Supervisor()
    try:
        return supervisor.run(task, {})
    finally:
        # A batch that is killed cannot tell anyone to give the GPU's memory back.
        with _lock:
            timer = threading.Timer(_IDLE_SECONDS, _close_idle, [_IDLE_SECONDS / 2])
            _idle[supervisor], timer.daemon = time.monotonic(), True
            timer.start()


def _close_idle(seconds: float = 0) -> None:
    """End the job processes of this worker that have had no turn for this long."""
    with _lock:
        for each in [e for e, since in _idle.items() if time.monotonic() - since >= seconds]:
            del _idle[each]
            each.close()


def _once_written(path: str) -> str:
    """A scheduler that has just started needs a moment. Dask itself would wait for ever."""
    deadline = time.monotonic() + _CONNECT_SECONDS
    while not os.path.isfile(path):
        if time.monotonic() > deadline:
            raise FileNotFoundError("there is no such file.")
        time.sleep(0.1)
    return path
