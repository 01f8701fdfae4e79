"""A batch's plan, progress and results, for the terminal."""

from __future__ import annotations

import contextlib
import json
import shutil
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from onnxreduce._cli import show
from onnxreduce._core.words import count

if TYPE_CHECKING:
    from onnxreduce._batch.plan import Job
    from onnxreduce._batch.record import Record
    from onnxreduce._batch.replay import Replay
    from onnxreduce._batch.summary import FaultGroup, Summary

_WIDEST_COLUMN = 48
_LEAST_LAST_COLUMN = 30
_MOST_NAMES = 5
_MOST_ROWS = 20


def plan(jobs: Sequence[Job], records: Mapping[str, Record]) -> None:
    planned, rows = [], []
    for job in jobs:
        record = records[job.name]
        action = "skip" if record.finished else "resume" if record.failure else "run"
        entry = {"name": job.name, "action": action, "model": job.model, "inputs": job.inputs}
        planned.append({**entry, "options": record.options})
        inputs = " ".join(Path(each).name for each in job.inputs)
        inputs = inputs or record.options.get("data_loader_script", "random")
        options = " ".join(f"{key}={json.dumps(value)}" for key, value in record.options.items())
        rows.append((job.name, action, inputs, options))
    show.emit(show.document("plan", jobs=planned))
    _table(("JOB", "ACTION", "INPUTS", "OPTIONS"), rows)


def start(jobs: int, place: str, deadline: float | None) -> None:
    until = "" if deadline is None else time.strftime(", until %a %H:%M", time.localtime(deadline))
    _log(f"Jobs: {jobs}, {place}{until}.")


def turn(record: Record) -> None:
    label = "fails" if record.state == "fails" else record.label
    detail = f" ({' '.join(record.detail.split())})" if record.detail else ""
    _log(f"{record.name}: {label}{detail}")


def summary(batch: Summary, path: Path) -> None:
    from onnxreduce._batch import wording
    from onnxreduce._batch.summary import FOLDED, KINDS

    show.emit(batch.to_json())
    rows = [
        (e.name, _state(batch, e), e.size, e.time, _detail(batch, e)) for e in _worth_a_row(batch)
    ]
    _table(("JOB", "STATE", "NODES", "TIME", "DETAIL"), rows)
    folded: dict[str, list[FaultGroup]] = {}
    faults = batch.faults
    for number, fault in enumerate(faults, 1):
        is_dull = fault.change == "known" or (fault.kind in FOLDED and len(faults) > _MOST_NAMES)
        if is_dull and fault.change != "new" and not show.style.verbose:
            folded.setdefault(fault.kind, []).append(fault)
        else:
            _fault(number, fault, path)
    for kind, own in folded.items():
        noun = "known fault" if own[0].change == "known" else "fault"
        jobs = count(len({name for each in own for name in each.jobs}), "job")
        show.say(f"{KINDS[kind]}: {count(len(own), noun)} in {jobs}. -v lists them.")
        for noted in (each for each in own if each.note):
            show.say(f"  Note on {noted.best.fault} ({noted.operators}): {noted.note}")
    for each in batch.fixed_faults:
        show.say(f"Fixed: {each.fault}: {each.operators}: {each.title}")
    if unseen := batch.unseen_faults:
        show.say(
            f"Not seen this time, but not known to be fixed: {count(len(unseen), 'fault')} of the "
            "baseline."
        )
    for remark in wording.remarks(batch):
        show.say(remark)
    for line in wording.environment(batch):
        show.say(f"Since the baseline, {line}.")
    labels = Counter(record.label for record in batch.listed)
    counts = ", ".join(f"{number} {label}" for label, number in labels.items())
    show.say(f"{wording.totals(batch)} ({counts}).", bold=not batch.baseline)
    if batch.baseline:
        show.say(f"{wording.headline(batch)}.", bold=True)
    if advice := wording.advice(batch):
        show.say(advice)
    show.say(f"Summary: {path / 'summary.html'}")


def _worth_a_row(batch: Summary) -> list[Record]:
    """Of many, only those that run or are new, or that no fault below stands for."""
    if show.style.verbose:
        return batch.listed
    shown = [each for each in batch.listed if each.label not in ("passed", "waiting")]
    shown = [each for each in shown if each.progress or batch.change_of(each) != "known"]
    if len(shown) <= _MOST_ROWS:
        return shown
    dull = ("reduced", "partial", "fails", "no-local-culprit")
    return [e for e in shown if e.shown_state not in dull or batch.change_of(e) == "new"]


def _state(batch: Summary, record: Record) -> str:
    change = batch.change_of(record)
    return f"{record.label}, {change}" if change else record.label


def _detail(batch: Summary, record: Record) -> str:
    from onnxreduce._batch import wording

    is_new = batch.change_of(record) == "new"
    return f"{wording.past_of(batch, record)} Now: {record.detail}" if is_new else record.detail


def _fault(number: int, fault: FaultGroup, path: Path) -> None:
    best, rest = fault.best, len(fault.jobs) - _MOST_NAMES
    tags = ", ".join(filter(None, [fault.change, best.fault]))
    show.say(f"Fault {number} ({tags}): {fault.operators}: {fault.title}", bold=True)
    more = f" and {rest} more" if rest > 0 else ""
    show.say(f"  In {', '.join(fault.jobs[:_MOST_NAMES])}{more}")
    if fault.note:
        show.say(f"  Note: {fault.note}")
    partial = "" if best.minimal else " (may not be minimal)"
    show.say(f"  {best.headline or 'Repro'}{partial}: {path / best.file}\n")


def replays(outcomes: Sequence[Replay]) -> None:
    rows = [
        (each.job, each.fault, each.outcome.replace("-", " "), each.detail) for each in outcomes
    ]
    _table(("JOB", "FAULT", "NOW", "DETAIL"), rows)
    counts = ", ".join(f"{word}: {n}" for word, n in Counter(r[2] for r in rows).items())
    show.say(f"{counts.capitalize()}." if rows else "The batch has no repro.", bold=True)


def _log(text: str) -> None:
    # A closed terminal or a full log must not end the night.
    with contextlib.suppress(OSError):
        if not show.style.quiet:
            show.say(f"[{time.strftime('%H:%M:%S')}] {text}", err=True)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """One line a row, so that grep works. On a terminal the last column is cut to fit."""
    if not rows:
        return
    cells = [[" ".join(cell.split()) for cell in row] for row in (header, *rows)]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*cells, strict=True)]
    is_cut = sys.stdout.isatty() and not show.style.verbose
    for number, (*first, last) in enumerate(cells):
        line = "".join(f"{cell:{width}}  " for cell, width in zip(first, widths, strict=False))
        room = max(_LEAST_LAST_COLUMN, shutil.get_terminal_size().columns - len(line))
        last = f"{last[: room - 3]}..." if is_cut and len(last) > room else last
        show.say((line + last).rstrip(), bold=number == 0)
    show.say("")
