"""The run folder: who may use it, and when its journal may be trusted."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from onnxreduce._core import files
from onnxreduce._core.errors import InputError
from onnxreduce._core.file_names import (
    CALIBRATION_CACHE,
    FP32_NODES,
    TIMING_CACHE,
    TRTEXEC_FLAGS,
    TWIN,
    WEIGHTS,
    WORKAROUND,
)

_FORMAT = "onnxreduce-run"
FORMAT_VERSION = 1
MARKER = "run.json"
JOURNAL = "journal.jsonl"
TIMINGS = "timings"
LOCK = ".lock"
_SCRATCH = ".scratch"
_PREVIOUS = "previous"
FIXED, PARTLY_FIXED = "fixed.onnx", "partial.onnx"
RESULT_FILES = (
    *(name + end for name in (FIXED, PARTLY_FIXED, TWIN, WORKAROUND) for end in ("", ".data")),
    FP32_NODES,
    TRTEXEC_FLAGS,
    "repro.onnx",
    "repro.onnx.data",
    "inputs.npz",
    "expected.npz",
    "actual.npz",
    "passing.onnx",
    "passing.npz",
    TIMING_CACHE,
    CALIBRATION_CACHE,
    "build.log",
    "repro.py",
    "report.json",
    "report.md",
    "report.html",
    "bundle.zip",
    "other",
    "faults",
)


class RunFolder:
    """The folder that one run has locked for its journal and its results."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.scratch = path / _SCRATCH

    def adopt(self, fingerprint: str) -> str | None:
        """Make this the folder of the run with this fingerprint.

        The files of any other run move into a folder below it, whose name is returned.
        """
        stored = read_marker(self.path / MARKER, _FORMAT).get("fingerprint")
        moved = None
        old = [
            self.path / name
            for name in (*RESULT_FILES, JOURNAL, TIMINGS)
            if (self.path / name).exists()
        ]
        if stored != fingerprint and old:
            numbered = (self.path / _PREVIOUS / str(number) for number in itertools.count(1))
            archive = next(each for each in numbered if not each.exists())
            archive.mkdir(parents=True)
            shutil.copy(self.path / MARKER, archive)
            for each in old:
                each.rename(archive / each.name)
            moved = archive.relative_to(self.path).as_posix()
        _write_marker(self.path, fingerprint)
        return moved


def remove_results(folder: Path, keep: Sequence[str] = ()) -> None:
    for path in (folder / name for name in RESULT_FILES if name not in keep):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def claim(path: Path, sources: Sequence[object]) -> Iterator[RunFolder]:
    """Lock the folder for one run. `sources` are the user's files, which must stay as they are."""
    path = path.absolute()
    _require_ours(path, sources)
    existed = path.exists()
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / LOCK, thread_local=False)
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another run is using {path}. Wait for it, or choose another folder with -o."
        ) from None
    except OSError as error:
        raise InputError(
            f"The folder {path} cannot be written: {error.strerror}. Choose another with -o."
        ) from error
    folder = RunFolder(path)
    try:
        if not (path / MARKER).exists():
            _write_marker(path, None)
        _clear_scratch(folder)
        folder.scratch.mkdir(exist_ok=True)
        yield folder
    finally:
        _clear_scratch(folder)
        unused = {each.name for each in path.iterdir()} <= {MARKER, LOCK}
        if unused:
            (path / MARKER).unlink(missing_ok=True)
        lock.release()
        if unused:
            with contextlib.suppress(OSError):
                (path / LOCK).unlink(missing_ok=True)
                if not existed:
                    path.rmdir()


def _clear_scratch(folder: RunFolder) -> None:
    for leftover in folder.path.glob(f".*{files.PARTIAL_SUFFIX}"):
        leftover.unlink()
    for each in folder.scratch.glob("*"):
        if each.name != WEIGHTS or not _links_to_scratch(folder.path / "repro.onnx"):
            shutil.rmtree(each, ignore_errors=True)
            with contextlib.suppress(OSError):
                each.unlink()
    with contextlib.suppress(OSError):
        folder.scratch.rmdir()


def _links_to_scratch(repro: Path) -> bool:
    """Whether this is an unfinished run's repro, which points at the weights in scratch."""
    if not repro.is_file() or repro.stat().st_size > 256 << 20:
        return False
    return f"{_SCRATCH}/{WEIGHTS}".encode() in repro.read_bytes()


def _require_ours(path: Path, sources: Sequence[object]) -> None:
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Name a folder with -o.")
    marker = read_marker(path / MARKER, _FORMAT)
    if not marker and holds_files(path, MARKER):
        raise InputError(
            f"{path} holds files that onnxreduce did not write. Name a new or empty folder with -o."
        )
    if marker.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer onnxreduce. Upgrade, or use another -o.")
    for source in (Path(each) for each in sources if isinstance(each, str | os.PathLike)):
        if any(source.resolve().is_relative_to(path.resolve() / name) for name in RESULT_FILES):
            raise InputError(f"This run would replace {source}. Choose another folder with -o.")


def holds_files(path: Path, marker_name: str) -> bool:
    """Whether the folder has files, apart from those that a kill leaves before it is marked."""
    harmless = {LOCK, f".{marker_name}{files.PARTIAL_SUFFIX}"}
    return any(each.name not in harmless for each in path.glob("*"))


def read_marker(file: Path, format_name: str) -> dict[str, object]:
    """The marker file's content; empty if it is missing, damaged or of another format."""
    try:
        marker = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return marker if isinstance(marker, dict) and marker.get("format") == format_name else {}


def _write_marker(path: Path, fingerprint: str | None) -> None:
    marker = {"format": _FORMAT, "version": FORMAT_VERSION, "fingerprint": fingerprint}
    files.write_text(path / MARKER, json.dumps(marker) + "\n")
