"""How this machine is shared out. The turns are only rehearsed."""

import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from onnxreduce import InputError
from onnxreduce._batch import local, night
from onnxreduce._batch.plan import from_paths
from onnxreduce._batch.supervisor import Supervisor
from onnxreduce._batch.task import Turn
from onnxreduce._hosted import system

RTX, CLASSIC = ({"tensorrt_package": name} for name in ("tensorrt_rtx", "tensorrt"))


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    """Returns for each turn its variables, and how many turns were under way."""
    monkeypatch.setattr(system, "cores", lambda: 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")

    def rehearse(options, *, size=0, memory=64, gpu="80000 MiB", jobs=None, gpus=(), end=None):
        monkeypatch.setattr(system, "query_gpus", lambda _: [gpu])
        monkeypatch.setattr(night, "environment", list)
        monkeypatch.setattr(night, "model_bytes", lambda *_: size << 20)
        monkeypatch.setattr(
            "psutil.virtual_memory", lambda: SimpleNamespace(available=memory << 30)
        )
        running, seen, lock = set(), [], threading.Lock()

        def run(self, task, variables):
            with lock:
                running.add(task.job.name)
                seen.append((variables, len(running)))
            time.sleep(0.03 if len(seen) > 8 else 0.1)
            running.remove(task.job.name)
            passed = Turn(replace(task.record, state="passes", finished=True))
            return (end and end(task, len(running))) or passed

        monkeypatch.setattr(Supervisor, "run", run)
        for number in range(9):
            (tmp_path / f"{number}.onnx").touch()
        plan = from_paths([str(tmp_path)], options, Path("out"))
        summary = night.Night(plan, tmp_path / "out", local.Local(plan, jobs, gpus)).run()
        assert summary.counts == {"passes": 9}
        return seen

    return rehearse


@pytest.mark.parametrize(
    ("options", "machine", "at_once"),
    [
        (RTX, {}, 8),
        (RTX, {"size": 100}, 2),
        (RTX, {"gpu": "7000 MiB"}, 3),
        (RTX, {"gpu": "[N/A]"}, 1),
        (RTX, {"memory": 1, "jobs": 3}, 1),
        (CLASSIC, {}, 4),
        (CLASSIC, {"size": 100}, 1),
        (CLASSIC, {"size": 100, "jobs": 3}, 3),
        ({"target": "onnxruntime"}, {}, 8),
        ({"check": "true {model}"}, {}, 1),
    ],
)
def test_as_many_run_at_once_as_cores_memory_and_timing_allow(rehearse, options, machine, at_once):
    assert max(count for _, count in rehearse(options, **machine)) == at_once


def test_jobs_are_pinned_within_the_visible_gpus_and_share_the_cores(rehearse, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-abc,7")
    first, second, *_ = (variables for variables, _ in rehearse(CLASSIC, size=100, gpus=[1, 2]))
    assert {each["CUDA_VISIBLE_DEVICES"] for each in (first, second)} == {"GPU-abc", "7"}
    assert first["OMP_NUM_THREADS"] == second["OMP_NUM_THREADS"] == "4"
    with pytest.raises(InputError, match="no GPU 3"):
        rehearse(CLASSIC, gpus=[3])


def test_a_job_that_runs_out_of_memory_beside_others_runs_again_alone(rehearse):
    company = []

    def end(task, others):
        if task.job.name == "0" and not task.is_alone:
            return Turn(task.failed("Out of memory."), lacks_memory=True)
        company.extend([others] * task.is_alone)

    assert rehearse(RTX, end=end)[-1][1] == 1 and company == [0]
