"""The commands that work on folders of results: `batch`, `status` and `verify`."""

import contextlib
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import onnxreduce
from onnxreduce._cli import batch_show, live, show, values
from onnxreduce._cli.options import (
    common,
    with_fixing_options,
    with_output_options,
    with_shared_options,
)
from onnxreduce._core.errors import InputError

_SPELLINGS = {
    "max_time": values.duration,
    "timeout": values.duration,
    "workspace": values.mebibytes,
}


def register(app: typer.Typer) -> None:
    app.command(short_help="Check and reduce many models, with one summary.")(batch)
    app.command(short_help="Show how far a batch is.")(status)
    app.command(short_help="Replay a repro, a bundle or a batch: is it fixed?")(verify)


@with_fixing_options
def batch(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE", help="Folders, globs or models, or one TOML manifest."),
    ],
    options: dict[str, Any],
    output: Annotated[
        Path, common("-o", "--output", metavar="DIR", help="Default: batch-results.")
    ] = Path("batch-results"),
    until: Annotated[
        str | None, common(metavar="HH:MM", help="End at this local time, such as 07:00.")
    ] = None,
    model_time: Annotated[
        str | None, common(metavar="T", help="The most time for one model, such as 20m.")
    ] = None,
    scheduler: Annotated[
        str | None, common(metavar="ADDRESS", help="A Dask scheduler's address or .json file.")
    ] = None,
    fix: Annotated[bool, common("--fix", help="Fix each failing model too.")] = False,
    dry_run: Annotated[bool, common("--dry-run", help="Print the plan and run nothing.")] = False,
) -> None:
    """Check many models, reduce those that fail, and group the repros by fault.

    Here --max-time, --jobs and --gpus are the whole batch's; the other flags are defaults for
    every model. The same command goes on after an interruption.

    Exits with 0 if all pass or are fixed, 1 if some fail, 2 on bad input or set-up, 3 if work is
    left, 4 if none fails but some could not be checked.
    """
    from onnxreduce._batch import folder, night, plan
    from onnxreduce._batch.local import Local
    from onnxreduce._batch.manifest import from_manifest
    from onnxreduce._core.options import Options

    own = Options(
        **{key: options.pop(key) for key in ("max_time", "jobs", "gpus") if key in options}
    )
    if scheduler is not None and (own.jobs or own.gpus):
        raise InputError(
            "With --scheduler the workers decide on --jobs and --gpus. Leave them out."
        )
    ends = [time.time() + own.max_time] if own.max_time is not None else []
    ends += [night.next_time(until)] if until is not None else []
    deadline = min(ends, default=None)
    if fix:
        options["fix"] = True
    if model_time is not None:
        options["max_time"] = values.duration("--model-time", model_time)

    if not any(each.lower().endswith(".toml") for each in sources):
        jobs = plan.from_paths(sources, options, output)
    elif len(sources) == 1:
        jobs = from_manifest(Path(sources[0]), options, output, _SPELLINGS)
    else:
        raise InputError("A manifest must be the only source. List the other models in it.")
    folder.require_ours(output)
    if dry_run:
        batch_show.plan(jobs, night.resumed_records(jobs, output))
        return

    place: night.Place
    if scheduler is None:
        place = Local(jobs, own.jobs, own.gpus)
    else:
        from onnxreduce._batch.cluster import Cluster

        place = Cluster(scheduler)
    with contextlib.closing(place), live.stop_on_signal() as stop:
        batch_show.start(len(jobs), place.describe(), deadline)
        summary = night.run_batch(
            jobs, output, place, deadline=deadline, stop=stop, on_turn=batch_show.turn
        )
    batch_show.summary(summary, output)
    raise typer.Exit(summary.exit_code)


@with_output_options
def status(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a batch.")],
) -> None:
    """Show a batch's summary, while it runs or afterwards.

    Exits as the batch did, and with 3 while it runs.
    """
    from onnxreduce._batch import folder

    summary = folder.status(directory)
    batch_show.summary(summary, directory)
    raise typer.Exit(summary.exit_code)


@with_shared_options
def verify(
    path: Annotated[
        Path,
        typer.Argument(metavar="PATH", help="A run's folder, a bundle.zip or a batch's folder."),
    ],
    options: dict[str, Any],
) -> None:
    """Replay repros with the runtimes installed now. Flags override the recorded options.

    Exits with 0 if nothing fails any more, 1 if something does, 2 on bad input or set-up.
    """
    from onnxreduce._batch import folder

    with live.stop_on_signal() as stop:
        if not folder.is_batch(path):
            result = onnxreduce.verify(path, stop=stop, **options)
            show.check_result(result)
            raise typer.Exit(int(result.fails))
        from onnxreduce._batch import replay

        replays = replay.replay_batch(path, options, stop)
    show.emit(show.document("verification", repros=[asdict(each) for each in replays]))
    batch_show.replays(replays)
    raise typer.Exit(replay.exit_code(replays))
