"""The reference with rounding put in: it must be as noisy as a GPU, and hide no real fault."""

import numpy as np
import pytest

from onnxreduce._core.thresholds import FP32_BITS, TF32_BITS
from onnxreduce._graph.rounding import Precision, with_rounding
from tests.helpers import parsed

TF32 = Precision(FP32_BITS, TF32_BITS)


def rounded_output(source_of, net, precision=TF32):
    source = source_of(net)
    return source.record(with_rounding(source.case, precision)).outputs["y"]


def test_tf32_rounds_the_operands_of_a_product_to_eleven_bits(source_of):
    net = parsed("g (float[16,16] a, float[16,16] b) => (float[16,16] y) { y = MatMul(a, b) }")
    # FP16 has the same eleven bits, and these values lie within its range.
    a, b = (value.astype(np.float16).astype(np.float64) for value in net.inputs.values())
    np.testing.assert_allclose(rounded_output(source_of, net), a @ b, atol=1e-5)


@pytest.mark.parametrize("lowest", [-3.4e38, -np.inf])
def test_masks_survive(source_of, lowest):
    net = parsed(
        "g (float[2] x, float[2] mask) => (float[2] y) { s = Add(x, mask) y = Softmax(s) }",
        mask=[0, lowest],
    )
    assert rounded_output(source_of, net).tolist() == [1, 0]


def test_fp16_overflow_is_not_taken_for_rounding(source_of):
    net = parsed("g (float16[1] x) => (float16[1] y) { p = Mul(x, x) y = Sqrt(p) }", x=[1000])
    assert rounded_output(source_of, net) == pytest.approx(1000, rel=1e-3)


def test_fp16_loses_small_values_as_a_gpu_does(source_of):
    net = parsed(
        """g (float16[2] x, float16[2] k) => (float16[2] y) { p = Mul(x, x) y = Mul(p, k) }""",
        x=[2.0**-13, 2.0**-12],
        k=[1024, 1024],
    )
    assert rounded_output(source_of, net).tolist() == [0, 2.0**-14]
