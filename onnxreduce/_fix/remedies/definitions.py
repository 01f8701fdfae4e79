"""An operator in simpler ones: ONNX's function body for it, or a form of our own.

A body defines a function in exact arithmetic, and may overflow or cancel in floating point.
"""

from collections.abc import Collection
from dataclasses import replace

import onnx
import onnx.inliner
from onnx import NodeProto, ValueInfoProto, helper

from onnxreduce._fix.remedies import stable_forms
from onnxreduce._fix.remedies.remedy import Applied, Draft, Remedy
from onnxreduce._fix.remedies.writer import Writer
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.scope import Inapplicable, Scope

# The tests hold each of these against its operator, on extreme values too.
SOUND_BODIES = ops.named(
    "Attention CastLike CenterCropPad Clip Elu Gelu GreaterOrEqual HardSigmoid HardSwish LeakyRelu "
    "LessOrEqual LogSoftmax NegativeLogLikelihoodLoss PRelu ReduceL1 ReduceLogSum ReduceSumSquare "
    "Relu RMSNormalization RotaryEmbedding Selu Shrink Softmax SoftmaxCrossEntropyLoss Softsign "
    "Swish ThresholdedRelu"
)
OPERATORS = sorted({*SOUND_BODIES, *stable_forms.FORMS})


def _apply(draft: Draft, places: Collection[str]) -> Applied:
    """A kernel keeps its squares in FP32, so the nodes that stand for it have to as well."""
    before = {node.name: node.op_type for node in draft.case.model.graph.node}
    draft, done = draft.rewritten_at(OPERATORS, _defined, places)
    wide = {name for name in done if before.get(name) in stable_forms.WITH_SQUARES}
    names = (node.name for node in draft.case.model.graph.node if node.name not in before)
    added = (name for name in names if name.rpartition("/")[0] in wide)
    return replace(draft, in_fp32=draft.in_fp32.union(added)), done


def _defined(scope: Scope, node: NodeProto) -> list[str] | None:
    if node.domain:
        return None
    if node.op_type in stable_forms.FORMS:
        return stable_forms.in_a_stable_form(scope, node)
    body = _body(scope, node)
    if body is None:
        return None
    w, graph = Writer(scope, node), body.model.graph
    results = iter(w.inline(graph, map(w.tensor, protos.names(graph.input))))
    return [name and next(results).name for name in node.output]


def _body(scope: Scope, node: NodeProto) -> Case | None:
    """As a model of its own, with the node's names for its inputs and outputs."""
    operands = protos.reads(node)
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


DEFINITION = Remedy("definition", "Replace {} with simpler operators that define it.", _apply)
