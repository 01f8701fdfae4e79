"""A Dask cluster as a place to run jobs.

This uses Dask's own client. joblib's backend for it would run the jobs here on a cluster of one
worker, and wait for ever for a task that Dask gives up on.
"""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from functools import partial

from onnxreduce._batch.supervisor import run_once
from onnxreduce._batch.task import Task, Turn
from onnxreduce._core.errors import SetupError

_CONNECT_SECONDS = 30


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
        try:
            is_file = address.endswith(".json")
            where = {"scheduler_file": _once_written(address)} if is_file else {"address": address}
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
        from distributed import as_completed

        # All at once, so that workers which join later find work.
        submit = partial(self._client.submit, run_once, pure=False)
        futures = {submit(task, priority=-position): task for position, task in enumerate(tasks)}
        for future in as_completed(futures, loop=self._client.loop):
            if future.status == "error":
                yield Turn(futures[future].failed(f"Dask gave up on the job: {future.exception()}"))
            elif future.status == "cancelled":
                raise SetupError("Dask cancelled the jobs. The same command goes on from here.")
            else:
                yield future.result()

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
