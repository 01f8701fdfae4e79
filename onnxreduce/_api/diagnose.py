"""`diagnose`: the experiments on a whole model, with no reduction."""

import os
import tempfile
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxreduce._api import conversion
from onnxreduce._api.session import Model, Session, open_session
from onnxreduce._core.errors import InputError, disk_errors, stop_explained
from onnxreduce._core.options import Options
from onnxreduce._core.results import Diagnosis
from onnxreduce._core.sameness import Sought
from onnxreduce._diagnose import diagnose as experiments
from onnxreduce._fix.workarounds import workarounds
from onnxreduce._inputs.samples import Inputs
from onnxreduce._oracle.choose import oracle_for
from onnxreduce._search.cursor import JournalCursor


def diagnose(
    model: Model,
    inputs: Inputs = None,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    stop: threading.Event | None = None,
    **options: Any,
) -> Diagnosis:
    """Say why the model fails. Every experiment builds it whole, so `reduce` is often quicker.

    `output_dir`, a new or empty folder, gets a workaround model if one is found.
    """
    parsed = Options.from_keywords(options)
    if not oracle_for(parsed).has_settings:
        raise InputError("The experiments change the target's settings, which --check hides.")
    directory = None if output_dir is None else Path(output_dir)
    if directory and directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} is in use. Name a new or empty folder with -o.")
    with (
        disk_errors(),
        stop_explained(),
        tempfile.TemporaryDirectory(prefix="onnxreduce-", ignore_cleanup_errors=True) as folder,
        open_session(model, inputs, parsed, Path(folder), stop) as session,
        session.cursor() as cursor,
    ):
        return _diagnose(session, cursor, directory)


def _diagnose(session: Session, cursor: JournalCursor, directory: Path | None) -> Diagnosis:
    if session.saved:
        session.saved.require_agreement()
    found = session.first_failure(cursor, session.cases)
    cursor.scheduler.abandon()
    loss = conversion.worst_loss(session, found[:1] if found else session.cases)
    if loss and loss.failures:
        return conversion.diagnosis_of(loss, session.samples.generated)
    if found is None:
        if session.saved:
            session.saved.require_passing(session.trials.evidence_of_whole)
        return Diagnosis(verdict="passes", summary=" ".join(session.notes))
    case, first = found
    missed = len(cursor.history(session.trials.of(case))) > 1
    for _ in range(4 * session.repeats):
        evidence = session.oracle.examine(case, verbose=True)
        if failure := Sought.leading(first).find(evidence.observation):
            break
        missed = True
    else:
        return Diagnosis(verdict="unknown", summary="It failed once, and then never again.")
    if directory is not None:
        directory.mkdir(parents=True, exist_ok=True)
    source = session.source(case)
    lab = session.lab(
        cursor.scheduler,
        source,
        source,
        evidence,
        failure,
        is_minimal=session.nodes == 1,
        flaky=missed,
    )
    diagnosis, settings = experiments.diagnose(lab, directory)
    return replace(diagnosis, workarounds=workarounds(lab, session.oracle, settings, directory))
