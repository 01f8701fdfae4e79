"""The flags that commands share, declared once."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from inspect import Parameter
from pathlib import Path
from typing import Any, NamedTuple, cast

import typer

from onnxreduce._cli import show, values
from onnxreduce._cli.values import duration, numbers_by_name, ranges_by_name, shapes
from onnxreduce._core.settings import ROWS, BuilderSettings, flag_of
from onnxreduce._core.side import TARGETS

_Command = Callable[..., None]


class _Flag(NamedTuple):
    name: str
    """The API's keyword, which is also the flag unless `spelled` says otherwise."""
    metavar: str | None
    """None for a switch. One that ends in dots takes several values."""
    help: str
    parse: Callable[[str, Any], Any] | None = None
    kind: Any = None
    spelled: str = ""
    choices: Sequence[str] = ()


def _setting_flag(setting: dataclasses.Field[Any]) -> _Flag:
    row, flag = ROWS[setting.name], flag_of(setting.name)
    parse = values.FOR_SETTINGS.get(setting.name)
    kind = None if parse or row.holds_paths else setting.type
    spelled = f"{flag}/--no-{flag[2:]}" if setting.default is True else flag
    return _Flag(setting.name, row.metavar, row.help, parse, kind, spelled, row.choices)


_SETTINGS = dataclasses.fields(BuilderSettings)
_INPUTS = ".npz, .npy, JSON, a folder of samples, or NAME:FILE. Default: random values."
_SHAPES = "Shapes of dynamic inputs: x:1x3x224x224, 'past.*:1x8x4x64', or by dimension, batch=2."
_TARGET = f"{TARGETS[0]} (default), {', '.join(TARGETS[1:-1])} or {TARGETS[-1]}."
_PYTHON = "The Python that has the target: old/bin/python, 'ssh orin python3'."
_REFERENCE = "onnxruntime (default, unoptimised), tensorrt (in FP32) or onnx-reference."
_ATOL = "Absolute tolerance. Default: by precision and scale."
_METRIC = (
    "Compare by task accuracy: top1, top5, tokens, cosine, or FILE.py with score(expected, actual)."
)
_STAT = "elemwise, max, mean, median or quantile."
_CHECK = (
    "Run this in place of the target; non-zero fails. Unquoted, it takes the rest of the line. "
    "With no {model}, it reads polygraphy_debug.onnx."
)
_SHARED = {
    "Common": [
        _Flag("inputs", "PATH...", _INPUTS, values.one_or_several),
        _Flag("target", "T", _TARGET, choices=TARGETS),
        _Flag("atol", "[NAME:]A...", _ATOL, numbers_by_name),
        _Flag("rtol", "[NAME:]R...", "Relative tolerance.", numbers_by_name),
        _Flag("jobs", "N", "Checks to run at once.", kind=int, spelled="--jobs -j"),
        _Flag("max_time", "T", "Stop with the best result so far after 90s, 20m, 1h30m.", duration),
    ],
    "Inputs": [
        _Flag("input_shapes", "NAME:SHAPE...", _SHAPES, shapes),
        _Flag("seed", "N", "Seed of the random inputs.", kind=int),
        _Flag("val_range", "[NAME:][LO,HI]...", "Range of the random inputs.", ranges_by_name),
        _Flag(
            "iterations",
            "N",
            "How many random samples to try, or the most given samples to use.",
            kind=int,
        ),
        _Flag("data_loader_script", "FILE[:FUNC]", "Python whose load_data() yields samples."),
        _Flag(
            "fill_inputs", "", "Give random values to the inputs that a sample lacks.", kind=bool
        ),
    ],
    "Comparison": [
        _Flag("metric", "M", _METRIC),
        _Flag("min_score", "S", "Fail below this score of --metric. Default: 0.99.", kind=float),
        _Flag("outputs", "NAME...", "Compare only these outputs. Default: all."),
        _Flag("ignore_padding", "INPUT", "Leave out the positions where this input is 0."),
        _Flag("check_error_stat", "[NAME:]STAT...", _STAT, values.words_by_name),
        _Flag("min_cosine", "C", "Fail below this cosine similarity.", kind=float),
    ],
    "Runtimes": [
        *(_setting_flag(each) for each in _SETTINGS if not ROWS[each.name].tensorrt_only),
        _Flag("min_shapes", "NAME:SHAPE...", "The profile's smallest shapes.", shapes),
        _Flag("opt_shapes", "NAME:SHAPE...", "The shapes to tune for.", shapes),
        _Flag("max_shapes", "NAME:SHAPE...", "The profile's largest shapes.", shapes),
        _Flag("gpus", "0,1", "GPU numbers to use.", values.integers, spelled="--gpus --gpu"),
        _Flag("target_python", "CMD", _PYTHON),
    ],
    "What to compare with": [
        _Flag("reference", "RUNTIME", _REFERENCE, choices=TARGETS),
        _Flag(
            "reference_python", "CMD", "The Python that has the reference, such as another release."
        ),
        _Flag("reference_provider", "P", "cpu (default), or cuda with TF32 off."),
        _Flag("reference_model", "FLOAT.onnx", "The model before it was made FP16 or INT8."),
        _Flag(
            "expected",
            "PATH...",
            "Saved outputs for --inputs, from PyTorch say.",
            values.one_or_several,
        ),
    ],
    "TensorRT's builder": [_setting_flag(e) for e in _SETTINGS if ROWS[e.name].tensorrt_only],
    "Your own check": [
        _Flag("check", "'CMD {model} {inputs}'", _CHECK, values.command, list[str]),
        _Flag("fail_regex", "REGEX...", "Fail only if its output matches."),
        _Flag("fail_code", "N...", "Fail only on this exit code.", kind=list[int]),
        _Flag("ignore_fail_code", "N...", "Pass on this exit code.", kind=list[int]),
    ],
    "Effort": [
        _Flag("timeout", "T", "A check that takes longer is a hang.", duration),
        _Flag(
            "repeats", "N", "Builds to try when a failure is intermittent. Default: 4.", kind=int
        ),
    ],
}
_DIAGNOSE = "--diagnose/--no-diagnose"
_REDUCING = {
    "Common": [
        _Flag("anonymize", None, "Replace names, weights and inputs, for models under NDA.")
    ],
    "Effort": [
        _Flag("all_faults", None, "One repro for each distinct fault.", spelled="--all"),
        _Flag("keep_values", None, "Leave shapes, weights and values as they are."),
        _Flag("diagnose", None, "Find out why it fails. Default: on.", spelled=_DIAGNOSE),
    ],
}
_FIXING = {
    "Fixing": [
        _Flag("convert", "TYPE", "Make an FP32 model fp16 or bf16.", choices=("fp16", "bf16")),
        _Flag("freeze", "INPUT...", "Make these inputs constants, at their given values."),
    ]
}
_OUTPUT = [
    _Flag("json", None, "Print the result, or the error, as JSON."),
    _Flag("quiet", None, "Print nothing but errors.", spelled="--quiet -q"),
    _Flag("verbose", None, "Print every step, experiment and version.", spelled="--verbose -v"),
]


