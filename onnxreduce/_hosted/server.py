"""Inside a worker process: one runner answers requests."""

from __future__ import annotations

import importlib.util
import re
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|bad.alloc|failed to allocate|ALLOC_FAILED", re.I)
_TIMING_SECONDS = 0.02


class _RuntimeRaised(Exception):
    """The runtime gave up on the model. An exception outside a stage is our fault instead."""


class Server:
    """Calls a runtime's runner, and tells its ways of failing apart.

    It takes the fields of a `Request`, and answers with those of a `Run`.
    """

    def __init__(self, runtime: str, log_path: str, announce: Callable[[str], None]) -> None:
        """`announce` tells the main process of each stage, so that it can place a crash."""
        self._name, self._log_path = runtime.replace("-", "_"), Path(log_path)
        self._announce = announce
        module = f"onnxreduce._runners.{self._name}"
        module += "_worker" * bool(importlib.util.find_spec(f"{module}_worker"))
        self._runner = importlib.import_module(module)
        self._stage_start = 0
        self._timers: dict[str, Callable[[], float]] = {}
        self._model_error = getattr(self._runner, "ModelError", _RuntimeRaised)

    def answer(self, action: str, settings: Any, model: str, feeds: Any) -> dict[str, Any]:
        self._stage_start = 0
        found = self._attempt(action, settings, model, feeds)
        found.setdefault("details", {}).update(getattr(self._runner, "handover", dict)())
        return found

    def _attempt(self, *request: Any) -> dict[str, Any]:
        try:
            try:
                return self._call(*request)
            except (_RuntimeRaised, self._model_error) as error:
                explain = getattr(self._runner, "explain", lambda message, log: message)
                problem, message = "error", explain(str(error), self._log())
        except MemoryError as error:
            problem, message = "memory", str(error) or "out of memory"
        except NotImplementedError as error:
            problem, message = "unfit", str(error)
        except OSError as error:
            problem, message = "setup", str(error)
        except Exception:
            problem, message = "unfit", traceback.format_exc(limit=-3)
        problem = "memory" if _OUT_OF_MEMORY.search(message) else problem
        return {"problem": problem, "message": message}

    def _call(self, action: str, settings: Any, model: str, feeds: Any) -> dict[str, Any]:
        if action == "describe":
            details = self._runner.describe(settings, self._log)
            return {"details": {**details, "tf32": details.get("tf32", False)}}
        if action == "time":
            return {"details": {"seconds": self._times(settings, model, feeds)}}
        self._timers.clear()
        if action == "forget":
            getattr(self._runner, "forget", lambda: None)()
            return {}
        function = getattr(self._runner, f"{action}_{self._name}")
        result = function(model, feeds, settings, self._stage)
        if action == "inspect":
            return {"outputs": result[0], "details": result[1]}
        return {"outputs": result} if action == "run" else {}

    def _times(self, settings: Any, model: str, feeds: Any) -> list[float]:
        make = getattr(self._runner, f"timer_{self._name}", None)
        if make is None:
            raise NotImplementedError("it cannot be timed")
        if settings["timed"] not in self._timers:
            self._timers[settings["timed"]] = make(model, feeds, settings, self._stage)
        timer, until = self._timers[settings["timed"]], time.monotonic() + _TIMING_SECONDS
        seconds = [timer()]
        while time.monotonic() < until:
            seconds.append(timer())
        return seconds

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        self._announce(name)
        self._stage_start = self._log_path.stat().st_size
        try:
            yield
        except (MemoryError, self._model_error):
            raise
        except Exception as error:
            raise _RuntimeRaised(f"{type(error).__name__}: {error}") from error

    def _log(self) -> str:
        """All that was printed since the latest stage began, by native code too."""
        return self._log_path.read_bytes()[self._stage_start :].decode(errors="replace")
