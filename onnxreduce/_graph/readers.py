"""How often the tensors inside bodies are read, and stand-ins for readers that were cut away."""

from collections import Counter
from collections.abc import Iterable, Set
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from onnxreduce._core.topology import BodyReaders
from onnxreduce._graph import ops, protos, provenance


def in_bodies(nodes: Iterable[NodeProto]) -> BodyReaders:
    """The readers of each tensor that a body computes. Being the body's output counts as one."""
    counts: BodyReaders = Counter()
    for owner in protos.walk(nodes):
        for number, body in enumerate(protos.bodies(owner)):
            computed = {name for node in body.node for name in node.output}
            readers = (node for node in body.node if node.op_type not in ops.SHAPE_READERS)
            read = [name for node in readers for name in protos.reads(node)]
            read += (output.name for output in body.output)
            origin = (*provenance.origin_of(owner), number)
            counts.update((origin, name) for name in read if name in computed)
    return counts


def with_extra(model: ModelProto, names: Set[str]) -> ModelProto | None:
    """A copy in which each named tensor has one more reader, or None if it has none of them."""
    model = protos.copy(model)
    taken = protos.all_names(model)
    graphs = protos.all_graphs(model)
    found = [
        (graph, name)
        for graph in graphs
        for node in graph.node
        for name in node.output
        if name in names
    ]
    for graph, name in found:
        read = _append(graph, taken, "Cast", [name], to=TensorProto.FLOAT)
        if graph is graphs[0]:
            graph.output.append(ValueInfoProto(name=read))
            continue
        # A body's outputs are fixed in number, so one is made to depend on the reader, unchanged.
        largest = _append(graph, taken, "ReduceMax", [read], keepdims=0)
        choice, output = _append(graph, taken, "IsNaN", [largest]), graph.output[-1]
        output.name = _append(graph, taken, "Where", [choice, output.name, output.name])
    return model if found else None


def _append(
    graph: GraphProto, taken: set[str], operator: str, inputs: list[str], **attributes: Any
) -> str:
    name = protos.unused_name("reader", taken)
    graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
    return name