def option(metavar: str | None, help: str, *names: str, default: Any = None, **more: Any) -> Any:
    """A flag, as the default of a command's parameter."""
    more.setdefault("rich_help_panel", "Common")
    return typer.Option(default, *names, metavar=metavar, help=help, show_default=False, **more)


def folder_option(help: str, default: Path | None = None) -> Any:
    return option("DIR", help, "-o", "--output", default=default)


def argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def with_shared_options(
    command: _Command, *, more: Sequence[dict[str, list[_Flag]]] = ()
) -> _Command:
    """Add the shared flags to a command, whose `options` gets those given as the API's keywords."""
    tables = (*more, _SHARED)
    flags = [(panel, flag) for table in tables for panel, each in table.items() for flag in each]

    def wrapper(**arguments: Any) -> None:
        options = {}
        for _, flag in flags:
            if (value := arguments.pop(flag.name)) not in (None, []):
                options[flag.name] = flag.parse(flag_of(flag.name), value) if flag.parse else value
        command(**arguments, options=options)

    return with_output_options(_extending(command, flags, wrapper))


with_reducing_options = functools.partial(with_shared_options, more=[_REDUCING])
with_fixing_options = functools.partial(with_shared_options, more=[_REDUCING, _FIXING])


def with_output_options(command: _Command) -> _Command:
    """Add --json, --quiet and --verbose to a command. They set `show.style`."""

    def wrapper(**arguments: Any) -> None:
        given: dict[str, Any] = {flag.name: bool(arguments.pop(flag.name)) for flag in _OUTPUT}
        show.style = show.Style(**given)
        # What a data loader script prints must not end up in the JSON.
        with redirect_stdout(sys.stderr if show.style.json else sys.stdout):
            command(**arguments)

    return _extending(command, [("Output", flag) for flag in _OUTPUT], wrapper)


def _extending(command: _Command, flags: list[tuple[str, _Flag]], wrapper: Any) -> _Command:
    """Make `wrapper` look to Typer like `command` with these flags as well."""
    own = inspect.signature(command).parameters.values()
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in own if each.name != "options"]
    parameters += [_parameter(panel, flag) for panel, flag in flags]
    functools.update_wrapper(wrapper, command)
    wrapper.__signature__ = inspect.Signature(parameters)
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return cast(_Command, wrapper)


def _parameter(panel: str, flag: _Flag) -> Parameter:
    usual = bool if flag.metavar is None else list[str] if flag.metavar.endswith("...") else str
    names = (flag.spelled or flag_of(flag.name)).split()
    complete = (lambda: flag.choices) if flag.choices else None
    more: dict[str, Any] = {"rich_help_panel": panel, "autocompletion": complete}
    declared = option(flag.metavar, flag.help, *names, **more)
    kind = (flag.kind or usual) | None
    return Parameter(flag.name, Parameter.KEYWORD_ONLY, default=declared, annotation=kind)
