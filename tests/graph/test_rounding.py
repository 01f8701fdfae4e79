"""The reference with rounding put in: it must be as noisy as a GPU, and hide no real fault."""

import numpy as np
import pytest

from onnxreduce._core.thresholds import FP32_BITS, TF32_BITS
from onnxreduce._graph.rounding import Noise, Precision, with_mirrored_noise, with_noise
from tests.helpers import parsed

TF32 = Precision(FP32_BITS, TF32_BITS)


def rounded_output(source_of, net, noise=Noise(coarser=0)):  # noqa: B008
    source = source_of(net)
    run = source.record(with_noise(source.case, TF32, noise))
    assert not run.stand_in
    return run.outputs["y"]


def mirrored_outputs(source_of, net, noise=Noise()):  # noqa: B008
    source = source_of(net)
    return [source.record(e).outputs["y"] for e in with_mirrored_noise(source.case, TF32, noise)]


@pytest.mark.parametrize(("kind", "opset"), [("float", 17), ("float", 23), ("float16", 17)])
def test_a_product_gets_the_noise_of_eleven_bits_and_its_mirror_image(source_of, kind, opset):
    text = f"g ({kind}[16,16] a, {kind}[16,16] b) => (float[16,16] y)"
    net = parsed(text + "{ p = MatMul(a, b) y = Cast<to=1>(p) }", opset)
    a, b = (each.astype(float) for each in net.inputs.values())
    right = a @ b
    one, other = (each - right for each in mirrored_outputs(source_of, net, Noise(coarser=0)))
    assert 2.0**-12 < np.linalg.norm(one) / np.linalg.norm(right) < 2.0**-10
    assert np.linalg.norm(one + other) < np.linalg.norm(one) / 2


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("nodes", ["p = Pow(x, two)", "m = Sub(x, far) p = Sigmoid(m)"])
def test_noise_makes_nothing_negative_that_cannot_be(source_of, kind, nodes):
    text = f"g ({kind}[64] x, {kind} two, {kind} far) => ({kind}[64] y) {{ {nodes} y = Sqrt(p) }}"
    net = parsed(text, x=[0] * 64, two=2, far=40)
    assert np.isfinite(rounded_output(source_of, net, Noise())).all()


def test_counts_and_moved_values_stay_exact(source_of):
    net = parsed(
        """g (float[2,2] n, float[2,2] x) => (float[4,2] y)
        { p = MatMul(n, n) s = Add(p, n) m = Max(x, x) y = Concat<axis=0>(s, m) }""",
        n=[[1, 2], [3, 4]],
    )
    assert rounded_output(source_of, net).tolist() == [[8, 12], [18, 26], *net.inputs["x"].tolist()]


@pytest.mark.parametrize("lowest", [-3.4e38, -np.inf])
def test_masks_survive(source_of, lowest):
    net = parsed(
        "g (float[2] x, float[2] mask) => (float[2] y) { s = Add(x, mask) y = Softmax(s) }",
        mask=[0, lowest],
    )
    assert rounded_output(source_of, net).tolist() == pytest.approx([1, 0])


def test_fp16_overflow_is_not_taken_for_rounding(source_of):
    net = parsed("g (float16[1] x) => (float16[1] y) { p = Mul(x, x) y = Sqrt(p) }", x=[1000])
    assert rounded_output(source_of, net) == pytest.approx(1000, rel=2e-3)


def test_fp16_loses_small_values_as_a_gpu_does(source_of):
    net = parsed(
        """g (float16[2] x, float16[2] k) => (float16[2] y) { p = Mul(x, x) y = Mul(p, k) }""",
        x=[2.0**-14, 2.0**-4],
        k=[1024, 1024],
    )
    assert rounded_output(source_of, net).tolist() == [0, 4]


def test_constants_get_noise_unless_they_become_a_size(source_of):
    net = parsed(
        """g (float[1] x) => (float[N] y) <float c = {9}, int64[1] one = {1}, int64[1] n = {64}> {
        root = Sqrt(c) whole = Cast<to=7>(root) size = Reshape(whole, one) head = Expand(x, size)
        w = Expand(c, n) e = Exp(w) best = ArgMax(e) index = Cast<to=1>(best)
        y = Concat<axis=0>(head, index) }"""
    )
    outputs = mirrored_outputs(source_of, net)
    assert [len(each) for each in outputs] == [4, 4] and outputs[0][3] != outputs[1][3]


def test_a_constant_whose_shape_becomes_a_size_is_still_data(source_of):
    net = parsed(
        """g (float[1] x) => (float[64] y) <float c = {9}, int64[1] n = {64}> {
        w = Expand(c, n) e = Exp(w) best = ArgMax(e) index = Cast<to=1>(best)
        size = Shape(e) y = Expand(index, size) }"""
    )
    one, other = mirrored_outputs(source_of, net)
    assert one[0] != other[0]


@pytest.mark.parametrize(("last", "stays_exact"), [("Floor", True), ("Neg", False)])
def test_a_large_network_spares_round_numbers_only_before_a_step(source_of, last, stays_exact):
    chain = " ".join(f"h{each + 1} = MatMul(h{each}, w)" for each in range(160))
    text = f"g (float[4,4] h0, float[4,4] w) => (float[4,4] y) {{ {chain} y = {last}(h160) }}"
    source = source_of(parsed(text, h0=np.full((4, 4), 3), w=np.eye(4)))
    moved = np.abs(source.record(with_noise(source.case, Precision(), Noise())).outputs["y"])
    assert np.allclose(moved, 3, rtol=1e-3) and (moved == 3).all() == stays_exact
