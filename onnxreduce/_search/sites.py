"""Where a repro's nodes stand in a larger model, and where else the same pattern does."""

import itertools
from collections.abc import Callable, Iterable, Set

import networkx as nx

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.repro_pattern import Pattern

Site = frozenset[int]
Kind = tuple[object, ...]

_LARGEST_PATTERN = 32
_MOST_SITES = 200


def site_in(host: Candidate, repro: Candidate) -> Site:
    """The host's nodes that are in the repro or hold one that is, and those bypassed between."""
    topology, inner = host.topology, repro.topology
    places = {topology.nodes[index].origin: index for index in host.nodes}
    hosts: dict[int, int] = {}
    for index in repro.nodes:
        origin = inner.nodes[index].origin
        prefixes = (origin[:length] for length in range(len(origin), 0, -1))
        if (place := next((places[each] for each in prefixes if each in places), None)) is not None:
            hosts[index] = place
    edges = ((hosts[first], hosts[second]) for first, second in inner.dag.subgraph(hosts).edges)
    return _joined(host, hosts.values(), edges)


def recurrences(host: Candidate, site: Site) -> list[Site]:
    """Other nodes with the site's operators, attributes and connections. No two sites overlap."""
    topology = host.topology
    # Operands may be prepared in other ways elsewhere, but a Quantize between two nodes counts.
    below = nx.bfs_layers(topology.dag.subgraph(site), topology.main_nodes(site))
    core = topology.in_order([index for layer in below for index in layer] or site)
    pattern = nx.DiGraph(topology.dag.subgraph(core))
    nx.set_node_attributes(pattern, {index: topology.nodes[index].kind for index in core}, "kind")
    if not core or not all(topology.nodes[index].kind for index in core):
        return []
    return _matches(host, host.nodes - site, pattern, core[-1], _whole_kind)


def sites_of(host: Candidate, pattern: Pattern) -> list[Site]:
    """Nodes like those of another run's repro, the likeliest first.

    Those with its very names lead, with all between them. Then come the same operators and
    connections: with the same attributes, and with any.
    """
    topology = host.topology
    known = {(topology.nodes[i].name, _operator(topology.nodes[i].kind)): i for i in host.nodes}
    own = [(name, _operator(kind)) for name, kind in zip(pattern.names, pattern.kinds, strict=True)]
    sites: list[Site] = []
    if known.keys() >= set(own):
        places = [known[each] for each in own]
        sites.append(_joined(host, places, ((places[a], places[b]) for a, b in pattern.edges)))
    for label in (_whole_kind, _operator):
        graph: nx.DiGraph[int] = nx.DiGraph(pattern.edges)
        graph.add_nodes_from((i, {"kind": label(kind)}) for i, kind in enumerate(pattern.kinds))
        sites += _matches(host, host.nodes, graph, len(graph) - 1, label)
    return list(dict.fromkeys(sites))


def _whole_kind(kind: Kind) -> Kind:
    return kind


def _operator(kind: Kind) -> Kind:
    return kind[:1]


def _joined(host: Candidate, nodes: Iterable[int], edges: Iterable[tuple[int, int]]) -> Site:
    """The nodes, and those on the way wherever the host does not have one of these edges."""
    site, dag = set(nodes), host.topology.dag.subgraph(host.nodes)
    for first, second in edges:
        if first != second and not dag.has_edge(first, second):
            site |= nx.descendants(dag, first) & nx.ancestors(dag, second)
    return frozenset(site)


def _matches(
    host: Candidate,
    among: Set[int],
    pattern: "nx.DiGraph[int]",
    last: int,
    label: Callable[[Kind], Kind],
) -> list[Site]:
    """Where the pattern stands among these nodes, whose kinds count as their labels."""
    if len(pattern) > _LARGEST_PATTERN or not nx.is_weakly_connected(pattern):
        return []
    wanted = nx.get_node_attributes(pattern, "kind")
    labels = {index: label(host.topology.nodes[index].kind) for index in among}
    alike = nx.DiGraph(host.topology.dag.subgraph(i for i in among if labels[i] in wanted.values()))
    nx.set_node_attributes(alike, labels, "kind")
    reach = nx.eccentricity(pattern.to_undirected(), last)
    same_kind = nx.isomorphism.categorical_node_match("kind", None)
    anchors = [index for index in sorted(alike) if labels[index] == wanted[last]]
    sites: list[Site] = []
    both_ways = alike.to_undirected(as_view=True)
    for anchor in itertools.takewhile(lambda _: len(sites) < _MOST_SITES, anchors):
        if anchor not in alike:
            continue
        near = nx.single_source_shortest_path_length(both_ways, anchor, reach)
        region = nx.DiGraph(alike.subgraph(sorted(near)))
        matcher = nx.isomorphism.DiGraphMatcher(region, pattern, same_kind)
        if match := next(matcher.subgraph_monomorphisms_iter(), None):
            sites.append(frozenset(match))
            alike.remove_nodes_from(match)
    return sites


def without(host: Candidate, nodes: Site) -> Candidate | None:
    """The host with these nodes cut out. What they read stays an output, and so stays unfused."""
    return host.keeping(host.nodes - nodes, expose_cuts=True)
