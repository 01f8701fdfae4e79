"""A quantised model in a form for which ONNX Runtime, as the reference, takes no short cut."""

import numpy as np
from onnx import NodeProto, TensorProto

from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.scope import Operand, Scope

# By operator: the position of the activations' zero point, and of each weight and its zero point.
_PRODUCTS = {
    "MatMulInteger": (2, {1: 3}),
    "ConvInteger": (2, {1: 3}),
    "QLinearConv": (2, {3: 5}),
    "QLinearMatMul": (2, {3: 5}),
    "QGemm": (2, {3: 5}),
    "MatMulIntegerToFloat": (4, {1: 5}),
    "DynamicQuantizeMatMul": (0, {1: 3}),
    "DynamicQuantizeLSTM": (0, {1: 9, 2: 11}),
    "QAttention": (6, {1: 7}),
}


def with_exact_kernels(case: Case) -> Case:
    """The same function, whose results do not depend on the CPU."""
    nodes = protos.all_nodes(case.model)
    if not any(node.op_type in _PRODUCTS or node.op_type == "MatMulNBits" for node in nodes):
        return case
    (editor := Editor(case)).rewrite(_exactly)
    return editor.case()


def _exactly(scope: Scope, node: NodeProto) -> list[str] | None:
    if node.op_type == "MatMulNBits":  # A level lets it round its activations to INT8.
        return scope.again(accuracy_level=None)
    if node.op_type not in _PRODUCTS:
        return None
    # On x86 without VNNI, products of UINT8 and INT8 saturate. Those of two UINT8 do not.
    own_zero, zero_of = _PRODUCTS[node.op_type]
    names = [*node.input, *[""] * (max(zero_of.values()) + 1 - len(node.input))]
    is_signed = TensorProto.INT8 in map(scope.element, (names[0], names[own_zero]))
    if is_signed or any(scope.element(names[each]) != TensorProto.INT8 for each in zero_of):
        return None

    def unsigned(name: str) -> str:
        shifted = scope.add("Add", scope.add("Cast", name, to=TensorProto.INT32), np.int32(128))
        return scope.add("Cast", shifted, to=TensorProto.UINT8)

    operands: list[Operand] = list(names)
    for weights, zero in zero_of.items():
        operands[weights] = unsigned(names[weights])
        operands[zero] = unsigned(names[zero]) if names[zero] else np.uint8(128)
    return scope.again(*operands)
