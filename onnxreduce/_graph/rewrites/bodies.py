"""Shrink the body of an If, Loop or Scan in place, for failures that need the node around it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, product

from onnxreduce._graph import protos
from onnxreduce._graph.case import Case, Edits
from onnxreduce._graph.editor import Editor, Place
from onnxreduce._graph.rewrites.bypass import bypassed, shortcuts, spaced
from onnxreduce._graph.rewrites.lift import iterations
from onnxreduce._graph.source import Source

# A body's place by the nodes' names, which other edits leave as they are.
_Name = tuple[str | int, ...]


def edits(source: Source) -> Edits:
    if_smaller = partial(_if_smaller, source.case)
    for body, place, lifted in _bodies(source):
        for name, earlier in chain(shortcuts(lifted), _shortcuts_among_constants(lifted)):
            yield (body, name, earlier), partial(if_smaller, bypassed, place, name, earlier)
        for name in reversed(lifted.topology.producer):
            yield (body, name, None), partial(if_smaller, _pinned, place, lifted, name)


def with_spacer(source: Source, body: _Name, name: str, earlier: str | None) -> Case | None:
    """The control for a bypass in a body, as in `bypass.with_spacer`; None for a pin."""
    if earlier is None:
        return None
    place, lifted = next((at, inner) for each, at, inner in _bodies(source) if each == body)
    return spaced(source.case, place, lifted, name, earlier)


def _bodies(
    scope: Source, outer: Place = (), within: _Name = ()
) -> Iterator[tuple[_Name, Place, Source]]:
    """Each body that can be run, with its first iteration as a model."""
    for index, node in enumerate(scope.case.model.graph.node):
        for number, body in enumerate(protos.bodies(node)):
            if (first := next(iterations(scope, node, body), None)) is not None:
                lifted, place = scope.derived(first), (*outer, (index, number))
                yield (*within, node.name, number), place, lifted
                yield from _bodies(lifted, place, (*within, node.name, number))


def _shortcuts_among_constants(lifted: Source) -> Iterator[tuple[str, str]]:
    """Bypasses behind a pinned tensor, which count as constant and which `shortcuts` skips."""
    topology, fixed = lifted.topology, lifted.fixed
    element_type, shape = lifted.case.element_type, lifted.recording.shape
    for node in reversed(topology.nodes):
        operands = (each for each in node.inputs if each in fixed and each in topology.producer)
        for earlier, name in product(operands, node.outputs):
            if element_type(earlier) == element_type(name) and shape(earlier) == shape(name):
                yield name, earlier


def _if_smaller(case: Case, edit: Callable[..., Case], *arguments: object) -> Case | None:
    edited = edit(case, *arguments)
    return edited if edited.size.nodes < case.size.nodes else None


def _pinned(case: Case, place: Place, lifted: Source, name: str) -> Case:
    """Replace the tensor's producer by the values that it first gave."""
    editor, outputs = Editor(case), lifted.topology.nodes[lifted.topology.producer[name]].outputs
    editor.pin(place, {each: lifted.value(each) for each in outputs})
    return editor.trimmed()
