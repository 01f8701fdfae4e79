"""Cuts and rewrites keep what a failure may need, and shed the rest."""

import numpy as np
import onnx
import pytest

import onnxreduce
from benchmarks.networks import Network, network
from benchmarks.planted import feeds
from onnxreduce._core.request import ShapeRange
from onnxreduce._graph import protos, stretches, weights
from onnxreduce._graph.load import load
from onnxreduce._graph.rewrites import shapes
from onnxreduce._setup.demo import encoder
from tests.helpers import parsed, repro


def shrink(net, folder, check, **options):
    return onnxreduce.reduce(net.model, net.inputs, output_dir=folder, check=check, **options)


def having(*names):
    return lambda model, inputs: set(names) <= {node.name for node in model.graph.node}


def test_activations_become_inputs_and_weights_and_shapes_stay_constants(source_of):
    source = source_of(
        parsed(
            """g (float[2,3] x) => (float[2,3] y) <float[3] w = {1, 2, 3}> {
              a = Relu(x) s = Shape(x) v = Neg(w) r = Reshape(a, s) y = Mul(r, v) }"""
        )
    )
    case = source.carve(source.whole.keeping([3, 4]))
    assert list(case.feeds) == ["a"]
    assert {each.name for each in case.model.graph.initializer} == {"s", "v"}
    assert [each.name for each in case.model.graph.output] == ["y"]


def test_a_cut_carries_the_profile_to_its_own_inputs(source_of):
    net = parsed(
        """g (float[N,3,H] x) => (float[N,3,L] y)
        { a = Concat<axis=2>(x, x) y = Relu(a) }"""
    )
    source = source_of(net, profile={"x": ShapeRange((1, 3, 2), (2, 3, 4), (8, 3, 6))})
    case = source.carve(source.whole.keeping([1]))
    assert case.profile == {"a": ShapeRange((1, 3, 4), (2, 3, 8), (8, 3, 12))}
    assert protos.dims(case.model.graph.input[0].type) == ["N", 3, None]


def test_dynamic_dimensions_stay_only_where_the_failure_needs_them(tmp_path):
    net = parsed("g (float[N,C] x) => (float[N,C] y) { a = Exp(x) b = Tanh(a) y = Sin(b) }")

    def check(model, inputs):
        dynamic = any(isinstance(protos.dims(each.type)[0], str) for each in model.graph.input)
        return dynamic and any(node.op_type == "Tanh" for node in model.graph.node)

    result = shrink(net, tmp_path, check, min_shapes={"x": [1, 1]}, max_shapes={"x": [5, 9]})
    assert protos.dims(repro(tmp_path).model.graph.input[0].type) == ["N", 2]
    assert result.profile == {"a": [[1, 2], [2, 2], [5, 2]]}


def test_a_convolution_block_shrinks_to_a_few_kib(tmp_path):
    net = network("resnet50", size=128)
    names = [node.name for node in net.model.graph.node[40:46]]
    shrink(net, tmp_path, having(*names))
    assert sum((tmp_path / n).stat().st_size for n in ("repro.onnx", "inputs.npz")) < 4096


def test_an_attention_block_shrinks_through_its_reshapes(tmp_path):
    net = Network(*encoder(np.float32, layers=1, width=256, tokens=49))
    names = [node.name for node in net.model.graph.node if "attention" in node.name]
    shrink(net, tmp_path, having(*names))
    written = repro(tmp_path)
    values = [
        *written.inputs.values(),
        *map(onnx.numpy_helper.to_array, written.model.graph.initializer),
    ]
    assert sum(value.size for value in values) < 200


def test_sizes_and_values_that_the_failure_needs_stay(tmp_path):
    values = np.ones((4, 64, 8))
    values[3, 50, 2] = np.nan
    net = parsed("g (float[4,64,8] x) => (float[4,64,8] y) { y = Exp(x) }", x=values)
    shrink(
        net,
        tmp_path,
        lambda _, inputs: any(np.isnan(v).any() and v.shape[2] == 8 for v in inputs.values()),
    )
    kept = repro(tmp_path).inputs["x"]
    assert kept.size <= 24 and kept.shape[2] == 8 and np.isnan(kept).sum() == 1


@pytest.mark.parametrize("element", ["INT4", "FLOAT8E4M3FN", "INT8"])
def test_quantised_weights_keep_their_type_and_their_scale(tmp_path, element):
    net = parsed(
        """g (float[4,64] x) => (float[4,64] y) <float s = {0.25}> {
          a = Relu(x) d = DequantizeLinear(w, s) m = MatMul(a, d) y = Tanh(m) }""",
        opset=21,
    )
    kind = getattr(onnx.TensorProto, element)
    weight = np.arange(64 * 64).reshape(64, 64) % 7
    weight = weight.astype(onnx.helper.tensor_dtype_to_np_dtype(kind))
    net.model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    shrink(net, tmp_path, having("DequantizeLinear_1", "MatMul_2"))
    kept = {each.name: each for each in repro(tmp_path).model.graph.initializer}
    assert kept["w"].data_type == kind and np.prod(kept["w"].dims) < 64
    assert onnx.numpy_helper.to_array(kept["s"]) == 0.25


