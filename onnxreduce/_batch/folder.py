"""The batch's folder: who may use it, and what an earlier night left there."""

import contextlib
import json
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from onnxreduce._api.folder import LOCK, holds_files, read_marker
from onnxreduce._batch.summary import Summary
from onnxreduce._core import files
from onnxreduce._core.errors import InputError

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
    lock = FileLock(path / LOCK, thread_local=False)
    work = path / _WORK / uuid.uuid4().hex
    with contextlib.ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock.acquire(timeout=_LOCK_SECONDS))
            files.write_text(path / MARKER, json.dumps(_FORMAT) + "\n")
            shutil.rmtree(work.parent, ignore_errors=True)
            stack.callback(shutil.rmtree, work.parent, ignore_errors=True)
            work.mkdir(parents=True)
        except Timeout:
            raise InputError(
                f"Another batch is using {path}. onnxreduce status shows how far it is."
            ) from None
        except OSError as error:
            raise InputError(
                f"The folder {path} cannot be written: {error.strerror}. Choose another with -o."
            ) from error
        yield work


def is_batch(path: Path) -> bool:
    marker = read_marker(path / MARKER, str(_FORMAT["format"]))
    if not marker:
        return False
    if marker.get("version") != _FORMAT["version"]:
        raise InputError(f"{path} was written by a newer onnxreduce. Upgrade to use it.")
    return True


def require_ours(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Name a folder with -o.")
    if not is_batch(path) and holds_files(path, MARKER):
        raise InputError(
            f"{path} holds files that are not a batch's. Name a new or empty folder with -o."
        )


def stored_summary(path: Path) -> Summary | None:
    try:
        return Summary.from_json(json.loads((path / SUMMARY).read_bytes()))
    except (OSError, ValueError, KeyError, TypeError):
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
        summary.state = "unfinished"
        summary.records = {n: replace(r, progress="") for n, r in summary.records.items()}
    return summary


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path / LOCK, timeout=0):
            return False
    except OSError:
        return True  # Timeout is one. With no right to write, believe the summary.
