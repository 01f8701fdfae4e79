"""Shrink an ONNX model that a runtime gets wrong to the few nodes that show the failure.

The names in `__all__` are the whole public API. They load on first use, so `--help` is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxreduce._api import check, diagnose, fix, reduce, verify
    from onnxreduce._core.errors import InputError, OnnxReduceError, SetupError, Stopped
    from onnxreduce._core.failure import Difference, Failure
    from onnxreduce._core.results import CheckResult, Diagnosis, FixResult, Progress, Result

__version__ = "0.3.0"
__all__ = [
    "CheckResult",
    "Diagnosis",
    "Difference",
    "Failure",
    "FixResult",
    "InputError",
    "OnnxReduceError",
    "Progress",
    "Result",
    "SetupError",
    "Stopped",
    "check",
    "diagnose",
    "fix",
    "reduce",
    "verify",
]


def __getattr__(name: str) -> Any:
    # The lightest first, so that an error's class does not load ONNX.
    modules = ("_core.errors", "_core.failure", "_core.results", "_api")
    for module in modules if name in __all__ else ():
        if public := getattr(import_module(f"{__name__}.{module}"), name, None):
            return public
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
