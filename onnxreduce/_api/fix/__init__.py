"""`fix`: from a failing model to one that passes, with the same inputs and outputs."""

import os
import threading
from collections.abc import Callable
from typing import Any

from onnxreduce._api.fix.deliver import ship
from onnxreduce._api.fix.loop import FixLoop
from onnxreduce._api.fix.prepare import require_usable
from onnxreduce._api.run import open_run
from onnxreduce._api.session import Model
from onnxreduce._core.options import Options
from onnxreduce._core.results import FixResult, Progress
from onnxreduce._inputs.samples import Inputs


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
    with open_run(model, inputs, parsed, output_dir, progress, stop, require_usable) as run:
        loop = FixLoop(run)
        loop.search()
        return ship(run, loop, model)
