"""A worker process: it serves one runtime's jobs for as long as its parent lives."""

import importlib
import re
import traceback
from typing import Any, cast

import numpy as np

from onnxreduce._core.child import Parent
from onnxreduce._core.errors import SetupError
from onnxreduce._core.job import Job, Run, Stored, Tensors
from onnxreduce._runtimes.protocol import ModelFailed, Runtime, Unfit

_MODULES = {
    "tensorrt": "onnxreduce._runtimes.tensorrt",
    "onnxruntime": "onnxreduce._runtimes.onnxruntime",
    "onnx-reference": "onnxreduce._runtimes.numpy_evaluator",
    "command": "onnxreduce._runtimes.command",
}
_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|bad.alloc|failed to allocate|ALLOC_FAILED", re.I)


class _Monitor:
    def __init__(self, parent: Parent, log_path: str) -> None:
        self._parent = parent
        self._log_path = log_path

    def enter(self, stage: str) -> None:
        self._parent.send(stage)

    def log(self) -> str:
        with open(self._log_path, encoding="utf-8", errors="replace") as file:
            return file.read()


def main(parent: Parent, runtime_name: str, log_path: str) -> None:
    runtime = cast(Runtime, importlib.import_module(_MODULES[runtime_name]))
    monitor = _Monitor(parent, log_path)
    while True:
        parent.send(_serve(runtime, parent.receive(), monitor))


def _serve(runtime: Runtime, job: Job, monitor: _Monitor) -> Run:
    try:
        if not job.model:
            return Run(details=runtime.describe(job.settings, monitor))
        run = runtime.run(job, monitor)
        if job.store:
            run.outputs = _store(run.outputs, job.store)
        return run
    except ModelFailed as error:
        problem = "memory" if _OUT_OF_MEMORY.search(str(error)) else "error"
        return Run(problem=problem, message=str(error))
    except MemoryError:
        return Run(problem="memory", message="out of memory")
    except Unfit as error:
        return Run(problem="unfit", message=str(error))
    except (SetupError, OSError) as error:
        problem = "memory" if _OUT_OF_MEMORY.search(str(error)) else "setup"
        return Run(problem=problem, message=str(error))
    except Exception:
        return Run(problem="unfit", message=traceback.format_exc(limit=-3))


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
