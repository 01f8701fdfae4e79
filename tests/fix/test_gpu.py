"""`fix` with real TensorRT on a real GPU."""

import numpy as np
import onnx
import pytest

import onnxreduce
from benchmarks.networks import Network, fixture
from onnxreduce._fix.remedies import scaling
from onnxreduce._fix.remedies.lowering import Lowering
from onnxreduce._setup.demo import convolutions
from tests.fix.helpers import fix, remedies, shipped
from tests.fix.remedies.rewriting import applied, case_of
from tests.helpers import not_on_tensorrt_8, parsed, rtx_faults, weak_typing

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
        Lowering(case, "fp16", tmp_path)(rescaled, set()).model, path := tmp_path / "half.onnx"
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
