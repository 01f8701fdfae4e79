"""Each rewrite computes the same function, for seeded attributes, shapes and values."""

import itertools

import numpy as np
import pytest

from benchmarks.networks import FIXTURES, fixture, load
from onnxreduce._fix.remedies import remedies_for
from onnxreduce._fix.remedies.constants import FREEZE
from onnxreduce._fix.remedies.quantization import left_in_float
from onnxreduce._fix.remedies.remedy import Draft
from onnxreduce._graph import protos
from tests.fix.remedies.rewriting import (
    applied,
    assert_same_function,
    case_of,
    operators,
    outputs,
    rewritten,
)
from tests.helpers import parsed

ODD = [np.nan, np.inf, -np.inf, -0.0, 3e38, -3.4e38, 1e-45, 1]
ROUNDING = 2e-5


def seeded(count):
    return map(np.random.default_rng, range(count))


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("onnxruntime/*.onnx")), ids=lambda p: p.stem)
def test_whatever_applies_to_a_real_case_keeps_its_function(path, tmp_path):
    case = case_of(load(path))
    changes = [applied(each, case, tmp_path) for each in remedies_for(case)]
    assert any(done for _, done in changes)
    for changed, _ in changes:
        assert_same_function(case, changed, ROUNDING)


@pytest.mark.parametrize("barrier", ["neg-barrier", "max-barrier", "scan-barrier"])
def test_a_barrier_changes_no_value(barrier, tmp_path):
    net = parsed("g (float[8] x) => (float[8] y) { t = Identity(x)  y = Identity(t) }", x=ODD)
    assert operators(rewritten(barrier, net, tmp_path)).count("Identity") == 2


def test_a_barrier_takes_integers_and_booleans_and_goes_into_bodies(tmp_path):
    net = parsed(
        """g (int32[2] x, bool c) => (bool[2] y) {
            y = If(c) <
                then_branch = a () => (bool[2] p) { t = Identity(x)  e = Equal(t, x)  p = Not(e) },
                else_branch = b () => (bool[2] q) { q = Equal(x, x) }>
        }""",
        x=[-(2**31), 7],
        c=True,
    )
    found = operators(rewritten("neg-barrier", net, tmp_path))
    assert (found.count("Neg"), found.count("Not")) == (2, 3)


def test_folding_takes_static_sizes_and_leaves_dynamic_ones(tmp_path):
    text = """g (float[{},3] x) => (float[{},3] y) {{
        s = Shape(x)  one = Constant<value_int = 1>()  t = Mul(s, one)  y = Reshape(x, t)
    }}"""
    static = rewritten("fold-constants", parsed(text.format(2, 2)), tmp_path)
    assert operators(static) == ["Reshape"]
    assert applied("fold-constants", case_of(parsed(text.format("n", "n"))), tmp_path)[1] == []


def test_folding_does_not_trust_a_size_that_is_only_declared(tmp_path):
    net = parsed(
        """g (float[n,3] x) => (float[n,3] y) <float[2,3] r> {
            r = Relu(x)  s = Shape(r)  y = Reshape(x, s)
        }"""
    )
    assert applied("fold-constants", case_of(net), tmp_path)[1] == []


@pytest.mark.parametrize(
    "operand",
    [
        "t = RandomUniform<shape = [2]>()",
        "q = Constant<value = int8[2] {1, 2}>()  s = Constant<value_float = 0.5>()"
        "  t = DequantizeLinear(q, s)",
    ],
)
def test_neither_chance_nor_quantisation_is_folded(operand, tmp_path):
    net = parsed(f"g (float[2] x) => (float[2] y) {{ {operand}  y = Add(x, t) }}")
    assert applied("fold-constants", case_of(net), tmp_path)[1] == []


def test_a_frozen_input_stays_and_is_ignored(tmp_path):
    case = case_of(parsed("g (float[2] x, float[2] k) => (float[2] y) { y = Mul(x, k) }"))
    frozen = FREEZE.apply(Draft(case, tmp_path), ["k"])[0].case
    assert_same_function(case, frozen)
    other = outputs(frozen, {**case.feeds, "k": np.zeros(2, "f4")})
    np.testing.assert_array_equal(other["y"], case.feeds["x"] * case.feeds["k"])


