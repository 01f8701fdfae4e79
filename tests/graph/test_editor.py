"""The editor changes what it is told to, in any graph or function, and nothing else."""

import onnx
from onnx import AttributeProto, helper

from onnxreduce._graph import protos, provenance
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.rewrites.bypass import bypassed
from onnxreduce._graph.scope import Inapplicable
from tests.fix.remedies.rewriting import assert_same_function, case_of, operators
from tests.helpers import parsed


def test_a_bypass_reaches_into_bodies_and_cleans_up():
    net = parsed(
        """g (float[4] x, float[4] z) => (float[4] y) <bool yes = {1}, float w = {2}> {
          m = Mul(z, w) a = Add(x, m) c = Clip(a, , )
          y = If(yes) <then_branch = t () => (float[4] u) { u = Add(a, c) },
                       else_branch = e () => (float[4] v) { v = Sub(a, x) }> }"""
    )
    case = bypassed(Case(net.model, net.inputs), (), "a", "x")
    onnx.checker.check_model(case.model, full_check=True)
    clip, branches = case.model.graph.node
    assert clip.input[0] == "x" and not any(clip.input[1:])
    assert [list(each.g.node[0].input) for each in branches.attribute] == [["x", "c"], ["x", "x"]]
    assert list(case.feeds) == ["x"] and [t.name for t in case.model.graph.initializer] == ["yes"]


def test_what_graphsurgeon_would_lose_stays():
    net = parsed("g (float[4] x) => (float[4] y) { a = Neg(x) y, unused = local.Odd(a) }")
    odd = net.model.graph.node[1]
    odd.output.insert(1, "")
    odd.attribute.append(helper.make_attribute("axes", [], attr_type=AttributeProto.INTS))
    odd.attribute.append(helper.make_attribute("type", helper.make_tensor_type_proto(1, [4])))
    case = bypassed(Case(net.model, net.inputs), (), "a", "x")
    odd.input[0] = "x"
    assert list(case.model.graph.node) == [odd]


EVERYWHERE = """g (float[4] x, bool c) => (float[4] y) {
      [main] a = Neg(x)  b = local.Flip<slope = 0.5>(a)
      y = If(c) <then_branch = t () => (float[4] u) { [body] u = Neg(b) },
                 else_branch = e () => (float[4] v) { v = Abs(b) }> }
    <domain: "local", opset_import: ["" : 17]>
    Flip <slope> (p) => (r) { [function] q = Neg(p)
      [leaky] r = LeakyRelu<alpha: float = @slope>(q) }"""


def times_minus_one(scope, node):
    return scope.add("Mul", node.input[0], scope.like(node.input[0], -1))


def test_a_rule_applies_in_the_main_graph_a_body_and_a_function_and_origins_stay():
    case = case_of(parsed(EVERYWHERE, c=True))
    provenance.mark_all(case.model)
    before = {node.name: provenance.origin_of(node) for node in protos.all_nodes(case.model)}
    editor, places = Editor(case), ["main", "body", "function"]
    assert editor.rewrite(times_minus_one, places) == places
    assert "Neg" not in operators(editor.case())
    assert_same_function(case, editor.case())
    for node in protos.all_nodes(editor.model):
        own = before[node.name.partition("/")[0]]
        origin = provenance.origin_of(node)
        assert origin == own if node.name in before else origin[: len(own)] == own != origin


def test_a_function_that_is_called_with_two_types_has_none():
    net = parsed(
        """g (float[4] x, double[4] d) => (float[4] y, double[4] z) {
          y = local.Flip(x)  z = local.Flip(d) }
        <domain: "local", opset_import: ["" : 17]> Flip (p) => (q) { [function] q = Neg(p) }"""
    )
    editor = Editor(case_of(net))
    assert editor.rewrite(times_minus_one, ["function"]) == []
    assert editor.declined == {"function": "the type of an operand is unknown"}


def test_a_rule_that_does_not_apply_says_why_and_leaves_nothing_behind():
    def gives_up(scope, node):
        times_minus_one(scope, node)
        raise Inapplicable("it is Tuesday")

    editor = Editor(case := case_of(parsed(EVERYWHERE)))
    assert editor.rewrite(gives_up, ["main", "leaky"]) == [] and editor.model == case.model
    assert editor.declined["main"] == "it is Tuesday" and "call" in editor.declined["leaky"]
