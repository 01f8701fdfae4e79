"""Shrink the body of an If, Loop or Scan in place, for failures that need the node around it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, product

from onnx import GraphProto, numpy_helper

from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.rewrites.bypass import add_spacer, needs_spacer, shortcuts
from onnxreduce._graph.rewrites.edit import Edits
from onnxreduce._graph.rewrites.lift import iterations
from onnxreduce._graph.source import Source

# Which node and which of its bodies, from the main graph inwards.
_Place = tuple[tuple[int, int], ...]
# The same by the nodes' names, which other edits leave as they are.
_Name = tuple[str | int, ...]


def edits(source: Source) -> Edits:
    for body, place, lifted in _bodies(source):
        for name, earlier in chain(shortcuts(lifted), _shortcuts_among_constants(lifted)):
            bypass = partial(_bypass, name, earlier)
            yield (body, name, earlier), partial(_shrink, source.case, place, bypass)
        for name in reversed(lifted.topology.producer):
            pin = partial(_pin, lifted, name)
            yield (body, name, None), partial(_shrink, source.case, place, pin)


def with_spacer(source: Source, body: _Name, name: str, earlier: str | None) -> Case | None:
    """As `bypass.with_spacer`, for the edit with this label. None if that is no bypass."""
    if earlier is None:
        return None
    place, lifted = next((at, inner) for each, at, inner in _bodies(source) if each == body)
    if not needs_spacer(lifted, name, earlier):
        return None
    taken = protos.all_names(source.case.model)

    def bypass(graph: GraphProto) -> None:
        _bypass(name, add_spacer(graph, name, earlier, taken), graph)

    return _edit(source.case, place, bypass)


def _bodies(
    scope: Source, outer: _Place = (), within: _Name = ()
) -> Iterator[tuple[_Name, _Place, Source]]:
    """Each body that can be run, with its first iteration as a model."""
    for index, node in enumerate(scope.case.model.graph.node):
        for number, body in enumerate(protos.bodies(node)):
            if (first := next(iterations(scope, node, body), None)) is not None:
                lifted, place = scope.derived(first), (*outer, (index, number))
                yield (*within, node.name, number), place, lifted
                yield from _bodies(lifted, place, (*within, node.name, number))


def _shortcuts_among_constants(lifted: Source) -> Iterator[tuple[str, str]]:
    """Once a tensor is pinned, what follows it counts as constant, and `shortcuts` skips that."""
    topology, element_type, shape = (
        lifted.topology,
        lifted.case.element_type,
        lifted.recording.shape,
    )
    for node in reversed(topology.nodes):
        operands = (
            each for each in node.inputs if each in lifted.fixed and each in topology.producer
        )
        for earlier, name in product(operands, node.outputs):
            if element_type(earlier) == element_type(name) and shape(earlier) == shape(name):
                yield name, earlier


def _shrink(case: Case, place: _Place, change: Callable[[GraphProto], None]) -> Case | None:
    edited = _edit(case, place, change)
    return edited if protos.count_nodes(edited.model) < protos.count_nodes(case.model) else None


def _edit(case: Case, place: _Place, change: Callable[[GraphProto], None]) -> Case:
    model = protos.copy(case.model)
    graphs = [model.graph]
    for index, number in place:
        graphs.append(list(protos.bodies(graphs[-1].node[index]))[number])
    change(graphs[-1])
    for body in reversed(graphs[1:]):
        protos.prune(body)
    return case.edited(model)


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
