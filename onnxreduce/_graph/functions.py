"""A model with its local functions written out."""

import onnx.inliner
from onnx import GraphProto, NodeProto

from onnxreduce._core.topology import ELSEWHERE
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.provenance import mark, origin_of


def without_functions(case: Case) -> Case:
    """The case with each call replaced by the function's nodes, where the inliner can do so."""
    if not case.model.functions:
        return case
    model = protos.copy(case.model)
    # The inliner skips a function of another opset, though ONNX demands that its operators be the
    # same in both.
    versions = {each.domain: each.version for each in model.opset_import}
    for each in (each for function in model.functions for each in function.opset_import):
        each.version = versions.get(each.domain, each.version)
    try:
        model = onnx.inliner.inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError):
        return case
    _trace_calls(case.model.graph, model.graph)
    return Case(model, case.feeds, case.profile)


def _trace_calls(before: GraphProto, after: GraphProto) -> None:
    """Give each inlined node an origin of its own, which starts with that of its call."""
    producers = {name: node for node in before.node for name in node.output if name}
    own = NodeProto()
    # What a call became ends in a node with one of the call's outputs.
    for index, node in reversed(list(enumerate(after.node))):
        own = next((producers[name] for name in node.output if name in producers), own)
        if origin_of(node) == origin_of(own):
            for old, new in zip(protos.bodies(own), protos.bodies(node), strict=False):
                _trace_calls(old, new)
        else:
            for number, inner in enumerate(protos.walk([node])):
                mark(inner, (*origin_of(own), ELSEWHERE, index, number))
