"""A Dask cluster as a place to run jobs, through joblib's backend for it."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from joblib import Parallel, delayed
from joblib._dask import DaskDistributedBackend

from onnxreduce._batch.runner import run_once
from onnxreduce._batch.task import Task, Turn
from onnxreduce._core.errors import SetupError

_CONNECT_SECONDS = 30


class _Backend(DaskDistributedBackend):
    def effective_n_jobs(self, n_jobs: int) -> int:
        # Given 1, joblib would run the jobs here and not on the cluster's only worker.
        return 2

    def submit(self, func: Any, callback: Any = None) -> Any:
        """joblib never hears of a task that Dask gives up on, and would wait for ever."""
        ((_, (task,), _),) = func.items

        def report_loss(future: Future[Any]) -> None:
            if error := future.exception():
                callback([Turn(task.failed(f"Dask gave up on the job: {error}"))])

        future = super().submit(func, callback)
        future.add_done_callback(report_loss)
        return future


class Cluster:
    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise SetupError("--scheduler needs Dask: pip install 'onnxreduce[dask]'.") from None
        # It would print a traceback for a lost scheduler, which `require_alive` reports.
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        self._address = address
        try:
            where = (
                {"scheduler_file": _once_written(address)}
                if address.endswith(".json")
                else {"address": address}
            )
            self._client = Client(**where, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise SetupError(f"No Dask scheduler answers at {address}: {error}") from error

    @property
    def width(self) -> int:
        return max(1, self._threads())

    def describe(self) -> str:
        threads = self._threads()
        now = f"{threads} at a time" if threads else "waiting for a worker"
        return f"{now}, on the Dask cluster at {self._address}"

    def run(self, tasks: Sequence[Task]) -> Iterator[Turn]:
        # All at once, so that workers which join later find work.
        parallel = Parallel(
            backend=_Backend(client=self._client),
            batch_size=1,
            pre_dispatch="all",
            return_as="generator_unordered",
        )
        yield from parallel(delayed(run_once)(task) for task in tasks)

    def require_alive(self) -> None:
        if self._client.status != "running":
            raise SetupError(
                f"The Dask scheduler at {self._address} is gone. Start one again: the same "
                "command goes on from where it stopped."
            )

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._client.close(_CONNECT_SECONDS)

    def _threads(self) -> int:
        return int(sum(self._client.nthreads().values()))


def _once_written(path: str) -> str:
    """A scheduler that has just started needs a moment. Dask itself would wait for ever."""
    deadline = time.monotonic() + _CONNECT_SECONDS
    while not os.path.isfile(path):
        if time.monotonic() > deadline:
            raise FileNotFoundError("there is no such file.")
        time.sleep(0.1)
    return path
