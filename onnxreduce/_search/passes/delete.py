"""Delete nodes: in halving chunks, then one at a time in every way there is."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from onnxreduce._core.candidate import Candidate
from onnxreduce._search.passes.slice import slice_to_failure
from onnxreduce._search.search import Search

_Order = Callable[[Candidate], list[int]]
_Ways = Callable[[Candidate, list[int]], Iterator[Candidate | None]]


def main_nodes(best: Candidate) -> list[int]:
    return best.topology.main_nodes(best.nodes)[::-1]


def all_nodes(best: Candidate) -> list[int]:
    return best.topology.in_order(best.nodes)[::-1]


def trim_ends(search: Search) -> None:
    """Drop ever smaller chunks from both ends. Most faults lie in nodes that follow one another."""
    size = len(main_nodes(search.best))
    while size > 1:
        size = (size + 1) // 2
        ends = [slice(size), slice(-size, None)]
        while ends and size < len(nodes := main_nodes(best := search.best)):
            adopted = search.adopt_first(best.without(nodes[end]) for end in ends)
            if adopted is None:
                break
            slice_to_failure(search)
            ends = ends[adopted + 1 :]


def delete_chunks(search: Search, order: _Order, most_chunks: int | None = None) -> None:
    """Delete ever smaller chunks, from the middle too, so what stays need not be connected."""
    size = len(order(search.best))
    while size > 1:
        size = (min(size, len(order(search.best))) + 1) // 2
        if not size or (most_chunks and len(order(search.best)) > most_chunks * size):
            return
        _sweep(search, order, size, lambda best, chunk: iter([best.without(chunk)]))


def fold_support(search: Search) -> None:
    """Turn whatever computes weights and shapes into constants, all at once."""
    best = search.best
    search.adopt_first([best.keeping(main_nodes(best))])


def delete_singles(search: Search) -> None:
    # A runtime has other code for constants than for inputs, with other faults. Only an error's
    # message, or the very output that is never written, can tell that the failure is the same.
    rebind = search.failure.kind in ("error", "unwritten")
    _sweep(search, all_nodes, 1, partial(_every_way, rebind=rebind))


def delete_pairs(search: Search) -> None:
    """Delete a producer with its consumer, such as Q with DQ, where neither can go alone."""
    while True:
        best = search.best
        edges = sorted(best.topology.dag.subgraph(best.nodes).edges)
        if search.adopt_first(best.without(edge) for edge in edges) is None:
            return


def unchecked_removals(search: Search) -> int:
    """How many of the best's nodes could not be tried without, so that they may not be needed."""
    ways = ([*filter(None, _every_way(search.best, [n], rebind=False))] for n in search.best.nodes)
    return sum(bool(each) and all(map(search.got_no_answer, each)) for each in ways)


def _every_way(best: Candidate, chunk: list[int], *, rebind: bool) -> Iterator[Candidate | None]:
    rest = best.nodes.difference(chunk)
    plain = best.keeping(rest)
    yield plain
    yield best.keeping(rest, idle_support=True)
    yield best.keeping(rest, idle_support=True, expose_cuts=True)
    if rebind and plain is not None:
        cuts = best.topology.cuts(plain.nodes) - best.topology.cuts(best.nodes)
        yield replace(plain, flipped=plain.flipped | cuts)


def _sweep(search: Search, order: _Order, size: int, ways: _Ways) -> None:
    """Try to delete each chunk of this size in turn, going on from the last that could go."""
    starts: list[int] = []

    def deletions(first: int) -> Iterator[Candidate | None]:
        starts.clear()
        best, nodes = search.best, order(search.best)
        for start in range(first, len(nodes), size):
            for candidate in dict.fromkeys(ways(best, nodes[start : start + size])):
                starts.append(start)
                yield candidate

    adopted = search.adopt_first(deletions(0))
    while adopted is not None:
        slice_to_failure(search)
        adopted = search.adopt_first(deletions(starts[adopted]))
