"""The repro's main graph, laid out in rows from top to bottom."""

import itertools
from dataclasses import dataclass, field
from statistics import fmean

import networkx as nx
from onnx import NodeProto

from onnxreduce._core.words import count
from onnxreduce._graph import protos
from onnxreduce._report.finding import Finding
from onnxreduce._report.listing import constant_text, node_text, type_text
from onnxreduce._report.wording import line

_MOST_NODES = 16
_MOST_TENSORS = 12
_LINE, _GAP, _ROW_GAP, _LETTER = 15, 22, 34, 6.7
_LONGEST_LABEL = 34


@dataclass(eq=False)
class Box:
    kind: str
    """node, input, output, failing, or bend: a point that keeps a long edge clear of boxes."""
    lines: list[str] = field(default_factory=list)
    tooltip: str = ""
    fusion: int | None = None
    is_blamed: bool = False
    """The failure goes away when its result is marked as a network output."""
    x: float = 0
    """The middle."""
    y: float = 0

    @property
    def width(self) -> float:
        return max((30 + _LETTER * max(len(each), 12) for each in self.lines), default=0)

    @property
    def height(self) -> float:
        return 14 + _LINE * len(self.lines)


@dataclass(frozen=True)
class Edge:
    path: str
    fusion: int | None
    is_blamed: bool


@dataclass(frozen=True)
class Drawing:
    boxes: list[Box]
    edges: list[Edge]
    width: float
    height: float
    hidden: int
    """How many nodes are left out."""


def drawing(finding: Finding) -> Drawing:
    nodes = _nearest_the_failure(finding)
    graph = _boxes(finding, nodes)
    rows, routes = _rows(graph)
    width, height = _place(rows, routes)
    boxes = [box for row in rows for box in row if box.kind != "bend"]
    hidden = len(finding.case.model.graph.node) - len(nodes)
    return Drawing(boxes, list(map(_edge, routes)), width, height, hidden)


def _nearest_the_failure(finding: Finding) -> list[NodeProto]:
    nodes = list(finding.case.model.graph.node)
    last = next((i for i, n in enumerate(nodes) if finding.failure.output in n.output), len(nodes))
    return nodes[max(0, min(last + 1, len(nodes)) - _MOST_NODES) :][:_MOST_NODES]


def _boxes(finding: Finding, nodes: list[NodeProto]) -> nx.DiGraph:
    case, diagnosis, legend = finding.case, finding.result.diagnosis, finding.legend
    groups = enumerate(diagnosis.fusions if diagnosis else ())
    fusions = {name: number for number, group in groups for name in group}
    experiments = diagnosis.experiments if diagnosis else ()
    blamed = {name for e in experiments if e.name == "fusion" for name in e.data.get("tensors", ())}
    constants = {tensor.name: tensor for tensor in case.model.graph.initializer}
    graph = nx.DiGraph()
    sources: dict[str, Box] = {}
    spare = {"input": _MOST_TENSORS, "output": _MOST_TENSORS}

    def tensor_box(kind: str, name: str) -> Box:
        lines = [legend[name], type_text(case.types.get(name))]
        return Box(kind, [_short(each) for each in lines if each], line(name, 500))

    for node in nodes:
        weights = [constant_text(constants[name]) for name in node.input if name in constants]
        inner = sum(1 for _ in protos.walk([node])) - 1
        details = [*weights[:3], *([f"{count(inner, 'node')} inside"] if inner else [])]
        results = ", ".join(legend[name] for name in node.output if name)
        lines = list(map(_short, [node.op_type, f"{legend[node.name]} → {results}", *details]))
        tooltip = line(f"{node.name}: {node_text(node, legend)}", 500)
        box = Box("node", lines, tooltip, fusions.get(node.name))
        box.is_blamed = not blamed.isdisjoint(node.output)
        graph.add_node(box)
        for name in (each for each in protos.reads(node) if each not in constants):
            if name not in sources and spare["input"]:
                spare["input"] -= 1
                sources[name] = tensor_box("input", name)
            if name in sources:
                graph.add_edge(sources[name], box)
        sources |= dict.fromkeys(node.output, box)
    for name in (each.name for each in case.model.graph.output if each.name in sources):
        spare["output"] -= 1
        if name == finding.failure.output:
            graph.add_edge(sources[name], tensor_box("failing", name))
        elif spare["output"] >= 0:
            graph.add_edge(sources[name], tensor_box("output", name))
    return graph


def _short(text: str) -> str:
    """Exported names differ at their end."""
    text = line(text, 2000)
    return text if len(text) <= _LONGEST_LABEL else f"{text[:14]}…{text[15 - _LONGEST_LABEL :]}"


def _rows(graph: nx.DiGraph) -> tuple[list[list[Box]], list[list[Box]]]:
    """The boxes row by row, and each edge as the boxes and bends that it passes."""
    # Counted from the outputs, so that an input lies just above its first reader.
    rows = [list(each) for each in nx.topological_generations(graph.reverse())][::-1]
    level = {box: number for number, row in enumerate(rows) for box in row}
    routes = []
    for source, sink in graph.edges:
        bends = [Box("bend") for _ in range(level[source] + 1, level[sink])]
        for number, bend in enumerate(bends, level[source] + 1):
            rows[number].append(bend)
        routes.append([source, *bends, sink])
    return rows, routes


def _place(rows: list[list[Box]], routes: list[list[Box]]) -> tuple[float, float]:
    links = nx.DiGraph(pair for route in routes for pair in itertools.pairwise(route))
    links.add_nodes_from(box for row in rows for box in row)
    for order, neighbours in [(rows[::-1], links.successors), (rows, links.predecessors)] * 2:
        for row in order:
            wanted = {b: fmean([n.x for n in neighbours(b)] or [b.x]) for b in row}
            row.sort(key=wanted.__getitem__)
            edge = -1e9
            for box in row:
                box.x = max(wanted[box], edge + box.width / 2)
                edge = box.x + box.width / 2 + _GAP
            # Bends weigh little, so that a chain of nodes stays straight beside them.
            solid = [box for box in row if box.kind != "bend"] or row
            drift = fmean(box.x - wanted[box] for box in solid)
            for box in row:
                box.x -= drift
    boxes = [box for row in rows for box in row]
    left = min((box.x - box.width / 2 for box in boxes), default=0) - _GAP
    top = _GAP / 2
    for row in rows:
        tallest = max(box.height for box in row)
        for box in row:
            box.x, box.y = round(box.x - left, 1), top + tallest / 2
        top += tallest + _ROW_GAP
    right = max((box.x + box.width / 2 for box in boxes), default=0)
    return round(right + _GAP), max(0, top - _ROW_GAP + _GAP / 2)


def _edge(route: list[Box]) -> Edge:
    first, last = route[0], route[-1]
    x, y = first.x, first.y + first.height / 2
    path = [f"M{x},{y}"]
    for box in route[1:]:
        reach = box.height / 2 + 2 if box is last else 1.5 * _LINE
        top, middle = box.y - reach, (y + box.y - reach) / 2
        path.append(f"C{x},{middle} {box.x},{middle} {box.x},{top}")
        x, y = box.x, box.y + reach
        path += [] if box is last else [f"V{y}"]
    fusion = first.fusion if first.fusion == last.fusion else None
    return Edge(" ".join(path), fusion, first.is_blamed)
