"""One run of a batch: check every model, then reduce the failing ones until time is up."""

import contextlib
import math
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Protocol

from onnxreduce._batch import folder
from onnxreduce._batch.fingerprint import environment, fingerprint
from onnxreduce._batch.local import model_bytes
from onnxreduce._batch.plan import Job
from onnxreduce._batch.publish import publish
from onnxreduce._batch.summary import Record, Summary
from onnxreduce._batch.task import GO, Task, Turn
from onnxreduce._core.errors import InputError, SetupError
from onnxreduce._core.options import PYTHON_OPTIONS

GRACE_SECONDS = 300.0
_PATIENCE_SECONDS = 10
_POLL_SECONDS = 0.5
# Writing the summary of a very large batch may take this share of the time at most.
_PUBLISHING_SHARE = 0.05


class Place(Protocol):
    """Where turns are taken."""

    @property
    def width(self) -> int:
        """How many at a time."""

    def describe(self) -> str: ...

    def run(self, tasks: Sequence[Task]) -> Iterator[Turn]: ...

    def require_alive(self) -> None: ...

    def close(self) -> None: ...


def resumed_records(jobs: Sequence[Job], path: Path) -> dict[str, Record]:
    """For each job, what an earlier night found if that still holds, or else a blank record."""
    stored = folder.stored_summary(path)
    records = {}
    for job in jobs:
        options = job.options.portable()
        record = Record(name=job.name, model=str(job.model), directory=job.folder, options=options)
        old = stored.records.get(job.name) if stored else None
        # Only the job itself can ask another Python whether its runtime is still the same.
        is_known = old and old.state != "error" and options.keys().isdisjoint(PYTHON_OPTIONS)
        if old and is_known and old.fingerprint == fingerprint(job, old.files, environment()):
            record = replace(old.as_on_disk(path), options=options, progress="")
        records[job.name] = record
    return records


def next_time(clock: str) -> float:
    """The next moment at which the local clock shows HH:MM."""
    try:
        wanted = datetime.strptime(clock, "%H:%M").time()
    except ValueError:
        raise InputError(f"--until takes a time of day such as 07:00, not {clock!r}.") from None
    now = datetime.now()
    moment = datetime.combine(now.date(), wanted)
    return (moment if moment > now else moment + timedelta(days=1)).timestamp()


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


