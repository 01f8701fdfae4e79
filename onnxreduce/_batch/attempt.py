"""A job's own process: it calls `reduce` or `fix` turn by turn, and records what came of it."""

import contextlib
import functools
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import onnxreduce
from onnxreduce._batch.fingerprint import fingerprint
from onnxreduce._batch.plan import Job
from onnxreduce._batch.summary import Record, Repro
from onnxreduce._batch.task import Task, Turn
from onnxreduce._core.child import Parent
from onnxreduce._core.errors import OnnxReduceError, Stopped
from onnxreduce._core.options import script_and_function
from onnxreduce._core.results import FixResult, Progress, Result
from onnxreduce._core.words import count
from onnxreduce._fix import report as fix
from onnxreduce._graph import load, weights
from onnxreduce._inputs.samples import input_paths
from onnxreduce._report import wording
from onnxreduce._session.fingerprint import programs

_POLL_SECONDS = 0.2


def main(parent: Parent) -> None:
    stop = threading.Event()
    # Slurm and systemd signal every process, not only the batch's own.
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    current: list[Task] = []
    threading.Thread(target=_watch, args=(current, stop), daemon=True).start()
    while True:
        task, seconds = parent.receive()
        stop.clear()
        current[:] = [task]
        parent.send(attempt(task, seconds, stop, functools.partial(_report, task)))


def _report(task: Task, progress: str) -> None:
    with contextlib.suppress(OSError):
        task.progress_file.write_text(progress, encoding="utf-8")


def _watch(current: list[Task], stop: threading.Event) -> None:
    while True:
        if any(task.is_called_off for task in current):
            stop.set()
        time.sleep(_POLL_SECONDS)


class _FailureSeen(Exception):
    """Ends `reduce` after its first check, which the journal keeps for the next turn."""


def attempt(
    task: Task, seconds: float | None, stop: threading.Event, report: Callable[[str], None]
) -> Turn:
    job, started = task.job, time.monotonic()

    def is_cut_short() -> bool:
        return stop.is_set() or (seconds is not None and time.monotonic() - started >= seconds)

    def progress(state: Progress) -> None:
        nonlocal task
        failure = task.record.failure or state.failure
        record = replace(task.record, original_nodes=state.original_nodes, failure=failure)
        task = replace(task, record=record)
        if task.check_only and failure:
            raise _FailureSeen
        report(f"{state.phase}: {count(state.nodes, 'node')}, {count(state.checks, 'check')}")

    try:
        os.chdir(job.home)
        files = _files_read(job)
        stamp = fingerprint(job, files, task.environment)
        if stamp != task.record.fingerprint:
            record = replace(task.record, files=files, fingerprint=stamp, failure=None)
            task = replace(task, record=record.reopened())
        command = onnxreduce.fix if job.options.fix else onnxreduce.reduce
        keywords = {**job.keywords, "max_time": seconds, "progress": progress, "stop": stop}
        result = command(job.model, job.inputs or None, output_dir=task.directory, **keywords)
    except (_FailureSeen, Stopped):
        return Turn(task.cut_short(), wants_more=True)
    except OnnxReduceError as error:
        # A SIGTERM for the whole session kills the runtimes too, which is no fault of the job.
        return Turn(task.cut_short() if stop.is_set() else task.failed(str(error)))
    except Exception:
        error_text = f"A bug in onnxreduce; please report it.\n{traceback.format_exc()}"
        return Turn(task.failed(error_text))
    if isinstance(result, FixResult):
        record = replace(_fix_record(task, result), finished=not result.is_cut_short)
        return Turn(record, wants_more=result.is_cut_short)
    # Time may also have run out after the search, in the diagnosis or the hunt for more faults.
    unfinished = result.verified and is_cut_short()
    return Turn(replace(_record(task, result), finished=not unfinished), wants_more=unfinished)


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


def _record(task: Task, result: Result) -> Record:
    notes = [*result.notes, *_warnings([result, *result.further])]
    record = replace(task.record, original_nodes=result.original_nodes, notes=notes, repros=[])
    if not result.verified:
        return replace(record, state="flaky" if record.failure else "passes")
    record = replace(record, failure=result.original_failure)
    if result.status == "no-local-culprit":
        return replace(record, state="no-local-culprit")
    if task.job.options.anonymize and result.anonymization is None:
        return replace(record, state="fails")
    repros = [_repro(task, each) for each in (result, *result.further)]
    state = "reduced" if result.status == "reduced" else "partial"
    return replace(record, state=state, repros=repros)


def _fix_record(task: Task, result: FixResult) -> Record:
    is_private = task.job.options.anonymize
    reduced = (each for each in result.faults if each.status != "no-local-culprit")
    shown = [each for each in reduced if each.anonymization or not is_private]
    summary = [] if result.status == "passes" else fix.summary(result)
    return replace(
        task.record,
        state=result.status,
        failure=result.failure,
        original_nodes=result.original_nodes,
        notes=[*summary, *result.notes, *_warnings(shown)],
        repros=[_repro(task, each) for each in shown],
    )


def _warnings(results: Iterable[Result]) -> list[str]:
    return list(filter(None, ((each.anonymization or {}).get("warning") for each in results)))


def _repro(task: Task, result: Result) -> Repro:
    assert result.failure
    diagnosis = result.diagnosis
    return Repro(
        job=task.job.name,
        fault=result.fault,
        directory=result.directory.relative_to(task.batch).as_posix(),
        failure=result.failure,
        operators=list(dict.fromkeys(node.op_type for node in result.nodes)),
        nodes=len(result.nodes),
        bytes=result.repro_bytes,
        minimal=result.minimal,
        runtime=wording.runtime(result),
        verdict=diagnosis.verdict if diagnosis else "",
        headline=diagnosis.headline if diagnosis else "",
        switches=diagnosis.switches if diagnosis else (),
    )
