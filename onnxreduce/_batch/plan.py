"""The jobs of a batch, and the models that folders and globs stand for."""

import glob
import hashlib
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from onnxreduce._batch.options import absolute, anchored
from onnxreduce._core.errors import InputError
from onnxreduce._core.options import Options
from onnxreduce._judge.users_check import reads_fixed_path

_LONGEST_FOLDER_NAME = 80
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.I)


@dataclass(frozen=True)
class Job:
    """One model of a batch, with its inputs and options."""

    name: str
    model: Path
    inputs: list[str]
    keywords: dict[str, Any]
    """For `reduce`, with absolute paths. Here `max_time` is the budget of this job."""
    home: Path
    """Where its check command runs."""

    @cached_property
    def options(self) -> Options:
        return Options.from_keywords(self.keywords, may_fix=True)

    @property
    def folder(self) -> str:
        """Its run folder, relative to the batch's. Safe in any file system and in a URL."""
        safe = re.sub(r"^\W|[^\w./@-]|\.$", "_", self.name, flags=re.ASCII)[:_LONGEST_FOLDER_NAME]
        safe = f"_{safe}" if _WINDOWS_DEVICE.match(safe) else safe
        if safe != self.name:
            safe += "-" + hashlib.sha256(self.name.encode()).hexdigest()[:8]
        return f"jobs/{safe.replace('/', '+')}"


def make_job(name: str, model: Path, options: Mapping[str, Any], home: Path) -> Job:
    """Raises `InputError` for anything that is sure to stop the job."""
    keywords = dict(options)
    inputs = keywords.pop("inputs", [])
    beside = model.with_suffix(".npz")
    if not inputs and not keywords.get("data_loader_script") and beside.is_file():
        inputs = [str(beside)]
    job = Job(name, model, list(inputs), keywords, home)
    if reads_fixed_path(job.options):
        raise InputError(
            "In a batch a check command needs {model}, as in 'python check.py {model}': jobs "
            "cannot share one polygraphy_debug.onnx."
        )
    return job


def find_models(source: str, home: Path, output: Path) -> tuple[Path, list[Path]]:
    """The folder that a file, a folder or a glob starts from, and the models that it names."""
    path = absolute(source, home)
    if os.path.isfile(path):
        return path.parent, [path]
    if os.path.isdir(path):
        root, pattern = path, "*"
    else:
        parts = Path(os.path.expanduser(source)).parts
        plain = list(itertools.takewhile(lambda part: glob.escape(part) == part, parts))
        if len(plain) == len(parts):
            raise InputError(f"{path} does not exist.")
        root, pattern = home.joinpath(*plain), os.path.join(*parts[len(plain) :])
    matches = (root / each for each in sorted(glob.glob(pattern, root_dir=root, recursive=True)))
    own_results = output.resolve() / "jobs"
    models = [each for each in matches if each.suffix.lower() == ".onnx" and not each.is_dir()]
    models = [each for each in models if not each.parent.resolve().is_relative_to(own_results)]
    if not models:
        raise InputError(
            f"There is no .onnx file in {path}. To search subfolders, use a glob such as "
            "'models/**/*.onnx'."
        )
    return root, models


def name_of(model: Path, root: Path) -> str:
    relative = Path(os.path.relpath(model, root)).with_suffix("").as_posix()
    return os.fsencode(relative).decode(errors="backslashreplace")


def from_paths(sources: Sequence[str], flags: Mapping[str, Any], output: Path) -> list[Job]:
    home = Path.cwd()
    by_source = [find_models(each, home, output) for each in sources]
    try:
        root = Path(os.path.commonpath([os.path.normpath(root) for root, _ in by_source]))
    except ValueError:
        raise InputError("The models are on different drives. List them in a manifest.") from None
    options = anchored(flags, home)
    jobs: dict[str, Job] = {}
    for model in (model for _, models in by_source for model in models):
        job = make_job(name_of(model, root), model, options, home)
        if (other := jobs.setdefault(job.name, job)).model.resolve() != model.resolve():
            raise InputError(f"{other.model} and {model} would share a name. Rename one.")
    return list(jobs.values())
