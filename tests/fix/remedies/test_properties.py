"""Every remedy gives the operator's own results, on extreme values and at odd shapes too."""

import itertools

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from onnxreduce._fix.remedies import opsets, remedies_for, stable_forms
from onnxreduce._fix.remedies.definitions import SOUND_BODIES
from onnxreduce._graph.case import Case
from onnxreduce._graph.widen import widen
from tests.fix.remedies.rewriting import applied, case_of, operators, outputs
from tests.helpers import parsed

EXTREMES = [np.inf, -np.inf, np.nan, 0, -0.0, 3e38, -3e38, 1e-40, 88.9, -104, 1]
VALUES = {
    "normal": lambda random, shape: random.standard_normal(shape),
    "large": lambda random, shape: 200 * random.standard_normal(shape),
    "far from zero": lambda random, shape: 3000 + random.standard_normal(shape),
    "constant": lambda random, shape: np.full(shape, -7),
    "extreme": lambda random, shape: random.choice(EXTREMES, shape),
}
SHAPES = [(2, 4, 3, 5), (1, 4, 1, 1), (0, 4, 3, 5)]


def forms(template, **choices):
    combinations = itertools.product(*choices.values())
    return [template.format(**dict(zip(choices, each, strict=True))) for each in combinations]


def reductions(op, opset):
    if opset < 18:
        return forms(op + "<keepdims={k}{a}>(x)", k=(0, 1), a=("", ", axes=[1]", ", axes=[-1,0]"))
    with_axes = forms(op + "<keepdims={k}>(x{a})", k=(0, 1), a=("", ", last"))
    return [*with_axes, op + "<noop_with_empty_axes=1>(x)"]


# x and z have the shape of the test, s is a scalar, and c has 4 values.
DEFINITIONS = {
    17: [
        "Softplus(x)",
        *forms(
            "LayerNormalization<axis={a}, epsilon={e}>(x, s{b})",
            a=(-1, 1),
            e=(1e-5, 0.1),
            b=("", ", s"),
        ),
        *forms("MeanVarianceNormalization{a}(x)", a=("<axes=[0,2,3]>", "<axes=[1]>")),
        *reductions("ReduceLogSumExp", 17),
        *reductions("ReduceL2", 17),
    ],
    21: [
        *forms("{op}(x)", op=("Mish", "HardSwish", "Relu", "Softsign", "Gelu", "Selu")),
        *forms("{op}<alpha=0.3>(x)", op=("Celu", "Elu", "Selu", "LeakyRelu", "ThresholdedRelu")),
        *forms("{op}<axis={a}>(x)", op=("Softmax", "LogSoftmax"), a=(-1, 1)),
        *forms("{op}(x, z)", op=("GreaterOrEqual", "LessOrEqual", "PRelu", "CastLike")),
        *forms("Clip(x{b})", b=("", ", s", ', "", s', ", s, half", ", half, s")),
        *(
            e
            for op in ("L1", "L2", "SumSquare", "LogSum", "LogSumExp")
            for e in reductions(f"Reduce{op}", 21)
        ),
        'Gelu<approximate="tanh">(x)',
        "HardSigmoid<alpha=0.4, beta=0.1>(x)",
        "Shrink<lambd=0.3, bias=0.1>(x)",
        "GroupNormalization<num_groups=2, epsilon=0.01>(x, c, c)",
        "CenterCropPad<axes=[3]>(x, four)",
    ],
    24: ["Swish<alpha=1.5>(x)", *forms("RMSNormalization<axis={a}>(x, s)", a=(-1, 2))],
}
OTHERS = {
    "pairwise": forms("{op}(x, z, s)", op=("Sum", "Mean", "Min", "Max")),
    "min-max": forms("Clip(x{b})", b=(", half", ', "", half', ", half, one", ", one, half")),
    "keep-nan": ["Min(x, z)", "Max(z, x)", "Relu(x)", "Clip(x, half, one)"],
    "own-output": ["Identity(x)", "Less(x, z)"],
}
CONSTANTS = "<float half = {0.5}, float one = {1}, int64[1] last = {-1}, int64[1] four = {4}>"


