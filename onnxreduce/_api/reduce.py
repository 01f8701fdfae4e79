"""`reduce`: from a failing model to a verified repro of each fault."""

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from onnxreduce._api import folder as run_folder
from onnxreduce._api.fingerprint import fingerprint
from onnxreduce._api.reduction import Reduction, base_result
from onnxreduce._api.session import Model, Session, disk_errors, open_session
from onnxreduce._core.errors import OnnxReduceError, Stopped
from onnxreduce._core.options import Options
from onnxreduce._core.results import Progress, Result
from onnxreduce._graph.source import Uncarvable
from onnxreduce._inputs.samples import Inputs, input_paths
from onnxreduce._report import write
from onnxreduce._search.cursor import JournalCursor
from onnxreduce._search.scout import scout


def reduce(
    model: Model,
    inputs: Inputs = None,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    progress: Callable[[Progress], None] | None = None,
    stop: threading.Event | None = None,
    **options: Any,
) -> Result:
    """Shrink the model to the few nodes that fail the same way, and write a repro and a report.

    `options` are the command line's, with underscores. Setting `stop` from another thread ends
    the run with the best repro so far. Raises `OnnxReduceError` for bad input or a broken set-up.
    """
    parsed = Options.from_keywords(options)
    stem = "model" if isinstance(model, onnx.ModelProto) else Path(str(model)).stem
    path = Path(f"{stem}-repro" if output_dir is None else output_dir)
    with (
        disk_errors(),
        run_folder.claim(path, [model, *input_paths(inputs)]) as folder,
        open_session(model, inputs, parsed, folder.scratch, stop) as session,
    ):
        progress = progress or (lambda _: None)
        progress(Progress("first check", session.nodes, session.nodes, 0, 0))
        try:
            if moved := folder.adopt(fingerprint(session)):
                session.note(f"This folder held a different run, whose files are now in {moved}.")
            with session.cursor(folder.path / run_folder.JOURNAL) as cursor:
                return _reduce(session, cursor, folder.path, progress)
        except Stopped as reason:
            raise Stopped(
                f"Stopped ({reason}) before the model's first check had finished. "
                "Run it again, with more time."
            ) from None


def _reduce(
    session: Session, cursor: JournalCursor, directory: Path, progress: Callable[[Progress], None]
) -> Result:
    # The other workers start while the first check runs.
    for side in session.oracle.sides_in_use:
        session.sides.workers.warm(side, session.jobs)
    session.require_sound_check(cursor.scheduler.journal)
    source = session.source(session.cases[0])
    if session.oracle.runs_beside_itself:
        keep_values = session.options.keep_values
        scout(cursor.scheduler, session.space(), source.whole, session.repeats, keep_values)
    found = session.first_failure(cursor, session.cases)
    if found is None:
        result = base_result(session, cursor.scheduler, directory)
        run_folder.remove_results(directory)
        write.summary(result)
        return result

    case, first = found
    if len(session.cases) > 1:
        session.note(f"Sample {session.cases.index(case) + 1} of {len(session.cases)} was used.")
    if first.failures[0].kind != "hang":
        session.sides.pace(first.seconds)
    source = source if case is source.case else session.source(case)
    reduction = Reduction(session, cursor, source.whole, first, directory, progress)
    reduction.search_and_verify()
    further = []
    if session.options.all_faults and reduction.result.status == "reduced":
        further = _further_faults(session, cursor, reduction, progress)
    return reduction.publish(further)


def _further_faults(
    session: Session, cursor: JournalCursor, first: Reduction, progress: Callable[[Progress], None]
) -> list[Result]:
    """Cut each fault's nodes out, with the reference's values in their place, and look again."""
    results: list[Result] = []
    faults = {first.result.fault}
    latest, culprits = first, first.culprits()
    while latest.result.status == "reduced":
        rest = latest.start.without(culprits)
        if rest is None:
            break
        try:
            found = session.first_failure(cursor, [latest.source.carve(rest)])
        except (OnnxReduceError, Uncarvable) as error:
            session.note(f"The search for further faults ended early: {error}")
            break
        if found is None or found[1].failures[0].rounding:
            break
        path = first.result.directory / "faults" / str(len(results) + 2)
        latest = Reduction(session, cursor, rest, found[1], path, progress)
        latest.search_and_verify()
        culprits = latest.culprits()
        if latest.result.verified and latest.result.fault not in faults:
            faults.add(latest.result.fault)
            results.append(latest.publish([]))
            continue
        latest.discard()
        if latest.result.verified:
            names = ", ".join(repr(node.name) for node in latest.result.nodes)
            session.note(f"A fault that already has a repro shows again at: {names}.")
    notes = dict.fromkeys((*first.result.notes, *session.notes))
    first.result = replace(first.result, notes=tuple(notes))
    return results
