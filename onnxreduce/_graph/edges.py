"""A model whose values are pushed a little, where the least change has a large effect.

Rounding at random meets a threshold, or the edge of a domain, only by chance. A push to either
side meets it for certain.
"""

import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.functions import without_functions
from onnxreduce._graph.rounding import STEP_BITS, Precision
from onnxreduce._graph.widen import widen

DOMAIN_EDGES = frozenset(["Acos", "Asin", "Acosh", "Atanh", "Sqrt", "Log", "Pow", "Exp"])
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
        if pushed := _pushed(
            wide, sign * share, names if case.model.functions else names & nodes.keys()
        ):
            yield pushed


def _pushed(case: Case, share: float, names: Set[str]) -> Case | None:
    model = protos.copy(case.model)
    taken, graphs = protos.all_names(model), protos.all_graphs(model)
    own_types = {id(graph): each for graph, each in zip(graphs, case.types_by_graph, strict=True)}
    pushes: list[str] = []

    def instrument(graph: GraphProto, outer: ChainMap[str, TypeProto], known: Set[str]) -> None:
        types = outer.new_child(own_types[id(graph)])
        exact = ops.fixed_tensors(graph) | known
        sums = {n.output[0]: n.input[0] for n in graph.node if n.op_type in ("Add", "Sub")}
        nodes: list[NodeProto] = []

        def add(op: str, *inputs: str, **attributes: Any) -> str:
            name = protos.unused_name(f"push_{len(nodes)}", taken)
            nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
            return name

        def push(name: str, element: int, at_a_step: bool) -> str:
            size = add("Abs", name)
            # A value near zero may be what is left of larger ones, and carries their rounding.
            if name in sums:
                size = add("Add", size, add("Abs", sums[name]))
            elif at_a_step:
                typical = add("ReduceMean", size, keepdims=0)
                size = add("Add", size, add("Mul", add("Sign", size), typical))
            pushes.append(protos.unused_name("push", taken))
            factor = np.array(share, helper.tensor_dtype_to_np_dtype(element))
            model.graph.initializer.append(numpy_helper.from_array(factor, pushes[-1]))
            moved = add("Add", name, add("Mul", size, pushes[-1]))
            return add("Where", add("IsNaN", add("Sub", size, size)), name, moved)

        for node in graph.node:
            for body in protos.bodies(node):
                instrument(body, types, exact)
            if node.op_type in ops.EXACT | {"Cast"} and exact.issuperset(protos.reads(node)):
                exact.update(() if any(protos.bodies(node)) else node.output)
            # NonMaxSuppression's threshold is on its scores.
            first = int(node.op_type == "NonMaxSuppression")
            for position, name in enumerate(node.input if node.name in names else ()):
                element = protos.element_type(types, name)
                is_float = element in (TensorProto.FLOAT, TensorProto.DOUBLE)
                if position >= first and is_float and name not in exact:
                    node.input[position] = push(name, element, node.op_type not in DOMAIN_EDGES)
                    break
            nodes.append(node)
        protos.assign(graph.node, nodes)

    instrument(graphs[0], ChainMap(), set(case.feeds))
    return Case(model, case.feeds) if pushes else None
