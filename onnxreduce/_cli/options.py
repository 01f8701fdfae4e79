"""The flags that commands share, declared once."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Annotated, Any, cast

import typer

from onnxreduce._cli import show, values
from onnxreduce._core.options import TARGETS, TENSORRT_PACKAGES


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
            help="tensorrt (default), onnxruntime or onnx-reference.",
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
    build_only: Annotated[
        bool, _runtime("--build-only", help="Only parse and build; RTX then needs no GPU.")
    ] = False,
    tf32: Annotated[
        bool | None, _runtime("--tf32/--no-tf32", help="Allow TF32. Default: on, as in TensorRT.")
    ] = None,
    fp16: Annotated[bool, _runtime("--fp16", help="Allow FP16 (TensorRT 8.6 and 10).")] = False,
    bf16: Annotated[bool, _runtime("--bf16", help="Allow BF16 (TensorRT 10).")] = False,
    int8: Annotated[
        bool, _runtime("--int8", help="Allow INT8 for Q/DQ models (8.6 and 10).")
    ] = False,
    strongly_typed: Annotated[
        bool, _runtime("--strongly-typed", help="Take precisions from the model.")
    ] = False,
    opt_level: Annotated[
        int | None, _runtime(metavar="N", help="Optimisation level: 0-5, or 0-3 for onnxruntime.")
    ] = None,
    workspace: Annotated[
        str | None, _runtime(metavar="SIZE", help="Workspace limit: MiB, or 2G.")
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
    plugins: Annotated[
        list[str] | None, _runtime(metavar="LIBRARY...", help="Plugin libraries to load.")
    ] = None,
    gpus: Annotated[
        str | None, _runtime("--gpus", "--gpu", metavar="0,1", help="GPU numbers to use.")
    ] = None,
    tensorrt_package: Annotated[
        str | None,
        _runtime(
            metavar="P",
            help="tensorrt or tensorrt_rtx, if both are installed.",
            autocompletion=lambda: TENSORRT_PACKAGES,
        ),
    ] = None,
    provider: Annotated[
        str | None, _runtime(metavar="P", help="Execution provider of --target onnxruntime.")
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
    "workspace": values.mebibytes,
    "gpus": values.integers,
    "input_shapes": values.shapes,
    "min_shapes": values.shapes,
    "opt_shapes": values.shapes,
    "max_shapes": values.shapes,
}


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared flags to a command, whose `options` gets those given as the API's keywords."""
    shared = inspect.signature(_shared).parameters

    def wrapper(**arguments: Any) -> None:
        options = {}
        for name, parameter in shared.items():
            value = arguments.pop(name)
            if value != parameter.default and value != []:
                flag = "--" + name.replace("_", "-")
                options[name] = _PARSERS[name](flag, value) if name in _PARSERS else value
        command(**arguments, options=options)

    return with_output_options(_extending(command, _shared, wrapper))


def with_output_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --json, --quiet and --verbose to a command. They set `show.style`."""

    def wrapper(*, json: bool, quiet: bool, verbose: bool, **arguments: Any) -> None:
        show.style = show.Style(json=json, quiet=quiet, verbose=verbose)
        # What a data loader script prints must not end up in the JSON.
        with redirect_stdout(sys.stderr if json else sys.stdout):
            command(**arguments)

    return _extending(command, _styles, wrapper)


def _extending(command: Callable[..., None], flags: Any, wrapper: Any) -> Callable[..., None]:
    """Make `wrapper` look to Typer like `command` with the parameters of `flags` as well."""
    parameters = [
        each.replace(kind=each.KEYWORD_ONLY)
        for function in (command, flags)
        for each in inspect.signature(function).parameters.values()
        if each.name != "options"
    ]
    functools.update_wrapper(wrapper, command)
    wrapper.__signature__ = inspect.Signature(parameters)
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return cast(Callable[..., None], wrapper)
