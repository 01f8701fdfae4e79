"""A tensor that is an output of the network cannot be fused away. This changes the interface."""

from collections.abc import Collection
from dataclasses import replace

from onnx import helper

from onnxreduce._fix.remedies.remedy import Applied, Draft, Remedy
from onnxreduce._graph import ops, protos
from onnxreduce._graph.editor import with_outputs


def _marked(draft: Draft, places: Collection[str]) -> Applied:
    case, graph, declared, marked = draft.case, draft.case.model.graph, [], []
    inner = {name for node in graph.node for name in protos.reads(node)}
    inner -= {*protos.names(graph.output), *ops.fixed_tensors(graph)}
    for node in (each for each in graph.node if each.name in places):
        for name in (each for each in node.output if each in inner and case.element_type(each)):
            dims = protos.dims(case.types[name])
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
