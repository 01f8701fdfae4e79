"""The flags that commands share, declared once."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Annotated, Any, cast

import typer

from onnxreduce._cli import show, values
from onnxreduce._core.settings import ROWS, BuilderSettings, flag_of
from onnxreduce._core.side import TARGETS


def _option(*names: str, panel: str, help: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel=panel, help=help, show_default=False, **settings)


common = functools.partial(_option, panel="Common")
_compare = functools.partial(_option, panel="Comparison")
_input = functools.partial(_option, panel="Inputs")
_runtime = functools.partial(_option, panel="Runtimes")
_check = functools.partial(_option, panel="Your own check")
effort = functools.partial(_option, panel="Effort")
_output = functools.partial(_option, panel="Output")

# For the commands that reduce.
AllFaults = Annotated[bool, effort("--all", help="One repro for each distinct fault.")]
KeepValues = Annotated[
    bool, effort("--keep-values", help="Leave shapes, weights and values as they are.")
]
Diagnose = Annotated[
    bool, effort("--diagnose/--no-diagnose", help="Find out why it fails. Default: on.")
]
Anonymize = Annotated[
    bool, common("--anonymize", help="Replace names, weights and inputs, for models under NDA.")
]


def _shared(
    inputs: Annotated[
        list[str] | None,
        common(
            "--inputs",
            metavar="PATH...",
            help=".npz, .npy, JSON, a folder of samples, or NAME:FILE. Default: random values.",
        ),
    ] = None,
    target: Annotated[
        str | None,
        common(
            metavar="T",
            help=f"{TARGETS[0]} (default), {', '.join(TARGETS[1:-1])} or {TARGETS[-1]}.",
            autocompletion=lambda: TARGETS,
        ),
    ] = None,
    atol: Annotated[
        list[str] | None,
        common(metavar="[NAME:]A...", help="Absolute tolerance. Default: by precision and scale."),
    ] = None,
    rtol: Annotated[
        list[str] | None, common(metavar="[NAME:]R...", help="Relative tolerance.")
    ] = None,
    jobs: Annotated[
        int | None, common("--jobs", "-j", metavar="N", help="Checks to run at once.")
    ] = None,
    max_time: Annotated[
        str | None, common(metavar="T", help="Stop with the best so far after 90s, 20m, 1h30m.")
    ] = None,
    input_shapes: Annotated[
        list[str] | None, _input(metavar="NAME:SHAPE...", help="Shapes for dynamic inputs.")
    ] = None,
    seed: Annotated[int | None, _input(metavar="N", help="Seed of the random inputs.")] = None,
    val_range: Annotated[
        list[str] | None, _input(metavar="[NAME:][LO,HI]...", help="Range of the random inputs.")
    ] = None,
    iterations: Annotated[
        int | None, _input(metavar="N", help="Random samples to try, or given ones at most.")
    ] = None,
    data_loader_script: Annotated[
        str | None, _input(metavar="FILE[:FUNC]", help="Python whose load_data() yields samples.")
    ] = None,
    check_error_stat: Annotated[
        list[str] | None,
        _compare(metavar="[NAME:]STAT...", help="elemwise, max, mean, median or quantile."),
    ] = None,
    min_cosine: Annotated[
        float | None, _compare(metavar="C", help="Fail below this cosine similarity.")
    ] = None,
    min_shapes: Annotated[
        list[str] | None, _runtime(metavar="NAME:SHAPE...", help="The profile's smallest shapes.")
    ] = None,
    opt_shapes: Annotated[
        list[str] | None, _runtime(metavar="NAME:SHAPE...", help="The shapes to tune for.")
    ] = None,
    max_shapes: Annotated[
        list[str] | None, _runtime(metavar="NAME:SHAPE...", help="The profile's largest shapes.")
    ] = None,
    gpus: Annotated[
        str | None, _runtime("--gpus", "--gpu", metavar="0,1", help="GPU numbers to use.")
    ] = None,
    reference_provider: Annotated[
        str | None, _runtime(metavar="P", help="cpu (default), or cuda with TF32 off.")
    ] = None,
    check: Annotated[
        list[str] | None,
        _check(
            metavar="'CMD {model} {inputs}'",
            help="Run this in place of the target; non-zero fails. Unquoted, it takes the rest of "
            "the line. With no {model}, it reads polygraphy_debug.onnx.",
        ),
    ] = None,
    fail_regex: Annotated[
        list[str] | None, _check(metavar="REGEX...", help="Fail only if its output matches.")
    ] = None,
    fail_code: Annotated[
        list[int] | None, _check(metavar="N...", help="Fail only on this exit code.")
    ] = None,
    ignore_fail_code: Annotated[
        list[int] | None, _check(metavar="N...", help="Pass on this exit code.")
    ] = None,
    timeout: Annotated[
        str | None, effort(metavar="T", help="A check that takes longer is a hang.")
    ] = None,
    repeats: Annotated[
        int | None, effort(metavar="N", help="Builds to spend on flakiness. Default: 4.")
    ] = None,
) -> None:
    """Only its signature is used."""


def _styles(
    json: Annotated[
        bool, _output("--json", help="Print the result, or the error, as JSON.")
    ] = False,
    quiet: Annotated[bool, _output("--quiet", "-q", help="Print nothing but errors.")] = False,
    verbose: Annotated[
        bool, _output("--verbose", "-v", help="Print every step, experiment and version.")
    ] = False,
) -> None:
    """Only its signature is used."""


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "inputs": values.one_or_several,
    "check": values.command,
    "val_range": values.ranges_by_name,
    "atol": values.numbers_by_name,
    "rtol": values.numbers_by_name,
    "check_error_stat": values.words_by_name,
    "max_time": values.duration,
    "timeout": values.duration,
    **values.SIZES,
    "gpus": values.integers,
    "input_shapes": values.shapes,
    "min_shapes": values.shapes,
    "opt_shapes": values.shapes,
    "max_shapes": values.shapes,
}


def _setting_parameter(setting: dataclasses.Field[Any]) -> inspect.Parameter:
    """The flag for a row of the table of settings."""
    row, flag, default = ROWS[setting.name], flag_of(setting.name), setting.default
    kind: Any = list[str] if default == () else str if row.in_mebibytes else setting.type
    choices: dict[str, Any] = {"autocompletion": lambda: row.choices} if row.choices else {}
    names = f"{flag}/--no-{flag[2:]}" if default is True else flag
    option = _runtime(names, help=row.help, metavar=row.metavar, **choices)
    return inspect.Parameter(
        setting.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared flags to a command, whose `options` gets those given as the API's keywords."""
    settings = map(_setting_parameter, dataclasses.fields(BuilderSettings))
    shared = [*settings, *inspect.signature(_shared).parameters.values()]

    def wrapper(**arguments: Any) -> None:
        options = {}
        for parameter in shared:
            name, value = parameter.name, arguments.pop(parameter.name)
            if value != parameter.default and value != []:
                options[name] = _PARSERS[name](flag_of(name), value) if name in _PARSERS else value
        command(**arguments, options=options)

    return with_output_options(_extending(command, shared, wrapper))


def with_output_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --json, --quiet and --verbose to a command. They set `show.style`."""

    def wrapper(*, json: bool, quiet: bool, verbose: bool, **arguments: Any) -> None:
        show.style = show.Style(json=json, quiet=quiet, verbose=verbose)
        # What a data loader script prints must not end up in the JSON.
        with redirect_stdout(sys.stderr if json else sys.stdout):
            command(**arguments)

    return _extending(command, inspect.signature(_styles).parameters.values(), wrapper)


def _extending(command: Callable[..., None], flags: Any, wrapper: Any) -> Callable[..., None]:
    """Make `wrapper` look to Typer like `command` with the parameters in `flags` as well."""
    parameters = [
        each.replace(kind=each.KEYWORD_ONLY)
        for each in (*inspect.signature(command).parameters.values(), *flags)
        if each.name != "options"
    ]
    functools.update_wrapper(wrapper, command)
    wrapper.__signature__ = inspect.Signature(parameters)
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return cast(Callable[..., None], wrapper)
