"""Move more and more nodes to FP32, for an error that is spread over the whole model."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from onnxreduce._fix.plan import Plan, PlanBuilder
from onnxreduce._fix.remedies import precision
from onnxreduce._fix.remedies.quantization import left_in_float
from onnxreduce._graph import ops, weights
from onnxreduce._graph.case import Case
from onnxreduce._judge.float_model import FloatModel

# For each value of its result, against a node that only reads and writes memory.
_PRODUCT_COST = 16


def guesses(
    builder: PlanBuilder, plan: Plan, sample: Case, float_model: FloatModel | None
) -> Iterator[Plan]:
    """Plans that give up more and more speed. What one does not need is taken back later."""
    case = builder.unconverted(plan, sample)
    if float_model and ops.has_qdq(case.model):
        remedy, nodes = left_in_float(_weights_of(float_model, case)), case.model.graph.node
        ranking = float_model.comparison(case).ranking
        worst = [[nodes[index].name for index in sorted(each.place.nodes)] for each, _ in ranking]
        why = "With these quantised, too much is lost against the float model."
        for places in (worst[:1], worst, [[node.name for node in nodes]]):
            names = (name for place in places for name in place)
            yield builder.extended(plan, remedy, names, why=why)
    if builder.has_low_precision:
        why = "With these in the lower precision, rounding takes the error too near the tolerance."
        products = {n.name for n in case.model.graph.node if n.op_type in ops.TENSOR_CORE}
        every = precision.float_nodes(case)
        for some in ([each for each in every if each not in products], every):
            yield builder.extended(plan, precision.IN_FP32, some, why=why)


def cost_by_node(case: Case) -> Callable[[str], tuple[str, float]]:
    """A node's operator, and a rough measure of its time. A dynamic size counts as 1."""
    costs: dict[str, tuple[str, float]] = {}
    for node in case.model.graph.node:
        size = math.prod(dim for dim in case.dims(node.output[0]) or () if isinstance(dim, int))
        weight = _PRODUCT_COST if node.op_type in ops.TENSOR_CORE else 1
        costs[node.name] = node.op_type, size * weight
    return lambda name: costs.get(name, ("", 0))


def _weights_of(float_model: FloatModel, case: Case) -> Callable[[str], np.ndarray | None]:
    """A quantiser keeps the nodes' names, so a weight is found by the node that reads it."""
    original = float_model.on_inputs_of(case).model.graph
    stored = {each.name: each for each in original.initializer}
    operands = {(n.name, at): name for n in original.node for at, name in enumerate(n.input)}
    twins = {
        name: stored[twin]
        for node in case.model.graph.node
        for at, name in enumerate(node.input)
        if (twin := operands.get((node.name, at), "")) in stored
    }
    return lambda name: weights.array(twins[name], float_model.folder) if name in twins else None
