"""A batch with real TensorRT on a real GPU."""

import json

import pytest

from benchmarks import batch_soak as soak
from benchmarks.networks import fixture
from tests.helpers import cli, rtx_faults

pytestmark = pytest.mark.gpu


@rtx_faults
def test_tensorrts_faults_are_grouped_and_still_there_on_replay(tmp_path):
    soak.chain("Relu", "Neg").save(tmp_path, "healthy")
    soak.padded("clip_min_above_max", 2).save(tmp_path, "clip_again")
    for name in ("clip_min_above_max", "gridsample_linear", "scatter_add"):
        fixture(name).save(tmp_path, name)
    out = tmp_path / "out"
    print(cli("batch", tmp_path, "-o", out, "--gpus", 0, "--jobs", 3, expect=1).stdout)
    summary = soak.read_summary(out)
    assert summary["counts"] == {"reduced": 4, "passes": 1}
    assert [fault["jobs"] for fault in summary["faults"]] == [
        ["clip_again", "clip_min_above_max"],
        ["gridsample_linear"],
        ["scatter_add"],
    ]
    assert all("TensorRT" in fault["repro"]["runtime"] for fault in summary["faults"])
    replays = json.loads(cli("verify", out, "--json", "--jobs", 4, expect=1).stdout)["repros"]
    assert [each["outcome"] for each in replays] == ["still-fails"] * 4
