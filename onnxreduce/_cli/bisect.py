"""The `bisect` command."""

from pathlib import Path
from typing import Any

import typer

from onnxreduce._cli import live, show
from onnxreduce._cli.options import argument, option, with_shared_options
from onnxreduce._core.errors import SetupError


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
            "It is of the repro. To see which releases your model passes on, bisect the model."
        )
    content = table.data(tried, with_details=True)
    show.emit(show.document("bisection", runtime=tried.runtime, **content, reports=reports))
    raise typer.Exit(int(tried.first_bad is None))
