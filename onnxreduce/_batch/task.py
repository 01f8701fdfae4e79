"""One turn of one job: the message from the batch to whichever machine runs it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxreduce._batch.plan import Job
from onnxreduce._batch.record import Record, Repro

GO = "go"
"""The file in a night's work folder whose removal stops every job, on any machine."""


@dataclass(frozen=True)
class Earlier:
    """A finished job, of tonight or of the baseline, whose results another turn may take."""

    batch: Path
    record: Record

    @property
    def directory(self) -> Path:
        return self.batch / self.record.directory


@dataclass(frozen=True, kw_only=True)
class Task:
    """The order to take one turn, which is one stretch of time spent on one job."""

    job: Job
    record: Record
    check_only: bool
    batch: Path
    work: Path
    environment: list[str]
    budget: float | None
    """The seconds that are left of the job's own."""
    deadline: float | None
    overrun: float
    """How long after the deadline a check that is under way may still finish."""
    grace: float
    """How long it may go on verifying its best repro once it has to stop."""
    size: int
    """Of the job's files, in bytes."""
    open_jobs: int
    """How many may want the machine beside it, with itself."""
    is_alone: bool = False
    """It ran out of memory beside others."""
    before: Earlier | None = None
    """The same job in the baseline."""
    known: Sequence[tuple[Earlier, Repro]] = ()
    """Repros whose operators the model has, the likeliest first."""

    @property
    def directory(self) -> Path:
        return self.batch / self.job.folder

    @property
    def progress_file(self) -> Path:
        return self.work / f"{self.directory.name}.txt"

    @property
    def pause_file(self) -> Path:
        """Made by the batch to end the turn, as another job needs its place."""
        return self.work / f"{self.directory.name}.pause"

    @property
    def is_called_off(self) -> bool:
        return not (self.work / GO).exists()

    @property
    def is_late(self) -> bool:
        return self.deadline is not None and time.time() >= self.deadline

    def seconds(self) -> float | None:
        """After how long the turn is stopped in the middle of a check, if it starts now."""
        left = None if self.deadline is None else self.deadline - time.time() + self.overrun
        return min((each for each in (left, self.budget) if each is not None), default=None)

    def failed(self, error: str, state: str = "error") -> Record:
        return replace(self.record, state=state, error=error, repros=[])

    def cut_short(self) -> Record:
        """The record of a turn that ended with nothing new to show."""
        if self.record.repros:
            return self.record.as_on_disk(self.batch)
        if self.record.failure or self.is_called_off:
            return self.record.reopened()
        return replace(self.record, state="out-of-time")


@dataclass(frozen=True)
class Turn:
    """What came of one `Task`."""

    record: Record
    seconds: float = 0.0
    wants_more: bool = False
    """Another turn would take the job further."""
    lacks_memory: bool = False
