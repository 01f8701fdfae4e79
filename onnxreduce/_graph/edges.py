"""A model whose values are pushed a little, where the least change has a large effect.

Rounding at random meets a threshold, or the edge of a domain, only by chance. A push to either
side meets it for certain.
"""

import itertools
from collections.abc import Iterator, Mapping, Set

from onnx import NodeProto, TensorProto

from onnxreduce._core.thresholds import STEP_BITS
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.functions import without_functions
from onnxreduce._graph.rounding import Precision
from onnxreduce._graph.scope import Scope
from onnxreduce._graph.widen import widen

DOMAIN_EDGES = frozenset(["Acos", "Asin", "Acosh", "Atanh", "Sqrt", "Log", "Pow", "Exp"])
_PUSHED_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE)
# These compare values with each other, so pushing all alike changes nothing.
_RANKING = frozenset(["ArgMax", "ArgMin", "TopK", "Hardmax", "Unique", "MaxPool"])


def edge_nodes(case: Case, *, domains: bool) -> dict[str, str]:
    """By name, the operators that have a threshold; with `domains`, or that can leave theirs."""
    return {
        node.name: node.op_type
        for node in protos.all_nodes(case.model)
        if (domains and node.op_type in DOMAIN_EDGES)
        or (ops.is_discontinuous(node) and node.op_type not in _RANKING)
    }


def pushed_both_ways(case: Case, precision: Precision, nodes: Mapping[str, str]) -> Iterator[Case]:
    """The case with a computed operand of some of `edge_nodes` a little higher, and then lower."""
    if protos.opset(case.model) < 9 or not nodes:
        return
    share = 2.0 ** (2 - min(STEP_BITS, precision.lowest(case)))
    wide = widen(without_functions(case))
    # One operator at a time, since a push at a Sqrt can undo one at the Acos behind it.
    for operator, sign in itertools.product(sorted(set(nodes.values())), (1, -1)):
        names = {n.name for n in protos.all_nodes(wide.model) if n.op_type == operator}
        names = names if case.model.functions else names & nodes.keys()
        if pushed := _pushed(wide, sign * share, names):
            yield pushed


def _pushed(case: Case, share: float, names: Set[str]) -> Case | None:
    exact = set(case.feeds)

    def push(scope: Scope, node: NodeProto) -> list[str] | None:
        def is_exact(name: str) -> bool:
            return name in exact or name in scope.fixed

        moves_values = node.op_type in ops.EXACT | {"Cast"} and not any(protos.bodies(node))
        if moves_values and all(map(is_exact, protos.reads(node))):
            exact.update(node.output)
        # NonMaxSuppression's threshold is on its scores.
        first = int(node.op_type == "NonMaxSuppression")
        operands = list(node.input) if node.name in names else []
        for position, name in enumerate(operands[first:], first):
            if scope.element(name) in _PUSHED_TYPES and not is_exact(name):
                operands[position] = _moved(scope, name, share, node.op_type not in DOMAIN_EDGES)
                return scope.again(*operands)
        return None

    editor = Editor(case, typed_like=case)
    return Case(editor.model, case.feeds) if editor.rewrite(push) else None


def _moved(scope: Scope, name: str, share: float, is_at_a_step: bool) -> str:
    add = scope.add
    size = add("Abs", name)
    # A value near zero may be what is left of larger ones, and carries their rounding.
    if total := scope.producer(name, "Add", "Sub"):
        size = add("Add", size, add("Abs", total.input[0]))
    elif is_at_a_step:
        size = add("Add", size, add("Mul", add("Sign", size), add("ReduceMean", size, keepdims=0)))
    moved = add("Add", name, add("Mul", size, scope.like(name, share)))
    return add("Where", add("IsNaN", add("Sub", size, size)), name, moved)
