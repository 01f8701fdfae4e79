"""`fix` with real TensorRT on a real GPU."""

import numpy as np
import onnx
import pytest

import onnxreduce
from benchmarks.networks import Network, fixture
from benchmarks.refused import NAMES, PROFILES
from onnxreduce._fix.remedies import scaling
from onnxreduce._fix.remedies.converter import Converter
from onnxreduce._setup.demo import convolutions
from tests.fix.helpers import fix, remedies, run, shipped
from tests.fix.remedies.rewriting import applied, case_of
from tests.fix.test_precision import RMS_NORM
from tests.helpers import classic_faults, not_on_tensorrt_8, parsed, rtx_faults, weak_typing

pytestmark = pytest.mark.gpu


@rtx_faults
@pytest.mark.parametrize(
    "name",
    [
        "segformer_block",
        "mean_broadcast",
        "gridsample_linear",
        "clip_min_above_max",
        "maxpool_ceil",
        "min_nan",
        "fp16_layernorm",
        "scatter_add",
        "computed_axes",
    ],
)
def test_a_real_fault_is_fixed_by_a_change_to_the_model(name, tmp_path):
    result = fix(net := fixture(name), tmp_path)
    shipped(result, net)
    assert not any(each.is_last_resort for each in result.changes) and result.fixed_ms > 0
    assert not onnxreduce.check(result.file, net.inputs).fails


@not_on_tensorrt_8("has no strong typing")
def test_the_builder_does_not_undo_a_rescaling(tmp_path):
    net = parsed(
        """g (float[64,64] x, float[64,64] w) => (float[64,64] y) <float two = {2}> {
            p = MatMul(x, w)  s = Add(p, x)  q = Pow(s, two)  m = ReduceMean<axes = [1]>(q)
            r = Sqrt(m)  y = Div(s, r)
        }"""
    )
    net.inputs["x"] *= 5000
    case, exponents = case_of(net), {"p": 4, "s": 4, "q": 22, "m": 18, "r": 2}
    rescaled, _ = applied(scaling.rescaling(exponents), case, tmp_path)
    onnx.save(
        Converter(case, "fp16", tmp_path)(rescaled, set()).model, path := tmp_path / "half.onnx"
    )
    found = onnxreduce.check(path, net.inputs, strongly_typed=True, repeats=1)
    assert not found.fails and found.differences["y"].rel_l2 < 5e-3


@weak_typing
def test_an_overflow_in_a_weakly_typed_build(tmp_path):
    net = Network(*convolutions(np.float32, 6, channels=128, side=56))
    result = fix(net, tmp_path, fp16=True)
    shipped(result, net)
    print(result.changes, result.settings, result.original_ms, result.fixed_ms, result.seconds)
    assert set(remedies(result)) <= {"fp32", "rescale"}
    assert not onnxreduce.check(result.file, net.inputs, fp16=True, **result.settings).fails


@weak_typing
def test_a_conversion_with_a_weakly_typed_build(tmp_path):
    net = parsed(RMS_NORM, 16, x=np.linspace(100, 400, 16).reshape(2, 8))
    options = {"fp16": True, "repeats": 1, "max_shapes": {"x": [16, 8]}}
    result = fix(net, tmp_path, convert="fp16", **options)
    shipped(result, net)
    print(result.changes, result.settings, result.further_inputs, result.seconds)
    unseen = {"x": np.random.default_rng(0).uniform(0, 900, (11, 8)).astype("f4")}
    expected = tmp_path / "expected.npz"
    np.savez(expected, y=next(iter(run(net.model, unseen, False))))
    assert not onnxreduce.check(
        result.file, unseen, expected=expected, **options, **result.settings
    ).fails


@classic_faults
def test_a_rewrite_on_classic_tensorrt(tmp_path):
    text = "g (float[8] x) => (float[8] y) <float a = {1}, float b = {0}> { y = Clip(x, a, b) }"
    result = fix(net := parsed(text, 16), tmp_path, repeats=1)
    print(result.changes, result.further_inputs, result.seconds)
    assert shipped(result, net) and not onnxreduce.check(result.file, net.inputs, repeats=1).fails


@rtx_faults
@pytest.mark.parametrize(
    ("remedy", "text"),
    [
        ("matrices", "(float[2] v, float[1,2,2,2] m) => (float[1,2,2] y) { y = MatMul(v, m) }"),
        (
            "scan-barrier",
            """(float[2,7,1,1] x) => (float[2,1,1] y) {
                s = Softmax<axis=0>(x)  y = ReduceMean<axes=[1], keepdims=0>(s) }""",
        ),
        (
            "halved-windows",
            """(float[1,1,1,297] x) => (float[1,1,1,1] y) {
                y = MaxPool<kernel_shape=[1,297], strides=[4,4]>(x) }""",
        ),
    ],
)
def test_a_fault_that_needs_its_own_remedy(remedy, text, tmp_path):
    result = fix(net := parsed(f"g {text}"), tmp_path, diagnose=False)
    assert shipped(result, net) and remedies(result) == [remedy]


@rtx_faults
@pytest.mark.parametrize("name", NAMES)
def test_a_refused_model_comes_out_right(name, tmp_path):
    result = fix(net := fixture(name), tmp_path, **PROFILES.get(name, {}))
    shipped(result, net)
    assert result.fixed_ms > 0
    # TF32 puts near ties among 5,000 values in another order.
    assert any(each.is_last_resort for each in result.changes) <= (name == "topk_5000")
    kept = {"matmul_nbits": "block-weights-fp16", "dynamic_quant": "int8-products"}
    assert name not in kept or kept[name] in remedies(result)


@rtx_faults
def test_an_operator_of_onnx_runtime_that_the_parser_misreads_is_lowered_too(tmp_path):
    """TensorRT-RTX takes the mean off, as LayerNormalization does."""
    net = parsed(
        """g (float[4,16] x, float[16] s) => (float[4,16] y) {
            n = SimplifiedLayerNormalization(x, s)  y = com.microsoft.FastGelu(n) }"""
    )
    net.model.opset_import.add(domain="com.microsoft", version=1)
    result = fix(net, tmp_path)
    shipped(result, net)
    assert [len(each.nodes) for each in result.changes] == [1, 1] and not result.faults