@pytest.mark.parametrize(
    ("text", "last"),
    [
        ("g (float16[4] x) => (float16[4] y) { a = Abs(x) b = Tanh(a) y = Mul(b, b) }", "Mul_2"),
        ("g (float[4] x) => (int8[4] y) { a = Abs(x) b = Tanh(a) y = Cast<to=3>(b) }", "Cast_2"),
    ],
    ids=["overflow", "undefined cast"],
)
@pytest.mark.parametrize(("value", "nodes"), [(3, 2), (300, 3)])
def test_no_bypass_brings_in_a_hazard_that_could_pass_for_the_failure(
    tmp_path, text, last, value, nodes
):
    net = parsed(text, x=[value] * 4)
    result = shrink(net, tmp_path, lambda *given: feeds(*given, "Abs_0", last), keep_values=True)
    assert len(result.nodes) == nodes


def test_a_repro_too_large_for_one_file_gets_its_data_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_SINGLE_FILE_BYTES", 1000)
    net = Network(*encoder(np.float32, layers=1))
    node = next(node for node in net.model.graph.node if "up/MatMul" in node.name)
    shrink(net, tmp_path, having(node.name), keep_values=True)
    assert (tmp_path / "repro.onnx.data").stat().st_size == 64 * 256 * 4
    original = next(each for each in net.model.graph.initializer if each.name == node.input[1])
    assert repro(tmp_path).model.graph.initializer[0].raw_data == original.raw_data


def test_a_chain_far_deeper_than_the_recursion_limit(tmp_path):
    body = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(5000))
    net = parsed(f"g (float[2] t0) => (float[2] t5000) {{ {body} }}")
    assert [node.name for node in shrink(net, tmp_path, having("Neg_3210")).nodes] == ["Neg_3210"]


def test_one_crop_takes_an_attention_to_tiny_sizes(source_of):
    source = source_of(
        parsed(
            """g (float[2,8,9,16] x, float[128,32] w) => (float[2,9,32] y)
            <int64[3] s = {2, 9, 128}> {
              t = Transpose<perm=[0,2,1,3]>(x) r = Reshape(t, s) y = MatMul(r, w) }"""
        )
    )
    edits = dict(shapes.edits(source))
    cropped = edits[(), 2, False]()
    assert {name: each.shape for name, each in cropped.feeds.items()} == {
        "x": (2, 2, 2, 2),
        "w": (4, 2),
    }
    # Its rows alone cannot shrink, as the other operand has as many columns as before.
    assert edits[(("w", 0),), 1, False]() is None


def test_a_large_model_is_saved_as_a_small_one_is(tmp_path, monkeypatch):
    model = load(Network(*encoder(np.float32, layers=2)).model, tmp_path).model
    assert weights.external_bytes(model)
    weights.save(model, tmp_path, tmp_path / "whole.onnx")
    monkeypatch.setattr(weights, "_CHUNK_BYTES", 1 << 12)
    weights.save(model, tmp_path, tmp_path / "piecemeal.onnx")
    assert (tmp_path / "whole.onnx").read_bytes() != (tmp_path / "piecemeal.onnx").read_bytes()
    assert onnx.load(tmp_path / "piecemeal.onnx") == onnx.load(tmp_path / "whole.onnx")


@pytest.mark.parametrize(
    ("middle", "nodes_run"),
    [
        ("b = Neg(a) c = Cos(b) d = Abs(c)", [2, 2, 1]),
        ("b = SplitToSequence(a) c = ConcatFromSequence<axis=0>(b) d = Abs(c)", [2, 5]),
    ],
    ids=["tensors", "a sequence at the cut"],
)
def test_a_model_gives_the_same_in_stretches(source_of, monkeypatch, middle, nodes_run):
    monkeypatch.setattr(stretches, "STRETCH_NODES", 2)
    text = f"""g (float[4] x) => (float[4] a, float[4] y)
        {{ a = Sin(x) {middle} y = Add(d, a) }}"""
    source, parts = source_of(parsed(text)), []
    run = stretches.in_stretches(source.case, lambda e: parts.append(e) or source.record(e))
    assert [each.size.nodes for each in parts] == nodes_run and run.outputs.keys() == {"a", "y"}
    assert all(np.array_equal(run.outputs[n], e) for n, e in source.recorded_run.outputs.items())
