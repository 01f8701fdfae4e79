"""What a runtime module offers, and how it reports trouble."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from onnxreduce._core.job import Job, Run, Settings


class Monitor(Protocol):
    def enter(self, stage: str) -> None:
        """Tell the main process, so that it can place a crash or a hang."""

    def log(self) -> str:
        """All that this job has printed so far, from native code too."""


class Runtime(Protocol):
    def describe(self, settings: Settings, monitor: Monitor) -> dict[str, Any]:
        """Prove that the runtime works here and return its versions, or raise `SetupError`."""

    def run(self, job: Job, monitor: Monitor) -> Run:
        """Build and run the model, or raise `ModelFailed` or `Unfit`."""


class ModelFailed(Exception):
    """The runtime gave up on the model. Any other exception is our fault, not a finding."""


class Unfit(Exception):
    """We cannot hand this model or these values to the runtime faithfully."""


@contextmanager
def stage(monitor: Monitor, name: str) -> Iterator[None]:
    """Wrap calls into a runtime that reports failures by raising."""
    monitor.enter(name)
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ModelFailed(f"{type(error).__name__}: {error}") from error
