"""report.html: one file that needs no network and runs no script."""

from dataclasses import dataclass
from functools import partial

from onnxreduce._graph import protos
from onnxreduce._report import charts, values, wording
from onnxreduce._report.command_line import ReproCommand
from onnxreduce._report.drawing import drawing
from onnxreduce._report.finding import Finding
from onnxreduce._report.listing import listing
from onnxreduce._report.rendering import render

_LISTING = 200_000
_MOST_NEIGHBOURS = 6
_MOST_SOURCES = 40


@dataclass(frozen=True)
class _Location:
    """Where the repro's nodes stood in the original's main graph."""

    nodes: int
    first: int
    last: int
    marks: list[float]
    """In per cent."""
    before: list[str]
    after: list[str]


def pages(finding: Finding, commands: list[ReproCommand], files: dict[str, str]) -> tuple[str, str]:
    """The bundle's, and the folder's: only that quotes source code, and links to other folders."""
    result, legend = finding.shown, finding.legend
    traced = (node for node in result.nodes if node.exported_from)
    sources = [(f"{node.op_type} {legend[node.name]}", node.exported_from) for node in traced]
    page = partial(
        render,
        "report.html",
        finding=finding,
        result=result,
        wording=wording,
        values=values,
        frame=charts,
        commands=commands,
        files=files,
        drawing=drawing(finding),
        listing=listing(finding.case, legend, _LISTING),
        origin=_origin(finding),
        error_charts=charts.errors(*finding.outputs) if finding.outputs else [],
        run_charts=charts.course(result) + charts.drift(result),
    )
    return page(is_local=False, sources=[]), page(is_local=True, sources=sources[:_MOST_SOURCES])


def _origin(finding: Finding) -> _Location | None:
    original = finding.original
    positions = {node.position for node in finding.result.nodes if node.position is not None}
    if original is None or not positions:
        return None
    nodes = list(original.model.graph.node)
    inside = [node for index, node in enumerate(nodes) if index in positions]
    outside = [node for index, node in enumerate(nodes) if index not in positions]
    read = {name for node in inside for name in protos.reads(node)}
    written = {name for node in inside for name in node.output}
    before = [node for node in outside if not read.isdisjoint(node.output)]
    after = [node for node in outside if not written.isdisjoint(protos.reads(node))]
    total = max(len(nodes), max(positions) + 1)
    marks = sorted({round(100 * each / total, 1) for each in positions})
    names = ([f"{n.name} ({n.op_type})" for n in e[:_MOST_NEIGHBOURS]] for e in (before, after))
    return _Location(total, min(positions), max(positions), marks, *names)
