"""The `onnxreduce` command."""

import atexit
import gc
import sys
import traceback
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer

import onnxreduce
from onnxreduce._cli import batch, live, show
from onnxreduce._cli.command import App
from onnxreduce._cli.options import (
    argument,
    folder_option,
    option,
    with_fixing_options,
    with_output_options,
    with_reducing_options,
    with_shared_options,
)
from onnxreduce._core.errors import OnnxReduceError, SetupError

app = App(
    help="Shrink an ONNX model that TensorRT gets wrong to the few nodes that show the failure.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

_ALLOCATIONS_PER_COLLECTION = 50_000
_MODEL = argument("MODEL", "The ONNX model.")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"onnxreduce {onnxreduce.__version__}")
        raise typer.Exit


_VERSION = typer.Option(False, "--version", callback=_print_version, help="Show the version.")


@app.callback()
def _root(version: bool = _VERSION) -> None:
    pass


@app.command(short_help="Shrink a failing model to a repro, and write a report.")
@with_reducing_options
def reduce(
    options: dict[str, Any],
    model: Path = _MODEL,
    output: Path | None = folder_option("The folder to write. Default: MODEL-repro."),
) -> None:
    """Shrink a failing model to a verified repro, say why it fails, and write a report.

    Exits with 0 given a verified repro, 1 if the model does not fail, 2 on bad input or set-up,
    or if it fails too rarely to reduce.
    """
    _reduce(model, output, options)


@app.command(short_help="Change a failing model until it passes, with the same inputs and outputs.")
@with_fixing_options
def fix(
    options: dict[str, Any],
    model: Path = _MODEL,
    output: Path | None = folder_option("The folder to write. Default: MODEL-fixed."),
) -> None:
    """Change a failing model until it passes, and write it as fixed.onnx, with a report.

    Exits with 0 given a verified model or nothing to fix, 1 if a fault is left, 2 on bad input or
    set-up, 3 if the model passes only with extra outputs, or with other build settings.
    """
    with live.stop_on_signal() as stop, live.show_progress() as progress:
        result = onnxreduce.fix(model, output_dir=output, progress=progress, stop=stop, **options)
    show.fix_result(result)
    raise typer.Exit(0 if result.passes else 1 if result.status == "not-fixed" else 3)


@app.command()
@with_shared_options
def check(options: dict[str, Any], model: Path = _MODEL) -> None:
    """Say whether a model fails, where, and by how much.

    Exits with 0 if the runtimes agree, 1 if they do not, 2 on bad input or set-up.
    """
    with live.stop_on_signal() as stop:
        result = onnxreduce.check(model, stop=stop, **options)
    show.check_result(result)
    raise typer.Exit(int(result.fails))


@app.command()
@with_shared_options
def diagnose(
    options: dict[str, Any],
    model: Path = _MODEL,
    output: Path | None = folder_option("A new folder for a workaround model."),
) -> None:
    """Run the experiments on the whole model, without reducing it.

    Exits with 0 if the runtimes agree, 1 if they do not, 2 on bad input or set-up.
    """
    with live.stop_on_signal() as stop:
        result = onnxreduce.diagnose(model, output_dir=output, stop=stop, **options)
    show.diagnose_result(result)
    raise typer.Exit(int(result.verdict != "passes"))


batch.register(app)


@app.command(short_help="Run the whole job on a built-in model.")
@with_output_options
def demo(
    output: Path = folder_option("Default: demo-repro.", Path("demo-repro")),
) -> None:
    """Run the whole job on a built-in model with an FP16 overflow deep inside."""
    from onnxreduce._setup.demo import Demo, on_tensorrt, without_tensorrt

    def run(example: Demo) -> None:
        show.say(example.about)
        try:
            _reduce(example.model, output, {"inputs": example.inputs, **example.options})
        except typer.Exit:
            example.save(output)
            raise

    try:
        example = on_tensorrt()
    except SetupError:
        return run(without_tensorrt())
    try:
        run(example)
    except SetupError as error:
        show.say(str(error), err=True)
        run(without_tensorrt())


@app.command(short_help="Say which runtimes and GPUs work here.")
@with_output_options
def doctor(
    target_python: str | None = option("CMD", "Look for TensorRT and GPUs in this Python."),
    reference_python: str | None = option("CMD", "Look for the reference in this Python."),
) -> None:
    """Say which runtimes and GPUs work here, and how to fix those that do not."""
    from onnxreduce._setup.doctor import advice
    from onnxreduce._setup.doctor import doctor as examine

    findings = examine(target_python, reference_python)
    show.emit(show.document("doctor", findings=[asdict(each) for each in findings]))
    for each in findings:
        show.say(f"{'ok' if each.works else 'NO'}  {each.subject}: {each.detail}")
    show.say(advice(findings), bold=True)
    raise typer.Exit(0 if findings[0].works else 2)


def _reduce(model: Any, output: Path | None, options: dict[str, Any]) -> None:
    with live.stop_on_signal() as stop, live.show_progress() as progress:
        result = onnxreduce.reduce(
            model, output_dir=output, progress=progress, stop=stop, **options
        )
    show.reduce_result(result)
    if "anonymize" in result.unfinished or result.status == "flaky":
        raise typer.Exit(2)
    raise typer.Exit(0 if result.verified else 1)


def main() -> None:
    # Collecting a large graph only to exit takes a noticeable share of a short run.
    atexit.register(gc.freeze)
    # By default, a large graph's objects are all walked again and again while more are made.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    if not sys.warnoptions:
        # A failing model is full of NaN and overflows, and the result says so where it matters.
        warnings.simplefilter("ignore")
    try:
        app(prog_name="onnxreduce")
    except OnnxReduceError as error:
        if show.style.verbose and error.__cause__:
            traceback.print_exception(error.__cause__)
        public = (e.__name__ for e in type(error).__mro__ if e.__name__ in onnxreduce.__all__)
        show.error(next(public), str(error))
        sys.exit(2)
    except Exception:
        # Python would exit with 1, which scripts read as a verdict on the model.
        traceback.print_exc()
        show.error("Bug", "this is a bug in onnxreduce. Please report it with the lines above.")
        sys.exit(2)
