"""Other ways to write operators that ONNX gives no function body, or a clumsy one."""

from functools import partial, reduce

import numpy as np
from onnx import NodeProto

from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._remedies.patch import Operand, Patch
from onnxreduce._remedies.remedy import Remedy, at_nodes

_BINARY = {"Sum": "Add", "Mean": "Add", "Min": "Min", "Max": "Max"}


def remedies(case: Case) -> list[Remedy]:
    forms = (
        ("pairwise", "Compute {} two operands at a time.", _pairwise),
        ("min-max", "Replace {} with a Max and a Min.", _clip),
        ("keep-nan", "Pass NaN around {} with IsNaN and Where.", _keeping_nan),
        ("matmul", "Replace {} with a MatMul and an Add.", _gemm),
        ("explicit-pads", "Give {} explicit pads in place of ceil_mode.", _pool),
        ("all-axes", "Give {} a scale for every axis, in place of its axes.", _resize),
        ("one-hot", "Replace {} with a sum over one-hot indices.", _scatter_add),
    )
    return [at_nodes(*each) for each in forms]


def _pairwise(patch: Patch, node: NodeProto) -> str | None:
    op, count = _BINARY.get(node.op_type), len(node.input)
    if not op or (op == node.op_type and count < 3) or not patch.element(node.input[0]):
        return None
    total: str = reduce(partial(patch.add, op), node.input)
    is_mean = node.op_type == "Mean"
    return patch.add("Div", total, patch.like(node.input[0], count)) if is_mean else total


def _clip(patch: Patch, node: NodeProto) -> str | None:
    if node.op_type != "Clip" or not patch.element(result := node.input[0]) or patch.opset < 8:
        return None
    for position, (op, bound) in enumerate((("Max", "min"), ("Min", "max")), 1):
        if (value := protos.attribute(node, bound)) is not None:
            result = patch.add(op, result, patch.like(node.input[0], value))
        elif any(node.input[position : position + 1]):
            result = patch.add(op, result, node.input[position])
    return str(result)


def _keeping_nan(patch: Patch, node: NodeProto) -> str | None:
    if node.op_type not in ("Min", "Max", "Relu", "Clip") or patch.opset < 9:
        return None
    if patch.element(node.input[0]) not in ops.SIGNIFICANT_BITS:
        return None
    (result,) = patch.again()
    for name in node.input[:1] if node.op_type == "Clip" else node.input:
        result = patch.add("Where", patch.add("IsNaN", name), name, result)
    return result


def _gemm(patch: Patch, node: NodeProto) -> str | None:
    if node.op_type != "Gemm" or patch.element(node.input[0]) not in ops.SIGNIFICANT_BITS:
        return None

    def scaled(name: str, attribute: str) -> str:
        factor = protos.attribute(node, attribute, 1.0)
        return name if factor == 1 else patch.add("Mul", name, patch.like(node.input[0], factor))

    sides = (
        patch.add("Transpose", name, perm=[1, 0]) if protos.attribute(node, flag) else name
        for name, flag in zip(node.input, ("transA", "transB"), strict=False)
    )
    product = scaled(patch.add("MatMul", *sides), "alpha")
    has_bias = any(node.input[2:])
    return patch.add("Add", product, scaled(node.input[2], "beta")) if has_bias else product


def _pool(patch: Patch, node: NodeProto) -> list[str] | None:
    is_plain = protos.attribute(node, "auto_pad", b"NOTSET") == b"NOTSET"
    counts_pads = protos.attribute(node, "count_include_pad")
    if not (protos.attribute(node, "ceil_mode") and is_plain) or counts_pads:
        return None
    kernel, sizes = protos.attribute(node, "kernel_shape"), (patch.dims(node.input[0]) or [])[2:]
    if len(sizes) != len(kernel) or not all(isinstance(size, int) for size in sizes):
        return None
    rank = len(kernel)
    strides, dilations = (protos.attribute(node, n, [1] * rank) for n in ("strides", "dilations"))
    before, after = np.reshape(protos.attribute(node, "pads", [0] * 2 * rank), (2, rank))
    span, start = (np.array(kernel) - 1) * dilations + 1, np.array(sizes) + before
    last = -((span - start - after) // strides)
    last -= last * strides >= start  # No window starts in the padding.
    after = np.maximum(last * strides + span - start, 0)
    return patch.again(ceil_mode=None, pads=[*before.tolist(), *after.tolist()])


def _resize(patch: Patch, node: NodeProto) -> list[str] | None:
    axes, dims = protos.attribute(node, "axes"), patch.dims(node.input[0]) if node.input else None
    if node.op_type != "Resize" or not axes or dims is None or any(node.input[1::2]):
        return None
    if (given := patch.value(node.input[2])) is None:
        return None
    scales = np.ones(len(dims), np.float32)
    scales[axes] = given
    return patch.again(node.input[0], "", scales, axes=None)


def _scatter_add(patch: Patch, node: NodeProto) -> str | None:
    if node.op_type != "ScatterElements" or protos.attribute(node, "reduction") != b"add":
        return None
    data, indices, updates = node.input
    dims, other = patch.dims(data), patch.dims(indices)
    if not (dims and other and patch.element(indices)):
        return None
    axis = protos.attribute(node, "axis", 0) % len(dims)
    size, rest = dims.pop(axis), other[:axis] + other[axis + 1 :]
    if not isinstance(size, int) or dims != rest or None in dims:
        return None

    def spread(name: Operand) -> str:
        return patch.add("Unsqueeze", name, np.array([axis]))

    slots = patch.like(indices, np.arange(size).reshape([size] + [1] * (len(other) - axis)))
    wide = spread(indices)
    hits = patch.add("Or", patch.add("Equal", wide, slots), patch.add("Equal", wide, slots - size))
    terms = patch.add("Where", hits, spread(updates), patch.like(data, 0))
    return patch.add("Add", data, patch.add("ReduceSum", terms, np.array([axis + 1]), keepdims=0))
