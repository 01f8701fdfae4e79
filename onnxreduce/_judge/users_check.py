"""Checks of the user's own: a command, or a Python function."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxreduce._core import files
from onnxreduce._core.errors import SetupError
from onnxreduce._core.failure import Failure
from onnxreduce._core.options import Options, Predicate, command_words
from onnxreduce._core.request import Request, Run
from onnxreduce._core.settings import Settings
from onnxreduce._core.side import Side
from onnxreduce._core.trial import Observation
from onnxreduce._graph import protos, weights
from onnxreduce._graph.case import Case
from onnxreduce._judge.verdict import Evidence
from onnxreduce._run.sides import Sides
from onnxreduce._runners.command import judge_command

POLYGRAPHY_MODEL = "polygraphy_debug.onnx"
_OUR_MARK = "A candidate of onnxreduce, which deletes it after the check."
_PLACEHOLDER = re.compile(r"\{model\}|\{inputs\}")
_SCRIPT_SUFFIXES = (".py", ".sh", ".pl", ".rb", ".js", ".bat", ".ps1")


def reads_fixed_path(options: Options) -> bool:
    """A command with no {model} reads polygraphy_debug.onnx, so only one can run at a time."""
    if options.check is None or callable(options.check):
        return False
    return not any("{model}" in word for word in command_words(options.check))


def programs_of(options: Options) -> list[Path]:
    """A check command's program and scripts, and not files that it may write, such as a log."""
    if options.check is None or callable(options.check):
        return []
    program, *arguments = command_words(options.check)
    scripts = (Path(each) for each in arguments if each.endswith(_SCRIPT_SUFFIXES))
    return [Path(shutil.which(program) or program), *scripts]


class CommandCheck:
    """Runs the user's command on a case, and judges by its exit code and its output."""

    def __init__(self, options: Options, sides: Sides) -> None:
        self._options, self._sides = options, sides
        self._side = Side("command", Settings(command=command_words(options.check)))

    def describe(self) -> dict[str, Any]:
        return self._sides.workers.describe(self._side)

    def examine(self, case: Case, path: Path | None) -> Evidence:
        scratch, words = self._sides.scratch, self._side.settings.command
        with ExitStack() as stack:
            if reads_fixed_path(self._options):
                path = stack.enter_context(self._in_current_folder(case))
            path = path or stack.enter_context(scratch.model_file(case))
            inputs = scratch.new_path(".npz")
            stack.callback(inputs.unlink, missing_ok=True)
            if any("{inputs}" in word for word in words):
                files.write_npz(inputs, case.feeds)
            paths = {"{model}": str(path), "{inputs}": str(inputs)}
            command = tuple(_PLACEHOLDER.sub(lambda match: paths[match[0]], e) for e in words)
            request = Request("run", {"command": command})
            limit = self._sides.time_limit
            run = self._sides.workers.run(self._side, request, lambda: limit.seconds)
        return Evidence(replace(self._judge(run), seconds=run.seconds), log=run.log)

    def _judge(self, run: Run) -> Observation:
        if run.problem == "hang":
            return Observation((Failure("hang", "hang in the check command", run.message, "run"),))
        if run.problem:
            return Observation(unresolved=f"{run.problem}: {run.message}")
        failure = judge_command(run.outputs["exit_code"], run.log, vars(self._options))
        return Observation((Failure("check", *failure),) if failure else ())

    @contextmanager
    def _in_current_folder(self, case: Case) -> Iterator[Path]:
        path = Path(POLYGRAPHY_MODEL).absolute()
        data = path.with_name(f"{path.name}.data")
        if (os.path.lexists(path) or os.path.lexists(data)) and not _is_ours(path):
            raise SetupError(
                f"The check command has no {{model}}, so candidates would overwrite {path}. "
                "Move that file away, or put {model} in the command."
            )
        model = protos.copy(case.model)
        model.doc_string = _OUR_MARK
        try:
            weights.save(model, self._sides.scratch.folder, path)
            yield path
        finally:
            data.unlink(missing_ok=True)
            path.unlink(missing_ok=True)


def _is_ours(path: Path) -> bool:
    """A run that was killed leaves its last candidate behind."""
    try:
        with path.open("rb") as file:
            return _OUR_MARK.encode() in file.read(4096)
    except OSError:
        return False


class FunctionCheck:
    """Calls the user's function on a case, in this process. True means that it fails."""

    def __init__(self, fails: Predicate, sides: Sides) -> None:
        self._fails, self._sides = fails, sides

    def describe(self) -> dict[str, Any]:
        return {"runtime": "check function", "version": ""}

    def examine(self, case: Case, path: Path | None) -> Evidence:
        if path is None:
            model = weights.inlined(case.model, self._sides.scratch.folder)
        else:
            model = onnx.load(path)
        feeds = {name: np.array(value) for name, value in case.feeds.items()}
        started = time.monotonic()
        try:
            fails = bool(self._fails(model, feeds))
        except Exception as error:
            reason = f"error: the check raised {type(error).__name__}: {error}"
            return Evidence(Observation(unresolved=reason))
        failure = Failure("check", "the check fails", "the check returned True")
        seconds = time.monotonic() - started
        return Evidence(Observation((failure,) if fails else (), seconds=seconds))


UsersCheck = CommandCheck | FunctionCheck


def users_check(options: Options, sides: Sides) -> UsersCheck | None:
    if callable(options.check):
        return FunctionCheck(options.check, sides)
    return None if options.check is None else CommandCheck(options, sides)