def model_of(inputs, nodes, opset, constants=CONSTANTS):
    net = parsed(f"g ({inputs}) => (y) {constants} {{ {nodes} }}", opset)
    net.model.graph.output[0].type.CopyFrom(Case(net.model, {}).types["y"])
    net.model.graph.output[0].type.tensor_type.shape.SetInParent()
    return case_of(net)


def in_double(case, feeds):
    wide = widen(Case(case.model, feeds), {TensorProto.FLOAT}, TensorProto.DOUBLE)
    return ReferenceEvaluator(wide.model).run(None, wide.feeds)[0]


def assert_alike(case, changed, names=("x", "z"), kinds=VALUES):
    """A value is right if the operator gives it, in FP32 on ONNX Runtime or else in FP64."""
    for seed, kind in enumerate(kinds):
        random, feeds = np.random.default_rng(seed), dict(case.feeds)
        for name in (each for each in names if each in feeds):
            feeds[name] = np.asarray(VALUES[kind](random, feeds[name].shape), feeds[name].dtype)
        expected, actual = (outputs(each, feeds)["y"] for each in (case, changed))
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        # At 3,000, FP32 resolves no finer.
        limit = 3e-3 if kind == "far from zero" or actual.dtype == np.float16 else 3e-5
        with np.errstate(all="ignore"):
            is_right = np.isclose(actual, expected, limit, limit) | np.isnan(expected * 1.0)
            if not is_right.all():
                # ONNX Runtime's own normalisations cancel far from zero.
                exact = in_double(changed if kind == "far from zero" else case, feeds)
                is_right |= np.isclose(actual, exact, limit, limit, equal_nan=True)
        assert is_right.all(), (kind, actual[~is_right][:4], expected[~is_right][:4])


def check_at_every_shape(remedy, node, opset, folder):
    for shape in SHAPES:
        inputs = f"float{list(shape)} x, float{list(shape)} z, float s, float[4] c"
        case = model_of(inputs, f"y = {node}", opset)
        case.feeds.update({name: np.ones(shape, "f4") for name in "xz"})
        changed, done = applied(remedy, case, folder)
        assert done
        if 0 in shape and node.startswith(("Group", "Mean")):
            continue  # The operator itself takes no empty batch.
        assert_alike(case, changed)
    return changed


@pytest.mark.parametrize(
    ("opset", "node"), [(opset, node) for opset, nodes in DEFINITIONS.items() for node in nodes]
)
def test_a_definition(opset, node, tmp_path):
    changed = check_at_every_shape("definition", node, opset, tmp_path)
    assert node.split("(")[0].split("<")[0] not in operators(changed)


LARGER_OPERATORS = [
    *(
        ("float[2,4,3,8] x, float[2,2,5,8] z", each)
        for each in forms("Attention<is_causal={c}, softcap={s}>(x, z, z)", c=(0, 1), s=(0.0, 2.0))
    ),
    *(
        ("float[2,4,3,8] x, float[2,3,4] z", each)
        for each in forms("RotaryEmbedding<interleaved={i}>(x, z, z)", i=(0, 1))
    ),
    *(
        ("float[4,3] x", each)
        for each in forms(
            '{op}<reduction="{r}"{i}>(x, labels)',
            op=("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"),
            r=("none", "mean"),
            i=("", ", ignore_index=1"),
        )
    ),
]


@pytest.mark.parametrize(("inputs", "node"), LARGER_OPERATORS)
def test_the_definition_of_a_larger_operator(inputs, node, tmp_path):
    case = model_of(inputs, f"y = {node}", 23, "<int64[4] labels = {2, 1, 0, 1}>")
    changed, done = applied("definition", case, tmp_path)
    assert done
    assert_alike(case, changed, kinds=("normal", "constant"))


