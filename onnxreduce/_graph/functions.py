"""A model with its local functions written out."""

from typing import Any

import onnx.inliner
from onnx import NodeProto

from onnxreduce._core.topology import Origin
from onnxreduce._graph import protos, provenance
from onnxreduce._graph.case import Case

# Nodes that stand before and after each call while it is inlined, to show what came out of it.
_ENTER, _LEAVE = "onnxreduce: enter", "onnxreduce: leave"


def without_functions(case: Case) -> Case:
    """Functions that cannot be inlined stay."""
    if not case.model.functions:
        return case
    model = protos.copy(case.model)
    # The inliner skips a function of another opset, though ONNX demands that its operators be the
    # same in both.
    versions = {each.domain: each.version for each in model.opset_import}
    for each in (each for function in model.functions for each in function.opset_import):
        each.version = versions.get(each.domain, each.version)
    functions = {(each.domain, each.name) for each in model.functions}
    for nodes in (model.graph.node, *(each.node for each in model.functions)):
        _bracket_calls(nodes, functions)
    try:
        model = onnx.inliner.inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError):
        return case
    for nodes in (model.graph.node, *(each.node for each in model.functions)):
        _trace_calls(nodes, [])
    return Case(model, case.feeds, case.profile)


def _bracket_calls(nodes: Any, functions: set[tuple[str, str]]) -> None:
    bracketed = []
    for node in nodes:
        for body in protos.bodies(node):
            _bracket_calls(body.node, functions)
        enter = NodeProto(op_type=_ENTER, doc_string=node.doc_string)
        is_call = (node.domain, node.op_type) in functions
        bracketed += [enter, node, NodeProto(op_type=_LEAVE)] if is_call else [node]
    protos.assign(nodes, bracketed)


def _trace_calls(nodes: Any, calls: list[Origin]) -> None:
    """Begin each inlined node's origin with those of its calls, so that no two are the same."""
    for node in nodes:
        origin = provenance.origin_of(node)
        if node.op_type == _ENTER:
            calls.append(origin)
        elif node.op_type == _LEAVE:
            calls.pop()
        else:
            provenance.mark(node, sum((each for each in calls if each != origin), ()) + origin)
            for body in protos.bodies(node):
                _trace_calls(body.node, calls)
    protos.keep(nodes, lambda node: node.op_type not in (_ENTER, _LEAVE))
