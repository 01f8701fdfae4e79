"""Converting to a lower precision, and carrying large tensors divided by a power of two."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from benchmarks.fix import interface
from onnxreduce._core.settings import Settings
from onnxreduce._fix.remedies import scaling
from onnxreduce._fix.remedies.converter import Converter
from onnxreduce._fix.remedies.remedy import Draft
from onnxreduce._graph.widen import fp32_nodes, nodes_around
from onnxreduce._run.layer_settings import fp32_pins
from tests.fix.remedies.rewriting import assert_same_function, case_of, outputs
from tests.helpers import parsed

BLOCK = """g (float[n,4] x, float[4,4] v) => (float[n,4] y)
    <float two = {2}, float eps = {1e-6}, float[4] b = {1, -2, 3, 4},
     float[4,4] w = {1, 2, 3, 4, -5, 6, 7, 8, 9, 1, -2, 3, 4, 5, 6, -7}> {
    g = Gemm(x, w, b)  r = Relu(g)  m = Mul(r, x)  p = MatMul(m, v)  t = Transpose<perm = [0, 1]>(p)
    s = Add(t, x)  q = Pow(s, two)  a = ReduceMean<axes = [1]>(q)  e = Add(a, eps)
    d = Sqrt(e)  i = Reciprocal(d)  u = Mul(s, i)  o = Div(s, d)  y = Add(u, o)
}"""


def test_rescaling_any_tensors_by_any_powers_keeps_the_function(tmp_path):
    case = case_of(parsed(BLOCK))
    for seed in range(40):
        random = np.random.default_rng(seed)
        tensors = [name for name in "grmptsqaeuo" if random.random() < 0.5] or ["s"]
        exponents = {name: int(random.integers(1, 20)) for name in tensors}
        remedy, places = scaling.rescaling(exponents), nodes_around(case, tensors)
        draft, done = remedy.apply(Draft(case, tmp_path), places)
        assert done == places
        assert_same_function(case, draft.case, 1e-6)


@pytest.mark.parametrize(
    ("nodes", "can"),
    [
        ("t = Mul(x, x)  y = Sqrt(t)", True),
        ("t = Mul(x, x)  y = Tanh(t)", False),
        ("t = Exp(x)  y = Sqrt(t)", False),
        ("t = Pow(x, x)  y = Sqrt(t)", False),
    ],
)
def test_only_operators_with_a_rule_are_rescaled(nodes, can):
    case = case_of(parsed(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))
    assert scaling.can_carry(case, ["t"], {}) == can
    assert not scaling.can_carry(case, ["y"], {})


def test_a_conversion_keeps_just_the_named_nodes_and_the_interface_in_fp32(tmp_path):
    case = case_of(parsed(BLOCK))
    names, expected = [node.name for node in case.model.graph.node], outputs(case)["y"]
    for seed in range(12):
        random = np.random.default_rng(seed)
        kept = [name for name in names if random.random() < 0.4]
        lowered = Converter(case, "fp16", tmp_path)(case, set(kept))
        assert (fp32_nodes(lowered), interface(lowered.model)) == (kept, interface(case.model))
        np.testing.assert_allclose(outputs(lowered)["y"], expected, atol=0.02)


def test_a_mask_stays_finite_and_an_epsilon_above_zero(tmp_path):
    net = parsed(
        """g (float[2] x) => (float[2] y) <float mask = {-3e38}, float eps = {1e-12}> {
            t = Max(x, mask)  y = Add(t, eps)
        }"""
    )
    lowered = Converter(case := case_of(net), "fp16", tmp_path)(case, set())
    values = [float(numpy_helper.to_array(each)) for each in lowered.model.graph.initializer]
    assert values == [-65504, 2**-24]


def test_a_size_that_is_computed_in_floating_point_is_not_rounded(tmp_path):
    net = parsed(
        """g (float[n] x) => (float[m] y) <float[1] one = {1}> {
            s = Shape(x)  f = Cast<to = 1>(s)  less = Sub(f, one)  end = Cast<to = 7>(less)
            start = Constant<value_ints = [0]>()  y = Slice(x, start, end)
        }""",
        x=np.ones(4100),
    )
    lowered = Converter(case := case_of(net), "fp16", tmp_path)(case, set())
    assert outputs(lowered)["y"].shape == (4099,)


def test_the_angles_of_a_rotary_embedding_stay_in_fp32(tmp_path):
    net = parsed(
        """g (float[n] x, int64[n] position) => (float[n] y) <float frequency = {0.3}> {
            p = Cast<to = 1>(position)  angle = Mul(p, frequency)  c = Cos(angle)  y = Mul(x, c)
        }""",
        position=[1, 30001],
    )
    lowered = Converter(case := case_of(net), "fp16", tmp_path)(case, set())
    assert fp32_nodes(lowered) == ["Mul_1", "Cos_2"]
    assert_same_function(case, lowered, 2e-3)


def test_a_body_still_finds_what_it_reads_in_fp32(tmp_path):
    net = parsed(
        """g (float[2] x, bool c) => (float[2] y) {
            t = Neg(x)
            y = If(c) <then_branch = a () => (float[2] p) { p = Abs(t) },
                       else_branch = b () => (float[2] q) { q = Relu(t) }>
        }"""
    )
    lowered = Converter(case := case_of(net), "fp16", tmp_path)(case, set())
    assert TensorProto.FLOAT16 in lowered.element_types
    assert_same_function(case, lowered, 1e-3)


def test_bf16_is_used_only_where_the_opset_has_it(tmp_path):
    case = case_of(parsed("g (float[2] x) => (float[2] y) { t = Neg(x)  y = Sin(t) }"))
    assert fp32_nodes(Converter(case, "bf16", tmp_path)(case, set())) == ["Sin_1"]


def test_pins_hold_the_tensors_between_their_layers_to_fp32_too():
    net = parsed("g (float[2] x) => (float[2] y) { a = Exp(x)  b = Sqrt(a)  y = Neg(b) }")
    assert fp32_pins(case_of(net), {"Exp_0", "Sqrt_1"}, Settings()) == {
        "precision_constraints": "obey",
        "layer_precisions": {"Exp_0": "fp32", "Sqrt_1": "fp32"},
        "layer_output_types": {"Exp_0": "fp32"},
    }
