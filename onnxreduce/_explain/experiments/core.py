"""Which of a repro's operators the failure needs, and for which any other would do."""

import numpy as np
from onnx import NodeProto

from onnxreduce._core.words import listed
from onnxreduce._explain.lab import Answer, Lab, Question
from onnxreduce._graph import ops
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.scope import Scope
from onnxreduce._graph.source import Source

QUESTION = Question("core", "Which operators does it need?")
_MOST_NODES = 16


def run(lab: Lab) -> Answer | None:
    source = lab.source
    every = list(source.case.model.graph.node)
    nodes = [node for node in every if not _is_shape_arithmetic(source, node)] or every
    is_its_message_enough = lab.failure.kind == "error"
    if is_its_message_enough or not lab.is_minimal or len(nodes) > _MOST_NODES:
        return None

    def is_needed(node: NodeProto) -> bool:
        # A node that changes no value is no more than a Reshape, least of all to a buffer.
        is_plain = node.op_type == "Reshape" or lab.failure.kind == "unwritten"
        if is_plain and _passed_on(source, node):
            return len(nodes) == 1
        other = _with_another_operator(source, node) if len(nodes) > 1 else None
        return other is None or not lab.ask(other).fails

    answers = list(zip(nodes, lab.session.scheduler.each(is_needed, nodes), strict=True))
    core = sorted({node.op_type for node, needed in answers if needed})
    others = sorted({node.op_type for node, _ in answers}.difference(core))
    sentences = [f"It needs {listed(core)}." if core else "It needs no operator in particular."]
    sentences += [f"It fails with other operators in place of {listed(others)} too."] * bool(others)
    return QUESTION.answer("confirmed", " ".join(sentences), operators=core)


def _is_shape_arithmetic(source: Source, node: NodeProto) -> bool:
    is_integer = source.case.element_type(node.output[0]) not in ops.SIGNIFICANT_BITS
    return is_integer and node.output[0] in source.fixed and node.op_type not in ops.QDQ


def _passed_on(source: Source, node: NodeProto) -> str | None:
    """The operand whose values the node gives as they are, in the same order."""
    result = source.recording.value(node.output[0])
    for name in filter(None, node.input):
        value = source.recording.value(name)
        if value is None or result is None or value.dtype != result.dtype:
            continue
        if np.array_equal(value.ravel(), result.ravel()):
            return name
    return None


def _with_another_operator(source: Source, node: NodeProto) -> Case | None:
    """A Reshape for a node that passes values on, and a Neg or its like for one that computes."""
    result = source.recording.value(node.output[0])
    if result is None or len(node.output) > 1:
        return None
    editor, element = Editor(source.case), source.case.element_type(node.output[0])

    def stand_in(scope: Scope, node: NodeProto) -> str | None:
        if operand := _passed_on(source, node):
            return scope.add("Reshape", operand, np.array(result.shape, np.int64))
        if result.dtype != bool and element not in ops.NEGATABLE_TYPES:
            return None
        alike = (
            name
            for name in node.input
            if name not in source.fixed or node.output[0] in source.fixed
            if (source.case.element_type(name), source.recording.shape(name))
            == (element, result.shape)
        )
        operator = "Not" if result.dtype == bool else "Abs" if node.op_type == "Neg" else "Neg"
        return scope.add(operator, next(alike, None) or editor.add_input("operand", result))

    return editor.trimmed() if editor.rewrite(stand_in, [node.name], nested=False) else None
