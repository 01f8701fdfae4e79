"""One row of the table makes a setting, from the command line to the runtime and the report."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import onnxreduce
from onnxreduce._cli.app import app
from onnxreduce._core.calibration import Calibration
from onnxreduce._core.request import ShapeRange
from onnxreduce._core.settings import Settings
from onnxreduce._core.side import Side
from onnxreduce._graph.case import Case
from onnxreduce._run.sides import runner_settings
from onnxreduce._runners.onnxruntime import choose_provider
from tests.helpers import ROOT, parsed, report
from tests.report.reports import negation, read

NEW_ROW = """
    strict_nans: bool = _builder_flag("STRICT_NANS", "--strict-nans", "--strictNans", "Keep NaN.")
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

    assert run("reduce", "model.onnx", "--strictNans", "-o", "out", "--no-diagnose") == 0
    assert builds()[1]["flags"] == ["STRICT_NANS", "TF32"]
    assert report(tmp_path / "out")["options"]["strict_nans"] is True
    assert "built with --strict-nans, which the failure does not need" in read(tmp_path / "out")

    # A run that does not use the new setting has the fingerprint that it had before.
    assert run("reduce", "model.onnx", "--target", "onnx-reference", "-o", "new") == 1
    onnxreduce.reduce(tmp_path / "model.onnx", output_dir=tmp_path / "old", target="onnx-reference")
    new, old = (json.loads(read(tmp_path / each, "run.json")) for each in ("new", "old"))
    assert new["fingerprint"] == old["fingerprint"]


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


@pytest.mark.parametrize(
    "line",
    [
        "--int8 --calib=c --timingCacheFile=t --sparsity=enable --useDLACore=0 --allowGPUFallback "
        "--precisionConstraints=obey --layerPrecisions=a:0:fp32,b*:fp16 "
        "--tacticSources=CUDNN,CUBLAS",
        "--int8 --calibration-cache c --load-timing-cache t --sparse-weights --use-dla "
        "--allow-gpu-fallback --precision-constraints obey --layer-precisions a:0:fp32 b*:fp16 "
        "--tactic-sources CUDNN CUBLAS",
    ],
)
def test_both_tools_spellings_give_the_same_options(monkeypatch, line):
    assert given(monkeypatch, line) == {
        "int8": True,
        "calibration_cache": "c",
        "timing_cache": "t",
        "sparse_weights": True,
        "dla_core": 0,
        "allow_gpu_fallback": True,
        "precision_constraints": "obey",
        "layer_precisions": {"a:0": "fp32", "b*": "fp16"},
        "tactic_sources": ["CUDNN", "CUBLAS"],
    }


@pytest.mark.parametrize(
    ("line", "sources"),
    [
        ("--tactic-sources", ["none"]),
        ("--tactic-sources --sparsity=disable", ["none"]),
        ("--tacticSources=-CUDNN,+CUBLAS", ["-CUDNN", "+CUBLAS"]),
    ],
)
def test_tactic_sources_may_be_none_or_relative(monkeypatch, line, sources):
    assert given(monkeypatch, line) == {"tactic_sources": sources}


def given(monkeypatch, line):
    def check(model, stop, **options):
        raise LookupError(options)

    monkeypatch.setattr(onnxreduce, "check", check, raising=False)
    with pytest.raises(LookupError) as raised:
        app(["check", "model.onnx", *line.split()])
    return raised.value.args[0]


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"layer_precisions": {"negg": "fp32"}}, "Did you mean 'neg'"),
        ({"layer_precisions": {"neg": "fp64"}}, "must be one of fp32"),
        ({"tactic_sources": ["CUDNN", "-CUBLAS"]}, "either all the sources"),
        ({"int8": True}, "or the --calibration-cache"),
        ({"calibration_cache": __file__}, "needs --int8"),
        ({"calibration_cache": __file__, "int8": True}, "is not the cache of"),
        ({"timing_cache": "missing"}, "is no file"),
        ({"dla_core": 0}, "DLA has no FP32"),
        ({"target": "onnxruntime", "sparse_weights": True}, "would not reach this target"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(options, says):
    with pytest.raises(onnxreduce.InputError, match=says):
        onnxreduce.check(negation().model, **options)


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n\r\n")])
def test_a_calibration_cache_is_cut_with_the_model(tmp_path, start, end):
    lines = ["TRT-8601-MinMaxCalibration", "a: 3f800000", "b:0: 40000000", "(Unnamed 3): 0"]
    (tmp_path / "cache").write_bytes((start + end.join(lines) + end).encode())
    whole = Calibration.read(tmp_path / "cache", {"a", "b:0", "c"})
    assert whole.scales == {"a": 1, "b:0": 2} and "Unnamed" in whole.within({"a", "b:0"}).text
    assert whole.within({"b:0"}).text == "TRT-8601-MinMaxCalibration\nb:0: 40000000\n"


def test_the_tensorrt_provider_gets_the_settings_and_the_whole_profile():
    net = parsed("g (float[N] x, float[M] z, float[1] k) => (float[N] y) { y = Neg(x) }")
    case = Case(net.model, net.inputs, {"x": ShapeRange((1,), (2,), (8,))})
    side = Side("onnxruntime", Settings(provider="tensorrt", fp16=True, workspace=1))
    ort = SimpleNamespace(get_available_providers=lambda: ["TensorrtExecutionProvider"])
    assert choose_provider(ort, runner_settings(case, side))[1] == {
        "trt_fp16_enable": "True",
        "trt_max_workspace_size": "1048576",
        "trt_profile_min_shapes": "x:1,z:2",
        "trt_profile_opt_shapes": "x:2,z:2",
        "trt_profile_max_shapes": "x:8,z:2",
    }
