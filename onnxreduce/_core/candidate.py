"""A description of a smaller model: which nodes of a source it keeps, and what it outputs."""

from __future__ import annotations

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace
from typing import Protocol

from onnxreduce._core.topology import Topology


class Origin(Protocol):
    """What the search may know of the model that a candidate is cut from."""

    @property
    def topology(self) -> Topology: ...


@dataclass(frozen=True)
class Candidate:
    origin: Origin
    nodes: frozenset[int]
    outputs: tuple[str, ...]
    flipped: frozenset[str] = frozenset()
    """Cut tensors bound the other way: activations as constants, constants as inputs."""

    @property
    def topology(self) -> Topology:
        return self.origin.topology

    @property
    def node_names(self) -> set[str]:
        return {self.topology.nodes[index].name for index in self.nodes}

    def keeping(
        self, nodes: Iterable[int], *, idle_support: bool = False, expose_cuts: bool = False
    ) -> Candidate | None:
        """This candidate cut down to `nodes`, or None if nothing valid and smaller is left.

        Only sinks become new outputs, because an extra output stops fusions. `expose_cuts` adds
        tensors that lost a consumer; `idle_support` keeps support nodes that serve no one.
        """
        topology = self.topology
        kept = self._without_orphans(nodes)
        old = set(self.outputs)
        new: list[str] = []
        for index in sorted(kept, reverse=True):
            node = topology.nodes[index]
            readers = [
                each
                for name in node.outputs
                for each in topology.consumers.get(name, ())
                if each in kept
            ]
            is_output = not old.isdisjoint(node.outputs)
            exposable = [name for name in node.outputs if name not in topology.uncuttable]
            if not (readers or is_output) and (
                not exposable or (node.support and not idle_support)
            ):
                kept.remove(index)
            elif expose_cuts or not (
                is_output or any(topology.nodes[each].reads_values for each in readers)
            ):
                lost = [name for name in exposable if self._lost_a_consumer(name, kept)]
                new += reversed(lost or ([] if readers or is_output else exposable[:1]))
        outputs = [name for name in self.outputs if topology.producer.get(name) in kept]
        outputs += [name for name in reversed(new) if name not in old]
        if not outputs or len(kept) == len(self.nodes):
            return None
        return replace(self, nodes=frozenset(kept), outputs=tuple(outputs))

    def without(self, nodes: Iterable[int]) -> Candidate | None:
        return self.keeping(self.nodes.difference(nodes))

    def sliced_to(self, output: str | None) -> Candidate:
        """Only what `output` depends on. The candidate itself if no node produces that."""
        producer = self.topology.producer.get(output or "")
        if output is None or producer is None:
            return self
        nodes = frozenset(self.topology.ancestors(producer, self.nodes))
        return replace(self, nodes=nodes, outputs=(output,))

    def _without_orphans(self, nodes: Iterable[int]) -> set[int]:
        """A node cannot outlive the producer of an input that no value can stand in for."""
        topology = self.topology
        if not topology.uncuttable:
            return set(nodes)
        kept: set[int] = set()
        for index in sorted(nodes):
            tied = (name for name in topology.nodes[index].inputs if name in topology.uncuttable)
            if all(topology.producer[name] in kept for name in tied):
                kept.add(index)
        return kept

    def _lost_a_consumer(self, name: str, kept: Set[int]) -> bool:
        consumers = self.topology.consumers.get(name, ())
        return any(each in self.nodes and each not in kept for each in consumers)
