"""What the model says about its tensors' shapes, which optimisers trust though it may be stale."""

from onnxreduce._fix.remedies.remedy import of_the_model
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.functions import without_functions


def _undeclared(case: Case) -> Case | None:
    model = protos.copy(case.model)
    graphs = protos.all_graphs(model)
    had_any = any(graph.value_info for graph in graphs)
    for graph in graphs:
        del graph.value_info[:]
    bare = protos.copy(model)
    for output in (each for each in bare.graph.output if each.type.HasField("tensor_type")):
        output.type.tensor_type.ClearField("shape")
    inferred = Case(bare, case.feeds).types
    for output in model.graph.output:
        real = protos.dims(inferred[output.name]) or ()
        for dim, size in zip(output.type.tensor_type.shape.dim, real, strict=False):
            if isinstance(size, int) and dim.HasField("dim_value") and dim.dim_value != size:
                dim.dim_value, had_any = size, True
    return Case(model, case.feeds, case.profile) if had_any else None


def _inlined(case: Case) -> Case | None:
    inlined = without_functions(case)
    return None if inlined is case else inlined


DROP_VALUE_INFO = of_the_model(
    "drop-value-info",
    "Delete the value_info, and correct any wrong size of an output.",
    _undeclared,
)
INLINE = of_the_model("inline-functions", "Inline the model's local functions.", _inlined)
