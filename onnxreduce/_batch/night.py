"""One run of a batch: it starts the turns that the agenda picks, and keeps the summary current."""

import contextlib
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Protocol

from onnxreduce._batch import folder, notes
from onnxreduce._batch.agenda import Agenda, Pick
from onnxreduce._batch.fingerprint import environment, fingerprint, model_bytes
from onnxreduce._batch.known import KnownRepros
from onnxreduce._batch.plan import Job
from onnxreduce._batch.publish import publish
from onnxreduce._batch.record import Record
from onnxreduce._batch.summary import Summary
from onnxreduce._batch.task import GO, Earlier, Task, Turn
from onnxreduce._core.errors import InputError, SetupError
from onnxreduce._core.options import PYTHON_OPTIONS, has_own_judge

GRACE_SECONDS = 300.0
_PATIENCE_SECONDS = 10
_POLL_SECONDS = 0.5
_ESTIMATE_SECONDS = 30
# Writing the summary of a very large batch may take this share of the time at most.
_PUBLISHING_SHARE = 0.05


class Place(Protocol):
    """Where turns are taken."""

    def describe(self) -> str: ...

    def has_room(self, task: Task) -> bool:
        """Always true if nothing runs."""

    def start(self, task: Task, done: Callable[[Turn | Exception], None]) -> None:
        """`done` is called from another thread."""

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
        is_known = old and not old.error and options.keys().isdisjoint(PYTHON_OPTIONS)
        # Or see what a script of the user's gives now, which it does anyway if it has work left.
        if old and old.finished and ("data_loader_script" in options or has_own_judge(job.options)):
            is_known = False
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


def _iso_time(seconds_ahead: float = 0) -> str:
    moment = datetime.now().astimezone() + timedelta(seconds=seconds_ahead)
    return moment.isoformat(timespec="seconds")


