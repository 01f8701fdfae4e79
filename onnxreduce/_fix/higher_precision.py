"""Move more and more nodes to FP32, for an error that is spread over the whole model."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from onnxreduce._core.thresholds import APPROXIMATION_ERROR
from onnxreduce._fix.plan import Plan, PlanBuilder
from onnxreduce._fix.quantised_work import quantised_products, work_by_product
from onnxreduce._fix.remedies import precision
from onnxreduce._fix.remedies.quantization import left_in_float
from onnxreduce._graph import ops, protos, weights
from onnxreduce._graph.case import Case
from onnxreduce._judge.conversion.comparison import Comparison
from onnxreduce._judge.float_model import FloatModel
from onnxreduce._session.session import Session

# For each value of its result, against a node that only reads and writes memory.
_PRODUCT_COST = 16
_ROUNDING = (
    "With these nodes in the lower precision, rounding brings the error too close to the tolerance."
)
_SHARES_IN_FLOAT = (0, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)


class HigherPrecision:
    """Plans that give up more and more speed, and what each of their changes costs."""

    def __init__(self, builder: PlanBuilder, session: Session) -> None:
        self._builder, self._session = builder, session
        self._worth: dict[str, float] = {}
        """By a node that reads a product's quantised operands: the work for each unit of error."""

    def guesses(self, plan: Plan, sample: Case) -> Iterator[Plan]:
        """What one does not need is taken back later."""
        builder, float_model = self._builder, self._session.float_model
        case = builder.unconverted(plan, sample)
        if float_model and ops.has_qdq(case.model):
            remedy = left_in_float(_weights_of(float_model, case))
            why = (
                "With these nodes quantised, too much accuracy is lost compared with the float "
                "model."
            )
            for places in self._to_leave_in_float(float_model.comparison(case, sample)):
                yield builder.extended(plan, remedy, places, why=why)
        if builder.has_low_precision:
            products = {n.name for n in case.model.graph.node if n.op_type in ops.TENSOR_CORE}
            every = precision.float_nodes(case)
            for some in ([each for each in every if each not in products], every):
                yield builder.extended(plan, precision.IN_FP32, some, why=_ROUNDING)

    def costs(self, plan: Plan) -> Callable[[str], tuple[str, float]]:
        """A node's operator, and a rough measure of its time. A dynamic size counts as 1."""
        if self._worth:
            return lambda name: ("", self._worth.get(name, 0))
        case, costs = self._builder.draft(plan).case, dict[str, tuple[str, float]]()
        for node in case.model.graph.node:
            size = math.prod(dim for dim in case.dims(node.output[0]) or () if isinstance(dim, int))
            weight = _PRODUCT_COST if node.op_type in ops.TENSOR_CORE else 1
            costs[node.name] = node.op_type, size * weight
        return lambda name: costs.get(name, ("", 0))

    def _to_leave_in_float(self, comparison: Comparison) -> Iterator[list[str]]:
        """One broken place; all that feed no product; and then more and more products."""
        graph = comparison.case.model.graph
        if broken := comparison.broken_place(comparison.as_defined or {}):
            nodes = (graph.node[index] for index in sorted(broken.nodes))
            yield [each.name for each in nodes if each.op_type in ops.QDQ]
        products = quantised_products(comparison.case.model)
        work, each = work_by_product(comparison.twins.converted), self._session.scheduler.each
        effects = each(lambda name: comparison.effect_of_operands({*products[name]}), [*products])
        for (name, readers), effect in zip(products.items(), effects, strict=True):
            # Independent errors add up in their squares.
            worth = work[name] / min(max(effect, APPROXIMATION_ERROR), 1) ** 2
            self._worth |= dict.fromkeys(readers, worth)
        ranked = sorted(products.values(), key=lambda readers: self._worth[readers[0]])
        outputs = set(protos.names(graph.output))
        others = (n.name for n in graph.node if n.op_type not in ops.QDQ or n.output[0] in outputs)
        free = [name for name in others if name not in self._worth]
        for share in _SHARES_IN_FLOAT:
            given_up = ranked[: math.ceil(share * len(ranked))]
            yield free + [name for own in given_up for name in own]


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
