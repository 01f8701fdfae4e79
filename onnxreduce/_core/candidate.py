"""A smaller model, described without building it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from onnxreduce._core.topology import Origin, Topology


class Graph(Protocol):
    """What the search may know of the model that a candidate is cut from."""

    @property
    def topology(self) -> Topology: ...


@dataclass(frozen=True)
class Candidate:
    """The nodes of a source to keep, by their index there, and the tensors to output."""

    source: Graph
    nodes: frozenset[int]
    outputs: tuple[str, ...]
    flipped: frozenset[str] = frozenset()
    """Cut tensors bound the other way: activations as constants, constants as inputs."""
    inferred_shapes: bool = False
    """Cuts declare only the sizes that shape inference finds in the source, not the real ones."""

    @property
    def topology(self) -> Topology:
        return self.source.topology

    @property
    def origins(self) -> set[Origin]:
        return {self.topology.nodes[index].origin for index in self.nodes}

    @property
    def feeding_outputs(self) -> frozenset[int]:
        """Those of its nodes that an output depends on."""
        makers = self.nodes.intersection(map(self.topology.producer.get, self.outputs))
        return frozenset(self.topology.ancestors(makers, self.nodes))

    def shared_with(self, other: Candidate) -> frozenset[int]:
        """Those of its nodes that `other` has too, whatever rewrites lie between the two."""
        origins = other.origins
        return frozenset(each for each in self.nodes if self.topology.nodes[each].origin in origins)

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
            readers = kept.intersection(topology.dag.succ[index])
            is_output = not old.isdisjoint(node.outputs)
            exposable = [name for name in node.outputs if name not in topology.uncuttable]
            is_dispensable = not exposable or (node.support and not idle_support)
            is_seen = is_output or any(topology.nodes[each].reads_values for each in readers)
            if not (readers or is_output) and is_dispensable:
                kept.remove(index)
            elif expose_cuts or not is_seen:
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
        nodes = frozenset(self.topology.ancestors([producer], self.nodes))
        return replace(self, nodes=nodes, outputs=(output,))

    def with_outputs(self, outputs: Iterable[str]) -> Candidate:
        """With only these of its outputs, and without the nodes that only the others need."""
        fewer = replace(self, outputs=tuple(outputs))
        return self if fewer == self else replace(fewer, nodes=fewer.feeding_outputs)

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


class Rewrite(NamedTuple):
    """A way to simplify a candidate that deleting nodes cannot take. It is built on demand."""

    label: Hashable
    """Names the same edit after other edits were adopted, so a refused one is not tried again."""
    build: Callable[[], Candidate | None]
    controls: Callable[[], Sequence[Candidate | None]] = tuple
    """Builds the models that have to fail too, if it is to count. None is one that cannot be."""
