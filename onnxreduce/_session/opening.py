"""Opening a session. Its workers start first, and load their runtimes while we load ONNX."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from onnxreduce._core.budget import Budget
from onnxreduce._core.errors import plain_errors
from onnxreduce._core.options import Options
from onnxreduce._core.results import Progress
from onnxreduce._hosted import system
from onnxreduce._run.folder import claim
from onnxreduce._run.lineup import Lineup
from onnxreduce._run.stock import Stock
from onnxreduce._run.workers import Workers, temporary_workers

if TYPE_CHECKING:
    from onnxreduce._inputs.samples import Inputs
    from onnxreduce._session.run import RunSession
    from onnxreduce._session.session import Model, Purpose, Session

_CORES_FOR_TWO = 4


@contextmanager
def open_session(
    model: Model,
    inputs: Inputs,
    options: Options,
    stop: threading.Event | None = None,
    purpose: Purpose = "check",
) -> Iterator[Session]:
    """A session for a command that has no run folder."""
    budget = Budget(options.max_time, stop)
    with plain_errors(), temporary_workers(budget, options.gpus) as workers:
        _start(workers, options)
        from onnxreduce._session.session import Session

        session = Session(model, inputs, options, workers, purpose)
        with session.scheduler:
            yield session


@contextmanager
def open_run(
    model: Model,
    inputs: Inputs,
    options: Options,
    output_dir: str | os.PathLike[str] | None,
    progress: Callable[[Progress], None] | None,
    budget: Budget,
    stock: Stock | None = None,
) -> Iterator[RunSession]:
    """A session for `reduce` or `fix`, with its run folder."""
    stem = Path(model).stem if isinstance(model, str | os.PathLike) else "model"
    usual = f"{stem}-{'fixed' if options.fix else 'repro'}"
    with (
        plain_errors(),
        claim(Path(usual if output_dir is None else output_dir)) as folder,
        closing(Workers(folder.scratch, budget, options.gpus, stock)) as workers,
    ):
        # A search of the model's parts can then begin as soon as the whole model's build.
        may_scout = options.check is None and options.jobs != 1 and system.cores() >= _CORES_FOR_TWO
        _start(workers, options, 2 if may_scout and stock is None else 1)
        from onnxreduce._session.run import RunSession

        session = RunSession(model, inputs, options, folder, workers)
        session.on_progress = progress
        session.resume()
        with session.scheduler:
            yield session


def _start(workers: Workers, options: Options, count: int = 1) -> None:
    lineup = Lineup.of(options)
    for side in (*lineup.in_use(has_users_check=options.check is not None), lineup.recorder):
        workers.warm(side, count)
