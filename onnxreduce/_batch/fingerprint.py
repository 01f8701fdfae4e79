"""A job's files, and whether they or anything else has changed since it ran.

Sizes and dates stand in for contents. A job that only looks changed is cheap: its journal answers.
"""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata

import onnxreduce
from onnxreduce._batch.plan import Job
from onnxreduce._core.side import TARGETS
from onnxreduce._hosted import system

_DISTRIBUTIONS = ("onnx", *TARGETS)
_HOW_FAST = ("jobs", "max_time")


@functools.cache
def environment() -> list[str]:
    """Versions of the runtimes and the driver, found without starting a runtime."""
    versions = {f"onnxreduce {onnxreduce.__version__}"}
    for each in metadata.distributions():
        name = (each.metadata["Name"] or "").lower()
        if name.startswith(_DISTRIBUTIONS):
            versions.add(f"{name} {each.version}")
    return sorted(versions.union(system.query_gpus("name,driver_version")))


def fingerprint(job: Job, files: Sequence[str], environment: Sequence[str]) -> str:
    options = {key: value for key, value in asdict(job.options).items() if key not in _HOW_FAST}
    parts = [job.model, job.inputs, options, environment, [_stamp(path) for path in files]]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _stamp(path: str) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        stat = os.stat(path)
        return stat.st_size, stat.st_mtime_ns
    return None


def model_bytes(job: Job, files: Sequence[str]) -> int:
    """The size of the job's files. Until it has read its model, their names are guessed."""
    model = str(job.model)
    usual = [model, f"{model}.data", f"{model}_data", str(job.model.with_suffix(".data"))]
    return sum(os.path.getsize(each) for each in files or usual if os.path.isfile(each))