def test_dropping_declarations_corrects_a_wrong_output_size(tmp_path):
    net = parsed("g (float[n,3] x) => (float[n,5] y) <float[n,9] t> { t = Neg(x)  y = Neg(t) }")
    graph = applied("drop-value-info", case_of(net), tmp_path)[0].model.graph
    assert (list(graph.value_info), protos.dims(graph.output[0].type)) == ([], ["n", 3])


@pytest.mark.parametrize(
    "node",
    [
        "LayerNormalization<axis = -1>(x, w, w)",
        "LayerNormalization<axis = 2, epsilon = 0.1>(x, w)",
        'Gelu<approximate = "tanh">(x)',
        "HardSwish(x)",
        "Mish(x)",
        "Softmax<axis = 1>(x)",
        "LogSoftmax(x)",
        "Selu(x)",
        "Shrink<lambd = 0.3>(x)",
        "PRelu(x, w)",
    ],
)
def test_a_definition_has_no_trace_of_its_operator(node, tmp_path):
    net = parsed(f"g (float[n,3,4] x, float[4] w) => (float[n,3,4] y) {{ y = {node} }}", opset=20)
    changed = rewritten("definition", net, tmp_path, ROUNDING)
    assert not {net.model.graph.node[0].op_type, "CastLike"} & set(operators(changed))
    larger = {**net.inputs, "x": np.tile(net.inputs["x"], (3, 1, 1))}
    assert_same_function(case_of(net), changed, ROUNDING, larger)


@pytest.mark.parametrize(("op", "count"), [("Mean", 1), ("Mean", 3), ("Sum", 2), ("Max", 3)])
def test_pairwise_broadcasts(op, count, tmp_path):
    net = parsed(
        f"""g (float[2,3] a, float[3] b, float[2,1] c) => (float[2,3] y) {{
            y = {op}({", ".join("abc"[:count])})
        }}"""
    )
    changed = rewritten("pairwise", net, tmp_path, ROUNDING)
    assert all(len(node.input) == 2 for node in changed.model.graph.node)


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        *((f"Clip({each})", 13) for each in ("x, a, b", "x, b, a", "x, a", 'x, "", b', "x")),
        ("Clip<min = -0.5, max = 0.25>(x)", 10),
    ],
)
def test_clip_as_min_and_max(node, opset, tmp_path):
    net = parsed(f"g (float[9] x, float a, float b) => (float[9] y) {{ y = {node} }}", opset)
    assert "Clip" not in operators(rewritten("min-max", net, tmp_path))


@pytest.mark.parametrize("node", ["Min(x, z)", "Max(z, x)", "Relu(x)"])
def test_nan_is_passed_around(node, tmp_path):
    net = parsed(f"g (float[8] x, float[8] z) => (float[8] y) {{ y = {node} }}", x=ODD)
    assert "IsNaN" in operators(rewritten("keep-nan", net, tmp_path))


def test_gemm_as_matmul(tmp_path):
    for a, b, bias in itertools.product((0, 1), (0, 1), ("", ", c")):
        net = parsed(
            f"""g (float[3,3] a, float[3,3] b, float[3] c) => (float[3,3] y) {{
                y = Gemm<transA = {a}, transB = {b}, alpha = {1.0 + a}, beta = 0.5>(a, b{bias})
            }}"""
        )
        assert "Gemm" not in operators(rewritten("matmul", net, tmp_path, ROUNDING))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_ceil_mode_as_pads(op, tmp_path):
    for random in seeded(30):
        kernel, strides = random.integers(1, 4, (2, 2))
        pads, (height, width) = random.integers(np.tile(kernel, 2)), random.integers(3, 9, 2)
        net = parsed(
            f"""g (float[1,2,{height},{width}] x) => (float[1,2,h,w] y) {{
                y = {op}<ceil_mode = 1, kernel_shape = {kernel.tolist()},
                         strides = {strides.tolist()}, pads = {pads.tolist()}>(x)
            }}""",
            opset=22,
        )
        (node,) = rewritten("explicit-pads", net, tmp_path, ROUNDING).model.graph.node
        assert not protos.attribute(node, "ceil_mode")