@dataclass
class Night:
    """Hands out turns in rounds, and keeps the summary current while they run."""

    jobs: Sequence[Job]
    path: Path
    place: Place
    deadline: float | None = None
    """In seconds since the epoch, as other machines have to keep it too."""
    stop: threading.Event = field(default_factory=threading.Event)
    on_turn: Callable[[Record], None] = lambda _: None

    def __post_init__(self) -> None:
        self.path = self.path.absolute()
        self._spent: dict[str, float] = defaultdict(float)
        self._over_since: float | None = None
        self._publish_after = 0.0
        self._is_published = False

    def run(self) -> Summary:
        with folder.claim(self.path) as self._work:
            self._records = resumed_records(self.jobs, self.path)
            self._open = {e.name: e for e in self.jobs if not self._records[e.name].finished}
            self.summary = Summary("running", _now(), "", self._records)
            try:
                self._take_turns()
            except OSError as error:
                raise SetupError(
                    f"The batch in {self.path} cannot go on: {error.strerror or error}. Once that "
                    "is fixed, the same command goes on from where it stopped."
                ) from error
            return self.summary

    def _take_turns(self) -> None:
        (self._work / GO).touch()
        self._publish()
        try:
            unchecked = [job for job in self._open.values() if not self._records[job.name].failure]
            self._round(unchecked, check_only=True)
            while self._open and not self._is_over():
                self._round(list(self._open.values()), check_only=False)
        finally:
            (self._work / GO).unlink(missing_ok=True)
            self._records.update({n: replace(r, progress="") for n, r in self._records.items()})
            left = any(record.has_work_left for record in self._records.values())
            self.summary.state = "unfinished" if left else "finished"
            self._publish()

    def _round(self, jobs: list[Job], *, check_only: bool) -> None:
        """Small models go first, and the time that they do not need passes to the larger ones."""
        tasks = sorted((self._task(job, check_only) for job in jobs), key=model_bytes)
        width = self.place.width
        waves = (math.ceil(left / width) for left in range(len(tasks), 0, -1))
        tasks = [replace(task, share=1 / count) for task, count in zip(tasks, waves, strict=True)]
        pending = {task.job.name: task for task in tasks}
        # The place is drained in a thread, so that this one can keep the time and the summary.
        turns: queue.Queue[Turn | Exception] = queue.Queue()
        draining = threading.Thread(target=_drain, args=(self.place, tasks, turns), daemon=True)
        draining.start()
        while pending:
            self.place.require_alive()
            try:
                turn = turns.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if self._is_abandoned():
                    return
            else:
                if isinstance(turn, Exception):
                    self.place.require_alive()
                    raise turn
                self._take(turn, pending.pop(turn.record.name))
            self._is_over()
            self._keep_current(pending)
        draining.join()

    def _task(self, job: Job, check_only: bool) -> Task:
        limit = job.options.max_time
        return Task(
            job=job,
            record=self._records[job.name],
            check_only=check_only,
            batch=self.path,
            work=self._work,
            environment=environment(),
            budget=None if limit is None else max(0.0, limit - self._spent[job.name]),
            deadline=self.deadline,
            share=1,
            grace=GRACE_SECONDS,
        )

    def _take(self, turn: Turn, task: Task) -> None:
        name = task.job.name
        self._records[name] = turn.record
        self._spent[name] += turn.seconds
        self._is_published = False
        if not turn.wants_more or (task.budget is not None and turn.seconds >= task.budget):
            del self._open[name]
        if turn.record != task.record:
            self.on_turn(turn.record)

    def _is_over(self) -> bool:
        is_late = self.deadline is not None and time.time() >= self.deadline
        if self.stop.is_set():
            (self._work / GO).unlink(missing_ok=True)
        if self._over_since is None and (is_late or self.stop.is_set()):
            self._over_since = time.monotonic()
        return self._over_since is not None

    def _is_abandoned(self) -> bool:
        """The night is over, and the turns still awaited have no worker."""
        if self._over_since is None:
            return False
        is_busy = any(each.name != GO for each in self._work.glob("*"))
        grace = GRACE_SECONDS if is_busy else 0
        return time.monotonic() - self._over_since > _PATIENCE_SECONDS + grace

    def _keep_current(self, pending: dict[str, Task]) -> None:
        if time.monotonic() < self._publish_after:
            return
        # A full disk must not end the night: the jobs report it, and space may come back.
        with contextlib.suppress(OSError):
            running = set(self._work.iterdir())
            for name, task in pending.items():
                if task.progress_file in running:
                    self._show_progress(name, task.progress_file)
            if not self._is_published:
                self._publish()

    def _show_progress(self, name: str, file: Path) -> None:
        with contextlib.suppress(OSError):
            progress, record = file.read_text(encoding="utf-8"), self._records[name]
            if progress and progress != record.progress:
                # The job is about to replace the files of its earlier repro.
                self._records[name] = replace(record.reopened(), progress=progress)
                self._is_published = False

    def _publish(self) -> None:
        started = time.monotonic()
        self.summary.updated = _now()
        publish(self.summary, self.path)
        self._is_published = True
        self._publish_after = started + (time.monotonic() - started) / _PUBLISHING_SHARE


def _drain(place: Place, tasks: list[Task], turns: "queue.Queue[Turn | Exception]") -> None:
    try:
        for turn in place.run(tasks) if tasks else ():
            turns.put(turn)
    except Exception as error:
        turns.put(error)
