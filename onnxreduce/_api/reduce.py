"""`reduce`: from a failing model to a verified repro of each fault."""

import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from onnxreduce._api import conversion
from onnxreduce._api import folder as run_folder
from onnxreduce._api.fingerprint import fingerprint
from onnxreduce._api.further import FurtherFaults
from onnxreduce._api.outcome import base_result
from onnxreduce._api.reduction import Reduction
from onnxreduce._api.session import Model, Session, disk_errors, open_session
from onnxreduce._api.users_check import CheckProbe
from onnxreduce._core.errors import Stopped
from onnxreduce._core.options import Options
from onnxreduce._core.results import Progress, Result
from onnxreduce._inputs.expected import expected_paths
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
    sources = [model, *input_paths(inputs), parsed.timing_cache, parsed.calibration_cache]
    sources += [parsed.reference_model, *expected_paths(parsed)]
    with (
        disk_errors(),
        run_folder.claim(path, sources) as folder,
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
    probe = CheckProbe(session, cursor.scheduler.journal)
    probe.require_sound()
    if session.saved:
        session.saved.require_agreement()
    source = session.source(session.cases[0])
    # A scout's builds would change which tactics the whole model's build picks.
    if session.oracle.runs_beside_itself and not session.sides.times_tactics:
        keep_values = session.options.keep_values
        scout(cursor.scheduler, session.space(), source.whole, session.repeats, keep_values)
    found = session.first_failure(cursor, session.cases)
    loss = conversion.worst_loss(session, found[:1] if found else session.cases)
    if loss and loss.failures:
        cursor.scheduler.abandon()
        elapsed, failure = cursor.scheduler.budget.elapsed, loss.failures[0][0]
        progress(Progress("rank", session.nodes, session.nodes, cursor.questions, elapsed, failure))
        return conversion.publish(
            session, loss, partial(base_result, session, cursor.scheduler, directory)
        )
    if found is None:
        if session.saved:
            session.saved.require_passing(session.trials.evidence_of_whole)
        result = base_result(session, cursor.scheduler, directory)
        run_folder.remove_results(directory)
        write.summary(result)
        return result

    case, first = found
    checked = (cursor.history(session.trials.of(each)) for each in session.cases)
    session.sides.pace(first.failures[0], max(seen.seconds for each in checked for seen in each))
    source = source if case is source.case else session.source(case)
    reduction = Reduction(
        session, cursor, probe.space(source), source.whole, first, directory, progress
    )
    reduction.search_and_verify()
    reduction.note_sample(case)
    wants_all = session.options.all_faults and reduction.result.verified
    return reduction.publish(
        FurtherFaults(session, cursor, reduction, progress).find() if wants_all else []
    )
