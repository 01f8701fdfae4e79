"""Damage and excess that would otherwise trip us up, or be blamed on a runtime."""

import math
import re
from collections import Counter

import networkx as nx
from onnx import GraphProto, ModelProto, TensorProto, helper

from onnxreduce._core.errors import InputError
from onnxreduce._graph import protos

# Protobuf reads messages 100 deep, and each level of If, Loop or Scan takes three.
MOST_NESTING = 30
MOST_NODES = 2_000_000
_MOST_INLINE_VALUES = 2**32
_AGAIN = "Copy or export it again."


def check_structure(model: ModelProto, label: str) -> None:
    if not model.graph.output:
        raise InputError(f"{label} has no outputs: it is truncated, or not an ONNX model. {_AGAIN}")
    if not model.opset_import:
        if 0 < model.ir_version < 3:
            raise InputError(
                f"{label} is of IR version {model.ir_version}, older than any runtime "
                "reads. Export it again with a current tool."
            )
        raise InputError(f"{label} has no operator set: it is truncated. {_AGAIN}")
    _check_nesting(model, label)
    nodes = list(protos.all_nodes(model))
    words = protos.all_names(model).union(*((node.op_type, node.domain) for node in nodes))
    for graph in protos.all_graphs(model):
        words.add(graph.name)
        for each in (*graph.input, *graph.output):
            words.update((each.name, *(dim.dim_param for dim in each.type.tensor_type.shape.dim)))
    # Protobuf hands back bytes for a name that is not UTF-8.
    if not all(isinstance(word, str) for word in words):
        raise InputError(f"{label} has names that are not UTF-8: it is damaged. {_AGAIN}")
    for node in nodes:
        if not node.op_type or not (node.domain or any(node.output)):
            raise InputError(
                f"{label} is not valid: its node {node.name!r} lacks an operator or an output."
            )
    for tensor in protos.all_tensors(model):
        if not tensor.external_data and not 0 <= math.prod(tensor.dims) <= _MOST_INLINE_VALUES:
            raise InputError(
                f"{label} is damaged: its weight {tensor.name!r} cannot be {list(tensor.dims)}. "
                f"{_AGAIN}"
            )
    _check_functions(model, label)


def check_weights(model: ModelProto, label: str) -> None:
    """For a model whose large tensors are external, and say how long they are."""
    for tensor in protos.all_tensors(model):
        lengths = [int(each.value) for each in tensor.external_data if each.key == "length"]
        lengths += [len(tensor.raw_data)] if tensor.HasField("raw_data") else []
        if not lengths or tensor.data_type == TensorProto.STRING:
            continue
        if tensor.data_type not in helper.get_all_tensor_dtypes():
            raise InputError(
                f"{label} has the weight {tensor.name!r} of an unknown type, {tensor.data_type}. "
                "If the model is newer than the onnx package, upgrade that."
            )
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        packed = re.match(r"(?:u?int|float)([246])(?!\d)", dtype.name)
        bits = int(packed[1]) if packed else 8 * dtype.itemsize
        if lengths[0] != (size := -(-math.prod(tensor.dims) * bits // 8)):
            raise InputError(
                f"{label} has {lengths[0]:,} bytes for the weight {tensor.name!r}, but "
                f"{dtype.name} {list(tensor.dims)} takes {size:,}. Its data is damaged, truncated "
                f"or a Git LFS pointer. {_AGAIN}"
            )


def _check_nesting(model: ModelProto, label: str) -> None:
    nodes = [*model.graph.node, *(node for each in model.functions for node in each.node)]
    for _ in range(MOST_NESTING + 1):
        bodies: list[GraphProto] = [body for node in nodes for body in protos.bodies(node)]
        if not bodies:
            return
        nodes = [node for body in bodies for node in body.node]
    raise InputError(f"{label} nests If, Loop and Scan more than {MOST_NESTING} deep, the limit.")


def _check_functions(model: ModelProto, label: str) -> None:
    """Runtimes expand every call, so a few functions can stand for endless nodes."""
    main = ("", "", "")
    scopes = {(f.domain, f.name, f.overload): f.node for f in model.functions}
    calls = {
        scope: Counter((node.domain, node.op_type, node.overload) for node in protos.walk(nodes))
        for scope, nodes in {**scopes, main: model.graph.node}.items()
    }
    dag = nx.DiGraph({scope: [each for each in calls[scope] if each in scopes] for scope in calls})
    if not nx.is_directed_acyclic_graph(dag):
        name = nx.find_cycle(dag)[0][0][1]
        raise InputError(f"{label} is not valid: its function {name!r} calls itself.")
    sizes: dict[tuple[str, str, str], int] = {}
    for scope in reversed(list(nx.topological_sort(dag))):
        sizes[scope] = sum(count * sizes.get(each, 1) for each, count in calls[scope].items())
    if sizes[main] > MOST_NODES:
        raise InputError(
            f"{label} has more than {MOST_NODES:,} nodes with its functions expanded, the limit."
        )
