"""ONNX's NumPy evaluator. Unlike ONNX Runtime on the CPU, it rounds FP16 at every node."""

from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from onnxreduce._core.job import Job, Run, Settings
from onnxreduce._runtimes.protocol import Monitor, stage


def describe(settings: Settings, monitor: Monitor) -> dict[str, Any]:
    return {"runtime": "onnx.reference", "version": onnx.__version__, "tf32": False}


def run(job: Job, monitor: Monitor) -> Run:
    model = onnx.load(job.model)
    with stage(monitor, "build"):
        evaluator = ReferenceEvaluator(model)
    if job.settings.build_only:
        return Run()
    with stage(monitor, "run"), np.errstate(all="ignore"):
        values = evaluator.run(None, job.feeds)
    arrays = (np.asarray(each) if np.isscalar(each) else each for each in values)
    return Run(dict(zip(evaluator.output_names, arrays, strict=True)))
