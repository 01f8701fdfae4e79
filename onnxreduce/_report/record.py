"""report.json: the result as plain data."""

import json
import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from onnxreduce._core.results import FixResult, Result
from onnxreduce._core.thresholds import MISS_CHANCE
from onnxreduce._judge.criterion import Criterion

FORMAT = "onnxreduce-report"
FIX_FORMAT = "onnxreduce-fix"
VERSION = 1

_MOST_TRIES = 50


def data(result: Result, criterion: Criterion | None = None) -> dict[str, Any]:
    """The content of report.json, for a result that has been scrubbed."""
    found = {"format": FORMAT, "version": VERSION, **_fields(result)}
    found["criterion"] = criterion and criterion.to_json()
    return dict(_plain(found, result.directory))


def text(result: Result, criterion: Criterion | None = None) -> str:
    return as_text(data(result, criterion))


def fix_data(result: FixResult) -> dict[str, Any]:
    return dict(
        _plain({"format": FIX_FORMAT, "version": VERSION, **_fields(result)}, result.directory)
    )


def as_text(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def tries(failed_builds: int, builds: int) -> int:
    """How many builds must pass before the failure counts as gone."""
    if not 0 < failed_builds < builds:
        return 1
    needed = math.log(MISS_CHANCE) / math.log1p(-failed_builds / (builds + 1))
    return min(_MOST_TRIES, math.ceil(needed))


def _fields(result: Result | FixResult) -> dict[str, Any]:
    """Without the lines of the user's source code, as the file is made to be posted."""
    return asdict(
        result, dict_factory=lambda pairs: {k: v for k, v in pairs if k != "exported_from"}
    )


def _plain(value: Any, directory: Path) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(each, directory) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, directory) for each in value]
    if isinstance(value, Path):
        return Path(os.path.relpath(value, directory)).as_posix()
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)
