"""Inside a worker process: it answers requests with one runner for as long as its parent lives."""

import importlib.util
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from onnxreduce._core.child import Parent
from onnxreduce._core.request import Request, Run, Stored, Tensors
from onnxreduce._core.side import Side

_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|bad.alloc|failed to allocate|ALLOC_FAILED", re.I)


class _RuntimeRaised(Exception):
    """The runtime gave up on the model. An exception outside a stage is our fault instead."""


def main(parent: Parent, runtime: str, log_path: str) -> None:
    server = _Server(parent, Side(runtime).runner, Path(log_path))
    while True:
        # Kept until the answer is sent: in ONNX Runtime 1.23 an output can be a view of a feed.
        request = parent.receive()
        parent.send(server.answer(request))
        del request


class _Server:
    def __init__(self, parent: Parent, name: str, log_path: Path) -> None:
        self._parent, self._name, self._log_path = parent, name, log_path
        module = f"onnxreduce._runners.{name}"
        module += "_worker" * bool(importlib.util.find_spec(f"{module}_worker"))
        self._runner = importlib.import_module(module)
        self._stage_start = 0
        self._model_error = getattr(self._runner, "ModelError", _RuntimeRaised)

    def answer(self, request: Request) -> Run:
        self._stage_start = 0
        run = self._attempt(request)
        run.details |= getattr(self._runner, "handover", dict)()
        return run

    def _attempt(self, request: Request) -> Run:
        try:
            try:
                return self._call(request)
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
        return Run(problem="memory" if _OUT_OF_MEMORY.search(message) else problem, message=message)

    def _call(self, request: Request) -> Run:
        if request.action == "describe":
            details = self._runner.describe(request.settings, self._log)
            return Run(details=details | {"tf32": details.get("tf32", False)})
        function = getattr(self._runner, f"{request.action}_{self._name}")
        result = function(request.model, request.feeds, request.settings, self._stage)
        if request.action == "run":
            return Run(_store(result, request.store) if request.store else result)
        return Run(*result) if request.action == "inspect" else Run()

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        # The main process is told, so that it can place a crash or a hang.
        self._parent.send(name)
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


def _store(outputs: Tensors, path: str) -> Tensors:
    stored: dict[str, Any] = {}
    with open(path, "wb") as file:
        for name, value in outputs.items():
            if isinstance(value, np.ndarray) and value.dtype != object and value.nbytes > 1024:
                stored[name] = Stored(file.tell(), value.dtype, value.shape)
                file.write(value.reshape(-1).view(np.uint8).data)
                file.write(bytes(-value.nbytes % 64))
            else:
                stored[name] = value
    return stored
