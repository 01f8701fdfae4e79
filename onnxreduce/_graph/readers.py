"""How often the tensors inside bodies are read, and stand-ins for readers that were cut away."""

from collections import Counter
from collections.abc import Iterable, Set

from onnx import NodeProto, TensorProto

from onnxreduce._core.topology import BodyReaders
from onnxreduce._graph import ops, protos, provenance
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor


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


def with_extra(case: Case, names: Set[str]) -> Case | None:
    """The case with one more reader for each named tensor, or None if it has none of them."""
    editor = Editor(case)
    made = [(g, n) for g in editor.graphs for node in g.node for n in node.output if n in names]
    for graph, name in made:
        with (scope := editor.scope(graph)).inserting(len(graph.node)):
            read = scope.add("Cast", name, to=TensorProto.FLOAT)
            if graph is editor.graphs[0]:
                graph.output.add(name=read)
                continue
            # A body's outputs are fixed in number, so one is made to depend on the reader.
            choice = scope.add("IsNaN", scope.add("ReduceMax", read, keepdims=0))
            output = graph.output[-1]
            output.name = scope.add("Where", choice, output.name, output.name)
    return editor.trimmed() if made else None
