"""What no fusion crosses: a network output, or nodes that change no value and are not removed.

An Identity, a Mul by 1 and a Reshape there and back are all optimised away.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto, helper

from onnxreduce._fix.remedies.remedy import Applied, Draft, Remedy, at_nodes
from onnxreduce._graph import ops, protos
from onnxreduce._graph.editor import with_outputs
from onnxreduce._graph.scope import Scope

_Barrier = Callable[[Scope, str, str], str | None]


def _is_inner(scope: Scope, name: str) -> bool:
    return name in scope.read and scope.value(name) is None


def _is_network_output(scope: Scope, name: str) -> bool:
    return scope.outer is None and name in protos.names(scope.graph.output)


def _after(
    barrier: _Barrier, needs_one: Callable[[Scope, str], bool], scope: Scope, node: NodeProto
) -> list[str] | None:
    are_chosen = [needs_one(scope, name) for name in node.output]
    results = scope.again()
    behind = [
        barrier(scope, name, result) if is_chosen else None
        for name, result, is_chosen in zip(node.output, results, are_chosen, strict=True)
    ]
    return [new or own for new, own in zip(behind, results, strict=True)] if any(behind) else None


def negated_twice(scope: Scope, tensor: str, op: str = "Neg") -> str:
    return scope.add(op, scope.add(op, tensor))


def opposite(scope: Scope, name: str) -> str:
    """The operator that negates this tensor, if there is one."""
    element = scope.element(name)
    return "Not" if element == TensorProto.BOOL else "Neg" if element in ops.NEGATABLE_TYPES else ""


def _negated(scope: Scope, name: str, result: str) -> str | None:
    return negated_twice(scope, result, op) if (op := opposite(scope, name)) else None


def _maximum(scope: Scope, name: str, result: str) -> str | None:
    if scope.element(name) not in ops.SIGNIFICANT_BITS or scope.opset < 8:
        return None
    return scope.add("Max", result, scope.like(name, -np.inf))


def _scanned(scope: Scope, name: str, result: str) -> str | None:
    """Neg and Max are fused into a reduction's kernel, but a running sum needs one of its own."""
    element = scope.element(name)
    # It would move a shape to the GPU, and make all sizes that follow depend on data.
    if element not in ops.NEGATABLE_TYPES or name in scope.fixed:
        return None
    if scope.opset < (14 if element in ops.HALF_TYPES else 13):
        return None
    last = np.array([-1])
    total = scope.add("CumSum", scope.add("Unsqueeze", result, last), np.int64(-1))
    return scope.add("Squeeze", total, last)


def _barrier(name: str, nodes: str, barrier: _Barrier) -> Remedy:
    action = f"Put {nodes} after {{}}, to prevent fusion at that point."
    return at_nodes(name, action, partial(_after, barrier, _is_inner), acts_on="result")


NEG = _barrier("neg-barrier", "two Neg nodes", _negated)
MAX = _barrier("max-barrier", "a Max with -Inf", _maximum)
SCAN = _barrier("scan-barrier", "a CumSum along a new axis of size 1", _scanned)
OWN_OUTPUT = at_nodes(
    "own-output",
    "Put two Neg nodes after {}, so that its output is a tensor of its own.",
    partial(_after, _negated, _is_network_output),
)


def _marked(draft: Draft, places: Collection[str]) -> Applied:
    case, graph, declared, marked = draft.case, draft.case.model.graph, [], []
    inner = {name for node in graph.node for name in protos.reads(node)}
    inner -= {*protos.names(graph.output), *ops.fixed_tensors(graph)}
    for node in (each for each in graph.node if each.name in places):
        for name in (each for each in node.output if each in inner and case.element_type(each)):
            dims = case.dims(name)
            dims = dims and [dim if isinstance(dim, int) else None for dim in dims]
            declared.append(helper.make_tensor_value_info(name, case.element_type(name), dims))
            marked.append(node.name)
    return replace(draft, case=with_outputs(case, declared)), list(dict.fromkeys(marked))


MARK_OUTPUTS = Remedy(
    "extra-outputs",
    "Mark the result of {} as a network output, for which your application needs a buffer.",
    _marked,
    "result",
    is_last_resort=True,
)
