"""Operands that follow from weights alone, as weights. Parsers take axes and pads only so."""

from collections.abc import Collection
from dataclasses import replace

from onnx import NodeProto

from onnxreduce._fix.remedies.remedy import Applied, Draft, Remedy, at_nodes
from onnxreduce._graph import protos
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.scope import Operand, Scope


def _folded(scope: Scope, node: NodeProto) -> list[str] | None:
    operands: list[Operand] = []
    for name in node.input:
        maker = scope.producer(name)
        value = scope.value(name) if maker and maker.op_type != "Constant" else None
        operands.append(name if value is None else value)
    return None if all(isinstance(each, str) for each in operands) else scope.again(*operands)


def _frozen(draft: Draft, inputs: Collection[str]) -> Applied:
    editor, fed = Editor(draft.case), [name for name in inputs if name in draft.case.feeds]
    graph = editor.model.graph
    with (scope := editor.scope(graph)).inserting(0):
        names = {name: scope.constant(editor.feeds[name], f"{name}_frozen") for name in fed}
    protos.redirect(graph.node, names)
    return replace(draft, case=editor.case()), fed


FOLD = at_nodes("fold-constants", "Fold the constant operands of {}.", _folded)
FREEZE = Remedy(
    "freeze", "Freeze the input {} at its given value. It is still there, and ignored.", _frozen
)
"""Only when asked. Its places are inputs."""
