"""One process that hosts a runtime, and what its silence or its death means."""

import time
from collections.abc import Callable
from pathlib import Path

from onnxreduce._core.budget import Budget
from onnxreduce._core.request import Request, Run
from onnxreduce._core.settings import ORT, TRT
from onnxreduce._core.side import Side
from onnxreduce._run.link import Link
from onnxreduce._run.processes import Died, FarProcess, OwnProcess

# Asked again while a request runs: the limit tightens once the first check has shown the pace.
Timeout = Callable[[], float]

_POLL_SECONDS = 0.05
START_SECONDS = 300
_PROMPT_SECONDS = 1
_FORGET_SECONDS = 30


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
        self._tested_with: dict[str, object] | None = None
        self._self_test: Run | None = None
        self._first_bytes = 0
        self.engine: str | None = None
        """The name of the engine that it has kept."""
        self.is_inherited = False
        """It has served another job of a batch."""
        self.test_with(side)

    @property
    def has_answered(self) -> bool:
        return self._self_test is not None

    @property
    def growth(self) -> int:
        """The bytes that it has taken since its first self-test."""
        return self._resident_bytes() - self._first_bytes

    def test_with(self, side: Side) -> None:
        """Start the self-test for these settings, so that it is over before anyone waits for it."""
        self.tested_side = side
        if (settings := side.runner_settings()) != self._tested_with:
            self._process.send(Request("describe", settings))
            self._tested_with, self._self_test = settings, None

    def forget(self) -> bool:
        """Have it drop its engine, whose name leaves the weights out. False if it does not."""
        return not self.call(Request("forget", {}), lambda: _FORGET_SECONDS, Budget()).problem

    def call(self, request: Request, timeout: Timeout, budget: Budget) -> Run:
        self._self_test = self._self_test or self._receive(lambda: START_SECONDS, budget)
        self._first_bytes = self._first_bytes or self._resident_bytes()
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

    def _resident_bytes(self) -> int:
        return self._process.resident_bytes() if isinstance(self._process, OwnProcess) else 0

    def _receive(self, timeout: Timeout, budget: Budget) -> Run:
        started, stage, log, is_late = time.monotonic(), "", "", False
        run: Run | None = None
        while run is None:
            budget.enforce_within_a_check()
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
