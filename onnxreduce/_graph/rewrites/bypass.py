"""Skip a node or a block, so that an error still flows from its input to its output."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from onnx import TensorProto

from onnxreduce._graph import ops
from onnxreduce._graph.case import Case, Edits
from onnxreduce._graph.editor import Editor, Place
from onnxreduce._graph.source import Source


def edits(source: Source) -> Edits:
    for name, earlier in shortcuts(source):
        if name in source.topology.consumers and name not in source.whole.outputs:
            yield (name, earlier), partial(bypassed, source.case, (), name, earlier)


def shortcuts(source: Source) -> Iterator[tuple[str, str]]:
    """Pairs of a tensor and an earlier one that could take its place, last tensors first."""
    topology, case, shape = source.topology, source.case, source.recording.shape
    for index in reversed(topology.main_nodes(source.whole.nodes)):
        node = topology.nodes[index]
        for name in node.outputs:
            if shape(name) is None:
                continue
            upstream = topology.in_order(topology.ancestors([index], source.whole.nodes))
            read = dict.fromkeys(each for at in upstream for each in topology.nodes[at].inputs)
            element = case.element_type(name)
            usable = [e for e in read if e not in source.fixed and case.element_type(e) == element]
            alike = [each for each in usable if shape(each) == shape(name)]
            # The farthest, then ever nearer by halves; then the node's own operands, whatever
            # their shapes, since broadcasting often takes up the difference.
            distances = (len(alike) >> step for step in range(len(alike).bit_length()))
            operands = (each for each in node.inputs if each in usable)
            for earlier in dict.fromkeys((*(alike[-d] for d in distances), *operands)):
                yield name, earlier


def with_spacer(source: Source, name: str, earlier: str) -> Case | None:
    """The same bypass through two Negs, or None if what it skips does nothing anyway.

    Nodes that a bypass brings together may set off a fusion that the model never meets. The Negs
    pass the same values on and keep the nodes apart.
    """
    return spaced(source.case, (), source, name, earlier)


def bypassed(case: Case, place: Place, name: str, earlier: str) -> Case:
    editor = Editor(case)
    editor.bypass(place, name, earlier)
    return editor.trimmed()


def spaced(case: Case, place: Place, values: Source, name: str, earlier: str) -> Case | None:
    """`with_spacer` for the graph at a place, whose tensors `values` has recorded."""
    skipped, kept = (np.asarray(values.recording.value(each)) for each in (name, earlier))
    if np.array_equal(skipped, kept):
        return None
    editor, element = Editor(case), values.case.element_type(name)
    has_neg = not element or element in ops.NEGATABLE_TYPES
    with (scope := editor.scope(editor.graph_at(place))).inserting(values.topology.producer[name]):
        signed = earlier if has_neg else scope.add("Cast", earlier, to=TensorProto.FLOAT)
        spacer = scope.add("Neg", scope.add("Neg", signed))
        spacer = spacer if has_neg else scope.add("Cast", spacer, to=element)
    editor.bypass(place, name, spacer)
    return editor.trimmed()
