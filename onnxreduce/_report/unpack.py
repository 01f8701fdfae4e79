"""Opening a run folder or a bundle, which may come from a stranger."""

import json
import stat
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import psutil
from onnx import ModelProto

from onnxreduce._core.errors import InputError
from onnxreduce._core.files import CALIBRATION_CACHE, require_space
from onnxreduce._graph import load, weights
from onnxreduce._report import record

MOST_MEMBERS = 100_000
MOST_BYTES = 64 << 30
MOST_REPORT_BYTES = 64 << 20
_NEEDED = {"report.json", "repro.onnx", "repro.onnx.data", "inputs.npz", "expected.npz"}
_NEEDED.add(CALIBRATION_CACHE)


def folder_of(path: Path, temporary: Path) -> Path:
    """The folder itself, or `temporary` with the few files of the bundle that a replay reads."""
    if path.is_dir():
        return path
    if not path.is_file():
        raise InputError(f"{path} does not exist. Name a run's folder or its bundle.zip.")
    with archive(path) as opened:
        for member in opened.infolist():
            written = PureWindowsPath(member.filename)
            if written.anchor or ".." in written.parts or stat.S_ISLNK(member.external_attr >> 16):
                raise _leaves(path, member.filename)
        needed = [each for each in opened.infolist() if each.filename in _NEEDED]
        require_space(temporary, sum(each.file_size for each in needed), f"Unpacking {path.name}")
        for member in needed:
            opened.extract(member, temporary)
    return temporary


def read_report(folder: Path, source: Path) -> dict[str, Any]:
    path = inside(folder, "report.json", source)
    if path.stat().st_size > MOST_REPORT_BYTES:
        raise InputError(f"The report.json in {source} is over {MOST_REPORT_BYTES >> 20} MiB.")
    try:
        report = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        report = None
    if isinstance(report, dict) and report.get("format") == record.FIX_FORMAT:
        raise InputError(
            f"{source} was written by onnxreduce fix. Name one of its repros, such as faults/1 in "
            "it, or run onnxreduce check on its fixed.onnx."
        )
    if not isinstance(report, dict) or report.get("format") != record.FORMAT:
        raise InputError(f"The report.json in {source} is damaged, or not one of onnxreduce's.")
    if report.get("version") != record.VERSION:
        raise InputError(f"{source} was written by a newer onnxreduce. Upgrade to read it.")
    if not report.get("failure"):
        raise InputError(f"{source} holds no repro: its model did not fail.")
    return report


@contextmanager
def undamaged(source: Path) -> Iterator[None]:
    """For reading a report's fields, any of which may be missing or of another type."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"The report.json in {source} is damaged ({error!r}).") from error


def blames_conversion(report: dict[str, Any]) -> bool:
    return bool((report.get("conversion") or {}).get("is_harmful"))


def read_repro(folder: Path, source: Path) -> ModelProto:
    """The model without its external data, once it is known that no file leads elsewhere."""
    model = load.parse(inside(folder, "repro.onnx", source))
    for location in weights.locations(model):
        inside(folder, PurePosixPath(*PureWindowsPath(location).parts).as_posix(), source)
    with archive(inside(folder, "inputs.npz", source)) as inputs:
        if sum(each.file_size for each in inputs.infolist()) > psutil.virtual_memory().available:
            raise InputError(f"The inputs in {source} are larger than this machine's free memory.")
    return model


@contextmanager
def archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as opened:
            members = opened.infolist()
            # Reading a member stops at its declared size, so these figures can be trusted.
            if len(members) > MOST_MEMBERS or sum(m.file_size for m in members) > MOST_BYTES:
                raise InputError(
                    f"{path.name} unpacks to more than {MOST_BYTES >> 30} GiB or "
                    f"{MOST_MEMBERS:,} files. If you trust it, unzip it and run onnxreduce check."
                )
            if any(each.compress_type > zipfile.ZIP_DEFLATED for each in members):
                raise NotImplementedError("it is not compressed with Deflate")
            yield opened
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise InputError(
            f"{path.name} is not a readable zip file ({error}). Name a run's folder or its "
            "bundle.zip, or download it again."
        ) from error


def inside(folder: Path, name: str, source: Path) -> Path:
    """The folder's file of this name. Raises if it is missing, or a link that leads out."""
    path = folder / name
    try:
        if not path.resolve().is_relative_to(folder.resolve()):
            raise _leaves(source, name)
    except (RuntimeError, ValueError):
        raise _leaves(source, name) from None
    if not path.is_file():
        raise InputError(f"{source} has no {name!r}. Name a finished run's folder or its bundle.")
    return path


def _leaves(source: Path, name: str) -> InputError:
    return InputError(f"{source} is refused: {name!r} leads out of it. Ask for the bundle again.")
