"""A model in which nothing has the name that its owner gave it."""

from collections import Counter
from typing import Any

from onnx import TypeProto

from onnxreduce._graph import protos
from onnxreduce._graph.case import Case


def renamed(case: Case) -> tuple[Case, dict[str, str]]:
    """The case, and each tensor's and node's new name by its old one."""
    model = protos.copy(case.model)
    given: dict[tuple[str, str], str] = {}
    counts: Counter[str] = Counter()

    def new(kind: str, old: str) -> str:
        if old and (kind, old) not in given:
            given[kind, old] = f"{kind}_{counts[kind]}"
            counts[kind] += 1
        return old and given[kind, old]

    def rename_all(names: Any) -> None:
        names[:] = [new("tensor", name) for name in names]

    def rename_dims(kind: TypeProto) -> None:
        kind.ClearField("denotation")
        for container in ("sequence_type", "optional_type"):
            if kind.WhichOneof("value") == container:
                rename_dims(getattr(kind, container).elem_type)
        for dim in kind.tensor_type.shape.dim:
            dim.ClearField("denotation")
            if dim.dim_param:
                dim.dim_param = new("dim", dim.dim_param)

    for field in ("producer_version", "domain", "model_version", "training_info", "configuration"):
        model.ClearField(field)
    model.producer_name = "onnxreduce"
    for graph in protos.all_graphs(model):
        graph.name = new("graph", graph.name)
        graph.ClearField("quantization_annotation")
        for each in (*graph.input, *graph.output, *graph.value_info):
            each.CopyFrom(type(each)(name=new("tensor", each.name), type=protos.copy(each.type)))
            rename_dims(each.type)
    for tensor in protos.all_tensors(model):
        tensor.name = new("tensor", tensor.name)
        tensor.ClearField("doc_string")
        tensor.ClearField("metadata_props")

    functions = {(each.domain, each.name) for each in model.functions}
    nodes = list(protos.all_nodes(model))
    # A domain that holds only local functions is the owner's to name; others name real operators.
    real = {node.domain for node in nodes if (node.domain, node.op_type) not in functions}
    own = {domain for domain, _ in functions} - real
    for node in nodes:
        node.name = new("node", node.name)
        rename_all(node.input)
        rename_all(node.output)
        if (node.domain, node.op_type) in functions:
            node.op_type = new("function", node.op_type)
        for attribute in node.attribute:
            attribute.ClearField("doc_string")
    for function in model.functions:
        function.name = new("function", function.name)
        rename_all(function.input)
        rename_all(function.output)
        del function.value_info[:]
    holders: list[Any] = [*nodes, *model.functions, *model.opset_import]
    holders += [each for function in model.functions for each in function.opset_import]
    for holder in holders:
        if holder.domain in own:
            holder.domain = new("domain", holder.domain)

    feeds = {new("tensor", name): value for name, value in case.feeds.items()}
    profile = {new("tensor", name): shapes for name, shapes in case.profile.items()}
    names = {old: name for (kind, old), name in given.items() if kind == "node"}
    names |= {old: name for (kind, old), name in given.items() if kind == "tensor"}
    return Case(model, feeds, profile), names
