"""A changed model in which no change can affect another, as each hands on the original's values."""

from onnx import NodeProto, ValueInfoProto

from onnxreduce._core.request import Tensors
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.scope import Scope
from onnxreduce._graph.source import Source


def piecewise(changed: Case, original: Source) -> tuple[Case, Tensors]:
    """The model with an output for each changed node's result, and the right values of those."""
    makers = {name: node for node in original.case.model.graph.node for name in node.output}
    editor, right = Editor(changed), {}

    def exposed(scope: Scope, name: str, own: str) -> str:
        if (value := original.recording.value(name) if name in makers else None) is None:
            return own
        right[output := scope.add("Identity", own)] = value
        editor.model.graph.output.append(ValueInfoProto(name=output))
        return editor.add_input(f"{name}_original", value)

    def rule(scope: Scope, node: NodeProto) -> list[str] | None:
        if all(_is_same(node, makers.get(name, node)) for name in filter(None, node.output)):
            return None
        return [n and exposed(scope, n, e) for n, e in zip(node.output, scope.again(), strict=True)]

    editor.rewrite(rule, nested=False)
    return editor.case(), right


def _is_same(node: NodeProto, other: NodeProto) -> bool:
    fields = ("op_type", "domain", "input", "attribute")
    return all(getattr(node, each) == getattr(other, each) for each in fields)