@pytest.mark.parametrize("axes", [[2, 3], [3, 2], [-1, 1]])
def test_resize_with_all_axes(axes, tmp_path):
    net = parsed(
        f"""g (float[1,2,3,4] x) => (float[a,b,c,d] y) <float[2] s = {{2, 3}}> {{
            y = Resize<axes = {axes}>(x, "", s)
        }}""",
        opset=18,
    )
    assert not rewritten("all-axes", net, tmp_path).model.graph.node[0].attribute


def test_scatter_add_as_a_sum(tmp_path):
    for random in seeded(8):
        shape, axis = random.integers(1, 5, 3), int(random.integers(-3, 3))
        other = shape.copy()
        other[axis] = 6
        net = parsed(
            f"""g (float{shape.tolist()} x, int64{other.tolist()} i, float{other.tolist()} u)
                => (float{shape.tolist()} y) {{
                y = ScatterElements<axis = {axis}, reduction = "add">(x, i, u)
            }}""",
            i=random.integers(-shape[axis], shape[axis], other),
        )
        assert "ScatterElements" not in operators(rewritten("one-hot", net, tmp_path, ROUNDING))


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("aligned", [0, 1])
def test_grid_sample_as_gathers(padding, aligned, tmp_path):
    net = parsed(
        f"""g (float[n,3,h,5] x, float[n,4,6,2] grid) => (float[n,3,4,6] y) {{
            y = GridSample<padding_mode = "{padding}", align_corners = {aligned}>(x, grid)
        }}""",
        opset=20,
    )
    assert "GridSample" not in operators(rewritten("gathers", net, tmp_path, ROUNDING))


def test_grid_sample_goes_back_to_the_old_name_of_its_mode(tmp_path):
    changed = rewritten("opset-19", fixture("gridsample_linear"), tmp_path, ROUNDING)
    assert protos.attribute(changed.model.graph.node[-1], "mode") == b"bilinear"


def test_another_opset_moves_axes_between_attribute_and_input(tmp_path):
    net = parsed("g (float[2,3] x) => (float[2,1] y) { y = ReduceMean<axes = [1]>(x) }", opset=13)
    assert len(rewritten("opset-18", net, tmp_path).model.graph.node[-1].input) == 2


@pytest.mark.parametrize(
    ("kind", "node", "result"),
    [
        ("uint8", "Transpose(x)", "uint8[3,2]"),
        ("int8", "Max(x, x)", "int8[2,3]"),
        ("uint8", "ArgMax(x)", "int64[1,3]"),
        ("bool", "Concat<axis = 0>(x, x)", "bool[4,3]"),
        ("bool", "Equal(x, x)", "bool[2,3]"),
    ],
)
def test_a_wider_type_holds_every_value(kind, node, result, tmp_path):
    values = np.array([[0, 255, 128], [1, 127, 0]]).astype(kind)
    net = parsed(f"g ({kind}[2,3] x) => ({result} y) {{ y = {node} }}", x=values)
    assert operators(rewritten("wider-type", net, tmp_path))[0] == "Cast"


PAIR = """g (float[2,3] x) => (float[2,3] y) <float{0} s = {{{1}}}, {2}{0} z = {{{3}}}> {{
    q = QuantizeLinear<axis = 1>(x, s, z)  y = DequantizeLinear<axis = 1>(q, s, z)
}}"""


@pytest.mark.parametrize(
    "parameters", [("", "0.004", "uint8", "99"), ("[3]", "0.1, 0.01, 0.001", "int8", "-5, 0, 7")]
)
def test_quantisation_as_arithmetic(parameters, tmp_path):
    changed = rewritten("float-arithmetic", parsed(PAIR.format(*parameters)), tmp_path, 1e-7)
    assert not any("Linear" in op for op in operators(changed))


def test_a_pair_that_is_left_in_float_rounds_nothing(tmp_path):
    case = case_of(parsed(PAIR.format("", "0.5", "int8", "0")))
    changed, _ = applied(left_in_float(lambda name: None), case, tmp_path)
    np.testing.assert_array_equal(outputs(changed)["y"], case.feeds["x"])
