"""The commands for folders of results: `batch`, `status`, `note`, `verify` and `bisect`."""

import contextlib
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer

import onnxreduce
from onnxreduce._cli import batch_show, live, show
from onnxreduce._cli.options import (
    argument,
    folder_option,
    option,
    with_fixing_options,
    with_output_options,
    with_shared_options,
)
from onnxreduce._cli.values import duration, mebibytes
from onnxreduce._core.errors import InputError, SetupError

_SPELLINGS = {"max_time": duration, "timeout": duration, "workspace": mebibytes}


def register(app: typer.Typer) -> None:
    app.command(short_help="Check and reduce many models, with one summary.")(batch)
    app.command(short_help="Show a batch's progress.")(status)
    app.command(short_help="Put a note on a batch's fault, for later nights too.")(note)
    app.command(short_help="Replay a repro, a bundle or a batch: is it fixed?")(verify)
    app.command(short_help="Find the releases in which a repro started and stopped failing.")(
        bisect
    )


@with_fixing_options
def batch(
    options: dict[str, Any],
    sources: list[str] = argument("SOURCE", "Folders, globs or models, or one TOML manifest."),
    output: Path = folder_option("Default: batch-results.", Path("batch-results")),
    baseline: Path | None = option("DIR", "An earlier night: say what is new, known and fixed."),
    until: str | None = option("HH:MM", "End at this local time, such as 07:00."),
    model_time: str | None = option("T", "The most time for one model, such as 20m."),
    scheduler: str | None = option("ADDRESS", "A Dask scheduler's address or .json file."),
    fix: bool = option(None, "Fix each failing model too.", "--fix", default=False),
    dry_run: bool = option(None, "Print the plan and run nothing.", "--dry-run", default=False),
) -> None:
    """Check many models, reduce those that fail, and group the repros by fault.

    Here --max-time, --jobs and --gpus are the whole batch's; the other flags are defaults for
    every model. The same command goes on after an interruption.

    Exits with 0 if all pass or are fixed, 1 if some fail, 2 on bad input or set-up, 3 if work is
    left, 4 if none fails but some could not be checked. With --baseline, only what is new counts
    as failing.
    """
    from onnxreduce._batch import folder, night, plan
    from onnxreduce._batch.local import Local
    from onnxreduce._batch.manifest import from_manifest
    from onnxreduce._core.options import Options

    of_the_batch = options.keys() & {"max_time", "jobs", "gpus"}
    own = Options(**{key: options.pop(key) for key in of_the_batch})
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
        options["max_time"] = duration("--model-time", model_time)

    if not any(each.lower().endswith(".toml") for each in sources):
        jobs = plan.from_paths(sources, options, output)
    elif len(sources) == 1:
        jobs = from_manifest(Path(sources[0]), options, output, _SPELLINGS)
    else:
        raise InputError("A manifest must be the only source. List the other models in it.")
    folder.require_ours(output)
    earlier = None if baseline is None else folder.baseline(baseline, output)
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
        summary = night.Night(jobs, output, place, deadline, stop, batch_show.turn, earlier).run()
    batch_show.summary(summary, output)
    raise typer.Exit(summary.exit_code)


@with_output_options
def status(
    directory: Path = argument("DIR", "The folder of a batch."),
) -> None:
    """Show a batch's summary, while it runs or afterwards.

    Exits as the batch did, and with 3 while it runs.
    """
    from onnxreduce._batch import folder

    summary = folder.status(directory)
    batch_show.summary(summary, directory)
    raise typer.Exit(summary.exit_code)


@with_output_options
def note(
    directory: Path = argument("DIR", "The folder of a batch."),
    fault: str = argument("FAULT", "The fault's id, or enough of its start."),
    text: str = argument("TEXT", "Such as its number on NVIDIA's tracker. Empty removes it."),
) -> None:
    """Put a note on a fault. A night with this one as its --baseline takes it over."""
    from onnxreduce._batch.annotate import annotate

    noted = annotate(directory, fault, text)
    show.emit(show.document("note", fault=noted, note=text))
    show.say(f"Fault {noted} now has {'that' if text else 'no'} note.")


@with_shared_options
def verify(
    options: dict[str, Any],
    path: Path = argument("PATH", "A run's folder, a bundle.zip or a batch's folder."),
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


@with_shared_options
def bisect(
    options: dict[str, Any],
    path: Path = argument("PATH", "A run's folder, a bundle.zip or a model."),
    releases: list[str] | None = option("V...", "Try these. Default: search the index's."),
    python: list[str] | None = option("CMD...", "Try the release that each Python has."),
) -> None:
    """Replay a repro on other releases of its runtime, and add the table to its reports.

    Given a model and the flags of check, it replays that instead.

    Releases are installed into a cache, never into your environment. Exits with 0 if one shows
    the failure, 1 if none does, 2 on bad input or if none could be tried.
    """
    from onnxreduce._bisect.replays import Replays
    from onnxreduce._core.errors import disk_errors
    from onnxreduce._report import releases as table

    def progress(text: str) -> None:
        if not show.style.quiet:
            show.say(text, err=True)

    with live.stop_on_signal() as stop:
        replays = Replays(path, options, stop, progress)
        tried = replays.run(releases or (), python or ())
    if all(each.fails is None for each in tried.rows):
        reasons = (f"{e.version or 'A Python'} was {e.outcome}. {e.detail}" for e in tried.rows)
        raise SetupError("\n  ".join([table.summary(tried), *reasons]))
    show.say(table.summary(tried), bold=True)
    for each in tried.rows:
        show.say(f"  {each.version or '?':<14}{each.outcome}")
    reports = None
    if not replays.is_model:
        with disk_errors():
            reports = table.add_to(path, tried)
        show.say(f"The reports in {reports} have this table.")
        show.say(
            "These results are for the repro. To see which releases your model passes on, bisect "
            "the model."
        )
    content = table.data(tried, with_details=True)
    show.emit(show.document("bisection", runtime=tried.runtime, **content, reports=reports))
    raise typer.Exit(int(tried.first_bad is None))
