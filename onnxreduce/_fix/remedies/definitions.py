"""An operator as ONNX itself defines it: its function body, in simpler operators."""

import onnx
import onnx.inliner
from onnx import NodeProto, ValueInfoProto, helper

from onnxreduce._fix.remedies.remedy import Draft, at_nodes
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.scope import Inapplicable, Scope


def _defined(scope: Scope, node: NodeProto) -> list[str] | None:
    body = _body(scope, node)
    if body is None:
        return None
    graph = body.model.graph
    names = {e.name: scope.constant(onnx.numpy_helper.to_array(e)) for e in graph.initializer}
    for inner in graph.node:
        inner.name = scope.new_name(inner.op_type)
        protos.redirect([inner], names)
        names |= {name: scope.new_name(f"{inner.op_type}_output") for name in inner.output if name}
        inner.output[:] = [name and names[name] for name in inner.output]
        scope.append(inner)
    return [name and names[name] for name in node.output]


def _body(scope: Scope, node: NodeProto) -> Case | None:
    """As a model of its own, with the node's names for its inputs and outputs."""
    operands = protos.reads(node)
    if node.domain:
        return None
    if not all(map(scope.element, operands)):
        raise Inapplicable("the type of an operand is unknown")
    inputs = [helper.make_value_info(name, scope.types[name]) for name in operands]
    outputs = [ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([node], "definition", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", scope.opset)])
    try:
        model = onnx.inliner.inline_selected_functions(model, [("", node.op_type)], False, True)
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None
    if any(each.op_type == node.op_type for each in model.graph.node):
        return None
    for number, inner in enumerate(model.graph.node):
        inner.name = str(number)
    names = [inner.name for inner in model.graph.node]
    # Bodies are written for any type and rank, in ways that parsers refuse.
    draft, _ = Draft(Case(model, {}), scope.folder).rewritten(_with_plain_casts, names)
    case = draft.rewritten(_with_constants, names)[0].case
    # LayerNormalization's, for one, does not broadcast a scale as the operator does.
    if not case.infers:
        raise Inapplicable("ONNX's definition does not fit these shapes")
    return case


def _with_plain_casts(scope: Scope, node: NodeProto) -> str | None:
    if node.op_type != "CastLike" or not scope.element(node.input[1]):
        return None
    return scope.add("Cast", node.input[0], to=scope.element(node.input[1]))


def _with_constants(scope: Scope, node: NodeProto) -> list[str] | None:
    values = [scope.value(name) for name in node.input]
    if all(each is None for each in values):
        return None
    pairs = zip(node.input, values, strict=True)
    return scope.again(*(name if value is None else value for name, value in pairs))


DEFINITION = at_nodes("definition", "Replace {} with ONNX's definition of it.", _defined)
