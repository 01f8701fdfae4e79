"""Shrink the body of an If, Loop or Scan in place, for failures that need the node around it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, product

from onnxreduce._graph import protos
from onnxreduce._graph.case import Case, Edits
from onnxreduce._graph.rewrites.bypass import bypass, bypass_with_spacer, needs_spacer, shortcuts
from onnxreduce._graph.rewrites.lift import iterations
from onnxreduce._graph.source import Source
from onnxreduce._graph.surgery import Surgery

# Which node and which of its bodies, from the main graph inwards.
_Place = tuple[tuple[int, int], ...]
# The same by the nodes' names, which other edits leave as they are.
_Name = tuple[str | int, ...]


def edits(source: Source) -> Edits:
    for body, place, lifted in _bodies(source):
        for name, earlier in chain(shortcuts(lifted), _shortcuts_among_constants(lifted)):
            change = partial(bypass, name, earlier)
            yield (body, name, earlier), partial(_shrink, source.case, place, change)
        for name in reversed(lifted.topology.producer):
            pin = partial(_pin, lifted, name)
            yield (body, name, None), partial(_shrink, source.case, place, pin)


def with_spacer(source: Source, body: _Name, name: str, earlier: str | None) -> Case | None:
    """The control for a bypass in a body, as in `bypass.with_spacer`; None for a pin."""
    if earlier is None:
        return None
    place, lifted = next((at, inner) for each, at, inner in _bodies(source) if each == body)
    if not needs_spacer(lifted, name, earlier):
        return None
    taken = protos.all_names(source.case.model)
    return _edit(
        source.case,
        place,
        partial(bypass_with_spacer, name, earlier, lifted.case.element_type(name), taken),
    )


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
    """Bypasses behind a pinned tensor, which count as constant and which `shortcuts` skips."""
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


def _shrink(case: Case, place: _Place, change: Callable[[Surgery], None]) -> Case | None:
    edited = _edit(case, place, change)
    return edited if edited.size.nodes < case.size.nodes else None


def _edit(case: Case, place: _Place, change: Callable[[Surgery], None]) -> Case:
    model = protos.copy(case.model)
    graphs = [model.graph]
    for index, number in place:
        graphs.append(list(protos.bodies(graphs[-1].node[index]))[number])
    change(surgery := Surgery(graphs[-1]))
    surgery.close()
    for outer in reversed(graphs[1:-1]):
        Surgery(outer).close()
    return case.edited(model)


def _pin(lifted: Source, name: str, surgery: Surgery) -> None:
    """Replace the tensor's producer by the values that it first gave."""
    for output in lifted.topology.nodes[lifted.topology.producer[name]].outputs:
        surgery.fold(output, lifted.value(output))
