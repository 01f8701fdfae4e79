"""Every node knows where it stood in the user's model, whatever is done to it."""

import pytest

import onnxreduce
from onnxreduce._graph import protos
from onnxreduce._graph.provenance import origin_of
from onnxreduce._graph.rename import renamed
from onnxreduce._graph.rewrites import REWRITES
from tests.helpers import parsed

NESTED = """g (float[N,32] x) => (float[N,32] y) <bool yes = {1}, int64 two = {2}> {
  a = local.Outer(x)
  b = local.Outer(a)
  c = If(yes) <then_branch = t () => (float[N,32] u) { s = local.Inner(b) u = Sin(s) },
               else_branch = e () => (float[N,32] w) { v = Cos(b) w = Erf(v) }>
  d = Loop(two, yes, c) <body = l (int64 i, bool go, float[N,32] p) => (bool go, float[N,32] r)
                         { q = Atan(p) r = Relu(q) }>
  y = Neg(d) }
<domain: "local", opset_import: ["" : 17, "local" : 1]>
Outer (p) => (q) { r = Abs(p) q = local.Inner(r) }
<domain: "local", opset_import: ["" : 17]> Inner (p) => (q) { r = Tanh(p) q = Exp(r) }"""


def operators_by_origin(case):
    nodes = list(protos.all_nodes(case.model))
    found = {origin_of(node): node.op_type for node in nodes}
    assert len(found) == len(nodes) and () not in found
    return found


@pytest.mark.parametrize("kind", REWRITES)
def test_each_rewrite_keeps_the_origins(source_of, kind):
    source = source_of(parsed(NESTED))
    before = operators_by_origin(source.case)
    edits = (edit for label, edit in REWRITES[kind](source) if label != "functions")
    cases = list(filter(None, (edit() for edit in edits)))
    assert cases
    for case in cases:
        assert operators_by_origin(case).items() <= before.items()
        assert list(operators_by_origin(renamed(case)[0])) == list(operators_by_origin(case))


def test_an_inlined_node_knows_its_call(source_of):
    inlined = dict(REWRITES["inline"](source_of(parsed(NESTED))))["functions"]()
    found = operators_by_origin(inlined)
    assert [origin[0] for origin, operator in found.items() if operator == "Tanh"] == [0, 1, 2]
    assert found[4,] == "Neg" and found[2, 0, 1] == "Sin"


def test_no_check_and_no_file_sees_a_mark(tmp_path):
    def check(model, inputs):
        assert not any(node.doc_string for node in protos.all_nodes(model))
        return any(node.op_type == "Atan" for node in protos.all_nodes(model))

    net = parsed(NESTED)
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, check=check)
    assert [(node.op_type, node.position) for node in result.nodes] == [("Atan", None)]


def test_a_node_in_a_body_is_not_taken_for_its_namesake(tmp_path):
    net = parsed(
        """g (float[4] x) => (float[4] y) <bool yes = {1}> { [same] a = Cos(x)
        y = If(yes) <then_branch = t () => (float[4] u) { [same] u = Sin(a) },
                     else_branch = e () => (float[4] v) { v = Neg(a) }> }"""
    )

    def has(operator):
        return lambda model, _: any(n.op_type == operator for n in protos.all_nodes(model))

    for operator, position in (("Sin", None), ("Cos", 0)):
        folder = tmp_path / operator
        result = onnxreduce.reduce(net.model, net.inputs, output_dir=folder, check=has(operator))
        assert [(node.name, node.position) for node in result.nodes] == [("same", position)]


def test_all_goes_on_past_the_very_call_that_had_the_fault(tmp_path):
    net = parsed(
        """g (float[4] x) => (float[4] y) { a = local.F(x) b = Abs(a) y = local.G(b) }
        <domain: "local", opset_import: ["" : 17]> F (p) => (q) { r = Tanh(p) q = Neg(r) }
        <domain: "local", opset_import: ["" : 17]> G (p) => (q) { r = Sin(p) q = Neg(r) }"""
    )

    def check(model, inputs):
        return any(node.op_type in ("Tanh", "Sin") for node in protos.all_nodes(model))

    options = {"check": check, "all_faults": True}
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, **options)
    assert {each.nodes[0].op_type for each in (result, *result.further)} == {"Tanh", "Sin"}
