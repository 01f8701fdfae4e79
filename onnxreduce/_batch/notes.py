"""The user's notes on faults. They have a file of their own, so one can be added while it runs."""

import json
from collections.abc import Mapping
from pathlib import Path

from onnxreduce._core import files
from onnxreduce._core.conform import restored
from onnxreduce._core.errors import InputError

NOTES = "notes.json"
_FORMAT = {"format": "onnxreduce-notes", "version": 1}


def read(batch: Path) -> dict[str, str]:
    """By the fault's id. An empty one was removed, and so hides any that the baseline has."""
    if not (batch / NOTES).exists():
        return {}
    try:
        return dict(restored(dict[str, str], json.loads((batch / NOTES).read_bytes())["notes"]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{batch / NOTES} cannot be read ({error}). Correct it, or move it away."
        ) from None


def add(batch: Path, notes: Mapping[str, str]) -> None:
    content = {**_FORMAT, "notes": {**read(batch), **notes}}
    files.write_text(batch / NOTES, json.dumps(content, indent=1) + "\n")
