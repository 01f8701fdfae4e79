"""The same model in a wider floating-point type."""

from collections.abc import Collection, Iterable, Set
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import TYPE_ATTRIBUTES, Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.scope import Scope


def widen(case: Case, narrow: Set[int] = ops.HALF_TYPES, wide: int = TensorProto.FLOAT) -> Case:
    """Inputs and outputs widen too. Weights are cast by new nodes, so they are not copied."""
    if case.element_types.isdisjoint(narrow):
        return case
    model = protos.copy(case.model)
    taken = protos.all_names(model)

    def cast_to_wide(name: str) -> tuple[str, NodeProto]:
        stored = protos.unused_name(f"{name}_stored", taken)
        return stored, helper.make_node("Cast", [stored], [name], stored, to=wide)

    def widen_all(nodes: Any) -> list[NodeProto]:
        widened = []
        for node in nodes:
            widened.append(node)
            for body in protos.bodies(node):
                widen_graph(body)
            for each in node.attribute:
                if each.name in TYPE_ATTRIBUTES and each.i in narrow:
                    each.i = wide
                elif each.t.data_type in narrow and node.op_type == "Constant":
                    node.output[0], cast = cast_to_wide(node.output[0])
                    widened.append(cast)
                elif each.t.data_type in narrow:
                    each.t.CopyFrom(numpy_helper.from_array(to_wide(numpy_helper.to_array(each.t))))
        return widened

    def widen_graph(graph: GraphProto) -> None:
        stored = [tensor for tensor in graph.initializer if tensor.data_type in narrow]
        names = {tensor.name for tensor in stored}
        protos.keep(graph.input, lambda each: each.name not in names)
        for value in (*graph.input, *graph.output, *graph.value_info):
            _widen_type(value.type, narrow, wide)
        casts = []
        for tensor in stored:
            tensor.name, cast = cast_to_wide(tensor.name)
            casts.append(cast)
        protos.assign(graph.node, casts + widen_all(graph.node))

    def to_wide(value: Any) -> Any:
        if isinstance(value, list):
            return [to_wide(each) for each in value]
        if isinstance(value, np.ndarray) and helper.np_dtype_to_tensor_dtype(value.dtype) in narrow:
            return value.astype(helper.tensor_dtype_to_np_dtype(wide))
        return value

    widen_graph(model.graph)
    for function in model.functions:
        protos.assign(function.node, widen_all(function.node))
        del function.value_info[:]
    return Case(model, {name: to_wide(value) for name, value in case.feeds.items()}, case.profile)


def narrowed(case: Case, name: str, value: Any) -> Any:
    """A value from `widen(case)`, back in the type that the tensor has in `case`."""
    element = case.element_type(name)
    if element not in (*ops.HALF_TYPES, TensorProto.DOUBLE) or not isinstance(value, np.ndarray):
        return value
    with np.errstate(over="ignore"):
        return value.astype(helper.tensor_dtype_to_np_dtype(element), copy=False)


def _widen_type(kind: TypeProto, narrow: Set[int], wide: int) -> None:
    if kind.HasField("sequence_type"):
        _widen_type(kind.sequence_type.elem_type, narrow, wide)
    elif kind.HasField("optional_type"):
        _widen_type(kind.optional_type.elem_type, narrow, wide)
    elif kind.tensor_type.elem_type in narrow:
        kind.tensor_type.elem_type = wide


def widen_nodes(case: Case, names: Collection[str], *, rounds_each: bool = False) -> Case:
    """Only these nodes of the main graph compute in FP32. The model's interface stays as it is.

    What passes between two of them stays FP32 too, unless it `rounds_each` result to its own type.
    """
    if not (names and case.has_halves):
        return case
    wide: dict[str, str] = {}

    def halves(tensors: Iterable[str]) -> list[str]:
        return [name for name in tensors if case.element_type(name) in ops.HALF_TYPES]

    def in_fp32(scope: Scope, node: NodeProto) -> list[str] | None:
        operands, results = halves(node.input), halves(node.output)
        if not (operands or (results and node.op_type == "Cast")) or any(protos.bodies(node)):
            return None
        for name in (each for each in operands if each not in wide):
            wide[name] = scope.add("Cast", name, to=TensorProto.FLOAT)
        retyped = (each.name for each in node.attribute if results and each.name in TYPE_ATTRIBUTES)
        inputs = (wide.get(name, name) for name in node.input)
        made = scope.again(*inputs, **dict.fromkeys(retyped, TensorProto.FLOAT))
        for position, name in enumerate(node.output):
            if name in results:
                wide.update({} if rounds_each else {name: made[position]})
                made[position] = scope.add("Cast", made[position], to=case.element_type(name))
        return made

    editor = Editor(case)
    editor.rewrite(in_fp32, names, nested=False)
    return editor.case()


def fp32_nodes(case: Case) -> list[str]:
    """The nodes that make or read an FP32 tensor, Casts and Constants apart."""
    others = {"Cast", "Constant", *ops.SHAPE_READERS}
    nodes = (node for node in case.model.graph.node if node.op_type not in others)
    types = {node.name: map(case.element_type, (*node.input, *node.output)) for node in nodes}
    return [name for name, elements in types.items() if TensorProto.FLOAT in elements]


def nodes_around(case: Case, tensors: Collection[str]) -> list[str]:
    """The nodes that make or read the tensors, and those of the tensors that are weights."""
    graph, wanted = case.model.graph, set(tensors)
    readers = (node for node in graph.node if node.op_type not in ops.SHAPE_READERS)
    nodes = (node.name for node in readers if not wanted.isdisjoint((*node.input, *node.output)))
    return [*nodes, *(each.name for each in graph.initializer if each.name in wanted)]
