"""Shrink an ONNX model that a runtime gets wrong to the few nodes that show the failure.

The names in `__all__` are the whole public API. They load on first use, so `--help` is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxreduce._api.check import check
    from onnxreduce._api.diagnose import diagnose
    from onnxreduce._api.reduce import reduce
    from onnxreduce._api.verify import verify
    from onnxreduce._core.errors import InputError, OnnxReduceError, SetupError, Stopped
    from onnxreduce._core.observation import Difference, Failure
    from onnxreduce._core.results import CheckResult, Diagnosis, Progress, Result

__version__ = "0.1.1"
__all__ = [
    "CheckResult",
    "Diagnosis",
    "Difference",
    "Failure",
    "InputError",
    "OnnxReduceError",
    "Progress",
    "Result",
    "SetupError",
    "Stopped",
    "check",
    "diagnose",
    "reduce",
    "verify",
]

_HOMES = {
    "_api.check": ["check"],
    "_api.diagnose": ["diagnose"],
    "_api.reduce": ["reduce"],
    "_api.verify": ["verify"],
    "_core.errors": ["InputError", "OnnxReduceError", "SetupError", "Stopped"],
    "_core.observation": ["Difference", "Failure"],
    "_core.results": ["CheckResult", "Diagnosis", "Progress", "Result"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
