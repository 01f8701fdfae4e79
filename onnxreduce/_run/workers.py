"""Warm worker processes, replaced after a crash, a time-out or a CUDA error."""

import contextlib
import itertools
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from onnxreduce._core.budget import Budget
from onnxreduce._core.errors import InputError, SetupError
from onnxreduce._core.failure import BUILD_STAGES
from onnxreduce._core.request import Request, Run
from onnxreduce._core.settings import ORT, TRT
from onnxreduce._core.side import Side
from onnxreduce._run.link import Link, LinkLost, Links
from onnxreduce._run.processes import Died, FarProcess, OwnProcess

# Asked again while a request runs: the limit tightens once the first check has shown the pace.
Timeout = Callable[[], float]

_POLL_SECONDS = 0.05
_START_SECONDS = 300
_TRIES_OVER_A_LINK = 2
_PROMPT_SECONDS = 1


class Worker:
    """One process that hosts a side's runtime. With a link, any call may raise `LinkLost`."""

    def __init__(self, side: Side, folder: Path, gpu: str | None, link: Link | None = None) -> None:
        self._runtime = side.runtime
        self.link = link
        # ONNX Runtime would otherwise report on the models that it loads.
        variables = {"ORT_DISABLE_TELEMETRY": "1"} if link else {}
        variables.update(side.settings.environment)
        if side.runtime in (TRT, ORT):
            # These never use NumPy's BLAS, whose idle threads would spin.
            variables["OPENBLAS_NUM_THREADS"] = "1"
        if gpu is not None:
            variables["CUDA_VISIBLE_DEVICES"] = gpu
        about = side.runtime, variables
        self._process = FarProcess(*about, link) if link else OwnProcess(*about, folder)
        # Sent at once, so that the runtime loads and warms up before anyone waits for it.
        self._process.send(Request("describe", side.runner_settings()))
        self._self_test: Run | None = None
        self.engine: str | None = None
        """The name of the engine that it has kept."""

    def call(self, request: Request, timeout: Timeout, budget: Budget) -> Run:
        self._self_test = self._self_test or self._receive(lambda: _START_SECONDS, budget)
        if self._self_test.problem in ("crash", "hang", "lost", "unfit"):
            reason = f"{self._self_test.message}. {self._self_test.log[-2000:]}".strip()
            return Run(problem="setup", message=f"{self._runtime} cannot start: {reason}")
        if self._self_test.problem or request.action == "describe":
            return self._self_test
        self.engine = request.settings.get("engine")
        self._process.send(request)
        return self._receive(timeout, budget)

    def close(self) -> None:
        self._process.close()

    def _receive(self, timeout: Timeout, budget: Budget) -> Run:
        started, stage, log, is_late = time.monotonic(), "", "", False
        run: Run | None = None
        while run is None:
            budget.enforce()
            try:
                reply = self._process.receive(_POLL_SECONDS)
            except Died as cause:
                reply = _death(str(cause))
            if isinstance(reply, str):
                stage = reply
            elif reply is None and is_late:
                run = Run(problem="hang", message=f"no answer within {timeout():g} s")
            elif reply is None and time.monotonic() - started >= timeout():
                # Over a link, the log comes after any answer. If it is slow, so was the link.
                asked = time.monotonic()
                log += self._process.take_log()
                is_late = time.monotonic() - asked < _PROMPT_SECONDS
                started = started if is_late else time.monotonic()
            else:
                run = reply
        run.stage, run.seconds = stage, time.monotonic() - started
        run.log = log + self._process.take_log()
        if run.problem in ("crash", "hang") and not stage:
            run.problem = "lost"  # The runtime had not been handed the model yet.
        return run


def _death(cause: str) -> Run:
    if cause in ("SIGKILL", "SIGTERM"):
        return Run(problem="memory", message="the worker was killed, perhaps for its memory")
    return Run(problem="crash", message=cause)


class Workers:
    """A pool of warm workers for each side, started as they are needed. Safe from many threads."""

    def __init__(self, folder: Path, budget: Budget, gpus: Sequence[int] = ()) -> None:
        self.budget = budget
        self.folder = folder
        self._turns = itertools.count()
        self._gpus = gpus
        self.links = Links(budget)
        self._idle: dict[object, list[Worker]] = {}
        self._unused: dict[object, list[Worker]] = {}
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
                idle.insert(0, self._start(side))

    def reserve(self, side: Side) -> None:
        """Start a worker now for `fresh` to use."""
        with self._lock, contextlib.suppress(LinkLost):
            if side.pool not in self._unused:
                self._unused[side.pool] = [self._start(side)]

    @contextlib.contextmanager
    def fresh(self) -> Iterator[None]:
        """Within this, requests go to processes that have never seen a model, with no deadline."""
        warm = self._idle
        self._idle, self._unused = self._unused, {}
        try:
            with self.budget.overtime():
                yield
        finally:
            for pool, workers in self._idle.items():
                if warm.get(pool):
                    self._all.difference_update(workers)
                    for worker in workers:
                        worker.close()
                else:
                    warm[pool] = workers
            self._idle = warm

    def run(self, side: Side, request: Request, timeout: Timeout) -> Run:
        for _ in range(_TRIES_OVER_A_LINK):
            with contextlib.suppress(LinkLost):
                return self._run(side, request, timeout)
        message = f"the connection to {side.python_flag} was lost twice, or others print into it"
        return Run(problem="lost", message=message)

    def _run(self, side: Side, request: Request, timeout: Timeout) -> Run:
        self.budget.enforce()
        with self._lock:
            idle = self._idle.setdefault(side.pool, [])
            idle[:] = (each for each in idle if not (each.link and each.link.is_lost))
            idle.sort(key=lambda each: each.engine == request.settings.get("engine"))
            worker = idle.pop() if idle else self._start(side)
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
        if run.problem == "setup":
            where = f"With {side.python_flag}: " if side.python else ""
            raise SetupError(where + run.message)
        return run

    def describe(self, side: Side) -> dict[str, Any]:
        """Test a runtime and return its versions. Raises `SetupError` if it does not work."""
        run = self.run(side, Request("describe", {}), lambda: _START_SECONDS)
        if run.problem:
            raise SetupError(f"{side.runtime} does not work here: {run.message}")
        return run.details

    def close_idle(self) -> None:
        with self._lock:
            for workers in (*self._idle.values(), *self._unused.values()):
                while workers:
                    self._all.remove(workers[-1])
                    workers.pop().close()
            self._unused = {}

    def close(self) -> None:
        with self._lock:
            # A link ends its workers itself, and one that has stalled would take no word of it.
            self.links.close()
            while self._all:
                self._all.pop().close()

    def _start(self, side: Side) -> Worker:
        link, gpu = self.links.to(side) if side.python else None, None
        if (side.uses_gpu or side.runtime == "command") and self._gpus:
            setting = link.facts["visible_gpus"] if link else os.environ.get("CUDA_VISIBLE_DEVICES")
            gpu = visible_gpus(self._gpus, setting)[next(self._turns) % len(self._gpus)]
        worker = Worker(side, self.folder, gpu, link)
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
