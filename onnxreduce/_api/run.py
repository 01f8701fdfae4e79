"""What `reduce` and `fix` start with: a locked folder, a session and the journal."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import onnx

from onnxreduce._api.fingerprint import fingerprint
from onnxreduce._api.session import Model, Session, open_session
from onnxreduce._api.users_check import CheckProbe
from onnxreduce._core.errors import disk_errors, stop_explained
from onnxreduce._core.file_names import OF_A_FIX, OF_A_REPRO, REPORTS
from onnxreduce._core.options import Options
from onnxreduce._core.results import Progress
from onnxreduce._inputs.expected import expected_paths
from onnxreduce._inputs.samples import Inputs, input_paths
from onnxreduce._run.folder import claim
from onnxreduce._search.cursor import JournalCursor


class OpenRun(NamedTuple):
    """A run under way: its session, its place in the journal, and its locked folder."""

    session: Session
    cursor: JournalCursor
    probe: CheckProbe
    directory: Path
    progress: Callable[[Progress], None]


@contextmanager
def open_run(
    model: Model,
    inputs: Inputs,
    options: Options,
    output_dir: str | os.PathLike[str] | None,
    progress: Callable[[Progress], None] | None,
    stop: threading.Event | None,
    require_usable: Callable[[Session], None] = lambda session: None,
) -> Iterator[OpenRun]:
    stem = "model" if isinstance(model, onnx.ModelProto) else Path(str(model)).stem
    usual = f"{stem}-{'fixed' if options.fix else 'repro'}"
    sources = [model, *input_paths(inputs), options.timing_cache, options.calibration_cache]
    sources += [options.reference_model, *expected_paths(options)]
    with ExitStack() as stack:
        stack.enter_context(disk_errors())
        stack.enter_context(stop_explained())
        folder = stack.enter_context(claim(Path(usual if output_dir is None else output_dir)))
        folder.require_apart(sources, (*REPORTS, *(OF_A_FIX if options.fix else OF_A_REPRO)))
        folder.expect(anonymous=options.anonymize)
        session = stack.enter_context(open_session(model, inputs, options, folder.scratch, stop))
        session.folder = folder
        require_usable(session)
        progress = progress or (lambda _: None)
        progress(Progress("first check", session.nodes, session.nodes, 0, 0))
        folder.adopt(fingerprint(session))
        session.notes += folder.notes
        with session.cursor(folder.journal) as cursor:
            # The other workers start while the first check runs.
            for side in session.oracle.sides_in_use:
                session.sides.workers.warm(side, session.jobs)
            probe = CheckProbe(session, cursor.scheduler.journal)
            probe.require_sound()
            if session.saved:
                session.saved.require_agreement()
            yield OpenRun(session, cursor, probe, folder.path, progress)
