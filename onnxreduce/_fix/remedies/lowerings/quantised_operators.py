"""What ONNX Runtime's quantisers write: in TensorRT's own Q/DQ where that is exact, or in float."""

from collections.abc import Callable
from functools import partial
from typing import Any

from onnx import NodeProto, TensorProto

from onnxreduce._fix.remedies.lowerings import attention, fused
from onnxreduce._fix.remedies.lowerings.carriers import CARRIERS, narrowed
from onnxreduce._fix.remedies.lowerings.lowering import (
    Form,
    all_together,
    lowering,
    needless,
    of_microsoft,
)
from onnxreduce._fix.remedies.lowerings.quantised import (
    INT8,
    MIDDLE,
    UINT8,
    Quantised,
    dynamic_quantize,
    own_levels,
    own_operand,
    own_result,
)
from onnxreduce._fix.remedies.lowerings.quantised_lstm import lstm
from onnxreduce._fix.remedies.lowerings.quantised_products import (
    Product,
    float_product,
    int8_product,
    linear_products,
    product_to_float,
    products,
)
from onnxreduce._fix.remedies.writer import INT32, Value, Writer
from onnxreduce._graph import ops
from onnxreduce._graph.scope import Inapplicable, Scope

_MOVING = ops.named("MaxPool Reshape Flatten Squeeze Unsqueeze Transpose Slice Gather")


def _channels_first(op: str, w: Writer, x: Value, *, channels_last: int = 0, **more: Any) -> Value:
    if not channels_last:
        return w.op(op, x, **more)
    return w.op(op, x.moved(-1, 1), **more).moved(1, -1)


def _softmax(w: Writer, x: Value, *, opset: int, axis: int = -1) -> Value:
    if opset < 13:
        return w.Reshape(w.Softmax(w.Flatten(x, axis=axis), axis=-1), x.shape)
    return w.Softmax(x.moved(axis, -1), axis=-1).moved(-1, axis)


def _applying(op: str) -> Callable[..., Value]:
    return lambda w, *operands, **attributes: w.op(op, *operands, **attributes)


def _dequantised(in_float: bool, formula: Form, w: Writer, *given: Any, **attributes: Any) -> Any:
    """For an operator that takes data, scale and zero point in turn, and then its result's two."""
    conditions = list(given[:1]) if w.node.op_type == "QLinearWhere" else []
    given = given[len(conditions) :]
    given = (*given[2:], *given[:2]) if w.node.op_type == "QLinearConcat" else given
    padded: list[Any] = [*given, None] if len(given) % 3 == 1 else list(given)
    *operands, scale, zero = padded
    sides = [Quantised(*operands[at : at + 3]) for at in range(0, len(operands), 3)]
    floats = [each.in_float() if in_float else own_operand(each) for each in sides]
    if not all(floats):
        return None
    y: Any = formula(w, *conditions, *floats, **attributes)
    if not in_float:
        return own_result(y, scale, zero)
    element = sides[0].data.element
    return narrowed(Quantised(y, scale, zero).rounded(element), element)


def _linear_operators(in_float: bool) -> dict[str, Form]:
    plain = ops.named("Add Mul Sigmoid LeakyRelu Concat Where")
    pools = ops.named("AveragePool GlobalAveragePool")
    formulas: dict[str, Form] = {op: _applying(op) for op in plain}
    formulas |= {op: partial(_channels_first, op) for op in pools}
    if in_float:  # Its result is never symmetric.
        formulas["Softmax"] = _softmax
    return of_microsoft(
        {f"QLinear{op}": partial(_dequantised, in_float, each) for op, each in formulas.items()}
    )


def _own_dequantize(
    w: Writer, *operands: Any, output_dtype: int = 0, **layout: Any
) -> Value | None:
    x = Quantised(*operands, **layout)
    if output_dtype not in (0, x.scale.element):
        return None
    if x.data.element == INT32 and x.data.is_fixed:  # TensorRT quantises a bias by itself.
        return x.in_float().to(x.scale.element)
    if x.data.element not in MIDDLE or not _is_foreign(w.scope, w.node):
        return None
    levels = x.as_int8_weights() or own_levels(x)
    return levels and x.own("DequantizeLinear", levels)


