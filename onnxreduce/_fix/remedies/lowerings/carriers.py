"""Integers of a type that TensorRT lacks, carried in one that it has.

Each node is lowered by itself, between a Cast that widens and one that narrows. Where the two meet
they cancel, so the narrow type is left only at the model's inputs and outputs.
"""

import numpy as np
from onnx import ModelProto, TensorProto, helper

from onnxreduce._fix.remedies.writer import BOOL, FLOAT, INT32, INT64, Value
from onnxreduce._graph import protos
from onnxreduce._graph.editor import tidy

# Classic TensorRT casts UINT8 only to and from floats. UINT64 is carried as its bits.
CARRIERS: dict[int, int] = {
    **dict.fromkeys((TensorProto.INT4, TensorProto.UINT4), FLOAT),
    **dict.fromkeys((TensorProto.INT8, TensorProto.UINT8), FLOAT),
    **dict.fromkeys((TensorProto.INT16, TensorProto.UINT16, BOOL), INT32),
    **dict.fromkeys((TensorProto.UINT32, TensorProto.UINT64), INT64),
}
_WIDENED, _NARROWED = "widened", "narrowed"


def widened(x: Value) -> Value:
    return _cast(x, CARRIERS[x.element], _WIDENED) if x.element in CARRIERS else x


def narrowed(x: Value, element: int) -> Value:
    """The values must be ones that the type holds."""
    if element not in CARRIERS:
        return x.to(element)
    return _cast(x.to(CARRIERS[element]), element, _NARROWED)


def as_integers(x: Value) -> Value:
    wide = widened(x)
    return wide.to(INT32) if wide.element == FLOAT else wide


def wrapped(x: Value, element: int) -> Value:
    """Integers in that type, around whose limits they wrap."""
    if element not in CARRIERS or element == TensorProto.UINT64:
        return narrowed(x, element)
    limits = np.iinfo(helper.tensor_dtype_to_np_dtype(element))
    x, low, count = x.to(INT64) if limits.bits > 16 else x, int(limits.min), 2**limits.bits
    return narrowed((x - low) % count + low if low else x % count, element)


def is_ours(node_name: str) -> bool:
    return bool(_label(node_name) in (_WIDENED, _NARROWED))


def without_round_trips(model: ModelProto) -> ModelProto:
    """A copy in which nothing is narrowed only to be widened again."""
    model = protos.copy(model)
    nodes = list(protos.walk(model.graph.node))
    wide = {node.output[0]: node.input[0] for node in nodes if _label(node.name) == _NARROWED}
    for node in (each for each in nodes if _label(each.name) == _WIDENED):
        node.input[0] = wide.get(node.input[0], node.input[0])
    for graph in reversed(protos.all_graphs(model)):
        tidy(graph)
    return model


def _cast(x: Value, element: int, label: str) -> Value:
    return x.w.emit(helper.make_node("Cast", [], ["y"], to=element), [x], label)[0]


def _label(node_name: str) -> str:
    return node_name.rpartition("/")[2].partition("_")[0]
