"""A model's nodes and tensors as a plain DAG."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

import networkx as nx

Origin = tuple[int, ...]
"""A node's place in the user's model: `(7,)` is node 7 of the main graph, and `(7, 1, 3)` node 3 in
its second body. A node that inlining brings out of node 7, or adds for it, also starts with 7."""
ELSEWHERE = -1
"""Stands in an origin before the part that counts within a function, or among nodes we added."""
BodyReaders = Counter[tuple[Origin, str]]
"""By a body's origin and a tensor's name, how often that tensor is read in the body."""


@dataclass(frozen=True)
class Node:
    name: str
    origin: Origin
    inputs: tuple[str, ...]
    """With the outer tensors that its bodies capture, and without omitted optionals."""
    outputs: tuple[str, ...]
    support: bool = False
    """It only prepares an operand (a weight, a shape, a quantised value) for other nodes."""
    reads_values: bool = True
    """False for Shape and Size, which would hide a wrong value in their input."""
    kind: tuple[object, ...] = ()
    """Its operator and attributes. Nodes of one kind can be the same pattern in two places."""


class Topology:
    """Which node reads which tensor. Nodes are numbered in the model's own, topological order."""

    def __init__(self, nodes: Sequence[Node], uncuttable: Set[str] = frozenset()) -> None:
        self.nodes = nodes
        self.uncuttable = uncuttable
        self.producer = {name: i for i, node in enumerate(nodes) for name in node.outputs}
        self.consumers: dict[str, list[int]] = {}
        for index, node in enumerate(nodes):
            for name in node.inputs:
                self.consumers.setdefault(name, []).append(index)

    @cached_property
    def dag(self) -> "nx.DiGraph[int]":
        dag: nx.DiGraph[int] = nx.empty_graph(len(self.nodes), nx.DiGraph)
        for index, node in enumerate(self.nodes):
            dag.add_edges_from((self.producer[n], index) for n in node.inputs if n in self.producer)
        return dag

    @cached_property
    def _rank(self) -> dict[int, int]:
        # Depth first from the outputs: a branch is finished before its sibling starts.
        sinks = [index for index, degree in self.dag.out_degree if degree == 0]
        upwards = nx.DiGraph({-1: sinks} | {at: sorted(self.dag.pred[at]) for at in self.dag})
        return {index: rank for rank, index in enumerate(nx.dfs_postorder_nodes(upwards, -1))}

    def in_order(self, nodes: Iterable[int]) -> list[int]:
        """A topological order that keeps branches together."""
        return sorted(nodes, key=self._rank.__getitem__)

    def main_nodes(self, nodes: Iterable[int]) -> list[int]:
        return self.in_order(index for index in nodes if not self.nodes[index].support)

    def upstream(self, seeds: Iterable[int], follows: Callable[[str, int], object]) -> set[int]:
        """The seeds and what they depend on, through each tensor and producer that it `follows`."""
        reached = set(seeds)
        pending = list(reached)
        while pending:
            for name in self.nodes[pending.pop()].inputs:
                parent = self.producer.get(name)
                if parent is not None and parent not in reached and follows(name, parent):
                    reached.add(parent)
                    pending.append(parent)
        return reached

    def ancestors(self, seeds: Iterable[int], within: Set[int]) -> set[int]:
        """The nodes and all that they depend on, by paths that stay inside `within`."""
        return self.upstream(seeds, lambda _, parent: parent in within)

    def around(self, seeds: Iterable[int], within: Set[int], count: int, *, down: bool) -> set[int]:
        """The seeds and the `count` main nodes nearest to them: upstream, and downstream too."""
        queue = deque(seeds)
        reached = set(queue)
        while queue and count:
            index = queue.popleft()
            for other in (*self.dag.pred[index], *(self.dag.succ[index] if down else ())):
                if count and other in within and other not in reached:
                    reached.add(other)
                    queue.append(other)
                    count -= not self.nodes[other].support
        return reached

    def with_support(self, nodes: Iterable[int], within: Set[int]) -> set[int]:
        """The nodes, what prepares their operands, and the producers of uncuttable inputs."""

        def is_needed(name: str, parent: int) -> bool:
            return parent in within and (self.nodes[parent].support or name in self.uncuttable)

        return self.upstream(nodes, is_needed)

    def cuts(self, nodes: Set[int]) -> set[str]:
        """Tensors that the nodes read and that another node produced."""
        read = {name for index in nodes for name in self.nodes[index].inputs}
        return {name for name in read if name in self.producer and self.producer[name] not in nodes}
