"""A judge whose runtimes are scripts, so that no process starts and no model runs."""

import numpy as np

from onnxreduce._core.budget import Budget
from onnxreduce._core.options import Options
from onnxreduce._core.request import Run
from onnxreduce._graph import protos, provenance
from onnxreduce._graph.case import Case
from onnxreduce._graph.scratch import Scratch
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.metric import Metric
from onnxreduce._judge.reference import Reference
from onnxreduce._run.journal import Journal
from onnxreduce._run.scheduler import Scheduler
from onnxreduce._run.sides import Sides
from onnxreduce._run.workers import Workers
from tests.helpers import parsed

RIGHT = np.float32([1, 2, 3, 4])


def gives(values):
    return Run({"y": np.float32(values)})


def stops(problem, message="it went wrong", stage="build"):
    return Run(problem=problem, message=message, stage=stage)


def sample(op="Abs"):
    model = parsed(f"g (float[4] x) => (float[4] y) {{ y = {op}(x) }}").model
    model.graph.node[0].name = "first"
    provenance.mark_all(model)
    return Case(model, {"x": RIGHT})


class ScriptedWorkers(Workers):
    """The target gives its runs in turn, and the last one ever after."""

    def __init__(self, folder, target, baseline):
        super().__init__(folder, Budget())
        self.script, self.baseline, self.builds = target, baseline, 0

    def run(self, side, request, timeout):
        if side.role == "reference":
            return self.baseline
        self.builds += 1
        return self.script[min(self.builds, len(self.script)) - 1]

    def describe(self, side):
        return {"runtime": side.runtime, "version": "1", "tf32": False}


def judge_of(folder, *target, baseline=None, reference=Reference, **options):
    """Its journal is a file in the folder, so a second judge there resumes."""
    workers = ScriptedWorkers(folder, target, baseline or gives(RIGHT))
    options = Options(target="onnxruntime", **options)
    metric = Metric(options, Sides.of(options, workers, Scratch(folder)), {"y"})
    scheduler = Scheduler(Journal(folder / "journal.jsonl"), workers.budget)
    return Judge(metric, reference(metric), scheduler, protos.all_names(sample().model))
