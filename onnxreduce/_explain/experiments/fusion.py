"""A tensor that is an output cannot be fused away. Find the fewest that hide the failure."""

from collections.abc import Sequence

from onnxreduce._core.minimise import minimise
from onnxreduce._core.words import listed
from onnxreduce._explain.lab import Answer, Lab, Question
from onnxreduce._graph import ops
from onnxreduce._graph.source import Source
from onnxreduce._judge.verdict import Verdict

QUESTION = Question("fusion", "Is a fusion to blame?")
_MOST_NAMED = 4


def run(lab: Lab) -> Answer | None:
    source = lab.source
    if lab.sides.target.runtime == "onnx-reference" or lab.failure.rounding:
        return None
    inner = source.inner_tensors()
    if not inner:
        return QUESTION.answer("ruled-out", "No node feeds another, so there is nothing to fuse.")
    # Outputs inside Q/DQ groups change what is quantised and often break the build.
    nodes = source.case.model.graph.node
    quantizing = (node for node in nodes if node.op_type in ops.QDQ)
    grouped = {name for node in quantizing for name in (node.input[0], *node.output)}
    verdicts: list[Verdict] = []
    ungrouped = tuple(name for name in inner if name not in grouped)
    for names in filter(None, dict.fromkeys([ungrouped, tuple(inner)])):
        verdicts.append(lab.ask(source.exposing(names)))
        if verdicts[-1].passes:
            return _narrow(lab, names)
    change = "With every tensor marked as a network output,"
    if verdicts[0].fails and not verdicts[-1].fails:
        change = (
            "The model still fails with all fusions prevented, except those inside Q/DQ groups. "
            f"{change}"
        )
    return QUESTION.tested(change, verdicts[-1])


def _narrow(lab: Lab, names: Sequence[str]) -> Answer:
    source = lab.source
    needed = minimise(names, lambda some: lab.ask(source.exposing(some)).answer).items
    tensors = [f"{name!r} ({_place(source, name)})" for name in needed[:_MOST_NAMED]]
    if len(needed) > _MOST_NAMED:
        tensors.append(f"{len(needed) - _MOST_NAMED} more")
    marked = "are marked as network outputs" if needed[1:] else "is marked as a network output"
    evidence = f"A fusion is at fault: the failure goes away when {listed(tensors)} {marked}."
    return QUESTION.answer("confirmed", evidence, "runtime-bug", tensors=needed)


def _place(source: Source, name: str) -> str:
    nodes, topology = source.case.model.graph.node, source.topology
    readers = dict.fromkeys(nodes[index].op_type for index in sorted(topology.consumers[name]))
    return f"from {nodes[topology.producer[name]].op_type} to {listed(list(readers))}"
