"""`diagnose`: the experiments on a whole model, with no reduction."""

import os
import tempfile
import threading
from pathlib import Path
from typing import Any

from onnxreduce._api.session import Model, Session, disk_errors, open_session
from onnxreduce._core.errors import InputError
from onnxreduce._core.options import Options
from onnxreduce._core.results import Diagnosis
from onnxreduce._diagnose import diagnose as experiments
from onnxreduce._inputs.samples import Inputs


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
    if parsed.check is not None:
        raise InputError("The experiments change the target's settings, which --check hides.")
    directory = None if output_dir is None else Path(output_dir)
    if directory and directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} is in use. Name a new or empty folder with -o.")
    with (
        disk_errors(),
        tempfile.TemporaryDirectory(prefix="onnxreduce-", ignore_cleanup_errors=True) as folder,
        open_session(model, inputs, parsed, Path(folder), stop) as session,
    ):
        return _diagnose(session, directory)


def _diagnose(session: Session, directory: Path | None) -> Diagnosis:
    with session.checker() as checker:
        found = session.first_failure(checker, session.cases)
    if found is None:
        return Diagnosis(verdict="passes", summary=" ".join(session.notes))
    case, first = found
    missed = len(checker.history(session.oracle.trial(case))) > 1
    for _ in range(4 * session.repeats):
        evidence = session.examine_verbosely(case)
        if failure := evidence.observation.repeat_of(first):
            break
        missed = True
    else:
        return Diagnosis(verdict="unknown", summary="It failed once, and then never again.")
    if directory is not None:
        directory.mkdir(parents=True, exist_ok=True)
    source = session.source(case)
    lab = session.lab(source, evidence, failure, is_minimal=session.nodes == 1, flaky=missed)
    return experiments.diagnose(lab, source, directory)
