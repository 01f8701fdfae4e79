"""A model that takes other values for some of its inner tensors."""

from collections.abc import Mapping

import numpy as np
from onnx import NodeProto

from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.scope import Scope


def injected(
    case: Case, values: Mapping[str, np.ndarray], errors: Mapping[str, np.ndarray]
) -> Case:
    """The model with `values` in place of some tensors, and `errors` added to others."""
    editor, given = Editor(case), {**errors, **values}

    def stand_in(scope: Scope, name: str, own: str) -> str:
        if name not in given:
            return own
        fed = editor.add_input(f"{name}_given", given[name])
        return fed if name in values else scope.add("Add", own, fed)

    def inject(scope: Scope, node: NodeProto) -> list[str] | None:
        if given.keys().isdisjoint(node.output):
            return None
        return [stand_in(scope, *pair) for pair in zip(node.output, scope.again(), strict=True)]

    editor.rewrite(inject, nested=False)
    # A wrong value may have a wrong shape.
    for output in editor.model.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    return editor.trimmed()
