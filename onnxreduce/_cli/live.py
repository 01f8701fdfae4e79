"""Progress while a job runs, and stopping it on a signal."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from onnxreduce._cli import show
from onnxreduce._core.reasons import reason
from onnxreduce._core.words import count

if TYPE_CHECKING:
    from onnxreduce import Progress

_LEAST_PAUSE_SECONDS = 5
_LONGEST_PAUSE_SECONDS = 60


@contextmanager
def stop_on_signal() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM sets the event. The second quits; workers go with us."""
    stop = threading.Event()

    def handle(number: int, _frame: object) -> None:
        if stop.is_set():
            os._exit(128 + number)
        stop.set()
        os.write(2, b"\nStopping with the best result so far. Press Ctrl-C again to quit now.\n")

    previous = {each: signal.signal(each, handle) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def show_progress() -> Iterator[Callable[[Progress], None]]:
    """One live line on a terminal; otherwise a plain line now and then."""
    if show.style.quiet:
        yield lambda state: None
        return
    if show.style.verbose or not sys.stderr.isatty():
        yield _naming_the_failure(_plain_lines(), partial(show.say, err=True))
        return
    from rich import progress
    from rich.console import Console

    description = progress.TextColumn("{task.description}", markup=False)
    columns = progress.SpinnerColumn(), description, progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as display:
        task = display.add_task("loading", total=None)
        yield _naming_the_failure(
            lambda state: display.update(task, description=_line(state)),
            lambda text: display.console.out(show.printable(text, sys.stderr), highlight=False),
        )


def _naming_the_failure(
    update: Callable[[Progress], None], say: Callable[[str], None]
) -> Callable[[Progress], None]:
    """Says it as soon as it is known, so that nobody waits hours for the wrong one."""
    named = None

    def updated(state: Progress) -> None:
        nonlocal named
        if state.failure is not None and named is None:
            named = state.failure
            brief = named if named.output else replace(named, message=reason(named.message))
            say(f"The model fails: {show.failure_line(brief)}")
        update(state)

    return updated


def _plain_lines() -> Callable[[Progress], None]:
    shown, shown_at = (0, ""), 0.0

    def update(state: Progress) -> None:
        nonlocal shown, shown_at
        least = 0 if show.style.verbose or not shown[1] else _LEAST_PAUSE_SECONDS
        pause = least if (state.nodes, state.phase) != shown else _LONGEST_PAUSE_SECONDS
        if state.seconds - shown_at >= pause:
            shown, shown_at = (state.nodes, state.phase), state.seconds
            print(f"[{state.seconds:6.1f} s] {_line(state)}", file=sys.stderr, flush=True)

    return update


def _line(state: Progress) -> str:
    nodes = f"{state.nodes:,} of {count(state.original_nodes, 'node')}"
    hint = f" ({state.hint})" if state.hint else ""
    return f"{nodes}, {count(state.checks, 'check')}: {show.doing(state.phase)}{hint}"