def test_every_operator_that_has_a_definition_is_tested():
    nodes = [*itertools.chain(*DEFINITIONS.values()), *(node for _, node in LARGER_OPERATORS)]
    assert {e.split("(")[0].split("<")[0] for e in nodes} == SOUND_BODIES | {*stable_forms.FORMS}


@pytest.mark.parametrize(("remedy", "node"), [(k, e) for k, nodes in OTHERS.items() for e in nodes])
def test_another_spelling(remedy, node, tmp_path):
    check_at_every_shape(remedy, node, 17, tmp_path)


@pytest.mark.parametrize(
    "node", ["LayerNormalization<epsilon=1e-12>(x, s)", "ReduceL2<axes=[1]>(x)", "Softplus(x)"]
)
def test_in_fp16_a_definition_computes_in_fp32(node, tmp_path):
    case = model_of("float16[3,8] x, float16[8] s", f"y = {node}", 17, "")
    changed, _ = applied("definition", case, tmp_path)
    for kind in ("large", "constant"):
        feeds = {**case.feeds, "x": VALUES[kind](np.random.default_rng(0), (3, 8)).astype("f2")}
        (actual,) = ReferenceEvaluator(changed.model).run(None, feeds)
        wide = widen(Case(case.model, feeds))
        np.testing.assert_allclose(actual, outputs(wide)["y"], 2e-3, 2e-3)


def test_softplus_keeps_the_digits_of_a_tiny_result(tmp_path):
    case = model_of("float[60] x", "y = Softplus(x)", 17)
    x = -np.arange(60, dtype="f4")
    actual = outputs(applied("definition", case, tmp_path)[0], {"x": x})["y"]
    np.testing.assert_allclose(actual, np.log1p(np.exp(x.astype(float))), 1e-5)


@pytest.mark.parametrize(
    "node",
    forms(
        'GridSample<padding_mode="{p}", align_corners={a}>(x, z)', p=("zeros", "border"), a=(0, 1)
    ),
)
def test_grid_sample(node, tmp_path):
    for height, width in ((4, 5), (1, 1)):
        case = model_of(f"float[2,3,{height},{width}] x, float[2,4,6,2] z", f"y = {node}", 20)
        changed, _ = applied("gathers", case, tmp_path)
        assert_alike(case, changed, ["z"], ("normal", "large", "constant"))
        assert_alike(case, changed, ["x"], ["extreme"])
        far, near = (np.sign(case.feeds["z"]) * np.float32(each) for each in (3e38, 100))
        actual = outputs(changed, {**case.feeds, "z": far})["y"]
        np.testing.assert_allclose(actual, outputs(case, {**case.feeds, "z": near})["y"], 1e-6)


@pytest.mark.parametrize(
    "node",
    forms("Gemm<alpha={a}, beta={b}, transB={t}>(x, w, z)", a=(1.0, -0.5), b=(0.0, 2.0), t=(0, 1)),
)
def test_gemm(node, tmp_path):
    for rows, bias in ((3, "[3,4]"), (1, "[4]"), (0, "[1]")):
        case = model_of(f"float[{rows},4] x, float[4,4] w, float{bias} z", f"y = {node}", 17)
        case.feeds["x"] = case.feeds["x"][:rows]
        assert_alike(case, applied("matmul", case, tmp_path)[0], ["z"])


def test_scatter_add_keeps_an_extreme_update_in_its_place(tmp_path):
    node = 'y = ScatterElements<axis=1, reduction="add">(x, i, z)'
    case = model_of("float[2,3] x, float[2,2] z", node, 17, "<int64[2,2] i = {0, -1, 1, 1}>")
    assert_alike(case, applied("one-hot", case, tmp_path)[0])


