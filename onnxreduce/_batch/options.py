"""Options as a manifest or the command line gives them, made ready for a job to use anywhere."""

import os
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from onnxreduce._core.conform import conform
from onnxreduce._core.errors import InputError
from onnxreduce._core.options import (
    PYTHON_OPTIONS,
    Options,
    metric_script,
    python_words,
    script_and_function,
)
from onnxreduce._core.settings import PATH_SETTINGS, flag_of, with_paths
from onnxreduce._core.words import suggestion
from onnxreduce._inputs.paths import located

Spellings = Mapping[str, Callable[[str, str], Any]]
"""By option, what reads a value that is written as text, such as "20m"."""

_TYPES = {**typing.get_type_hints(Options), "inputs": Sequence[str]}
_ALIASES = {"all": "all_faults", "model_time": "max_time"}


def read_options(table: Mapping[str, Any], spellings: Spellings) -> dict[str, Any]:
    """A manifest's table as keywords for `reduce`."""
    options: dict[str, Any] = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        name = _ALIASES.get(name, name)
        if name == "gpus":
            raise InputError("GPUs are given to the whole batch. Use --gpus on the command line.")
        if name not in _TYPES:
            raise InputError(f"There is no option {key!r}.{suggestion(name, [*_TYPES])}")
        if name in options:
            raise InputError(f"{name} is set twice, in two spellings. Keep one.")
        if name in spellings and isinstance(value, str):
            value = spellings[name](key, value)
        if typing.get_origin(_TYPES[name]) is Sequence and isinstance(value, str | int):
            value = [value]
        options[name] = conform(key, value, _TYPES[name])
    return options


def anchored(options: Mapping[str, Any], home: Path) -> dict[str, Any]:
    """The options with their paths made absolute. Raises `InputError` if a file is missing."""
    changed = dict(options)
    if inputs := changed.get("inputs"):
        changed["inputs"] = _inputs([inputs] if isinstance(inputs, str) else inputs, home)
    for name in changed.keys() & {*PATH_SETTINGS, "reference_model"}:
        what = name.replace("_", " ").removesuffix("s")
        changed[name] = with_paths(changed[name], partial(_existing, what, home=home))
    if expected := changed.get("expected"):
        changed["expected"] = _inputs([expected] if isinstance(expected, str) else expected, home)
    for name in changed.keys() & PYTHON_OPTIONS:
        program, *arguments = python_words(changed[name], flag_of(name))
        changed[name] = [str(home / program) if os.path.dirname(program) else program, *arguments]
    if "data_loader_script" in changed:
        script, function = script_and_function(changed["data_loader_script"])
        script = _existing("data loader script", script, home)
        changed["data_loader_script"] = f"{script}:{function}"
    if own := metric_script(changed.get("metric")):
        changed["metric"] = f"{_existing('--metric script', own[0], home)}:{own[1]}"
    return changed


def absolute(text: str, home: Path) -> Path:
    return home / os.path.expanduser(text)


def _existing(what: str, text: str, home: Path) -> str:
    if not os.path.isfile(path := absolute(text, home)):
        raise InputError(f"The {what} {path} does not exist.")
    return str(path)


def _inputs(words: Sequence[str], home: Path) -> list[str]:
    # Only the disk can tell a NAME:FILE from a path, and it is asked from the current folder.
    previous = os.getcwd()
    os.chdir(home)
    try:
        files = [each for word in words for each in located(os.path.expanduser(word))]
    finally:
        os.chdir(previous)
    return [f"{name}:{home / path}" if name else str(home / path) for name, path in files]
