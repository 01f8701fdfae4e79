"""Tell the model's own fault from one that a cut made, where no values can show it.

A tensor with a second reader, or one that is an output, blocks many fusions. Cutting that reader
away can set off a faulty fusion that the model never meets.
"""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.topology import BodyReaders
from onnxreduce._search.search import Guard, Search
from onnxreduce._search.sites import site_in

EVIDENCE = "That fault appears only after the reduction removes another consumer of a tensor."


def step_before_a_guilty_cut(search: Search, *, bodies_only: bool) -> int | None:
    """None, unless the best stops failing once its tensors have their readers back."""
    search.enter("surroundings")
    with search.patiently():
        is_in_the_graph = not bodies_only and _needs_a_cut_in_the_graph(search)
        if is_in_the_graph or _needs_a_cut_in_a_body(search):
            return min([first_step_with_its_nodes(search), *_cuts_in_bodies(search)])
    return None


class GentleCuts(Guard):
    """Keeps cuts from telling the runtime more than the model does.

    They declare only inferred sizes, and make an output of a tensor that loses a reader. In a body,
    a tensor may not lose one.
    """

    def __init__(self, search: Search, uncut: Candidate) -> None:
        self._uncut = uncut
        self._in_bodies = search.space.readers_in_bodies(uncut)
        # A body's tensors come into the main graph when it is inlined.
        inner = Counter({name: count for (_, name), count in self._in_bodies.items()})
        self._readers = _readers(uncut) | inner

    def amend(self, search: Search, candidate: Candidate) -> Candidate | None:
        if _read_less(self._in_bodies, search.space.readers_in_bodies(candidate)):
            return None
        outputs = (*candidate.outputs, *_unshared(self._uncut, self._readers, candidate))
        best = search.best
        is_uncut = (candidate.source, candidate.nodes) == (best.source, best.nodes)
        if is_uncut and set(outputs) >= set(best.outputs):
            return None  # With that output back, the candidate is the best again.
        return replace(candidate, outputs=outputs, inferred_shapes=True)


def _needs_a_cut_in_the_graph(search: Search) -> bool:
    best, uncut = search.best, search.steps[first_step_with_its_nodes(search)].candidate
    shared = _unshared(uncut, _readers(uncut), best)
    if not shared:
        return False
    topology = uncut.topology
    nodes = topology.with_support(site_in(uncut, best), uncut.nodes)
    readers = {each for name in shared for each in topology.consumers.get(name, ())}
    outputs = tuple(name for name in best.outputs if topology.producer.get(name) in nodes)
    bare = Candidate(uncut.source, frozenset(nodes), outputs)
    around = uncut.keeping(topology.with_support(nodes | readers, uncut.nodes)) or uncut
    all_outputs = tuple(dict.fromkeys((*outputs, *around.outputs)))
    around = replace(around, nodes=around.nodes | bare.nodes, outputs=all_outputs)
    # If even the bare nodes pass, the failure hangs on something else, and this tells nothing.
    return bool(outputs) and search.spares(around, outputs) and not search.spares(bare, outputs)


def _needs_a_cut_in_a_body(search: Search) -> bool:
    """Whether the best passes once stand-ins replace the readers that its bodies lost."""
    unshared = set().union(*_cuts_in_bodies(search).values())
    control = search.space.with_extra_readers(search.best, unshared) if unshared else None
    return control is not None and search.spares(control, search.best.outputs)


def _cuts_in_bodies(search: Search) -> dict[int, set[str]]:
    """By step, the tensors in bodies that lost a reader on the way to the next one."""
    counts = (search.space.readers_in_bodies(step.candidate) for step in search.steps)
    lost = (_read_less(before, after) for before, after in pairwise(counts))
    return {position: names for position, names in enumerate(lost) if names}


def _read_less(before: BodyReaders, after: BodyReaders) -> set[str]:
    return {name for (body, name), count in after.items() if count < before[body, name]}


def first_step_with_its_nodes(search: Search) -> int:
    """The first step whose main graph has all of the best's nodes, inlined ones included."""
    origins = search.best.origins
    return next(i for i, step in enumerate(search.steps) if origins <= step.candidate.origins)


def _readers(candidate: Candidate) -> Counter[str]:
    nodes = (candidate.topology.nodes[index] for index in candidate.nodes)
    return Counter(name for node in nodes if node.reads_values for name in node.inputs)


def _unshared(uncut: Candidate, before: Counter[str], candidate: Candidate) -> list[str]:
    """The candidate's inner tensors that had more readers `before`, or were `uncut`'s outputs."""
    topology, now = candidate.topology, _readers(candidate)
    return [
        name
        for index in sorted(candidate.nodes)
        if not topology.nodes[index].support
        for name in topology.nodes[index].outputs
        if now[name] and name not in candidate.outputs and name not in topology.uncuttable
        if now[name] < before[name] or name in uncut.outputs
    ]