@pytest.mark.parametrize("kind", ["int8", "uint8"])
def test_quantisation_saturates_as_it_did(kind, tmp_path):
    nodes = "q = QuantizeLinear(x, s, p)  y = DequantizeLinear(q, s, p)"
    case = model_of("float[40] x", nodes, 17, f"<float s = {{0.02}}, {kind} p = {{9}}>")
    changed, _ = applied("float-arithmetic", case, tmp_path)
    assert_alike(case, changed, kinds=VALUES.keys() - {"extreme"})


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 12, 13, 17])
def test_another_opset_keeps_the_meaning_of_a_softmax(op, opset, tmp_path):
    converted = 0
    for axis in ("", "<axis=0>", "<axis=1>", "<axis=2>", "<axis=-1>", "<axis=-2>"):
        case = model_of("float[2,3,4] x", f"y = {op}{axis}(x)", opset)
        for changed, done in (applied(e, case, tmp_path) for e in opsets.conversions(case)):
            assert_alike(case, changed, kinds=("normal", "large"))
            converted += len(done)
    assert converted >= 2 or op == "Hardmax"  # ONNX cannot take it back.


def test_no_opset_is_crossed_that_redefines_an_operator(tmp_path):
    node = 'y = Resize<mode="linear">(x, s)'
    case = model_of("float[1,1,3,3] x", node, 10, "<float[4] s = {1, 1, 2, 2}>")
    conversions = [each for each in remedies_for(case) if each.name.startswith("opset")]
    assert conversions and not any(applied(each, case, tmp_path)[1] for each in conversions)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("shapes", [("3", "2,1,3,4"), ("2,1,4,3", "3"), ("3", "3"), ("1", "1,1")])
def test_a_product_with_a_vector(shapes, opset, tmp_path):
    case = model_of("float[{}] x, float[{}] z".format(*shapes), "y = MatMul(x, z)", opset)
    changed, done = applied("matrices", case, tmp_path)
    assert done
    assert_alike(case, changed, kinds=("normal", "constant"))


@pytest.mark.parametrize("op", ["And", "Or", "Xor"])
def test_logic_in_integers(op, tmp_path):
    case = model_of("bool[2,1] x, bool[2] z", f"y = {op}(x, z)", 17)
    feeds = {"x": np.array([[False], [True]]), "z": np.array([False, True])}
    changed, _ = applied("integer-logic", case, tmp_path)
    assert op not in operators(changed)
    np.testing.assert_array_equal(outputs(changed, feeds)["y"], outputs(case, feeds)["y"])


@pytest.mark.parametrize("seed", range(40))
def test_a_random_window(seed, tmp_path):
    random = np.random.default_rng(seed)
    rank, op = random.integers(1, 4), ["MaxPool", "AveragePool", "Conv"][seed % 3]
    kernel = random.integers(1, 2 if op == "Conv" and seed % 2 else 8, rank)
    strides, dilations = random.integers(2, 5, rank), random.integers(1, 3, rank)
    pads = random.integers(0, np.tile(kernel if op != "Conv" else kernel + 2, 2))
    sizes = (kernel - 1) * dilations + random.integers(1, 6, rank)
    given = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}
    attributes = ", ".join(f"{name}={each.tolist()}" for name, each in given.items())
    attributes += f", count_include_pad={seed % 2}" * (op == "AveragePool")
    inputs = f"float{[2, 3, *sizes.tolist()]} x, float{[2, 3, *kernel.tolist()]} z"
    case = model_of(inputs, f"y = {op}<{attributes}>(x{', z' * (op == 'Conv')})", 19)
    changed, done = applied("no-strides" if op == "Conv" else "halved-windows", case, tmp_path)
    assert done
    assert_alike(case, changed, ["x"], ("normal", "constant"))


@pytest.mark.parametrize(("size", "is_halved"), [(128, True), (400, False)])
def test_a_window_that_tensorrt_would_unroll_for_minutes_is_not_halved(size, is_halved, tmp_path):
    case = model_of("float[1,1,400,400] x", f"y = MaxPool<kernel_shape=[{size},{size}]>(x)", 19)
    assert bool(applied("halved-windows", case, tmp_path)[1]) is is_halved
