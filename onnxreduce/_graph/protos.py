"""Walking ONNX's protobuf messages, bodies of If, Loop and Scan included."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence, Sequence
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import Message
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    defs,
    helper,
)

M = TypeVar("M", bound=Message)


def copy(message: M) -> M:
    duplicate = type(message)()
    duplicate.CopyFrom(message)
    return duplicate


def assign(field: MutableSequence[M], items: Iterable[M]) -> None:
    """Replace a repeated field's contents. The items may be its own."""
    kept = [copy(item) for item in items]
    del field[:]
    field.extend(kept)


def keep(field: MutableSequence[M], wanted: Callable[[M], bool]) -> None:
    if not all(map(wanted, field)):
        assign(field, filter(wanted, field))


def bodies(node: NodeProto) -> Sequence[GraphProto]:
    # Reading every node's attributes would be most of the time of every walk.
    if _is_known_to_have_none(node.op_type) and not node.domain:
        return ()
    graphs = ([each.g] if each.HasField("g") else each.graphs for each in node.attribute)
    return [graph for each in graphs for graph in each]


@functools.cache
def _is_known_to_have_none(operator: str) -> bool:
    if not defs.has(str(operator)):
        return False
    kinds = {each.type for each in defs.get_schema(operator).attributes.values()}
    return kinds.isdisjoint({defs.OpSchema.AttrType.GRAPH, defs.OpSchema.AttrType.GRAPHS})


def walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from walk(body.node)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    yield from walk(model.graph.node)
    for function in model.functions:
        yield from walk(function.node)


def all_graphs(model: ModelProto) -> list[GraphProto]:
    return [model.graph, *(body for node in all_nodes(model) for body in bodies(node))]


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for graph in all_graphs(model):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for node in all_nodes(model):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors


def names(declared: Iterable[ValueInfoProto | TensorProto | str]) -> list[str]:
    """A graph declares its inputs and outputs, where a function only names its own."""
    return [each if isinstance(each, str) else each.name for each in declared]


def weights_of(graph: GraphProto | FunctionProto) -> Iterable[TensorProto]:
    return getattr(graph, "initializer", ())


def constant_names(graph: GraphProto | FunctionProto) -> set[str]:
    sparse = (each.values for each in getattr(graph, "sparse_initializer", ()))
    return set(names([*weights_of(graph), *sparse]))


def defined_names(graph: GraphProto) -> set[str]:
    outputs = (name for node in graph.node for name in node.output if name)
    return constant_names(graph).union(outputs, (each.name for each in graph.input))


def element_type(types: Mapping[str, TypeProto], name: str) -> int:
    """0 where it is unknown."""
    return int(types[name].tensor_type.elem_type) if name in types else 0


def all_names(model: ModelProto) -> set[str]:
    """Every tensor's and node's name."""
    used = {name for node in all_nodes(model) for name in (node.name, *node.input, *node.output)}
    return used.union(*map(defined_names, all_graphs(model))) - {""}


def captures(body: GraphProto) -> list[str]:
    """Tensors of an outer graph that a body uses."""
    local = defined_names(body)
    used = [name for node in body.node for name in reads(node)] + [o.name for o in body.output]
    return [name for name in dict.fromkeys(used) if name not in local]


def reads(node: NodeProto) -> tuple[str, ...]:
    captured = [name for body in bodies(node) for name in captures(body)]
    return tuple(filter(None, dict.fromkeys(node.input[:] + captured)))


def redirect(nodes: Iterable[NodeProto], new_names: Mapping[str, str]) -> None:
    """Make the nodes read other tensors."""
    for node in nodes:
        if not new_names.keys().isdisjoint(node.input):
            node.input[:] = [new_names.get(name, name) for name in node.input]
        for body in bodies(node):
            local = defined_names(body)
            redirect(body.node, {old: new for old, new in new_names.items() if old not in local})


def unused_name(name: str, taken: set[str]) -> str:
    """`name`, with a number after it if need be. The result is added to `taken`."""
    result, number = name, 1
    while result in taken:
        number += 1
        result = f"{name}_{number}"
    taken.add(result)
    return result


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    values = (helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(values, default)


def dims(kind: TypeProto) -> list[int | str | None] | None:
    """A tensor's dimensions as sizes, symbols or None; None if even the rank is unknown."""
    if not kind.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in kind.tensor_type.shape.dim
    ]


def declare(name: str, value: np.ndarray, shape: Any = None) -> ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element, value.shape if shape is None else shape)


def opset(model: ModelProto) -> int:
    return next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 0)