@dataclass
class Night:
    """Runs the jobs until none is left, the deadline has come, or `stop` is set."""

    jobs: Sequence[Job]
    path: Path
    place: Place
    deadline: float | None = None
    """In seconds since the epoch, as other machines have to keep it too."""
    stop: threading.Event = field(default_factory=threading.Event)
    on_turn: Callable[[Record], None] = lambda _: None
    baseline: tuple[Path, Summary] | None = None

    def __post_init__(self) -> None:
        self.path = self.path.absolute()
        self._jobs = {job.name: job for job in self.jobs}
        self._spent: dict[str, float] = defaultdict(float)
        self._running: dict[str, Task] = {}
        self._ended: queue.Queue[tuple[Task, Turn | Exception]] = queue.Queue()
        self._had_company: set[str] = set()
        self._need_to_be_alone: set[str] = set()
        self._over_since: float | None = None
        self._publish_after = self._published_at = 0.0
        self._published: dict[str, Record] = {}

    def run(self) -> Summary:
        with folder.claim(self.path) as self._work:
            self._begin()
            try:
                self._take_turns()
            except OSError as error:
                raise SetupError(
                    f"The batch in {self.path} cannot continue: {error.strerror or error}. Fix "
                    "that, then run the same command to resume."
                ) from error
            return self.summary

    def _begin(self) -> None:
        records = self._records = resumed_records(self.jobs, self.path)
        self.summary = Summary("running", _iso_time(), "", records, notes=notes.read(self.path))
        self._sizes = {n: model_bytes(job, records[n].files) for n, job in self._jobs.items()}
        self._before: dict[str, Earlier] = {}
        if self.baseline:
            home, earlier = self.baseline
            self.summary.baseline = earlier.as_baseline(str(home), records)
            own = {each.best.fault: each.note for each in earlier.faults if each.note}
            self.summary.notes = earlier.notes | own | self.summary.notes
            self._before = {name: Earlier(home, each) for name, each in earlier.records.items()}
        self._known = KnownRepros()
        for each in (*(Earlier(self.path, e) for e in records.values()), *self._before.values()):
            self._known.add(each)
        past = [each.record for each in self._before.values()]
        self._agenda = Agenda(records, self._sizes, time.time(), self.deadline, past)

    def _take_turns(self) -> None:
        (self._work / GO).touch()
        self._publish()
        try:
            self._start_turns()
            while self._running and not self._is_abandoned():
                self.place.require_alive()
                with contextlib.suppress(queue.Empty):
                    self._take(*self._ended.get(timeout=_POLL_SECONDS))
                self._start_turns()
                self._keep_current()
        finally:
            (self._work / GO).unlink(missing_ok=True)
            self._records.update({n: replace(r, progress="") for n, r in self._records.items()})
            left = any(record.has_work_left for record in self._records.values())
            self.summary.state, self.summary.expected_end = "unfinished" if left else "finished", ""
            self._publish()

    def _start_turns(self) -> None:
        while not self._is_over() and (pick := self._agenda.next(time.time())):
            task = self._task(pick)
            if not self.place.has_room(task):
                if name := self._agenda.to_pause(pick, time.time()):
                    with contextlib.suppress(OSError):
                        self._running[name].pause_file.touch()
                return
            self._agenda.start(pick, time.time())
            self._running[pick.name] = task
            self._had_company.update(self._running if len(self._running) > 1 else ())
            self.place.start(task, partial(self._note_end, task))

    def _note_end(self, task: Task, turn: Turn | Exception) -> None:
        self._ended.put((task, turn))

    def _task(self, pick: Pick) -> Task:
        name, job, record = pick.name, self._jobs[pick.name], self._records[pick.name]
        limit = job.options.max_time
        return Task(
            job=job,
            record=record,
            check_only=pick.check_only,
            batch=self.path,
            work=self._work,
            environment=environment(),
            budget=None if limit is None else max(0.0, limit - self._spent[name]),
            deadline=self.deadline,
            overrun=min(GRACE_SECONDS / 2, self._agenda.overrun_seconds(name)),
            grace=GRACE_SECONDS,
            size=self._sizes[name],
            open_jobs=self._agenda.open_jobs,
            is_alone=name in self._need_to_be_alone,
            before=self._before.get(name),
            known=self._known.likely_in(record),
        )

    def _take(self, task: Task, turn: Turn | Exception) -> None:
        if isinstance(turn, Exception):
            self.place.require_alive()
            raise turn
        name, record, wants_more = task.job.name, turn.record, turn.wants_more
        if turn.lacks_memory and name in self._had_company and not task.is_alone:
            self._need_to_be_alone.add(name)
            record, wants_more = replace(task.record.reopened(), seconds=record.seconds), True
        del self._running[name]
        task.pause_file.unlink(missing_ok=True)
        self._records[name] = record
        self._sizes[name] = model_bytes(task.job, record.files)
        self._spent[name] += turn.seconds
        self._known.add(Earlier(self.path, record))
        has_time = task.budget is None or turn.seconds < task.budget
        self._agenda.end(name, time.time(), wants_more=wants_more and has_time)
        if record != task.record:
            self.on_turn(record)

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
        busy = (each for each in self._running.values() if each.progress_file.exists())
        grace = max((each.overrun + each.grace for each in busy), default=0)
        is_silent = self._ended.empty()
        return is_silent and time.monotonic() - self._over_since > _PATIENCE_SECONDS + grace

    def _keep_current(self) -> None:
        if time.monotonic() < self._publish_after:
            return
        for name, task in self._running.items():
            with contextlib.suppress(OSError):
                if progress := task.progress_file.read_text(encoding="utf-8"):
                    # The job is about to replace the files of its earlier repro.
                    self._records[name] = replace(task.record.reopened(), progress=progress)
        is_recent = time.monotonic() - self._published_at < _ESTIMATE_SECONDS
        if is_recent and self._records == self._published:
            return
        left = self._agenda.seconds_left(time.time())
        self.summary.expected_end = "" if left is None else _iso_time(left)
        # A full disk must not end the night: the jobs report it, and space may come back.
        with contextlib.suppress(OSError):
            self._publish()

    def _publish(self) -> None:
        started = time.monotonic()
        self.summary.updated = _iso_time()
        # Nor must a notes file that someone is editing.
        with contextlib.suppress(InputError):
            self.summary.notes |= notes.read(self.path)
        publish(self.summary, self.path)
        self._published, self._published_at = dict(self._records), started
        pause = (time.monotonic() - started) / _PUBLISHING_SHARE
        self._publish_after = started + max(_POLL_SECONDS, pause)
