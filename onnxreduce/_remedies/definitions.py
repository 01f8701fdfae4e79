"""An operator as ONNX itself defines it: its function body, in simpler operators."""

import onnx
import onnx.inliner
from onnx import NodeProto, ValueInfoProto, helper

from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._remedies.patch import Patch, patched
from onnxreduce._remedies.remedy import Remedy, at_nodes


def remedies(case: Case) -> list[Remedy]:
    return [at_nodes("definition", "Replace {} with ONNX's definition of it.", _defined)]


def _defined(patch: Patch, node: NodeProto) -> list[str] | None:
    body = _body(patch, node)
    if body is None:
        return None
    graph = body.model.graph
    names = {
        each.name: patch.constant(onnx.numpy_helper.to_array(each)) for each in graph.initializer
    }
    for inner in graph.node:
        inner.name = patch.new_name(inner.op_type)
        protos.redirect([inner], names)
        names |= {name: patch.new_name(f"{inner.op_type}_output") for name in inner.output if name}
        inner.output[:] = [name and names[name] for name in inner.output]
        patch.append(inner)
    return [name and names[name] for name in node.output]


def _body(patch: Patch, node: NodeProto) -> Case | None:
    """As a model of its own, with the node's names for its inputs and outputs."""
    operands = protos.reads(node)
    if node.domain or not all(map(patch.element, operands)):
        return None
    inputs = [helper.make_value_info(name, patch.types[name]) for name in operands]
    outputs = [ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([node], "definition", inputs, outputs)
    model = helper.make_model(graph, opset_imports=patch.model.opset_import)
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
    case = patched(Case(model, {}), patch.folder, _with_plain_casts, names)[0]
    case = patched(case, patch.folder, _with_constants, names)[0]
    # LayerNormalization's, for one, does not broadcast a scale as the operator does.
    return case if case.infers else None


def _with_plain_casts(patch: Patch, node: NodeProto) -> str | None:
    if node.op_type != "CastLike" or not patch.element(node.input[1]):
        return None
    return patch.add("Cast", node.input[0], to=patch.element(node.input[1]))


def _with_constants(patch: Patch, node: NodeProto) -> list[str] | None:
    values = [patch.value(name) for name in node.input]
    if all(each is None for each in values):
        return None
    pairs = zip(node.input, values, strict=True)
    return patch.again(*(name if value is None else value for name, value in pairs))
