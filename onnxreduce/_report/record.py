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
from onnxreduce._core.words import strict_json
from onnxreduce._judge.criterion import Criterion

FORMAT = "onnxreduce-report"
FIX_FORMAT = "onnxreduce-fix"
VERSION = 1

_MOST_TRIES = 50
_PRIVATE = "exported_from"


def data(result: Result | FixResult, criterion: Criterion | None = None) -> dict[str, Any]:
    """The content of report.json, for a result that has been scrubbed."""
    return dict(json.loads(text(result, criterion)))


def text(result: Result | FixResult, criterion: Criterion | None = None) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, Path):
            return Path(os.path.relpath(value, result.directory)).as_posix()
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    # Without the lines of the user's source code, as the file is made to be posted.
    fields = asdict(result, dict_factory=lambda pairs: {k: v for k, v in pairs if k != _PRIVATE})
    if isinstance(result, Result):
        fields["criterion"] = criterion and criterion.to_json()
    kind = FORMAT if isinstance(result, Result) else FIX_FORMAT
    return strict_json({"format": kind, "version": VERSION, **fields}, plain) + "\n"


def tries(failed_builds: int, builds: int, *, times_tactics: bool = False) -> int:
    """How many builds must pass before the failure counts as gone.

    Where tactics are timed, a few failures in a row do not show that the next build fails too.
    """
    if not (0 < failed_builds < builds or (failed_builds and times_tactics)):
        return 1
    needed = math.log(MISS_CHANCE) / math.log1p(-failed_builds / (builds + 1))
    return min(_MOST_TRIES, math.ceil(needed))
