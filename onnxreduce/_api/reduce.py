"""`reduce`: from a failing model to a verified repro of each fault."""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from onnxreduce._api import conversion
from onnxreduce._api.further import FurtherFaults
from onnxreduce._api.outcome import base_result
from onnxreduce._api.reduction import Reduction
from onnxreduce._api.run import OpenRun, open_run
from onnxreduce._api.session import Model
from onnxreduce._core.options import Options
from onnxreduce._core.results import Progress, Result
from onnxreduce._inputs.samples import Inputs
from onnxreduce._report import write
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
    with open_run(model, inputs, parsed, output_dir, progress, stop) as run:
        return _reduce(run)


def _reduce(run: OpenRun) -> Result:
    session, cursor, probe, directory, progress = run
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
        write.summary(draft := session.folder.new_draft(), result)
        return session.publish(draft, result)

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
