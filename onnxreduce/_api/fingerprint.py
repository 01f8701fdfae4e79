"""What must be the same for an earlier run's checks to count for this one."""

import hashlib
import json
import os
import shutil
import uuid
from dataclasses import fields
from pathlib import Path

from onnxreduce._api.session import Session
from onnxreduce._core.options import Options
from onnxreduce._oracle.external import command_words

# These change how much is done, and never what a check says.
EFFORT_OPTIONS = frozenset(
    {"jobs", "gpus", "max_time", "repeats", "all_faults", "keep_values", "diagnose", "anonymize"}
)
# The release that last changed what a check says. Journals from then on stay good.
_CHECKS_SINCE = "0.1.0"
_SCRIPT_SUFFIXES = (".py", ".sh", ".pl", ".rb", ".js", ".bat", ".ps1")


def fingerprint(session: Session) -> str:
    options = session.options
    settings = {
        each.name: getattr(options, each.name)
        for each in fields(options)
        if each.name not in EFFORT_OPTIONS
    }
    if callable(options.check):
        # What a function depends on cannot be known, so its answers are never reused.
        settings["check"] = uuid.uuid4().hex
    parts = {
        "cases": [case.key for case in session.cases],
        "weights": session.weights_digest,
        "settings": settings,
        "programs": [file_digest(path) for path in programs(options)],
        "environment": session.environment | {"onnxreduce": _CHECKS_SINCE},
    }
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def programs(options: Options) -> list[Path]:
    """Plugins, and the check's program and scripts; not files it may write, such as a log."""
    paths = [Path(each) for each in options.plugins]
    if options.check is not None and not callable(options.check):
        program, *arguments = command_words(options.check)
        paths.append(Path(shutil.which(program) or program))
        paths += [Path(each) for each in arguments if each.endswith(_SCRIPT_SUFFIXES)]
    return [path for path in paths if os.path.isfile(path)]


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            digest.update(chunk)
    return digest.hexdigest()
