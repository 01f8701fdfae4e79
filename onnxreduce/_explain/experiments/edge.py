"""A value that lies on a threshold, or on the edge of a function's domain."""

import numpy as np

from onnxreduce._core.minimise import minimise
from onnxreduce._explain.lab import Answer, Lab, Question
from onnxreduce._graph import protos
from onnxreduce._graph.edges import DOMAIN_EDGES, edge_nodes, pushed_both_ways
from onnxreduce._judge.criterion import compare

QUESTION = Question("edge", "Does a value lie on a threshold, or on the edge of a domain?")


def run(lab: Lab) -> Answer | None:
    failure, name, sides = lab.failure, lab.failure.output or "", lab.sides
    if not failure.rounding:
        return None
    expected, actual = lab.evidence.expected[name], lab.evidence.actual[name]
    nodes = edge_nodes(lab.case, domains=failure.kind != "values")
    if not nodes or not isinstance(expected, np.ndarray):
        return None

    def is_touchy(some: list[str]) -> bool:
        for case in pushed_both_ways(lab.case, sides.precision, {e: nodes[e] for e in some}):
            if (value := sides.run(case, sides.baseline).outputs.get(name)) is None:
                continue
            moved = compare(name, expected, value, lab.criterion)
            is_alike = moved is not None and moved.kind == failure.kind
            is_mere_value = failure.kind == "values"
            if is_alike and (not is_mere_value or np.any((value == actual) & (value != expected))):
                return True
        return False

    if not is_touchy(list(nodes)):
        return None
    # From the output back, since a push further up also moves the values at the edge.
    guilty = minimise(list(nodes)[::-1], is_touchy).items[-1]
    node = next(each for each in protos.all_nodes(lab.case.model) if each.name == guilty)
    where = "on the edge of its domain" if node.op_type in DOMAIN_EDGES else "on a threshold"
    effect = {
        "shape": "changes the output's shape",
        "nonfinite": "decides between NaN or Inf and a number",
    }
    evidence = (
        f"An input of {node.op_type} {node.name!r} lies {where}. In the reference too, rounding it "
        f"the other way {effect.get(failure.kind, 'flips the result')}."
    )
    return QUESTION.answer("confirmed", evidence, "precision-loss", node=node.name)
