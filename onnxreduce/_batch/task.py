"""One turn of one job: the message from the batch to whichever machine runs it."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from onnxreduce._batch.plan import Job
from onnxreduce._batch.summary import Record

GO = "go"
"""The file in a night's work folder whose removal stops every job, on any machine."""
# A fair share of the night may be too short for one build of a large model.
_LEAST_TURN_SECONDS = 600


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
    share: float
    """Its part of what is left of the night when it starts."""
    grace: float
    """How long it may go on verifying its best repro once it has to stop."""

    @property
    def directory(self) -> Path:
        return self.batch / self.job.folder

    @property
    def progress_file(self) -> Path:
        return self.work / f"{self.directory.name}.txt"

    @property
    def is_called_off(self) -> bool:
        return not (self.work / GO).exists()

    def seconds(self) -> float | None:
        """How long the turn may last, if it starts now."""
        if self.deadline is None:
            return self.budget
        left = max(0.0, self.deadline - time.time())
        turn = max(left * self.share, min(_LEAST_TURN_SECONDS, left / 4))
        return turn if self.budget is None else min(turn, self.budget)

    def failed(self, error: str) -> Record:
        return replace(self.record, state="error", error=error, repros=[])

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
