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

QUESTION = Question("core", "Which operators does the failure need?")
_MOST_NODES = 16
_CORE = "The failure seems to need {}: no substitute was found that also fails."
_INTERCHANGEABLE = "The repro still fails with another operator in place of {}."
_PLAIN = "Values pass through {} unchanged."


def run(lab: Lab) -> Answer | None:
    source = lab.source
    every = list(source.case.model.graph.node)
    nodes = [node for node in every if not _is_shape_arithmetic(source, node)] or every
    is_its_message_enough = lab.failure.kind == "error"
    if is_its_message_enough or not lab.is_minimal or len(nodes) > _MOST_NODES:
        return None

    def role(node: NodeProto) -> str:
        if len(nodes) == 1:
            return _CORE
        # A node that changes no value is no more than a Reshape, least of all to a buffer.
        is_plain = node.op_type == "Reshape" or lab.failure.kind == "unwritten"
        if is_plain and _passed_on(source, node):
            return _PLAIN
        other = _with_another_operator(source, node)
        return _INTERCHANGEABLE if other and lab.ask(other).fails else _CORE

    operators: dict[str, set[str]] = {_CORE: set(), _INTERCHANGEABLE: set(), _PLAIN: set()}
    for node, own in zip(nodes, lab.session.scheduler.each(role, nodes), strict=True):
        operators[own].add(node.op_type)
    sentences = [text.format(listed(sorted(each))) for text, each in operators.items() if each]
    sentences = sentences if operators[_CORE] else ["None in particular.", *sentences]
    return QUESTION.answer("confirmed", " ".join(sentences), operators=sorted(operators[_CORE]))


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
        is_constant = node.output[0] in source.fixed
        alike = (
            name
            for name in node.input
            if is_constant or name not in source.fixed
            if source.case.element_type(name) == element
            if source.recording.shape(name) == result.shape
        )
        operator = "Not" if result.dtype == bool else "Abs" if node.op_type == "Neg" else "Neg"
        return scope.add(operator, next(alike, None) or editor.add_input("operand", result))

    return editor.trimmed() if editor.rewrite(stand_in, [node.name], nested=False) else None
