"""Surgery changes the wiring, and nothing else."""

import onnx
from onnx import AttributeProto, helper

from onnxreduce._graph.case import Case
from tests.helpers import parsed


def test_a_bypass_reaches_into_bodies_and_cleans_up():
    net = parsed(
        """g (float[4] x, float[4] z) => (float[4] y) <bool yes = {1}, float w = {2}> {
          m = Mul(z, w) a = Add(x, m) c = Clip(a, , )
          y = If(yes) <then_branch = t () => (float[4] u) { u = Add(a, c) },
                       else_branch = e () => (float[4] v) { v = Sub(a, x) }> }"""
    )
    case = Case(net.model, net.inputs).operated(lambda surgery: surgery.bypass("a", "x"))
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
    case = Case(net.model, net.inputs).operated(lambda surgery: surgery.bypass("a", "x"))
    odd.input[0] = "x"
    assert list(case.model.graph.node) == [odd]
