"""Cut between the layers of the whole model's engine first, and so leave its fusions as they are.

The shared timing cache knows those layers. A Relu that a cut parts from its Conv is a new one, and
classic TensorRT can spend longer on compiling kernels for that than on the whole model.
"""

from onnxreduce._core.candidate import Candidate
from onnxreduce._search.search import Guard, Search


class WholeLayers(Guard):
    """Gives a candidate the rest of each layer of which it has a node."""

    def amend(self, search: Search, candidate: Candidate) -> Candidate | None:
        best, topology = search.best, search.best.topology
        main = set(topology.main_nodes(candidate.nodes))
        nodes = candidate.nodes.union(*(each for each in _layers(search) if each & main))
        if nodes == candidate.nodes:
            return candidate
        return best.keeping(topology.with_support(nodes, best.nodes))


def delete_layers(search: Search) -> None:
    kept: set[frozenset[int]] = set()
    while True:
        layers = [each for each in reversed(_layers(search)) if each not in kept]
        if (adopted := search.adopt_first(map(search.best.without, layers))) is None:
            return
        kept.update(layers[:adopted])


def _layers(search: Search) -> list[frozenset[int]]:
    """The best's main nodes, layer by layer."""
    topology = search.best.topology
    layer_of = {name: names for names in search.fused for name in names}
    layers: dict[object, set[int]] = {}
    for index in topology.main_nodes(search.best.nodes):
        layers.setdefault(layer_of.get(topology.nodes[index].name, index), set()).add(index)
    return list(map(frozenset, layers.values()))
