"""The public functions: options in, results out.

Each imports its command only once the session is open, so that the workers start meanwhile.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxreduce._core.budget import Budget
from onnxreduce._core.errors import InputError
from onnxreduce._core.options import Options
from onnxreduce._core.results import CheckResult, Diagnosis, FixResult, Progress, Result
from onnxreduce._session.opening import open_run, open_session

if TYPE_CHECKING:
    from onnxreduce._inputs.samples import Inputs
    from onnxreduce._session.session import Model


def check(
    model: Model, inputs: Inputs = None, *, stop: threading.Event | None = None, **options: Any
) -> CheckResult:
    """Run the model on the target and on the reference, and compare them.

    `inputs` is a path, a list of paths, a dict of arrays or an iterable of such dicts. `options`
    are the command line's, with underscores. Raises `OnnxReduceError` for bad input or a broken
    set-up. Setting `stop` from another thread ends it with `Stopped`.
    """
    with open_session(model, inputs, Options.from_keywords(options), stop) as session:
        from onnxreduce._check.check import check_session

        return check_session(session)


def verify(
    path: str | os.PathLike[str], *, stop: threading.Event | None = None, **options: Any
) -> CheckResult:
    """Replay a run's folder or its bundle.zip, with the recorded target, tolerances and profile.

    `options` are those of `check`, and override the recorded ones. Nothing in the bundle is run
    as code: a `check` or `plugins` that the run used must be passed again. The first note says
    whether the failure is the recorded one.
    """
    from onnxreduce._check.verify import replay

    return replay(Path(path), options, stop)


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
    directory = None if output_dir is None else Path(output_dir)
    if parsed.check is not None:
        raise InputError("The experiments change the target's settings, which --check hides.")
    if directory and directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"{directory} is in use. Name a new or empty folder with -o.")
    with open_session(model, inputs, parsed, stop, "diagnose") as session:
        from onnxreduce._explain.causes import diagnose_session
        from onnxreduce._fix.workarounds import workarounds

        return diagnose_session(session, directory, workarounds)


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
    budget = Budget(parsed.max_time, stop)
    with open_run(model, inputs, parsed, output_dir, progress, budget) as session:
        from onnxreduce._fix.workarounds import workarounds
        from onnxreduce._shrink.reduce import reduce_session

        return reduce_session(session, workarounds)


def fix(
    model: Model,
    inputs: Inputs = None,
    *,
    output_dir: str | os.PathLike[str] | None = None,
    progress: Callable[[Progress], None] | None = None,
    stop: threading.Event | None = None,
    **options: Any,
) -> FixResult:
    """Change the model until the target gets it right, and write it as fixed.onnx with a report.

    `options` are the command line's, with underscores. Setting `stop` from another thread ends
    the run with the best model so far. Raises `OnnxReduceError` for bad input or a broken set-up.
    """
    parsed = Options.from_keywords({**options, "fix": True}, may_fix=True)
    budget = Budget(parsed.max_time, stop)
    with open_run(model, inputs, parsed, output_dir, progress, budget) as session:
        from onnxreduce._fix.fix import fix_session

        return fix_session(session, model)
