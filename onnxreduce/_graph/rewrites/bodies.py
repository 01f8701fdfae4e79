"""Shrink the body of an If, Loop or Scan in place, for failures that need the node around it."""

from collections.abc import Callable
from functools import partial

from onnx import GraphProto, numpy_helper

from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.rewrites.bypass import shortcuts
from onnxreduce._graph.rewrites.edit import Edits
from onnxreduce._graph.rewrites.lift import iterations
from onnxreduce._graph.source import Source

# Which node and which of its bodies, from the main graph inwards.
_Place = tuple[tuple[int, int], ...]


def edits(source: Source) -> Edits:
    return _edits_within(source.case, source, ())


def _edits_within(case: Case, scope: Source, outer: _Place) -> Edits:
    for index, node in enumerate(scope.case.model.graph.node):
        for number, body in enumerate(protos.bodies(node)):
            first = next(iterations(scope, node, body), None)
            if first is None:
                continue
            lifted, place = scope.derived(first), (*outer, (index, number))
            for name, earlier in shortcuts(lifted):
                bypass = partial(_bypass, name, earlier)
                yield (node.name, number, name, earlier), partial(_edit, case, place, bypass)
            for name in reversed(lifted.topology.producer):
                pin = partial(_pin, lifted, name)
                yield (node.name, number, name), partial(_edit, case, place, pin)
            yield from _edits_within(case, lifted, place)


def _edit(case: Case, place: _Place, change: Callable[[GraphProto], None]) -> Case | None:
    model = protos.copy(case.model)
    graphs = [model.graph]
    for index, number in place:
        graphs.append(list(protos.bodies(graphs[-1].node[index]))[number])
    change(graphs[-1])
    for body in reversed(graphs[1:]):
        protos.prune(body)
    edited = case.edited(model)
    return edited if protos.count_nodes(edited.model) < protos.count_nodes(case.model) else None


def _bypass(name: str, earlier: str, body: GraphProto) -> None:
    protos.redirect(body.node, {name: earlier})
    # A body's output must be its own tensor.
    if earlier in protos.defined_names(body):
        for output in body.output:
            if output.name == name:
                output.name = earlier


def _pin(lifted: Source, name: str, body: GraphProto) -> None:
    """Replace the tensor's producer by the values that it first gave."""
    index = lifted.topology.producer[name]
    for output in lifted.topology.nodes[index].outputs:
        body.initializer.append(numpy_helper.from_array(lifted.value(output), output))
    del body.node[index]
