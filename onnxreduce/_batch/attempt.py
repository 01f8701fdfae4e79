"""A job's own process: it checks, reduces or fixes turn by turn, and keeps its workers warm."""

import contextlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxreduce._batch import outcome, reuse
from onnxreduce._batch.fingerprint import fingerprint
from onnxreduce._batch.plan import Job
from onnxreduce._batch.record import Record
from onnxreduce._batch.task import Task, Turn
from onnxreduce._core.budget import Budget
from onnxreduce._core.child import Parent
from onnxreduce._core.errors import BadModel, OnnxReduceError, OutOfMemory, Stopped
from onnxreduce._core.options import script_and_function
from onnxreduce._core.results import Progress
from onnxreduce._core.words import activity, count
from onnxreduce._fix.fix import fix_session
from onnxreduce._fix.workarounds import workarounds
from onnxreduce._graph import load, weights
from onnxreduce._inputs.samples import input_paths
from onnxreduce._run.stock import Stock
from onnxreduce._session.fingerprint import programs
from onnxreduce._session.opening import open_run
from onnxreduce._session.run import RunSession
from onnxreduce._shrink.reduce import check_first, reduce_checked

_POLL_SECONDS = 0.2


def main(parent: Parent, work: str) -> None:
    stop, stock = threading.Event(), Stock(Path(work))
    # Slurm and systemd signal every process, not only the batch's own.
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    while True:
        task, variables = parent.receive()
        os.environ.update(variables)
        stop.clear()
        with _watched(task, stop) as budget:
            turn = _Attempt(task, budget, stock).run()
        if (failure := turn.record.failure) and failure.output and not failure.rounding:
            stock.close()  # A kernel that goes wrong may have written anywhere.
        parent.send(turn)


@contextlib.contextmanager
def _watched(task: Task, stop: threading.Event) -> Iterator[Budget]:
    """A budget that follows the clock, and what the batch says through its work folder."""
    pause, has_ended = threading.Event(), threading.Event()

    def watch() -> None:
        while not has_ended.wait(_POLL_SECONDS):
            if task.is_called_off:
                stop.set()
            if task.is_late or task.pause_file.exists():
                pause.set()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield Budget(task.seconds(), stop, pause)
    finally:
        has_ended.set()


class _FailureSeen(Exception):
    """Ends a turn after the first check, which the journal keeps for the next."""


class _Attempt:
    def __init__(self, task: Task, budget: Budget, stock: Stock) -> None:
        self._task, self._budget, self._stock = task, budget, stock

    def run(self) -> Turn:
        try:
            record = self._in_its_folder()
        except Stopped:
            return Turn(self._task.cut_short(), wants_more=True)
        except BadModel as error:
            return Turn(self._task.failed(str(error), "bad-model"))
        except OnnxReduceError as error:
            # A SIGTERM for the whole session kills the runtimes too, which is no fault of the job.
            if self._budget.spent == "interrupted":
                return Turn(self._task.cut_short())
            return Turn(self._task.failed(str(error)), lacks_memory=isinstance(error, OutOfMemory))
        except Exception:
            error_text = f"A bug in onnxreduce; please report it.\n{traceback.format_exc()}"
            return Turn(self._task.failed(error_text))
        return Turn(record, wants_more=not record.finished)

    def _note(self, **fields: Any) -> None:
        self._task = replace(self._task, record=replace(self._task.record, **fields))

    def _in_its_folder(self) -> Record:
        task, job = self._task, self._task.job
        os.chdir(job.home)
        files = _files_read(job)
        if (stamp := fingerprint(job, files, task.environment)) != task.record.fingerprint:
            self._note(files=files, fingerprint=stamp, failure=None, state="waiting", repros=[])
        run = job.model, job.inputs or None, job.options, task.directory
        with open_run(*run, self._note_progress, self._budget, self._stock) as session:
            self._note(environment=outcome.environment_of(session.environment))
            known = reuse.with_patterns(task)
            session.patterns = [pattern for pattern, *_ in known]
            try:
                with self._measuring_its_check(session):
                    record = self._fix(session) if job.options.fix else self._reduce(session, known)
            except _FailureSeen:
                self._note(**outcome.traits_of_the_failure(session))
                taken_over = reuse.unchanged_since_the_baseline(session, self._task)
                return taken_over or self._task.cut_short()
            return replace(record, check_seconds=self._task.record.check_seconds)

    @contextlib.contextmanager
    def _measuring_its_check(self, session: RunSession) -> Iterator[None]:
        started, journal = time.monotonic(), session.scheduler.journal
        try:
            yield
        finally:
            if self._task.check_only:
                # The mean has the reference's time too, and the first build is by far the slowest.
                mean = (time.monotonic() - started) / max(1, journal.checks - journal.resumed)
                builds = (each.seconds for each in outcome.whole_checks(session))
                seconds = max(mean, self._task.record.check_seconds, *builds)
                self._note(check_seconds=round(seconds, 2))

    def _fix(self, session: RunSession) -> Record:
        result = fix_session(session, self._task.job.model)
        record = outcome.record_of_a_fix(self._task, result)
        return replace(record, finished=not result.is_cut_short)

    def _reduce(self, session: RunSession, known: reuse.Known) -> Record:
        first, source = check_first(session)
        if first.verdict.fails and not first.harm and known:
            session.report_progress("known faults", first.verdict.failure)
            if record := reuse.as_a_known_fault(session, self._task, known, first.verdict, source):
                return record
        # A known fault must not hide a new one from the gate, tonight or in a later night.
        result = reduce_checked(session, first, source, workarounds, looks_behind=True)
        # Time may also have run out after the search, in the diagnosis or the hunt for more faults.
        is_cut_short = result.verified and self._budget.spent
        return replace(outcome.record_of(self._task, result), finished=not is_cut_short)

    def _note_progress(self, state: Progress) -> None:
        failure = self._task.record.failure or state.failure
        self._note(original_nodes=state.original_nodes, failure=failure)
        if self._task.check_only and failure:
            raise _FailureSeen
        progress = (
            f"{activity(state.phase)}: {count(state.nodes, 'node')}, {count(state.checks, 'check')}"
        )
        with contextlib.suppress(OSError):
            self._task.progress_file.write_text(progress, encoding="utf-8")


def _files_read(job: Job) -> list[str]:
    paths = set(programs(job.options))
    for path in (*input_paths(job.inputs), *input_paths(job.options.expected)):
        paths.update([path, *path.rglob("*")])
    if script := job.keywords.get("data_loader_script"):
        paths.add(Path(script_and_function(script)[0]))
    for model in map(Path, filter(None, (job.model, job.options.reference_model))):
        paths.add(model)
        with contextlib.suppress(OnnxReduceError):
            paths.update(model.parent / each for each in weights.locations(load.parse(model)))
    return sorted(str(path.absolute()) for path in paths)
