"""Checks of the user's own: a command, or a Python function."""

import os
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxreduce._core import files
from onnxreduce._core.child import describe_exit
from onnxreduce._core.errors import InputError, SetupError
from onnxreduce._core.job import Job, Run, Settings
from onnxreduce._core.observation import Failure, Observation
from onnxreduce._core.options import Options, Predicate
from onnxreduce._graph import protos, weights
from onnxreduce._graph.case import Case
from onnxreduce._oracle.bench import Bench
from onnxreduce._oracle.differential import Evidence

POLYGRAPHY_MODEL = "polygraphy_debug.onnx"
_OUR_MARK = "A candidate of onnxreduce, which deletes it after the check."
_PYTHON_EXCEPTION = re.compile(
    r"^Traceback \(most recent call last\):\r?\n(?:[ \t].*\n)+([\w.]+)", re.M
)


def command_words(check: str | Sequence[str]) -> tuple[str, ...]:
    try:
        if isinstance(check, str):
            # Backslashes separate folders on Windows.
            check = shlex.split(check if os.name == "posix" else check.replace("\\", "\\\\"))
    except ValueError as error:
        raise InputError(f"--check cannot be split into words: {error}.") from None
    if not check:
        raise InputError("--check is empty. Give a command, as in 'python check.py {model}'.")
    return tuple(map(os.fspath, check))


def reads_fixed_path(options: Options) -> bool:
    """A command with no {model} reads polygraphy_debug.onnx, so only one can run at a time."""
    if options.check is None or callable(options.check):
        return False
    return not any("{model}" in word for word in command_words(options.check))


def trivial_cases() -> Iterator[Case]:
    for op in ("Identity", "Relu", "Neg", "Abs"):
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 4]) for name in "xy")
        graph = helper.make_graph([helper.make_node(op, ["x"], ["y"], "trivial")], "g", [x], [y])
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
        yield Case(model, {"x": np.array([[0.25, 0.5, 0.75, 1]], np.float32)})


class Command:
    def __init__(self, bench: Bench, check: str | Sequence[str]) -> None:
        self._bench = bench
        self.settings = Settings(runtime="command", command=command_words(check))

    def examine(self, case: Case, path: Path | None = None) -> Evidence:
        scratch = self._bench.scratch
        with ExitStack() as stack:
            if reads_fixed_path(self._bench.options):
                path = stack.enter_context(self._in_current_folder(case))
            path = path or stack.enter_context(scratch.model_file(case))
            inputs = scratch.new_path(".npz")
            stack.callback(inputs.unlink, missing_ok=True)
            if any("{inputs}" in word for word in self.settings.command):
                files.write_npz(inputs, case.feeds)
            paths = {"{model}": str(path), "{inputs}": str(inputs)}
            command = tuple(
                re.sub(r"\{model\}|\{inputs\}", lambda match: paths[match[0]], word)
                for word in self.settings.command
            )
            job = Job(replace(self.settings, command=command), str(path))
            run = self._bench.workers.run(job, lambda: self._bench.timeout)
        return Evidence(replace(self._judge(run), seconds=run.seconds), {}, {}, run.log)

    def _judge(self, run: Run) -> Observation:
        options = self._bench.options
        if run.problem == "hang":
            return Observation((Failure("hang", "hang in the check command", run.message, "run"),))
        if run.problem:
            return Observation(unresolved=f"{run.problem}: {run.message}")
        code = run.details["exit_code"]
        matches = [found for each in options.fail_regex if (found := re.search(each, run.log))]
        if code in options.ignore_fail_code:
            fails = False
        elif options.fail_code:
            fails = code in options.fail_code and (bool(matches) or not options.fail_regex)
        else:
            fails = bool(matches) if options.fail_regex else code != 0
        if not fails:
            return Observation()
        # A script that trips over a small model also exits with 1, but with another exception.
        parts = [] if options.fail_code or matches else [describe_exit(code)]
        parts += [] if matches else _PYTHON_EXCEPTION.findall(run.log)[-1:]
        signature = ", ".join(["the check fails", *parts])
        tail = "\n".join(run.log.strip().splitlines()[-5:])[-1000:]
        detail = matches[0][0][:1000] if matches else tail
        message = describe_exit(code) + (f": {detail}" if detail else "")
        return Observation((Failure("check", signature, message),))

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
            weights.save(model, self._bench.scratch.folder, path)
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


class Function:
    def __init__(self, bench: Bench, predicate: Predicate) -> None:
        self._bench = bench
        self._predicate = predicate

    def examine(self, case: Case, path: Path | None = None) -> Evidence:
        if path is None:
            model = weights.inlined(case.model, self._bench.scratch.folder)
        else:
            model = onnx.load(path)
        feeds = {name: np.array(value) for name, value in case.feeds.items()}
        started = time.monotonic()
        try:
            fails = bool(self._predicate(model, feeds))
        except Exception as error:
            reason = f"error: the check raised {type(error).__name__}: {error}"
            return Evidence(Observation(unresolved=reason), {}, {})
        failures = (Failure("check", "the check fails", "the check returned True"),) * fails
        return Evidence(Observation(failures, seconds=time.monotonic() - started), {}, {})
