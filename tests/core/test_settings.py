"""One row of the table makes a setting, from the command line to the runtime and the report."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import onnxreduce
from onnxreduce._core.settings import Settings
from onnxreduce._core.side import Side
from tests.helpers import ROOT, parsed, report
from tests.report.reports import printed, read

NEW_ROW = """
    sparse: bool = _builder_flag("SPARSE_WEIGHTS", "--sparse-weights", "--sparsity=enable", "Yes.")
    strongly_typed: bool ="""


def test_a_new_row_is_all_that_a_setting_takes(tmp_path):
    shutil.copytree(ROOT / "onnxreduce", tmp_path / "onnxreduce")
    table = tmp_path / "onnxreduce" / "_core" / "settings.py"
    table.write_text(table.read_text().replace("    strongly_typed: bool =", NEW_ROW))
    stand_in, log = ROOT / "tests" / "runners" / "classic_stand_in", tmp_path / "builds.log"
    variables = {"STAND_IN_VERSION": "10.16.0", "STAND_IN_LOG": str(log)}
    variables["PYTHONPATH"] = os.pathsep.join(map(str, (tmp_path, stand_in)))
    parsed("g (float[4] x) => (float[4] y) { y = Sin(x) }").save(tmp_path)

    def run(*words):
        command = [sys.executable, "-m", "onnxreduce", *words]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | variables).returncode

    assert run("reduce", "model.onnx", "--sparsity=enable", "-o", "out", "--no-diagnose") == 0
    out = tmp_path / "out"
    assert report(out)["options"]["sparse"] is True
    assert "TF32 on, SPARSE_WEIGHTS, default optimisation" in read(out)
    assert "--sparse-weights" in printed(out, "polygraphy") and "--sparsity=enable" in printed(
        out, "trtexec"
    )
    assert "'flags': {'SPARSE_WEIGHTS': True}" in read(out, "repro.py")
    log.unlink()
    assert run("verify", "out") == 1
    assert json.loads(log.read_text().splitlines()[-1])[1] == ["SPARSE_WEIGHTS", "TF32"]

    # A run that does not use the new setting has the fingerprint that it had before.
    assert run("reduce", "model.onnx", "--target", "onnx-reference", "-o", "new") == 1
    onnxreduce.reduce(tmp_path / "model.onnx", output_dir=tmp_path / "old", target="onnx-reference")
    assert read(tmp_path / "new", "run.json") == read(tmp_path / "old", "run.json")


@pytest.mark.parametrize(
    ("runtime", "expected"),
    [
        (
            "tensorrt",
            {
                "flags": {"TF32": False, "FP16": True},
                "config": {"builder_optimization_level": 5},
                "memory_pools": {"WORKSPACE": 64 * 2**20},
            },
        ),
        ("onnxruntime", {"tf32": False, "level": "ORT_ENABLE_ALL"}),
        ("onnx-reference", {}),
    ],
)
def test_a_runner_is_told_only_what_concerns_it(runtime, expected):
    settings = Settings(tf32=False, fp16=True, opt_level=5, workspace=64)
    assert Side(runtime, settings).runner_settings() == expected
