"""A tensor that is an output of the network cannot be fused away. This changes the interface."""

from collections.abc import Collection
from dataclasses import replace

from onnx import helper

from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._remedies.remedy import Applied, Draft, Remedy


def _marked(draft: Draft, places: Collection[str]) -> Applied:
    case, model, done = draft.case, protos.copy(draft.case.model), []
    inner = {name for node in model.graph.node for name in protos.reads(node)}
    inner -= {each.name for each in model.graph.output} | ops.fixed_tensors(model.graph)
    for node in (each for each in model.graph.node if each.name in places):
        for name in (each for each in node.output if each in inner and case.element_type(each)):
            dims = protos.dims(case.types[name])
            dims = dims and [dim if isinstance(dim, int) else None for dim in dims]
            declared = helper.make_tensor_value_info(name, case.element_type(name), dims)
            model.graph.output.append(declared)
            done.append(node.name)
    return replace(draft, case=Case(model, case.feeds, case.profile)), list(dict.fromkeys(done))


MARK_OUTPUTS = Remedy(
    "extra-outputs",
    "Mark the result of {} as a network output, for which your application needs a buffer.",
    _marked,
    "result",
    is_last_resort=True,
)
