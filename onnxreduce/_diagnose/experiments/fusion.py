"""A tensor that is an output cannot be fused away. Find the fewest that hide the failure."""

from collections.abc import Sequence

from onnxreduce._core.words import listed
from onnxreduce._diagnose.lab import OUTCOMES, Answer, Effect, Lab, Question, fewest
from onnxreduce._graph import ops
from onnxreduce._graph.source import Source

QUESTION = Question("fusion", "Is a fusion to blame?")
_MOST_NAMED = 4


def run(lab: Lab) -> Answer | None:
    source = lab.source
    if lab.sides.target.runtime == "onnx-reference" or lab.failure.rounding:
        return None
    inner = source.inner_tensors()
    if not inner:
        return QUESTION.answer("ruled-out", "No tensor lies between two nodes.")
    # Outputs inside Q/DQ groups change what is quantised and often break the build.
    nodes = source.case.model.graph.node
    grouped = {
        n for node in nodes if node.op_type in ops.QDQ for n in (node.input[0], *node.output)
    }
    effects: list[Effect] = []
    for names in dict.fromkeys([tuple(n for n in inner if n not in grouped), tuple(inner)]):
        effects += [lab.effect(source.exposing(names))] if names else []
        if "gone" in effects:
            return _narrow(lab, names)
    if effects[-1] == "same":
        return QUESTION.answer(
            "ruled-out", "It still fails with every tensor marked as a network output."
        )
    evidence = "With every tensor marked as a network output, it fails in another way."
    if effects[0] == "same":
        evidence += " It still fails with all fusions broken except inside Q/DQ groups."
    return QUESTION.answer(OUTCOMES[effects[-1]], evidence)


def _narrow(lab: Lab, names: Sequence[str]) -> Answer:
    source = lab.source
    needed = fewest(names, lambda some: lab.effect(source.exposing(some)) == "gone")
    tensors = [f"{name!r} ({_place(source, name)})" for name in needed[:_MOST_NAMED]]
    tensors += [f"{len(needed) - _MOST_NAMED} more"] * (len(needed) > _MOST_NAMED)
    marked = (
        "is marked as a network output" if len(needed) == 1 else "are marked as network outputs"
    )
    evidence = f"A fusion is at fault: the failure goes away when {listed(tensors)} {marked}."
    return QUESTION.answer("confirmed", evidence, "runtime-bug", tensors=needed)


def _place(source: Source, name: str) -> str:
    nodes, topology = source.case.model.graph.node, source.topology
    readers = dict.fromkeys(nodes[index].op_type for index in sorted(topology.consumers[name]))
    return f"from {nodes[topology.producer[name]].op_type} to {listed(list(readers))}"
