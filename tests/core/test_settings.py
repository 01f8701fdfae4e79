"""One row of the table makes a setting, from the command line to the runtime and the report."""

import shutil
import subprocess
import sys

import pytest

import onnxreduce
from onnxreduce._core.settings import Settings
from onnxreduce._core.side import Side
from tests.helpers import ROOT, parsed, report
from tests.report.reports import read

NEW_ROW = """
    direct_io: bool = _builder_flag("DIRECT_IO", "--direct-io", "--directIO", "No reformatting.")
    strongly_typed: bool ="""


def test_a_new_row_is_all_that_a_setting_takes(tmp_path, classic):
    builds = classic("10")
    shutil.copytree(ROOT / "onnxreduce", tmp_path / "onnxreduce")
    table = tmp_path / "onnxreduce" / "_core" / "settings.py"
    table.write_text(table.read_text().replace("    strongly_typed: bool =", NEW_ROW))
    parsed("g (float[4] x) => (float[4] y) { y = Abs(x) }").save(tmp_path)

    def run(*words):
        command = [sys.executable, "-m", "onnxreduce", *words]
        return subprocess.run(command, cwd=tmp_path).returncode

    assert run("reduce", "model.onnx", "--directIO", "-o", "out", "--no-diagnose") == 0
    assert builds()[1]["flags"] == ["DIRECT_IO", "TF32"]
    assert report(tmp_path / "out")["options"]["direct_io"] is True
    assert "also had --direct-io, which the failure does not need" in read(tmp_path / "out")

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
