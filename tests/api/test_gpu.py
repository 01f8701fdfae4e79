"""Real TensorRT on a real GPU."""

from functools import partial

import numpy as np
import pytest

import onnxreduce
from benchmarks.exports import segformer_network, timm_network
from benchmarks.networks import Network, fixture, network, splice, spliced
from onnxreduce._setup.demo import convolutions, encoder
from tests.helpers import (
    cli,
    not_on_tensorrt_8,
    operators,
    parsed,
    reduce_and_recheck,
    report,
    repro,
    rtx_faults,
)
from tests.report.reports import read, run_script

pytestmark = pytest.mark.gpu


@rtx_faults
def test_stock_pvt_v2_b0_shrinks_and_keeps_a_large_error(tmp_path):
    pytest.importorskip("timm")
    out = reduce_and_recheck(timm_network("pvt_v2_b0", batch=2), tmp_path)
    assert len(operators(out)) <= 10
    # Smaller shapes come close to another fault, in folding a Transpose and Reshape of a constant.
    assert "MatMul" in operators(out) and repro(out).inputs
    assert report(out)["diagnosis"]["verdict"] == "runtime-bug"
    assert report(out)["failure"]["difference"]["rel_l2"] > 0.1
    assert (out / "repro.onnx").stat().st_size + (out / "inputs.npz").stat().st_size < 100 << 10
    assert report(out)["attribution"] == "confirmed"
    assert "(compiler pass " in read(out).splitlines()[0]


@rtx_faults
def test_stock_segformer_is_attributed_though_its_error_is_small(tmp_path):
    pytest.importorskip("transformers")
    out = reduce_and_recheck(segformer_network(), tmp_path)
    assert report(out)["attribution"] == "confirmed" and len(operators(out)) <= 12


def test_demo_uses_tensorrt(tmp_path):
    done = cli("demo", "-o", tmp_path / "out", expect=0)
    print(done.stdout)
    assert "Using TensorRT" in done.stdout
    assert {"Pow", "Conv"} & set(operators(tmp_path / "out"))
    assert report(tmp_path / "out")["diagnosis"]["verdict"] == "precision-loss"


@rtx_faults
@pytest.mark.parametrize(
    ("host", "fault", "culprit", "most", "kind"),
    [
        ("resnet50", "gridsample_linear", "GridSample", 1, "values"),
        ("densenet121", "clip_min_above_max", "Clip", 1, "values"),
        ("inception_v2", "fp16_layernorm", "Pow", 5, "values"),
        ("resnet50", "maxpool_ceil", "MaxPool", 1, "shape"),
        ("transformer", "min_nan", "Min", 1, "nonfinite"),
    ],
)
def test_spliced_fault_comes_back_alone(tmp_path, host, fault, culprit, most, kind):
    out = reduce_and_recheck(spliced(host, fault, where=0.7), tmp_path)
    nodes = repro(out).model.graph.node
    assert all(node.name.startswith("fault/") for node in nodes)
    assert culprit in operators(out) and len(nodes) <= most
    assert (report(out)["failure"]["kind"], report(out)["attribution"]) == (kind, "confirmed")


@pytest.mark.parametrize(
    "build", [convolutions, partial(encoder, layers=1)], ids=["cnn", "encoder"]
)
def test_healthy_network_gets_no_repro(tmp_path, build):
    model, inputs = Network(*build(np.float32)).save(tmp_path)
    print(cli("reduce", model, "--inputs", inputs, "-o", tmp_path / "out", expect=1).stdout)
    assert not (tmp_path / "out" / "repro.onnx").exists()


@rtx_faults
def test_dynamic_model_reduces_under_its_profile(tmp_path):
    broken = splice(network("inception_v2", 20), fixture("gridsample_linear"), 0.5)
    image = broken.model.graph.input[0]
    for axis in (2, 3):
        image.type.tensor_type.shape.dim[axis].dim_param = f"side{axis}"
    model, inputs = broken.save(tmp_path)
    profile = [
        "--min-shapes",
        f"{image.name}:1x3x192x192",
        "--max-shapes",
        f"{image.name}:1x3x256x256",
    ]
    print(
        cli("reduce", model, "--inputs", inputs, "-o", tmp_path / "out", *profile, expect=0).stdout
    )
    assert operators(tmp_path / "out") == ["GridSample"]
    assert report(tmp_path / "out")["profile"] == {}


@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        ("g (float[2,3] x, int64[2] s) => (float[A,B] y) { y = Reshape(x, s) }", {"s": [3, 2]}),
        ("g (float[N,3] x) => (float[N,3] y) { y = Relu(x) }", {"x": np.zeros((0, 3))}),
        ("g (double[4] x) => (double[4] y) { y = Add(x, x) }", {}),
        pytest.param(
            "g (bfloat16[4] x) => (bfloat16[4] y) { y = Mul(x, x) }",
            {},
            marks=not_on_tensorrt_8("has no BF16"),
        ),
        ("g (float[N,3] x) => (int64[2] s, float[N,3] x) { s = Shape(x) }", {}),
        ("g (float x, bool[3] m) => (float[3] y) { n = Neg(x) y = Where(m, x, n) }", {}),
    ],
    ids=[
        "shape input",
        "empty",
        "float64",
        "bfloat16",
        "input as output",
        "scalar",
    ],
)
def test_awkward_bindings_agree_with_the_reference(text, inputs):
    healthy = parsed(text, **inputs)
    result = onnxreduce.check(healthy.model, healthy.inputs, repeats=1)
    assert result.failures == ()
    assert set(result.differences) == {each.name for each in healthy.model.graph.output}


@rtx_faults
def test_a_fault_that_needs_a_batch_of_2_is_found_with_no_shape_given():
    notes = onnxreduce.check(fixture("segformer_block").model).notes
    assert "The model fails at 'x' [2, 3, 64, 64]. The model passes at 'x' [1, 3, 64, 64]." in notes


@rtx_faults
def test_of_two_outputs_with_the_same_values_one_is_never_written(tmp_path):
    net = parsed(
        """g (float[2,3] x) => (float[2,3] a, float[2,3] b, float[2,3] z) <int64[2] s = {2, 3}> {
        e = Exp(x) c = Reshape(e, s) a = Atan(c) b = Reshape(a, s) z = Sub(c, x) }"""
    )
    out = reduce_and_recheck(net, tmp_path)
    assert operators(out) == ["Atan", "Reshape"] and report(out)["failure"]["kind"] == "unwritten"
    assert (report(out)["attribution"], run_script(out).returncode) == ("confirmed", 1)
    assert onnxreduce.fix(net.model, net.inputs, output_dir=tmp_path / "fixed").status == "fixed"


def test_a_product_at_a_pole_is_no_bug(tmp_path):
    x, w = np.random.default_rng(0).uniform(1, 2, (2, 64, 64))
    w *= (40.5 * np.pi + 1e-3) / (x[0] @ w)
    text = "g (float[64,64] x, float[64,64] w) => (float[64,64] y) { p = MatMul(x, w) y = Tan(p) }"
    net = parsed(text, x=x, w=w)
    found = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path).diagnosis
    assert found.verdict == "precision-loss" and found.summary.startswith("Tan")


def test_what_only_fp64_can_hold_is_no_bug(tmp_path):
    net = parsed("g (double[2,2] x) => (double[2,2] y) { y = Pow(x, x) }", x=[[21, 26], [33, 18]])
    found = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path).diagnosis
    assert found.verdict == "precision-loss" and "FP64 in FP32" in found.summary
