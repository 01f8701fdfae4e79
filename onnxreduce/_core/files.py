"""The names of a run folder's files, and writing so that a crash never leaves half of one."""

import hashlib
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from onnxreduce._core.errors import SetupError

TIMING_CACHE, CALIBRATION_CACHE = "timing.cache", "calibration.cache"
TWIN, WORKAROUND = "twin.onnx", "workaround.onnx"
FIXED, WITH_EXTRA_OUTPUTS, PARTLY_FIXED = "fixed.onnx", "extra_outputs.onnx", "partial.onnx"
FP32_NODES, TRTEXEC_FLAGS = "fp32_nodes.json", "trtexec_flags.txt"
# Every candidate's large weights point into this one file.
SCRATCH, WEIGHTS = ".scratch", "weights.bin"
WEIGHTS_IN_SCRATCH = f"{SCRATCH}/{WEIGHTS}"

REPORTS = ("report.md", "report.html", "report.json")
OF_A_FIX = (
    *(name + end for name in (FIXED, WITH_EXTRA_OUTPUTS, PARTLY_FIXED) for end in ("", ".data")),
    *(FP32_NODES, TRTEXEC_FLAGS),
)
OF_A_REPRO = (
    *(name + end for name in ("repro.onnx", TWIN, WORKAROUND) for end in ("", ".data")),
    *("inputs.npz", "expected.npz", "actual.npz", "passing.onnx", "passing.npz"),
    *(TIMING_CACHE, CALIBRATION_CACHE, "build.log", "repro.py", "bundle.zip"),
)


def partial_path(path: Path) -> Path:
    """Where `atomic` writes the file until it is complete."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds."""
    temporary = partial_path(path)
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="replace", newline="\n")


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(data)


def digest(path: Path) -> str:
    content = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            content.update(chunk)
    return content.hexdigest()


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    """Like `np.savez`, but for any name (`file` too), with no pickle and no timestamps."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, portable(value), allow_pickle=False)


def portable(value: Any) -> np.ndarray:
    """The same values in a type that plain NumPy can store: BF16 and its kin are widened."""
    array = np.asarray(value)
    if array.dtype == object:
        return array.astype(str)
    if array.dtype.type.__module__ == "ml_dtypes":
        return array.astype(np.int8 if "int" in array.dtype.name else np.float32)
    return array


def map_and_remove(path: Path) -> np.ndarray:
    """The file's bytes. Its space is freed as soon as they are dropped."""
    # Windows cannot unlink a mapped file, but can delete one when its last handle closes.
    on_close = getattr(os, "O_TEMPORARY", 0)
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | on_close)) as file:
        data = np.memmap(file, np.uint8, "r")
    if not on_close:
        path.unlink()
    return data


def require_space(folder: Path, size: int, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise SetupError(
            f"{purpose} needs {size / 2**20:,.0f} MiB in {folder}, but only "
            f"{free / 2**20:,.0f} MiB are free. Free some space or choose another folder with -o."
        )
