"""Real faults of real runtimes, inside large networks, with no GPU."""

import threading

import numpy as np
import onnx
import pytest

import onnxreduce
from benchmarks.networks import fixture, network, spliced
from tests.helpers import (
    BUILD_ONLY,
    cli,
    operators,
    ort_faults,
    parsed,
    reduce_and_recheck,
    report,
    repro,
    rtx_faults,
    slow,
)


@ort_faults
@pytest.mark.parametrize(
    ("host", "fault", "where", "kind", "expected"),
    [
        ("squeezenet", "transpose_matvec", 0.5, "values", "Transpose MatMul"),
        slow("transformer", "skip_layernorm_axis", 0.8, "values", "Add LayerNormalization"),
        slow(
            "inception_v1",
            "layernorm_pow4",
            0.5,
            "values",
            "ReduceMean Sub Pow ReduceMean Add Sqrt Div Mul Add",
        ),
        slow("squeezenet", "double_qdq", 0.3, "values", "QuantizeLinear DequantizeLinear " * 2),
        slow("squeezenet", "qgemm_bias_scale", 0.1, "values", "DequantizeLinear " * 3 + "Gemm"),
        slow("densenet121", "transpose_resize_axes", 0.9, "shape", "Transpose Resize Transpose"),
        ("transformer", "relu_clip_double", 0.5, "error", "Relu Clip"),
    ],
)
def test_onnxruntime_fault_comes_back_alone(tmp_path, host, fault, where, kind, expected):
    net = spliced(host, fault, where, size=64)
    out = reduce_and_recheck(net, tmp_path, "--target", "onnxruntime")
    assert operators(out) == expected.split()
    assert all(node.name.startswith("fault/") for node in repro(out).model.graph.node)
    assert (report(out)["failure"]["kind"], report(out)["attribution"]) == (kind, "confirmed")
    assert (out / "repro.onnx").stat().st_size + (out / "inputs.npz").stat().st_size < 4096
    assert not (out / ".scratch").exists()


@ort_faults
def test_kept_values_are_the_real_ones_and_a_neighbour_passes(tmp_path):
    net = fixture("skip_layernorm_axis")
    options = {"target": "onnxruntime", "diagnose": False}
    onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, keep_values=True, **options)
    inputs = repro(tmp_path).inputs
    np.testing.assert_array_equal(inputs["x"], net.inputs["x"])
    np.testing.assert_allclose(inputs["t"], np.tanh(net.inputs["x"]), atol=1e-6)
    assert not onnxreduce.check(
        tmp_path / "passing.onnx", tmp_path / "passing.npz", **options
    ).fails


@ort_faults
def test_all_gives_one_repro_for_each_distinct_fault(tmp_path):
    net = parsed(
        """g (float[2,8,8] x, float[8] v, double[4] d) => (float[2,8] a, float[2,8] b, double[4] c)
        <double lo = {-0.5}, double hi = {0.5}> {
          t = Transpose<perm=[0,2,1]>(x) a = MatMul(t, v)
          e = Exp(x) u = Transpose<perm=[0,2,1]>(e) b = MatMul(u, v)
          r = Relu(d) c = Clip(r, lo, hi) }"""
    )
    options = {"target": "onnxruntime", "all_faults": True, "diagnose": False}
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, **options)
    assert operators(tmp_path) == ["Relu", "Clip"]
    assert [operators(each.directory) for each in result.further] == [["Transpose", "MatMul"]]
    assert any("also occurs" in note for note in result.notes)


@ort_faults
def test_another_failure_on_the_way_is_set_aside(tmp_path):
    net = parsed(
        """g (double[4] d, float[2,8,8] x, float[8] v) => (double[4] c, float[2,8] a)
        <double lo = {-0.5}, double hi = {0.5}> {
          t = Transpose<perm=[0,2,1]>(x) a = MatMul(t, v) r = Relu(d) c = Clip(r, lo, hi) }"""
    )
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, target="onnxruntime")
    assert result.failure.kind == "error"
    (other,) = result.other_failures
    assert other.failure.kind == "values" and (tmp_path / other.file).exists()


def test_healthy_network_gets_no_repro(tmp_path):
    model, inputs = network("squeezenet", size=64).save(tmp_path)
    cli(
        "reduce",
        model,
        "--inputs",
        inputs,
        "--target",
        "onnxruntime",
        "-o",
        tmp_path / "o",
        expect=1,
    )
    assert report(tmp_path / "o")["status"] == "passes"
    assert not (tmp_path / "o" / "repro.onnx").exists()


def test_random_operators_are_no_mismatch():
    net = parsed("g (float[64] x) => (y, z) { r = RandomNormalLike(x) y = Add(x, r) z = Neg(x) }")
    result = onnxreduce.check(net.model, net.inputs, target="onnx-reference")
    assert not result.fails and "random" in result.notes[0]


def test_bfloat16_is_checked_against_a_widened_reference():
    net = parsed("g (bfloat16[8,8] x) => (bfloat16[8,8] y) { m = Mul(x, x) y = Add(m, x) }")
    result = onnxreduce.check(net.model, net.inputs, target="onnx-reference")
    assert not result.fails and 0 < result.differences["y"].rel_l2 < 0.01


