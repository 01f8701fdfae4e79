"""Skip a node or a block, so that an error still flows from its input to its output."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case, Edits
from onnxreduce._graph.source import Source
from onnxreduce._graph.surgery import Surgery


def edits(source: Source) -> Edits:
    for name, earlier in shortcuts(source):
        if name in source.topology.consumers and name not in source.whole.outputs:
            yield (name, earlier), partial(source.case.operated, partial(bypass, name, earlier))


def shortcuts(source: Source) -> Iterator[tuple[str, str]]:
    """Pairs of a tensor and an earlier one that could take its place, last tensors first."""
    topology, case, shape = source.topology, source.case, source.recording.shape
    for index in reversed(topology.main_nodes(source.whole.nodes)):
        node = topology.nodes[index]
        for name in node.outputs:
            if shape(name) is None:
                continue
            upstream = topology.in_order(topology.ancestors(index, source.whole.nodes))
            read = dict.fromkeys(each for at in upstream for each in topology.nodes[at].inputs)
            usable = [
                each
                for each in read
                if each not in source.fixed and case.element_type(each) == case.element_type(name)
            ]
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
    if not needs_spacer(source, name, earlier):
        return None
    taken = protos.all_names(source.case.model)
    return source.case.operated(
        partial(bypass_with_spacer, name, earlier, source.case.element_type(name), taken)
    )


def needs_spacer(source: Source, name: str, earlier: str) -> bool:
    skipped, kept = (np.asarray(source.recording.value(each)) for each in (name, earlier))
    return not np.array_equal(skipped, kept)


def bypass(name: str, earlier: str, surgery: Surgery) -> None:
    surgery.bypass(name, earlier)


def bypass_with_spacer(
    name: str, earlier: str, element: int, taken: set[str], surgery: Surgery
) -> None:
    steps: list[tuple[str, dict[str, Any]]] = [("Neg", {}), ("Neg", {})]
    if element not in (0, TensorProto.INT32, TensorProto.INT64, *ops.SIGNIFICANT_BITS):
        # Runtimes have no Neg for the other types.
        steps = [("Cast", {"to": TensorProto.FLOAT}), *steps, ("Cast", {"to": element})]
    (producer,) = surgery.tensor(name).inputs
    for op, attributes in steps:
        spacer = protos.unused_name("spacer", taken)
        surgery.insert(helper.make_node(op, [earlier], [spacer], spacer, **attributes), producer)
        earlier = spacer
    surgery.bypass(name, earlier)
