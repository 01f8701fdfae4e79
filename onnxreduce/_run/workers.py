"""Warm worker processes, replaced after a crash, a time-out or a CUDA error."""

import contextlib
import itertools
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from onnxreduce._core.budget import Budget
from onnxreduce._core.errors import InputError, SetupError
from onnxreduce._core.failure import BUILD_STAGES
from onnxreduce._core.request import Request, Run
from onnxreduce._core.side import Side
from onnxreduce._run.link import LinkLost, Links
from onnxreduce._run.stock import Stock
from onnxreduce._run.worker import START_SECONDS, Timeout, Worker

_TRIES_OVER_A_LINK = 2
_Pools = dict[object, list[Worker]]


class Workers:
    """A pool of warm workers for each side, started as they are needed. Safe from many threads."""

    def __init__(
        self, folder: Path, budget: Budget, gpus: Sequence[int] = (), stock: Stock | None = None
    ) -> None:
        """With a `stock`, workers come from there first, and go back there at the end."""
        self.stock = stock
        self._keepable: set[object] = set()
        self._fresh: ContextVar[_Pools | None] = ContextVar("fresh", default=None)
        self.budget = budget
        self.folder = folder
        self._turns = itertools.count()
        self._gpus = gpus
        self.links = Links(budget)
        self._idle: _Pools = {}
        self._unused: _Pools = {}
        self._all: set[Worker] = set()
        self._lock = threading.Lock()
        self._checks, self._check_ended = 0, threading.Condition()

    @contextlib.contextmanager
    def beside_others(self) -> Iterator[None]:
        """Count a check as under way, for `alone` to wait for."""
        with self._check_ended:
            self._checks += 1
        try:
            yield
        finally:
            with self._check_ended:
                self._checks -= 1
                self._check_ended.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Give one check all the memory: no other is under way, and no worker is idle."""
        with self._check_ended:
            self._check_ended.wait_for(lambda: not self._checks)
            self.close_idle()
            yield

    def warm(self, side: Side, count: int = 1) -> None:
        """Start workers now, without waiting for them, so that they are ready later."""
        with self._lock, contextlib.suppress(LinkLost):
            idle = self._idle.setdefault(side.pool, [])
            while len(idle) < count:
                idle.insert(0, self._inherit(side) or self._start(side))

    def idle(self, side: Side) -> int:
        return len(self._idle.get(side.pool, ()))

    def reserve(self, side: Side, needed: int) -> None:
        """Set a worker aside for `fresh`: an unused one beyond those `needed`, or a new one."""
        with self._lock, contextlib.suppress(LinkLost):
            if side.pool not in self._unused:
                idle = self._idle.get(side.pool, [])
                is_spare = len(idle) > needed and not (idle[0].has_answered or idle[0].is_inherited)
                self._unused[side.pool] = [idle.pop(0) if is_spare else self._start(side)]

    @contextlib.contextmanager
    def fresh(self) -> Iterator[None]:
        """Within this, this thread's requests go to processes that have never seen a model.

        They have no deadline.
        """
        with self._lock:
            own, self._unused = self._unused, {}
        token = self._fresh.set(own)
        try:
            with self.budget.overtime():
                yield
        finally:
            self._fresh.reset(token)
            with self._lock:
                for pool, workers in own.items():
                    if self._idle.get(pool):
                        self._all.difference_update(workers)
                        for worker in workers:
                            worker.close()
                    else:
                        self._idle.setdefault(pool, []).extend(workers)

    def run(self, side: Side, request: Request, timeout: Timeout) -> Run:
        for _ in range(_TRIES_OVER_A_LINK):
            with contextlib.suppress(LinkLost):
                return self._run(side, request, timeout)
        message = f"the connection to {side.python_flag} was lost twice, or others print into it"
        return Run(problem="lost", message=message)

    def _run(self, side: Side, request: Request, timeout: Timeout) -> Run:
        self.budget.enforce_within_a_check()
        with self._lock:
            fresh = self._fresh.get()
            idle = (self._idle if fresh is None else fresh).setdefault(side.pool, [])
            idle[:] = (each for each in idle if not (each.link and each.link.is_lost))
            # The last one has compiled kernels that a build which times tactics would need again.
            if (engine := request.settings.get("engine")) or "timings" not in request.settings:
                idle.sort(key=lambda each: each.engine == engine)
            worker = idle.pop() if idle else self._inherit(side) or self._start(side)
        reusable = False
        try:
            run = worker.call(request, timeout, self.budget)
            reusable = _leaves_worker_sound(run, side)
        finally:
            with self._lock:
                if reusable:
                    idle.append(worker)
                elif worker in self._all:
                    self._all.remove(worker)
                    worker.close()
        if worker.is_inherited and not reusable and run.problem != "hang":
            # Another job's model may have spoilt that process, so a new one has the last word.
            return self._run(side, request, timeout)
        if not reusable and run.problem in ("error", "crash") and fresh is None:
            # So that the next request need not wait. This one's settings might fail a self-test.
            self.warm(worker.tested_side)
        if run.problem == "setup":
            where = f"With {side.python_flag}: " if side.python else ""
            raise SetupError(where + run.message)
        return run

    def describe(self, side: Side) -> dict[str, Any]:
        """Test a runtime and return its versions. Raises `SetupError` if it does not work."""
        run = self.run(side, Request("describe", {}), lambda: START_SECONDS)
        if run.problem:
            raise SetupError(f"{side.runtime} does not work here: {run.message}")
        return run.details

    def close_idle(self) -> None:
        with self._lock:
            pools = self._idle, self._unused, self._fresh.get() or {}
            for workers in (workers for each in pools for workers in each.values()):
                while workers:
                    self._all.remove(workers[-1])
                    workers.pop().close()
            self._unused = {}

    def close(self) -> None:
        with self._lock:
            # A link ends its workers itself, and one that has stalled would take no word of it.
            self.links.close()
            if self.stock:
                idle = [(pool, e) for pool in self._keepable for e in self._idle.pop(pool, ())]
                self._all.difference_update(worker for _, worker in idle)
                self.stock.refill(idle)
            # Each takes a while to give up its GPU.
            with ThreadPoolExecutor(len(self._all) or 1) as pool:
                list(pool.map(lambda each: each.close(), self._all))
            self._all.clear()

    def _inherit(self, side: Side) -> Worker | None:
        if worker := self.stock.take(side) if self.stock and self._fresh.get() is None else None:
            self._keepable.add(side.pool)
            self._all.add(worker)
        return worker

    def _start(self, side: Side) -> Worker:
        link, gpu = self.links.to(side) if side.python else None, None
        if (side.uses_gpu or side.runtime == "command") and self._gpus:
            setting = link.facts["visible_gpus"] if link else os.environ.get("CUDA_VISIBLE_DEVICES")
            gpu = visible_gpus(self._gpus, setting)[next(self._turns) % len(self._gpus)]
        if Stock.can_keep(side):
            self._keepable.add(side.pool)
        worker = Worker(side, self.stock.folder if self.stock else self.folder, gpu, link)
        self._all.add(worker)
        return worker


@contextlib.contextmanager
def temporary_workers(budget: Budget, gpus: Sequence[int] = ()) -> Iterator[Workers]:
    """Workers with a scratch folder of their own, for a command that has no run folder."""
    scratch = tempfile.TemporaryDirectory(prefix="onnxreduce-", ignore_cleanup_errors=True)
    with scratch as folder, contextlib.closing(Workers(Path(folder), budget, gpus)) as workers:
        yield workers


def visible_gpus(numbers: Sequence[int], setting: str | None) -> list[str | None]:
    """GPU numbers count within CUDA_VISIBLE_DEVICES, as they do for any CUDA program."""
    if setting is None:
        return [str(number) for number in numbers]
    visible = [each.strip() for each in setting.split(",") if each.strip()]
    if numbers and max(numbers) >= len(visible):
        raise InputError(
            f"There is no GPU {max(numbers)}: CUDA_VISIBLE_DEVICES={setting} leaves "
            f"{len(visible)}, numbered from 0."
        )
    return [visible[number] for number in numbers]


def _leaves_worker_sound(run: Run, side: Side) -> bool:
    if run.problem == "error" and side.uses_gpu:
        # A CUDA error sticks to its process.
        return run.stage in BUILD_STAGES and "cuda" not in run.message.lower()
    return run.problem in ("", "error") or (run.problem == "unfit" and not side.uses_gpu)
