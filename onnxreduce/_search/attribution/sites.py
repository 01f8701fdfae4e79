"""Where a repro's nodes stand in a larger model, and where else the same pattern does."""

import itertools

import networkx as nx

from onnxreduce._core.candidate import Candidate

Site = frozenset[int]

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
    site, dag = set(hosts.values()), topology.dag.subgraph(host.nodes)
    for first, second in inner.dag.subgraph(hosts).edges:
        first, second = hosts[first], hosts[second]
        if first != second and not dag.has_edge(first, second):
            site |= nx.descendants(dag, first) & nx.ancestors(dag, second)
    return frozenset(site)


def recurrences(host: Candidate, site: Site) -> list[Site]:
    """Other nodes with the site's operators, attributes and connections. No two sites overlap."""
    topology = host.topology
    # Operands may be prepared in other ways elsewhere, but a Quantize between two nodes counts.
    below = nx.bfs_layers(topology.dag.subgraph(site), topology.main_nodes(site))
    core = topology.in_order([index for layer in below for index in layer] or site)
    kinds = {topology.nodes[index].kind for index in core}
    of_those_kinds = (index for index in host.nodes if topology.nodes[index].kind in kinds)
    alike = nx.DiGraph(topology.dag.subgraph(of_those_kinds))
    nx.set_node_attributes(alike, {index: topology.nodes[index].kind for index in alike}, "kind")
    pattern = nx.DiGraph(alike.subgraph(core))
    if not 0 < len(core) <= _LARGEST_PATTERN or () in kinds or not nx.is_weakly_connected(pattern):
        return []
    reach = nx.eccentricity(pattern.to_undirected(), core[-1])
    alike.remove_nodes_from(site)
    same_kind = nx.isomorphism.categorical_node_match("kind", None)
    last_kind = topology.nodes[core[-1]].kind
    anchors = [index for index in sorted(alike) if topology.nodes[index].kind == last_kind]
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
