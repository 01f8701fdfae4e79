"""The messages between the main process and its workers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Shape = tuple[int, ...]
Tensors = dict[str, Any]


class ShapeRange(NamedTuple):
    min: Shape
    opt: Shape
    max: Shape


@dataclass(frozen=True)
class Request:
    action: str
    """What to call in the runner: describe, build, run, inspect, time or forget."""
    settings: dict[str, Any]
    model: str = ""
    feeds: Tensors = field(default_factory=dict)
    store: str = ""
    """Write the outputs to this file and return `Stored` entries in their place."""


class Stored(NamedTuple):
    offset: int
    dtype: Any
    shape: Shape


@dataclass
class Run:
    """What came of a request."""

    outputs: Tensors = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    problem: str = ""
    """Empty, or one of: error, crash, hang, memory, setup, unfit, lost."""
    stage: str = ""
    message: str = ""
    log: str = ""
    seconds: float = 0.0
    stand_in: str = ""
    """What gave the outputs, if the side lacks a kernel for the model as it is."""

    @property
    def is_unresolved(self) -> bool:
        """Whether it stopped for a reason that says nothing about the model."""
        return self.problem in ("memory", "unfit", "lost")
