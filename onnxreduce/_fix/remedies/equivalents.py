"""Other ways to write operators that ONNX gives no function body, or a clumsy one."""

from functools import partial, reduce

import numpy as np
from onnx import NodeProto, TensorProto

from onnxreduce._fix.remedies.remedy import at_nodes
from onnxreduce._graph import ops, protos
from onnxreduce._graph.scope import Inapplicable, Scope

_BINARY = {"Sum": "Add", "Mean": "Add", "Min": "Min", "Max": "Max"}
_ARITHMETIC_OF_LOGIC = {"And": "Mul", "Or": "Add", "Xor": "Sub"}


def _pairwise(scope: Scope, node: NodeProto) -> str | None:
    op, count = _BINARY.get(node.op_type), len(node.input)
    if not op or (op == node.op_type and count < 3):
        return None
    terms = list(node.input)
    if node.op_type == "Mean":  # The sum of the operands themselves could overflow.
        terms = [scope.add("Div", name, scope.like(name, count)) for name in terms]
    return reduce(partial(scope.add, op), terms)


def _clip(scope: Scope, node: NodeProto) -> str | None:
    if node.op_type != "Clip":
        return None
    scope.require_opset(8)
    result = node.input[0]
    for position, (op, bound) in enumerate((("Max", "min"), ("Min", "max")), 1):
        if (value := protos.attribute(node, bound)) is not None:
            result = scope.add(op, result, scope.like(node.input[0], value))
        elif any(node.input[position : position + 1]):
            result = scope.add(op, result, node.input[position])
    return str(result)


def _keeping_nan(scope: Scope, node: NodeProto) -> str | None:
    if node.op_type not in ("Min", "Max", "Relu", "Clip"):
        return None
    scope.require_opset(9)
    _require_floats(scope, node)
    (result,) = scope.again()
    for name in node.input[:1] if node.op_type == "Clip" else node.input:
        result = scope.add("Where", scope.add("IsNaN", name), name, result)
    return result


def _gemm(scope: Scope, node: NodeProto) -> str | None:
    if node.op_type != "Gemm":
        return None
    _require_floats(scope, node)

    def scaled(name: str, attribute: str) -> str:
        factor = protos.attribute(node, attribute, 1.0)
        return name if factor == 1 else scope.add("Mul", name, scope.like(node.input[0], factor))

    sides = (
        scope.add("Transpose", name, perm=[1, 0]) if protos.attribute(node, flag) else name
        for name, flag in zip(node.input, ("transA", "transB"), strict=False)
    )
    product = scaled(scope.add("MatMul", *sides), "alpha")
    has_bias = any(node.input[2:]) and protos.attribute(node, "beta", 1.0) != 0
    return scope.add("Add", product, scaled(node.input[2], "beta")) if has_bias else product


def _with_matrices(scope: Scope, node: NodeProto) -> str | None:
    if node.op_type != "MatMul":
        return None
    is_a_row, is_a_column = (len(scope.dims(name) or ()) == 1 for name in node.input)
    if not (is_a_row or is_a_column):
        return None
    scope.require_opset(11)
    left, right = node.input
    left = scope.add_along("Unsqueeze", left, [0]) if is_a_row else left
    right = scope.add_along("Unsqueeze", right, [1]) if is_a_column else right
    (product,) = scope.again(left, right)
    return scope.add_along("Squeeze", product, [-2] * is_a_row + [-1] * is_a_column)


def _in_integers(scope: Scope, node: NodeProto) -> str | None:
    if not (op := _ARITHMETIC_OF_LOGIC.get(node.op_type)):
        return None
    scope.require_opset(7)
    numbers = (scope.add("Cast", name, to=TensorProto.INT32) for name in node.input)
    return scope.add("Cast", scope.add(op, *numbers), to=TensorProto.BOOL)


def _pool(scope: Scope, node: NodeProto) -> list[str] | None:
    if not protos.attribute(node, "ceil_mode"):
        return None
    is_automatic = protos.attribute(node, "auto_pad", b"NOTSET") != b"NOTSET"
    if is_automatic or protos.attribute(node, "count_include_pad"):
        raise Inapplicable("it has auto_pad or count_include_pad")
    kernel, sizes = protos.attribute(node, "kernel_shape"), (scope.dims(node.input[0]) or [])[2:]
    if len(sizes) != len(kernel) or not all(isinstance(size, int) for size in sizes):
        raise Inapplicable("the size of its input is not fixed")
    rank = len(kernel)
    strides, dilations = (protos.attribute(node, n, [1] * rank) for n in ("strides", "dilations"))
    before, after = np.reshape(protos.attribute(node, "pads", [0] * 2 * rank), (2, rank))
    span, start = (np.array(kernel) - 1) * dilations + 1, np.array(sizes) + before
    last = -((span - start - after) // strides)
    last -= last * strides >= start  # No window starts in the padding.
    after = np.maximum(last * strides + span - start, 0)
    return scope.again(ceil_mode=None, pads=[*before.tolist(), *after.tolist()])


def _resize(scope: Scope, node: NodeProto) -> list[str] | None:
    if node.op_type != "Resize" or not (axes := protos.attribute(node, "axes")):
        return None
    dims = scope.dims(node.input[0])
    if dims is None or any(node.input[1::2]) or (given := scope.value(node.input[2])) is None:
        raise Inapplicable("it needs a known rank, constant scales and no roi")
    scales = np.ones(len(dims), np.float32)
    scales[axes] = given
    return scope.again(node.input[0], "", scales, axes=None)


def _require_floats(scope: Scope, node: NodeProto) -> None:
    if scope.element(node.input[0]) not in ops.SIGNIFICANT_BITS:
        raise Inapplicable("it is for floating-point types")


REMEDIES = (
    at_nodes("pairwise", "Compute {} two operands at a time.", _pairwise),
    at_nodes("min-max", "Replace {} with a Max and a Min.", _clip),
    at_nodes("keep-nan", "Pass NaN around {} with IsNaN and Where.", _keeping_nan),
    at_nodes("matmul", "Replace {} with a MatMul and an Add.", _gemm),
    at_nodes("matrices", "Give {} a matrix in place of its 1-D operand.", _with_matrices),
    at_nodes("integer-logic", "Compute {} in integers, between Casts.", _in_integers),
    at_nodes("explicit-pads", "Give {} explicit pads in place of ceil_mode.", _pool),
)
ALL_AXES = at_nodes("all-axes", "Give {} a scale for every axis, in place of its axes.", _resize)
