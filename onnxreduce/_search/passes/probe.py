"""Look for the failure in small windows, which cost far less to build than halves of the model."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Set

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.repro_pattern import Pattern
from onnxreduce._core.topology import Topology
from onnxreduce._search.search import Search
from onnxreduce._search.sites import Site, sites_of

_SMALL = 6
_LARGE = 64
_MOST_OVERLAP = 12
_MOST_SUSPECTS = 8
_MOST_SITES = 4
_MOST_KNOWN_PLACES = 12
_QUOTED = re.compile(r"'([^']+)'|\"([^\"]+)\"")
_WORD = re.compile(r"[^\s'\"()\[\]{},;]+")


def probe_suspects(search: Search) -> None:
    """Windows around the nodes that the error names."""
    best = search.best
    suspects = named_in(search.failure.message, best)[:_MOST_SUSPECTS]
    topology = best.topology
    groups = [[each] for each in suspects] + ([suspects] if len(suspects) > 1 else [])
    search.adopt_first(
        _window(best, topology.around(group, best.nodes, count, down=True))
        for count in (0, 4, 16)
        if count < len(best.nodes) / 2
        for group in groups
    )


def probe_patterns(search: Search) -> None:
    """Where the model has the nodes of a repro that a batch has found in another."""
    search.adopt_first(window for _, _, window in known_places(search))


def known_places(search: Search) -> Iterator[tuple[Pattern, Site, Candidate]]:
    """The likeliest places of the patterns that failed as the search's best does."""
    best, failure = search.best, search.failure
    if not (alike := [each for each in search.patterns if each.signature == failure.signature]):
        return iter(())
    relevant, named = best.sliced_to(failure.output), set(named_in(failure.message, best)[:1])
    places = (
        (pattern, site, _window(best, site) or best)
        for pattern in alike
        for site in sorted(sites_of(relevant, pattern), key=named.isdisjoint)[:_MOST_SITES]
    )
    return itertools.islice(places, _MOST_KNOWN_PLACES)


def probe_tiles(search: Search) -> None:
    """Overlapping tiles, then tiles of the tile that fails. A round costs about one whole build."""
    while adopt_tile(search):
        pass


def adopt_tile(search: Search) -> bool:
    return search.adopt_first(tiles(search.best.sliced_to(search.failure.output))) is not None


def tiles(relevant: Candidate) -> Iterator[Candidate | None]:
    topology = relevant.topology
    order = topology.main_nodes(relevant.nodes)
    if len(order) <= _SMALL:
        return
    size = math.ceil(len(order) / (8 if len(order) >= _LARGE else 4))
    overlap = min(_MOST_OVERLAP, max(2, size // 2))
    parts = {start: order[start : start + size] for start in range(0, len(order), size)}
    for start in _oddest_first(topology, parts) if len(order) >= _LARGE else parts:
        # What comes just before in the order, and what feeds the tile from further back.
        feeders = topology.around(parts[start], relevant.nodes, overlap, down=False)
        yield _window(relevant, feeders.union(order[max(0, start - overlap) : start]))


def _oddest_first(topology: Topology, parts: dict[int, list[int]]) -> list[int]:
    """A fault in a repeated block shows in many tiles, and one in a rare pattern in few."""

    def pattern(index: int) -> object:
        parents = (topology.producer.get(name) for name in topology.nodes[index].inputs)
        operators = (None if each is None else topology.nodes[each].kind[:1] for each in parents)
        return topology.nodes[index].kind, *operators

    patterns = {start: set(map(pattern, nodes)) for start, nodes in parts.items()}
    tiles_with = Counter(each for own in patterns.values() for each in own)
    return sorted(parts, key=lambda start: -sum(tiles_with[e] == 1 for e in patterns[start]))


def _window(best: Candidate, nodes: Set[int]) -> Candidate | None:
    nodes = best.topology.with_support(nodes, best.nodes)
    return best.keeping(nodes) or best.keeping(nodes, idle_support=True)


def named_in(message: str, best: Candidate) -> list[int]:
    topology = best.topology
    known = {name: index for name, index in topology.producer.items() if index in best.nodes}
    known |= {topology.nodes[index].name: index for index in best.nodes}
    return list(dict.fromkeys(known[name] for name in mentions(message) if name in known))


def mentions(message: str) -> list[str]:
    """Whatever in it may be a name."""
    found = [name for pair in _QUOTED.findall(message) for name in pair if name]
    for word in _WORD.findall(message):
        found += [word, *(part.strip(".:") for part in word.split("..."))]
    return found
