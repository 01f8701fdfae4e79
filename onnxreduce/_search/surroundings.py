"""Tell the model's own fault from one that a cut made.

A tensor with a second reader, or one that is an output, blocks many fusions. Cutting that reader
away can set off a faulty fusion that the model never meets.
"""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import pairwise

import networkx as nx

from onnxreduce._core.candidate import Candidate
from onnxreduce._search.search import Search, Space

_BodyReaders = Counter[tuple[str, str]]


def undo_fault_of_a_cut(search: Search) -> bool:
    """If a cut made the best's failure, go back to before the cuts.

    From then on, a tensor that loses a reader becomes an output; in a body it may not lose one.
    """
    if not is_fault_of_a_cut(search):
        return False
    search.others["made by a cut"] = search.failure, search.best
    del search.steps[min([_origin_step(search), *_cuts_in_bodies(search)]) + 1 :]
    best, space = search.best, search.space
    in_bodies = space.readers_in_bodies(best)
    # A body's tensors come into the main graph when it is inlined.
    readers = _readers(best) | Counter({name: count for (_, name), count in in_bodies.items()})
    search.amend = partial(_keeping_shared, space, best, readers, in_bodies)
    return True


def is_fault_of_a_cut(search: Search) -> bool:
    """Whether the best stops failing once its tensors have their readers back."""
    return _needs_a_cut_in_the_graph(search) or _needs_a_cut_in_a_body(search)


def _needs_a_cut_in_the_graph(search: Search) -> bool:
    best, origin = search.best, search.steps[_origin_step(search)].candidate
    shared = _unshared(origin, _readers(origin), best)
    if not shared:
        return False
    search.phase = "surroundings"
    topology, names = origin.topology, best.node_names
    nodes = _with_paths(origin, {i for i in origin.nodes if topology.nodes[i].name in names})
    readers = {each for name in shared for each in topology.consumers.get(name, ())}
    outputs = tuple(name for name in best.outputs if topology.producer.get(name) in nodes)
    bare = Candidate(origin.origin, frozenset(nodes), outputs)
    around = origin.keeping(topology.with_support(nodes | readers, origin.nodes)) or origin
    around = replace(
        around,
        nodes=around.nodes | bare.nodes,
        outputs=tuple(dict.fromkeys((*outputs, *around.outputs))),
    )
    # If even the bare nodes pass, the failure hangs on something else, and this tells nothing.
    return bool(outputs) and search.spares(around, outputs) and not search.spares(bare, outputs)


def _needs_a_cut_in_a_body(search: Search) -> bool:
    """The real readers cannot be put back once a body has been edited, so others stand in."""
    unshared = set().union(*_cuts_in_bodies(search).values())
    control = search.space.with_extra_readers(search.best, unshared) if unshared else None
    if control is None:
        return False
    search.phase = "surroundings"
    return search.spares(control, search.best.outputs)


def _cuts_in_bodies(search: Search) -> dict[int, set[str]]:
    """By step, the tensors in bodies that lost a reader on the way to the next one."""
    counts = (search.space.readers_in_bodies(step.candidate) for step in search.steps)
    lost = (_read_less(before, after) for before, after in pairwise(counts))
    return {position: names for position, names in enumerate(lost) if names}


def _read_less(before: _BodyReaders, after: _BodyReaders) -> set[str]:
    return {name for (body, name), count in after.items() if count < before[body, name]}


def _origin_step(search: Search) -> int:
    """The first with all of the best's nodes: those of bodies show only once they are inlined."""
    names = search.best.node_names
    return next(i for i, step in enumerate(search.steps) if names <= step.candidate.node_names)


def _readers(candidate: Candidate) -> Counter[str]:
    nodes = (candidate.topology.nodes[index] for index in candidate.nodes)
    return Counter(name for node in nodes if node.reads_values for name in node.inputs)


def _unshared(origin: Candidate, before: Counter[str], candidate: Candidate) -> list[str]:
    """The candidate's inner tensors that had more readers `before`, or were `origin`'s outputs."""
    topology, now = candidate.topology, _readers(candidate)
    return [
        name
        for index in sorted(candidate.nodes)
        if not topology.nodes[index].support
        for name in topology.nodes[index].outputs
        if now[name] and name not in candidate.outputs and name not in topology.uncuttable
        if now[name] < before[name] or name in origin.outputs
    ]


def _keeping_shared(
    space: Space,
    origin: Candidate,
    before: Counter[str],
    in_bodies: _BodyReaders,
    candidate: Candidate,
) -> Candidate | None:
    if _read_less(in_bodies, space.readers_in_bodies(candidate)):
        return None
    return replace(candidate, outputs=(*candidate.outputs, *_unshared(origin, before, candidate)))


def _with_paths(origin: Candidate, nodes: set[int]) -> set[int]:
    """The nodes, what was bypassed between them, and what prepares their operands."""
    dag = origin.topology.dag.subgraph(origin.nodes)
    below, above = (
        {index for layer in nx.bfs_layers(each, list(nodes)) for index in layer}
        for each in (dag, dag.reverse(copy=False))
    )
    return origin.topology.with_support(below & above, origin.nodes)
