"""Planted faults in real topologies come out at their exact minimum."""

import random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxreduce
from benchmarks import planted
from benchmarks.cases import chain, pick
from benchmarks.networks import Network, network
from onnxreduce._setup.demo import encoder
from tests.helpers import parsed, repro, slow

HOSTS = ["densenet121", "inception_v2", "resnet50", "transformer"]


def host(name):
    return network(name, size=64)


def heavy(net, where):
    return pick(net, "MatMul" if net.model.graph.name == "encoder" else "Conv", where)


def shrink(net, check, tmp_path, **options):
    options = {"keep_values": True, "diagnose": False, **options}
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, check=check, **options)
    assert result.minimal
    written = repro(tmp_path)
    assert check(written.model, written.inputs)
    return result


def names(result):
    return sorted(node.name for node in result.nodes)


def assert_exact(net, tmp_path, fault, *culprits, minimum=None):
    result = shrink(net, lambda model, inputs: fault(model, inputs, *culprits), tmp_path)
    assert names(result) == sorted(minimum or culprits)
    return result


@pytest.mark.parametrize(("name", "where"), list(zip(HOSTS, [0.5, 1, 0, 0.8], strict=True)))
def test_one_node_costs_little_work(tmp_path, name, where):
    net = host(name)
    assert assert_exact(net, tmp_path, planted.present, heavy(net, where).name).work <= 3


@pytest.mark.parametrize("name", ["inception_v2", "transformer"])
def test_fusion_that_extra_outputs_hide(tmp_path, name):
    net = host(name)
    assert_exact(net, tmp_path, planted.fused, *chain(net, heavy(net, 0.6), 4))


def test_fault_that_an_extra_output_causes(tmp_path):
    net = host("inception_v2")
    pair = chain(net, heavy(net, 0.4), 2)
    inner = heavy(net, 0.4).output[0]
    net.model.graph.output.append(helper.make_tensor_value_info(inner, 1, [None] * 4))
    assert_exact(net, tmp_path, planted.exposed, *pair)


@pytest.mark.parametrize(
    ("name", "op", "first", "last"),
    [("resnet50", "Relu", 0.5, 0.75), slow("transformer", "Div", 0.1, 0.9)],
)
def test_far_pair_is_joined_by_bypass(tmp_path, name, op, first, last):
    net = host(name)
    assert_exact(net, tmp_path, planted.feeds, pick(net, op, first).name, pick(net, op, last).name)


def test_fault_that_needs_real_activations(tmp_path):
    net = host("resnet50")
    assert_exact(net, tmp_path, planted.real_values, heavy(net, 0.6).name)


def test_two_faults_get_a_repro_each(tmp_path):
    net = host("inception_v2")
    one, other = heavy(net, 0.2).name, pick(net, "MaxPool", 0.8).name

    def check(model, inputs):
        return planted.present(model, inputs, one) or planted.present(model, inputs, other)

    result = shrink(net, check, tmp_path, all_faults=True)
    assert sorted(names(each) for each in (result, *result.further)) == sorted([[one], [other]])
    assert [node.name for node in repro(tmp_path / "faults" / "2").model.graph.node] == [other]


def wrapped(op):
    """An encoder whose layers lie in the body of an If or a Loop, and a node deep in there."""
    model, inputs = encoder(np.float32, layers=3)
    graph = model.graph
    start = next(i for i, node in enumerate(graph.node) if node.name.startswith("layer0"))
    inner = [onnx.NodeProto.FromString(node.SerializeToString()) for node in graph.node[start:]]
    del graph.node[start:]
    embedded = graph.node[-1].output[0]
    inner[-1].output[0] = "encoded"

    def declared(name, element=1, shape=(1, 16, 64)):
        return helper.make_tensor_value_info(name, element, shape)

    graph.initializer.extend(
        numpy_helper.from_array(np.array(v), name) for name, v in (("yes", True), ("three", 3))
    )
    if op == "If":
        other = [helper.make_node("Neg", [embedded], ["negated"], "untaken")]
        attributes = {
            "then_branch": helper.make_graph(inner, "then", [], [declared("encoded")]),
            "else_branch": helper.make_graph(other, "else", [], [declared("negated")]),
        }
        operands = ["yes"]
    else:
        for node in inner:
            node.input[:] = ["state" if name == embedded else name for name in node.input]
        inner.append(helper.make_node("Identity", ["go"], ["go_on"], "go_on"))
        arguments = [declared("i", 7, ()), declared("go", 9, ()), declared("state")]
        results = [declared("go_on", 9, ()), declared("encoded")]
        attributes = {"body": helper.make_graph(inner, "body", arguments, results)}
        operands = ["three", "yes", embedded]
    graph.node.append(helper.make_node(op, operands, ["hidden_states"], "wrapper", **attributes))
    culprit = next(n.name for n in inner if n.name.startswith("layer1/norm1/Mul"))
    return Network(model, inputs), culprit


@pytest.mark.parametrize("op", ["If", "Loop"])
def test_fault_inside_a_body_leaves_it(tmp_path, op):
    net, culprit = wrapped(op)
    assert_exact(net, tmp_path, planted.present, culprit)


@pytest.mark.parametrize("op", ["If", "Loop"])
def test_fault_that_needs_the_body_is_reduced_inside_it(tmp_path, op):
    net, culprit = wrapped(op)
    assert_exact(net, tmp_path, planted.present, "wrapper", culprit)


@pytest.mark.parametrize(
    "text",
    [
        """g (float[4] x) => (float[4] y) { a = local.F(x) y = Neg(a) }
        <domain: "local", opset_import: ["" : 17]>
        F (p) => (q) { r = Relu(p) s = Tanh(r) q = Exp(s) }""",
        """g (float[4] x) => (float[4] y) { a = local.F(x) y = Neg(a) }
        <domain: "local", opset_import: ["" : 16]>
        F (p) => (q) { r = Relu(p) s = Tanh(r) q = Exp(s) }""",
        """g (float[2] s, float[5,2] x) => (float[2] y, float[5,2] z) {
          y, z = Scan <num_scan_inputs = 1, body =
            b (float[2] acc, float[2] e) => (float[2] n, float[2] o)
            { t = Tanh(e) n = Add(acc, t) o = Neg(n) }> (s, x) }""",
        """g (float[4] x) => (float[4] y) <int64 i = {0}> {
          s = SequenceConstruct(x, x) a = SequenceAt(s, i) t = Tanh(a)
          r = SequenceConstruct(t) y = SequenceAt(r, i) }""",
    ],
    ids=["function", "function of an older opset", "scan", "sequences"],
)
def test_fault_comes_out_of_functions_scans_and_sequences(tmp_path, text):
    def check(model, inputs):
        return "Tanh" in onnx.printer.to_text(model)

    assert [node.op_type for node in shrink(parsed(text), check, tmp_path).nodes] == ["Tanh"]


@pytest.mark.parametrize(("missed", "spurious"), [(0.3, 0), (0, 0.1)])
def test_a_flaky_check_gets_a_verified_repro_and_a_count_of_builds(tmp_path, missed, spurious):
    net, dice = Network(*encoder(np.float32, layers=1)), random.Random(0)
    culprits = chain(net, heavy(net, 0.7), 2)

    def check(model, inputs):
        faulty = planted.adjacent(model, inputs, *culprits)
        return dice.random() < (1 - missed if faulty else spurious)

    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, check=check)
    assert result.verified and names(result) == sorted(culprits)
    assert (result.failed_builds < result.builds) == bool(missed)
