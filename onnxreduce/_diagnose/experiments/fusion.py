"""A tensor that is an output cannot be fused away. Find the fewest that hide the failure."""

from collections.abc import Sequence

from onnxreduce._diagnose.lab import (
    OUTCOMES,
    Answer,
    Effect,
    Lab,
    Question,
    fewest,
    quoted,
)
from onnxreduce._graph import ops
from onnxreduce._graph.source import Source

QUESTION = Question("fusion", "Is a fusion to blame?")


def run(lab: Lab) -> Answer | None:
    source = lab.source
    if lab.sides.target.runtime == "onnx-reference" or lab.failure.rounding:
        return None
    inner = source.inner_tensors()
    if not inner:
        return QUESTION.answer("ruled-out", "There is no tensor between nodes to fuse over.")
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
        return QUESTION.answer("ruled-out", "It still fails with every tensor made an output.")
    evidence = "With every tensor made an output, it fails in another way."
    if effects[0] == "same":
        evidence += " It still fails with all fusions broken except inside Q/DQ groups."
    return QUESTION.answer(OUTCOMES[effects[-1]], evidence)


def _narrow(lab: Lab, names: Sequence[str]) -> Answer:
    source = lab.source
    needed = fewest(names, lambda some: lab.effect(source.exposing(some)) == "gone")
    edges = {edge for name in needed for edge in _edges(source, name)}
    between = "; ".join(f"{first} and {second}" for first, second in sorted(edges))
    evidence = f"A fusion fault: it is gone once {quoted(needed)}, between {between}, is an output."
    return QUESTION.answer("confirmed", evidence, "runtime-bug", tensors=needed)


def _edges(source: Source, name: str) -> set[tuple[str, str]]:
    nodes, topology = source.case.model.graph.node, source.topology
    first = nodes[topology.producer[name]].op_type
    return {(first, nodes[index].op_type) for index in topology.consumers[name]}