def _moved_in_float(w: Writer, x: Value, *others: Value | None, **_: Any) -> Value | None:
    """TensorRT sees for itself that it can move INT8 values between a DQ and a Q."""
    quantize = w.scope.producer(x.name, "QuantizeLinear")
    if quantize is None or w.gives(1) or not (source := Quantised.at(w, quantize)).scale.is_single:
        return None
    floats = own_operand(Quantised(x, source.scale, source.zero))
    return floats and own_result(w.emit(w.node, [floats, *others])[0], source.scale, source.zero)


def _quantize(
    w: Writer, *operands: Any, output_dtype: int = 0, saturate: int = 1, **layout: Any
) -> Value:
    """Integers always saturate."""
    x = Quantised(*operands, **layout)
    element = x.zero.element if x.zero else output_dtype or UINT8
    return narrowed(x.rounded(element), element)


def _dequantize(w: Writer, *operands: Any, output_dtype: int = 0, **layout: Any) -> Value:
    x = Quantised(*operands, **layout)
    return x.in_float().to(output_dtype or x.scale.element)


def _attention(
    product: Product,
    w: Writer,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    zeros = x_zero, weight_zero
    packed = product_to_float(product, w, x, weights, x_scale, weight_scale, *zeros, bias)
    return attention.of_projections(w, packed, mask, past, None, **attributes)


def _embedding(w: Writer, ids: Value, segments: Value | None, *given: Any, **more: Any) -> Any:
    tables, mask, scales, zeros = given[:5], given[5], given[6:11], given[11:]
    if len(zeros) != len(tables):
        raise Inapplicable("it lacks a zero point")
    triples = zip(tables, scales, zeros, strict=True)
    floats = [each[0] and Quantised(*each).in_float() for each in triples]
    return fused.embedding(w, ids, segments, *[*floats, mask], **more)


def _is_foreign(scope: Scope, node: NodeProto) -> bool:
    """False for what TensorRT has: Q/DQ nodes that are signed and symmetric, and their readers."""
    if node.op_type in ("Conv", "MatMul", "Gemm"):
        makers = (scope.producer(name, "DequantizeLinear") for name in node.input[:2])
        return any(each and _is_foreign(scope, each) for each in makers)
    if node.domain or node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return True
    element = scope.element((node.output if node.op_type == "QuantizeLinear" else node.input)[0])
    is_signed = element in (INT8, TensorProto.INT4) or element not in (*CARRIERS, INT32, 0)
    zero = scope.value(node.input[2]) if any(node.input[2:]) else None
    has_offset = any(node.input[2:]) and (zero is None or bool(zero.astype(int).any()))
    return has_offset or not is_signed


OWN_QDQ = lowering(
    "own-qdq",
    "Write {} with TensorRT's own Q/DQ nodes, which are INT8 and symmetric.",
    {
        **dict.fromkeys(("DequantizeLinear", "com.microsoft.DequantizeLinear"), _own_dequantize),
        "QuantizeLinear": needless,
        **dict.fromkeys(_MOVING, _moved_in_float),
        **linear_products(None),
        **_linear_operators(in_float=False),
    },
    kind=all_together,
)
INT8_PRODUCTS = lowering(
    "int8-products",
    "Compute {} with INT8 Q/DQ nodes, and correct the result for the zero points.",
    {
        **dict.fromkeys(sorted(ops.QDQ), needless),
        **products(int8_product),
        **of_microsoft({"QAttention": partial(_attention, int8_product)}),
    },
    kind=all_together,
)
_PAIR: dict[str, Form] = {"QuantizeLinear": _quantize, "DequantizeLinear": _dequantize}
IN_FLOAT = lowering(
    "float-arithmetic",
    "Compute the quantisation at {} in floating point, which gives up INT8 kernels there.",
    {
        **_PAIR,
        **of_microsoft(_PAIR),
        "DynamicQuantizeLinear": dynamic_quantize,
        **products(float_product),
        **_linear_operators(in_float=True),
        **of_microsoft(
            {
                "QAttention": partial(_attention, float_product),
                "QEmbedLayerNormalization": _embedding,
                "DynamicQuantizeLSTM": lstm,
            }
        ),
    },
    kind=_is_foreign,
)
