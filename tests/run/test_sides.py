"""A side has workers of its own, in the Python that it names."""

import os
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from onnxreduce._core.budget import Budget
from onnxreduce._core.request import Request
from onnxreduce._core.settings import Settings
from onnxreduce._core.side import Side
from onnxreduce._run.workers import Workers
from tests.helpers import parsed


@pytest.fixture
def workers(tmp_path):
    with closing(Workers(tmp_path, Budget())) as workers:
        yield workers


@pytest.mark.parametrize(
    ("change", "is_shared"),
    [
        ({"opt_level": 0, "fp16": True, "verbose": True}, True),
        ({"tensorrt_package": "tensorrt_rtx"}, False),
        ({"plugins": ("a.so",)}, False),
        ({"environment": (("NVIDIA_TF32_OVERRIDE", "0"),)}, False),
    ],
)
def test_sides_share_workers_unless_a_process_cannot_change(change, is_shared):
    side = Side("tensorrt", Settings(tensorrt_package="tensorrt"))
    assert (side.having(**change).pool == side.pool) == is_shared
    assert replace(side, role="reference").pool != side.pool


@pytest.mark.skipif(os.name != "posix", reason="uses env and sh")
def test_a_side_runs_in_its_own_python(workers):
    settings = Settings(command=("sh", "-c", "exit ${HOSTED:-0}"))
    plain = Side("command", settings)
    for side, code in ((plain, 0), (replace(plain, python=("env", "HOSTED=7", sys.executable)), 7)):
        run = workers.run(side, Request("run", side.runner_settings()), lambda: 60)
        assert run.outputs == {"exit_code": code}


def test_a_model_that_the_reference_refuses_is_recorded_once(source_of, monkeypatch):
    text = "g (float[2] x, int64[1] at) => (float[1] y) { y = Gather(x, at) }"
    source, requests, run = source_of(parsed(text, at=[5])), [], Workers.run
    monkeypatch.setattr(Workers, "run", lambda *given: requests.append(given) or run(*given))
    assert source.recorded_run.problem == "error" and len(requests) == 1
