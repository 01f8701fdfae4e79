"""Records and summaries made up in memory, for the logic that needs no runtime."""

from dataclasses import replace

import onnxreduce
from onnxreduce._batch.record import Record, Repro
from onnxreduce._batch.summary import Summary
from onnxreduce._core.failure import Difference, Failure

ENVIRONMENT = {"target": "TensorRT 10.8", "onnxreduce": onnxreduce.__version__}
WRONG = Failure("values", "wrong values", "far off", "", "y", Difference(1, 1, 0.5, 0.5, 0.9, 1))
ROUNDING = replace(WRONG, rounding=True)


def error(text, stage="build"):
    return Failure("error", f"{stage} error: {text}", text, stage)


def waiting(name, **fields):
    record = Record(name=name, model=f"{name}.onnx", directory=f"jobs/{name}", options={})
    return replace(record, **fields)


def passing(name, **fields):
    return replace(waiting(name, state="passes", finished=True, environment=ENVIRONMENT), **fields)


def failing(name, failure=WRONG, operators=("Conv", "Relu"), **fields):
    record = passing(name, state="fails", finished=False, failure=failure, operators=operators)
    return replace(record, **fields)


def reduced(name, fault, failure=WRONG, operators=("Conv",), verdict="runtime-bug", **fields):
    repro = Repro(
        job=name,
        fault=fault,
        directory=f"jobs/{name}",
        failure=failure,
        operators=list(operators),
        nodes=len(operators),
        bytes=100,
        minimal=True,
        runtime="TensorRT 10.8",
        verdict=verdict,
    )
    record = failing(name, failure, operators, state="reduced", finished=True, repros=[repro])
    return replace(record, **fields)


def night_of(*records, after=None):
    state = "unfinished" if any(each.has_work_left for each in records) else "finished"
    by_name, time = {each.name: each for each in records}, "2026-01-02T07:00:00+00:00"
    return Summary(state, time, time, by_name, after and after.as_baseline("last", by_name))
