"""The nodes that have to do with a refused one, in bodies and functions too."""

import re
from collections.abc import Hashable, Iterator
from functools import cached_property

import numpy as np
import onnx
from onnx import NodeProto

from onnxreduce._fix.remedies.lowerings import carriers
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.source import Source, Uncarvable
from onnxreduce._search.passes.probe import mentions

# TensorRT numbers the layers that it makes of one node.
_LAYER_NUMBER = re.compile(r"_\d+$")
_BY_OUTPUT = re.compile(r"\w+ node with the output '(.+?)': ")


class Neighbourhood:
    def __init__(self, source: Source) -> None:
        self._source, self._model = source, source.case.model
        self._nodes = {node.name: node for node in protos.all_nodes(self._model)}

    def is_in_a_function(self, name: str) -> bool:
        return name not in self._positions

    def use_of(self, name: str) -> Hashable:
        """Its operator and its attributes."""
        return ops.kind_of(self._nodes[name]) if name in self._nodes else None

    def foreign_uses(self) -> list[NodeProto]:
        """One node for each use of an operator that ONNX does not define."""
        foreign = (e for e in self._nodes.values() if e.domain or not onnx.defs.has(e.op_type))
        return list(
            {(ops.kind_of(e), *map(bool, (*e.input, *e.output))): e for e in foreign}.values()
        )

    def mentioned_in(self, message: str) -> Iterator[NodeProto]:
        """Those that it names, those that make a tensor or read a weight that it names."""
        words = set(mentions(message)) - {""}
        words |= {_LAYER_NUMBER.sub("", word) for word in words}
        weights = {tensor.name for tensor in protos.all_tensors(self._model)} & words
        for node in self._nodes.values():
            inner = (name for each in protos.walk([node]) for name in (each.name, *each.output))
            if not (words.isdisjoint(inner) and weights.isdisjoint(node.input)):
                yield node

    def being_parsed(self, message: str) -> list[str]:
        """The node at which TensorRT 8's parser stopped. It knows a node only by its output."""
        found = _BY_OUTPUT.match(message)
        return [name for name, node in self._nodes.items() if found and found[1] in node.output]

    def with_stand_ins(self, name: str) -> Iterator[NodeProto]:
        """The node, and then those whose lowering would make it needless."""
        names = [name] if name in self._nodes else []
        for each in names:
            yield (node := self._nodes[each])
            others = []
            if "Sequence" in node.op_type or node.op_type == "Constant" or carriers.is_ours(each):
                others += [reader.name for reader in self._readers(node)]
            if "Sequence" in node.op_type and each in self._owners:
                others.append(self._owners[each])
            names += [other for other in dict.fromkeys(others) if other not in names]

    def cut(self, name: str) -> Case:
        """A model of the node and what prepares its operands. Q/DQ nodes come with their group."""
        source, topology = self._source, self._source.topology
        if name not in self._positions:
            raise Uncarvable("it is in a function")
        node, nodes = self._nodes[name], self._model.graph.node
        while node.op_type in ops.QDQ and (readers := self._readers(node)):
            node = readers[0]

        def is_needed(tensor: str, maker: int) -> bool:
            return nodes[maker].op_type in ops.QDQ

        group = topology.upstream({self._positions[name], self._positions[node.name]}, is_needed)
        # A sequence can be no output.
        for index, each in enumerate(topology.nodes):
            tied = (topology.producer[n] for n in each.inputs if n in topology.uncuttable)
            group |= {index} if not group.isdisjoint(tied) else set()
        kept = topology.with_support(group, source.whole.nodes)
        if any(source.value(each).dtype in (np.int8, np.uint8) for each in topology.cuts(kept)):
            raise Uncarvable("an 8-bit input is refused where the tensor itself would not be")
        return source.carve(source.whole.keeping(kept, idle_support=True) or source.whole)

    def _readers(self, node: NodeProto) -> list[NodeProto]:
        return [each for name in node.output for each in self._by_input.get(name, ())]

    @cached_property
    def _by_input(self) -> dict[str, list[NodeProto]]:
        readers: dict[str, list[NodeProto]] = {}
        for node in self._nodes.values():
            for name in filter(None, node.input):
                readers.setdefault(name, []).append(node)
        return readers

    @cached_property
    def _positions(self) -> dict[str, int]:
        """By node, the index of the main graph's node that it is or lies in."""
        nodes = enumerate(self._model.graph.node)
        return {each.name: index for index, node in nodes for each in protos.walk([node])}

    @cached_property
    def _owners(self) -> dict[str, str]:
        bodies = ((node, body) for node in self._nodes.values() for body in protos.bodies(node))
        return {inner.name: node.name for node, body in bodies for inner in body.node}
