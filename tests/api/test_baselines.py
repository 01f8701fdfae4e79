"""--reference: another runtime as the baseline. TensorRT here is the stand-in, and no GPU run."""

import numpy as np
import pytest

import onnxreduce
from tests.helpers import operators, ort_faults, parsed
from tests.report.reports import run_script, unzip


def reduce(net, folder, **options):
    return onnxreduce.reduce(net.model, net.inputs, output_dir=folder / "out", **options)


def test_with_onnx_reference_as_the_baseline_onnx_runtime_is_the_third_opinion(classic, tmp_path):
    classic("10")
    net = parsed("g (float[4] x) => (float[4] y) { a = Exp(x) b = Abs(a) y = Neg(b) }")
    result = reduce(net, tmp_path, reference="onnx-reference", repeats=1)
    assert operators(tmp_path / "out") == ["Abs"] and result.diagnosis.verdict == "runtime-bug"
    assert "Unoptimised ONNX Runtime agrees" in result.diagnosis.summary


def test_tensorrt_in_fp32_serves_a_model_with_a_plugin(classic, tmp_path):
    builds = classic("10")
    text = "g (float[4] x) => (float[4] y) { a = Plugin(x) b = Atan(a) c = Plugin(b) y = Neg(c) }"
    with pytest.raises(onnxreduce.InputError, match="choose another --reference"):
        reduce(parsed(text), tmp_path, sparse_weights=True)
    options = {"reference": "tensorrt", "sparse_weights": True, "keep_values": True, "repeats": 1}
    result = reduce(parsed(text), tmp_path, **options)
    assert operators(tmp_path / "out") == ["Atan"] and result.attribution == "confirmed"
    assert result.diagnosis.verdict == "runtime-bug" and "also occurs in FP32" in result.notes[0]
    assert {tuple(each["flags"]) for each in builds()} >= {(), ("SPARSE_WEIGHTS", "TF32")}
    # The value at the cut is the plugin's own, and no stand-in.
    with np.load(tmp_path / "out" / "inputs.npz") as inputs:
        assert np.allclose(inputs["a"], np.exp(parsed(text).inputs["x"]))
    assert "in FP32" in (tmp_path / "out" / "report.md").read_text()
    assert run_script(unzip(tmp_path / "out", tmp_path / "bundle")).returncode == 1
    assert "the same failure" in onnxreduce.verify(tmp_path / "out").notes[0]


@ort_faults
def test_a_reference_that_is_wrong_itself_is_no_bug_of_the_target(classic, tmp_path):
    classic("10")
    net = parsed("g (float[4] x) => (float[4] y) { a = Exp(x) y = Abs(a) }")
    result = reduce(net, tmp_path, target="onnxruntime", reference="tensorrt")
    assert (
        result.diagnosis.verdict == "unknown"
        and "run it as the --target" in result.diagnosis.summary
    )


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"reference": "tensorrt", "tf32": False}, "any model would pass"),
        ({"reference": "onnx-reference", "target": "onnx-reference"}, "any model would pass"),
        ({"reference": "tensorrt", "build_only": True}, "Leave --reference out"),
        ({"reference": "tensorrt", "reference_provider": "cuda"}, "needs --reference onnxruntime"),
        ({"check": "true", "target_python": "python"}, "cannot be used with --target-python"),
    ],
)
def test_a_comparison_that_could_show_nothing_is_refused(classic, options, advice):
    classic("10")
    with pytest.raises(onnxreduce.InputError, match=advice):
        onnxreduce.check(parsed("g (float[4] x) => (float[4] y) { y = Abs(x) }").model, **options)


def test_any_baseline_computes_fp16_in_fp32():
    net = parsed("g (float16[1] x) => (float16[1] y) { a = Mul(x, x) y = Div(a, x) }", x=[300])
    sides = {"target": "onnx-reference", "reference": "onnx-reference"}
    assert onnxreduce.check(net.model, net.inputs, **sides).failures[0].kind == "nonfinite"