def test_demo_finds_the_overflow(tmp_path):
    done = cli("demo", "-o", tmp_path / "out", expect=0)
    found = report(tmp_path / "out")
    assert (
        found["environment"]["target"]["runtime"] in done.stdout or "onnx-reference" in done.stdout
    )
    assert found["original_nodes"] > 500 and len(found["nodes"]) <= 5
    assert all(node["name"].startswith("layer7/norm2/") for node in found["nodes"])
    assert found["diagnosis"]["workarounds"][0]["verified"]


@rtx_faults
@pytest.mark.slow
def test_builder_error_is_reduced_with_no_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    net = spliced("squeezenet", "qdq_deconv1d", size=64)
    # With a node fewer, the build takes a GPU, so no removal can be checked.
    out = reduce_and_recheck(net, tmp_path, "--build-only", "--repeats", "1", minimal=False)
    assert "Removing any one node" not in (out / "report.md").read_text(encoding="utf-8")
    assert operators(out) == ["DequantizeLinear", "DequantizeLinear", "ConvTranspose"]
    assert report(out)["failure"]["stage"] == "build"


@rtx_faults
def test_parser_error_is_reduced_with_no_gpu(tmp_path):
    out = reduce_and_recheck(spliced("transformer", "scatter_add"), tmp_path, "--build-only")
    assert operators(out) == ["ScatterElements"]
    assert report(out)["failure"]["stage"] == "parse"


@rtx_faults
def test_an_input_that_the_parser_invents_is_reported_as_such():
    net = fixture("loop_condition")
    (failure,) = onnxreduce.check(net.model, net.inputs, build_only=True).failures
    assert failure.message == "The network asks for an input 'ci' that the model does not have."


@rtx_faults
def test_a_plugin_op_is_cut_out_by_inferred_shapes(tmp_path):
    net = parsed(
        "g (float[N,8] x) => (float[N,8] y) "
        "{ a = Relu(x) b = local.Mystery(a) c = Exp(b) y = Neg(c) }"
    )
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, build_only=True)
    assert [node.op_type for node in result.nodes] == ["Mystery"]
    assert result.diagnosis.verdict == "unsupported"
    onnx.checker.check_model(tmp_path / "repro.onnx")


@rtx_faults
def test_tensorrt_without_a_gpu_says_so_and_never_falls_back(tmp_path):
    model, _ = fixture("min_nan").save(tmp_path)
    done = cli("reduce", model, "-o", tmp_path / "out", env={"CUDA_VISIBLE_DEVICES": ""}, expect=2)
    assert "no usable GPU" in done.stderr and "--build-only" in done.stderr
    assert not (tmp_path / "out").exists()


@rtx_faults
def test_a_build_that_needs_the_missing_gpu_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    net = parsed(
        """g (float[4] x) => (float8e4m3fn[4] y) <float s = {2}>
        { y = QuantizeLinear<output_dtype=17>(x, s) }""",
        opset=21,
    )
    with pytest.raises(onnxreduce.SetupError, match="takes a GPU"):
        onnxreduce.check(net.model, net.inputs, build_only=True)


@rtx_faults
def test_a_parser_error_stands_though_it_also_mentions_the_missing_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    net = parsed("g (uint8[4] x) => (uint8[4] y) { y = Add(x, x) }")
    (failure,) = onnxreduce.check(net.model, net.inputs, build_only=True).failures
    assert failure.stage == "parse" and "UInt8" in failure.message


@rtx_faults
def test_a_flag_that_the_version_lacks_says_what_to_do():
    with pytest.raises(onnxreduce.SetupError, match=r"has no --fp16.*AutoCast"):
        onnxreduce.check(fixture("min_nan").model, build_only=True, fp16=True)


@rtx_faults
def test_an_error_about_an_output_that_only_cutting_made_is_no_further_fault(tmp_path):
    net = parsed(
        """g (int64[2] ids) => (float[2,2] y)
        <uint8[3,2] table = {1, 2, 3, 4, 5, 6}, float s = {0.5}, uint8 z = {3}> {
          rows = Gather(table, ids) d = DequantizeLinear(rows, s, z) y = Neg(d) }""",
        ids=[0, 2],
    )
    options = {"output_dir": tmp_path, "all_faults": True, "diagnose": False, **BUILD_ONLY}
    result = onnxreduce.reduce(net.model, net.inputs, **options)
    assert "zero point" in result.failure.message and not (result.further or result.unfinished)
    assert any("left out nodes next to a fault" in e and "Gather_0" in e for e in result.notes)


@ort_faults
def test_the_first_fault_is_diagnosed_even_if_the_others_use_up_the_time(tmp_path, monkeypatch):
    stop, net = threading.Event(), fixture("transpose_matvec")
    monkeypatch.setattr("onnxreduce._shrink.reduce._exhaust", lambda *_: stop.set())
    options = {"output_dir": tmp_path, "all_faults": True, "target": "onnxruntime", "stop": stop}
    result = onnxreduce.reduce(net.model, net.inputs, **options)
    assert result.diagnosis.verdict == "runtime-bug" and result.unfinished == ("further-faults",)
