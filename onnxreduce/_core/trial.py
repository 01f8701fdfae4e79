"""A check that is ready to run."""

from collections.abc import Callable
from dataclasses import dataclass

from onnxreduce._core.observation import Observation


@dataclass(frozen=True)
class Trial:
    key: str
    """Equal for equal models and values."""
    nodes: int
    run: Callable[[], Observation]
