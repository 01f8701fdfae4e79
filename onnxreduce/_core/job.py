"""The messages between the main process and its workers."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Shape = tuple[int, ...]
Tensors = dict[str, Any]


class ShapeRange(NamedTuple):
    min: Shape
    opt: Shape
    max: Shape


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Which runtime runs a model, and how. Each runtime reads the fields that concern it."""

    runtime: str
    environment: tuple[tuple[str, str], ...] = ()
    """Variables for the worker process; each distinct set gets workers of its own."""
    build_only: bool = False
    verbose: bool = False
    tf32: bool = False
    opt_level: int | None = None
    plugins: tuple[str, ...] = ()

    provider: str = "cpu"
    threads: int = 0
    disabled_optimizers: tuple[str, ...] = ()

    package: str | None = None
    fp16: bool = False
    bf16: bool = False
    int8: bool = False
    strongly_typed: bool = False
    workspace: int | None = None
    inspect: bool = False
    """Return the engine's layers and, where there is one, its timing cache."""
    timing_cache: bytes | None = None

    command: tuple[str, ...] = ()

    @property
    def uses_gpu(self) -> bool:
        return self.runtime == "tensorrt" or self.provider != "cpu"


@dataclass(frozen=True)
class Job:
    settings: Settings
    model: str = ""
    """The model's path. Without one, the worker tests and describes its runtime."""
    feeds: Tensors = field(default_factory=dict)
    profile: dict[str, ShapeRange] = field(default_factory=dict)
    store: str = ""
    """Write the outputs to this file and return `Stored` entries in their place."""


class Stored(NamedTuple):
    offset: int
    dtype: Any
    shape: Shape


@dataclass
class Run:
    """What came of a job."""

    outputs: Tensors = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    problem: str = ""
    """Empty, or one of: error, crash, hang, memory, setup, unfit, lost."""
    stage: str = ""
    message: str = ""
    log: str = ""
    seconds: float = 0.0
