"""Where each node stood in the user's model.

The mark is in the node's `doc_string`, which loading has emptied. Whatever copies, moves or renames
a node takes the mark along, so a rewrite need not know of it. No file and no check ever sees one.
"""

from collections.abc import Iterable

from onnx import ModelProto, NodeProto

from onnxreduce._core.topology import ELSEWHERE, Origin
from onnxreduce._graph import protos


def mark_all(model: ModelProto) -> None:
    _mark_nodes(model.graph.node, ())
    for number, function in enumerate(model.functions):
        _mark_nodes(function.node, (ELSEWHERE, number))


def mark(node: NodeProto, origin: Origin) -> None:
    node.doc_string = " ".join(map(str, origin))


def origin_of(node: NodeProto) -> Origin:
    return tuple(map(int, node.doc_string.split()))


def position_of(node: NodeProto) -> int | None:
    """Its index in the user's main graph, if it stood there."""
    origin = origin_of(node)
    return origin[0] if len(origin) == 1 else None


def unmarked(model: ModelProto) -> ModelProto:
    """A copy with no marks, to write to a file or to hand to a check."""
    model = protos.copy(model)
    for node in protos.all_nodes(model):
        node.ClearField("doc_string")
    return model


def _mark_nodes(nodes: Iterable[NodeProto], outer: Origin) -> None:
    for index, node in enumerate(nodes):
        mark(node, (*outer, index))
        for number, body in enumerate(protos.bodies(node)):
            _mark_nodes(body.node, (*outer, index, number))
