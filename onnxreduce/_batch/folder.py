"""The batch's folder: who may use it, and what an earlier night left there."""

import contextlib
import json
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from onnxreduce._batch import notes
from onnxreduce._batch.summary import Summary
from onnxreduce._core import files
from onnxreduce._core.errors import InputError, disk_errors
from onnxreduce._run import folder as run_folder

MARKER = "batch.json"
SUMMARY = "summary.json"
_FORMAT = {"format": "onnxreduce-batch", "version": 1}
_WORK = ".work"
# `status` takes the lock for a moment.
_LOCK_SECONDS = 2


@contextlib.contextmanager
def claim(path: Path) -> Iterator[Path]:
    """Lock the folder, and yield a fresh one inside it for this night's temporary files."""
    require_ours(path)
    busy = f"Another batch is using {path}. onnxreduce status shows its progress."
    lock, work = run_folder.locked(path, _LOCK_SECONDS, busy), path / _WORK / uuid.uuid4().hex
    try:
        with disk_errors():
            files.write_text(path / MARKER, json.dumps(_FORMAT) + "\n")
            shutil.rmtree(work.parent, ignore_errors=True)
            work.mkdir(parents=True)
        yield work
    finally:
        shutil.rmtree(work.parent, ignore_errors=True)
        lock.release()


def is_batch(path: Path) -> bool:
    return bool(run_folder.read_marker(path / MARKER, _FORMAT))


def require_ours(path: Path) -> None:
    run_folder.require_ours(path, MARKER, _FORMAT, "holds files that are not a batch's")


def stored_summary(path: Path) -> Summary | None:
    try:
        return Summary.from_json(json.loads((path / SUMMARY).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def status(path: Path) -> Summary:
    """The summary, corrected if the batch was killed before it could say so."""
    if not is_batch(path):
        raise InputError(f"{path} is not the folder of a batch. Name the one given to batch -o.")
    is_running = _is_locked(path)
    summary = stored_summary(path)
    if summary is None:
        raise InputError(f"{path / SUMMARY} is missing or damaged. Running the batch writes it.")
    if summary.state == "running" and not is_running:
        summary.state, summary.expected_end = "unfinished", ""
        summary.records = {n: replace(r, progress="") for n, r in summary.records.items()}
    summary.notes |= notes.read(path)
    return summary


def baseline(path: Path, output: Path) -> tuple[Path, Summary]:
    """The earlier night, which is only read."""
    earlier, own = path.resolve(), output.resolve()
    if earlier.is_relative_to(own) or own.is_relative_to(earlier):
        raise InputError(
            "--baseline and -o name the same folder, or one inside the other. Give each night a "
            "folder of its own."
        )
    if not is_batch(path):
        raise InputError(
            f"--baseline names {path}, which is not the folder of a batch. Name an earlier night's "
            "-o, or leave it out on the first night."
        )
    if (summary := status(path)).state == "running":
        raise InputError(f"The baseline in {path} is still running. Wait for it, or stop it.")
    return path.absolute(), summary


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path / run_folder.LOCK, timeout=0):
            return False
    except OSError:
        return True  # Timeout is one. With no right to write, believe the summary.
