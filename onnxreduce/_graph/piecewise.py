"""A changed model in pieces that cannot affect each other, as each gets the original's values."""

from collections.abc import Collection

from onnx import NodeProto

from onnxreduce._core.request import Tensors
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.scope import Scope
from onnxreduce._graph.source import Source


def piecewise(changed: Case, original: Source, cuts: Collection[str]) -> tuple[Case, Tensors]:
    """The model with an output and an input at each cut, and the right values of those outputs."""
    editor, right = Editor(Case(changed.model, changed.feeds)), {}

    def cut(scope: Scope, name: str, own: str) -> str:
        if (value := original.recording.value(name) if name in cuts else None) is None:
            return own
        right[output := scope.add("Identity", own)] = value
        editor.model.graph.output.append(protos.declare(output, value, [None] * value.ndim))
        return editor.add_input(f"{name}_original", value)

    def rule(scope: Scope, node: NodeProto) -> list[str] | None:
        if not any(name in cuts for name in node.output):
            return None
        return [cut(scope, *pair) for pair in zip(node.output, scope.again(), strict=True)]

    editor.rewrite(rule, nested=False)
    return editor.case(), right


def changed_results(changed: Case, original: Case) -> set[str]:
    """The tensors that both have, and that come from another node than they did."""

    def makers(case: Case) -> dict[str, tuple[object, ...]]:
        nodes = case.model.graph.node
        return {
            n: (e.op_type, e.domain, e.input, e.attribute) for e in nodes for n in e.output if n
        }

    before = makers(original)
    return {name for name, maker in makers(changed).items() if before.get(name, maker) != maker}


def quantised_activations(case: Case) -> set[str]:
    """The tensors that the model rounds to levels."""
    nodes = (node for node in case.model.graph.node if node.op_type in ops.QUANTISING)
    return {node.input[0] for node in nodes} - ops.fixed_tensors(case.model.graph)
