"""Which tensor of the float model each tensor of the converted one stands for."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import NodeProto, helper

from onnxreduce._core.candidate import Candidate
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.source import Source

# A quantiser leaves these to the next Quantize, and gives their output's name to their input.
_FOLDED = ("Relu", "Clip")


@dataclass(frozen=True)
class Place:
    """Nodes of the converted model that lead from matched tensors to one more."""

    nodes: frozenset[int]
    output: str
    only_converts: bool
    """It is a Q/DQ pair or a Cast, for which the float model has no node."""


class Twins:
    """Matches tensors by name, and from there through Casts and Q/DQ nodes."""

    def __init__(self, converted: Source, original: Source) -> None:
        self.converted, self.original = converted, original
        names = (*converted.case.feeds, *converted.topology.producer)
        self.tensors = [n for n in names if n not in converted.fixed and _is_float(converted, n)]
        """The converted model's floating-point activations."""
        self._steps = self._converting_steps()
        twins = {name: name for name in self.tensors if self._has_namesake(name)}
        forward = [(before, after) for after, before in self._steps.items()]
        for known, new in (*forward, *(each[::-1] for each in reversed(forward)), *forward):
            if known in twins:
                twins.setdefault(new, twins[known])
        pairs = ((name, twins[name]) for name in self.tensors if name in twins)
        self.of = {name: twin for name, twin in pairs if not self._lacks_its_activation(name, twin)}

    def places(self) -> Iterator[Place]:
        topology, matched = self.converted.topology, self.of.keys() | self._indices
        for name in filter(topology.producer.__contains__, self.of):
            start = name
            while start in self._steps:
                start = self._steps[start]
            readers = (topology.nodes[each] for each in topology.consumers.get(name, ()))
            is_read = any(each.outputs[0] not in self._steps for each in readers)
            is_used = is_read or name in self.converted.whole.outputs
            only_converts = start != name and self.of.get(start) == self.of[name]
            if is_used or start == name:
                ends = {start} if only_converts else matched
                yield Place(_back_to(self.converted, name, ends), name, only_converts)

    def cut(self, place: Place) -> Case | None:
        """The place by itself, on the float model's values; None if those overflow its types."""
        case = self.converted.carve(Candidate(self.converted, place.nodes, (place.output,)))
        feeds = dict(case.feeds)
        for name in feeds.keys() & self.of.keys():
            with np.errstate(over="ignore"):
                feeds[name] = self.value(name).astype(feeds[name].dtype)
            if (np.isfinite(feeds[name]) != np.isfinite(self.value(name))).any():
                return None
        return Case(case.model, feeds, case.profile)

    def value(self, name: str) -> np.ndarray:
        """What the float model has for this tensor of the converted one."""
        return self.original.value(self.of[name])

    def twin_of(self, place: Place, cut: Case) -> Case:
        """The float model's nodes for a cut, with the cut's names for inputs and output."""
        original, last = self.original, self.of[place.output]
        given = {self.of.get(name, name): name for name in cut.feeds}
        nodes = frozenset() if last in given else _back_to(original, last, given.keys())
        carved = original.carve(Candidate(original, nodes, (last,)))
        model = protos.copy(carved.model)
        graph, taken = model.graph, protos.all_names(model) | protos.all_names(cut.model)
        if not nodes or place.output != last:
            own = last if last not in cut.feeds or nodes else given[last]
            name = protos.unused_name("unconverted", taken)
            graph.node.append(helper.make_node("Identity", [own], [place.output], name))
        protos.redirect(graph.node, given)
        feeds = {n: self.value(n) if n in self.of else value for n, value in cut.feeds.items()}
        feeds |= {name: value for name, value in carved.feeds.items() if name not in given}
        protos.assign(graph.input, (protos.declare(name, value) for name, value in feeds.items()))
        protos.assign(graph.output, [protos.declare(place.output, self.value(place.output))])
        return Case(model, feeds)

    def is_a_choice(self, name: str) -> bool:
        """Whether it holds indices or truth values, and both models have it."""
        return name in self._indices

    def chooses_otherwise(self, node: NodeProto) -> bool:
        """Whether the indices or truth values that it gives are not the float model's."""
        recordings = self.converted.recording, self.original.recording
        names = filter(self.is_a_choice, node.output)
        return any(not np.array_equal(*(e.unrounded(n) for e in recordings)) for n in names)

    def readers(self, place: Place) -> Set[str] | None:
        """The float model's nodes that would read its result, by name; None for all readers."""
        topology = self.converted.topology
        names = {topology.nodes[each].name for each in topology.consumers.get(place.output, ())}
        is_known = names <= self._node_names and place.output not in self.converted.whole.outputs
        return names if place.only_converts and is_known else None

    @cached_property
    def _node_names(self) -> set[str]:
        return {node.name for node in self.original.topology.nodes}

    def _converting_steps(self) -> dict[str, str]:
        """By its result, the input of each node that only gives an activation another type."""
        floats = set(self.tensors)
        return {
            node.output[0]: node.input[0]
            for node in self.converted.case.model.graph.node
            if node.output and node.output[0] not in self.converted.fixed
            if node.op_type.endswith(("QuantizeLinear", "DequantizeLinear"))
            or (node.op_type == "Cast" and {node.input[0], node.output[0]} <= floats)
        }

    def _has_namesake(self, name: str) -> bool:
        original = self.original
        return (
            (name in original.topology.producer or name in original.case.feeds)
            and _is_float(original, name)
            and original.recording.shape(name) == self.converted.recording.shape(name)
        )

    def _lacks_its_activation(self, name: str, twin: str) -> bool:
        own, theirs = _operator(self.converted, name), _operator(self.original, twin)
        return theirs in _FOLDED and own != theirs and name not in self._steps

    @cached_property
    def _indices(self) -> set[str]:
        """Tensors of both models that hold no floats: indices and masks."""
        shared = self.original.topology.producer.keys() & self.converted.topology.producer.keys()
        return shared.difference(self.tensors, self._steps)


def _operator(source: Source, name: str) -> str:
    index = source.topology.producer.get(name)
    return "" if index is None else str(source.case.model.graph.node[index].op_type)


def _is_float(source: Source, name: str) -> bool:
    if element := source.case.element_type(name):
        return element in ops.SIGNIFICANT_BITS and source.recording.shape(name) is not None
    value = source.recording.value(name)
    return value is not None and "float" in value.dtype.name


def _back_to(source: Source, name: str, ends: Set[str]) -> frozenset[int]:
    """The nodes that make the tensor from the `ends`, from weights and from shapes."""
    topology = source.topology

    def is_inside(tensor: str, parent: int) -> bool:
        is_no_end = tensor in source.fixed or tensor in topology.uncuttable or tensor not in ends
        return is_no_end and topology.nodes[parent].reads_values

    return frozenset(topology.upstream([topology.producer[name]], is_inside))
