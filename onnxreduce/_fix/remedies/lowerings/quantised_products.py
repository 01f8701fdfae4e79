"""Convolutions and matrix products of quantised tensors.

FP32 and TF32 hold 8-bit levels exactly, so the product is taken of those and scaled afterwards, as
an integer kernel does it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxreduce._fix.remedies.lowerings.carriers import narrowed
from onnxreduce._fix.remedies.lowerings.quantised import (
    MIDDLE,
    Quantised,
    dynamic_quantize,
    own_levels,
    own_operand,
    own_result,
)
from onnxreduce._fix.remedies.writer import FLOAT, INT32, Value, Writer
from onnxreduce._graph.scope import Inapplicable

Product = Callable[..., Value]
"""Takes "Conv" or "MatMul", two `Quantised` and attributes. Returns the product of their levels."""


def float_product(op: str, a: Quantised, b: Quantised, **attributes: Any) -> Value:
    return a.data.w.op(op, a.centred(), _right_operand(b.centred(), attributes), **attributes)


def int8_product(op: str, a: Quantised, b: Quantised, **attributes: Any) -> Value:
    """Between Q/DQ nodes with a scale of 1. What the zero point adds is a constant per channel."""
    w, weights = a.data.w, b.as_int8_weights()
    if weights is None or a.data.element not in MIDDLE or not a.zeros().is_single:
        raise Inapplicable("it needs 8-bit activations, and weights that fit INT8 with no offset")
    if attributes.get("auto_pad", "NOTSET").startswith("SAME"):
        raise Inapplicable("it has auto_pad")
    left, weights = a.centred(), _right_operand(weights, attributes)
    if any(pads := attributes.pop("pads", ())):
        left = w.Pad(left, [0, 0, *pads[: len(pads) // 2], 0, 0, *pads[len(pads) // 2 :]])
    offset, unit = MIDDLE[a.data.element] - a.zeros(), (np.float32(1), np.int8(0))
    left = w.DequantizeLinear(w.QuantizeLinear(left - offset, *unit), *unit)
    product = w.op(op, left, w.DequantizeLinear(weights, *unit), **attributes)
    values = weights.constant("its weights").astype(np.float32)
    if op == "Conv":
        sums = values.sum(tuple(range(1, values.ndim)), keepdims=True)[:, 0]
    else:
        sums = values.sum(max(values.ndim - 2, 0), keepdims=values.ndim > 2)
    return product + offset * w.constant(sums)


def _right_operand(b: Value, attributes: dict[str, Any]) -> Value:
    return b.transpose(1, 0) if attributes.pop("transB", 0) else b


def _channel_axis(op: str, attributes: dict[str, Any]) -> int:
    return 0 if op == "Conv" or attributes.get("transB") else -1


def _per_channel(op: str, values: Value, weights: Value) -> Value:
    """In a shape that broadcasts along the channels of the product."""
    return values.before(weights.rank - 2) if op == "Conv" and values.rank == 1 else values


def integer_operator(
    product: Product,
    op: str,
    w: Writer,
    a: Value,
    b: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    **attributes: Any,
) -> Value:
    one = w.constant(np.float32(1))
    right = Quantised(b, one, b_zero, _channel_axis(op, attributes))
    return product(op, Quantised(a, one, a_zero, -2), right, **attributes).to(INT32)


def scaled_product(
    product: Product, op: str, a: Quantised, b: Quantised, bias: Value | None, **attributes: Any
) -> tuple[Value, Value]:
    """The product of the levels with a bias in the same steps, and the size of a step."""
    if not a.scale.is_single:
        raise Inapplicable("its activations have several scales")
    total = product(op, a, b, **attributes)
    total = total + _per_channel(op, bias.to(FLOAT), b.data) if bias else total
    return total, _per_channel(op, a.spread(a.scale) * b.scale.to(FLOAT), b.data)


def linear_operator(
    product: Product | None, op: str, w: Writer, *operands: Any, **attributes: Any
) -> Value | None:
    """QLinearConv and QLinearMatMul. With no `product`, between Q/DQ nodes if all is symmetric."""
    if attributes.pop("channels_last", 0):
        raise Inapplicable("its channels come last")
    a, b = Quantised(*operands[:3]), Quantised(*operands[3:6])
    b = replace(b, axis=_channel_axis(op, attributes))
    rest: list[Any] = [*operands[6:], None, None, None]
    y_scale, y_zero, bias = rest[:3]
    alpha = attributes.pop("alpha", 1.0)
    if product is None:
        sides = own_operand(a), b.as_int8_weights() or own_levels(b)
        if not (sides[0] and sides[1]):
            return None
        right = _right_operand(b.own("DequantizeLinear", sides[1]), attributes)
        shift = bias and bias.to(FLOAT) * (a.spread(a.scale) * b.scale.to(FLOAT))
        y = w.op(op, sides[0], right, shift if op == "Conv" else None, **attributes)
        y = y + shift if shift and op != "Conv" else y
        y = y if alpha == 1 else y * alpha
        return own_result(y, y_scale, y_zero) if y_scale else y
    total, step = scaled_product(product, op, a, b, bias, **attributes)
    step = step if alpha == 1 else step * alpha
    if y_scale is None:
        return total * step
    result = Quantised(total, y_scale, y_zero)
    steps = total * (step / result.spread(y_scale))
    return narrowed(result.nearest(steps, y_zero.element), y_zero.element)


def gemm_operator(
    product: Product | None, w: Writer, *operands: Any, transA: int = 0, **attributes: Any
) -> Value | None:
    if transA:
        raise Inapplicable("its activations are transposed")
    bias, y_scale, y_zero = [*operands[6:], None, None, None][:3]
    return linear_operator(product, "MatMul", w, *operands[:6], y_scale, y_zero, bias, **attributes)


def product_to_float(
    product: Product,
    w: Writer,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sides = Quantised(a, a_scale, a_zero), Quantised(b, b_scale, b_zero, -1)
    total, step = scaled_product(product, "MatMul", *sides, None)
    y = (total * step).to(a_scale.element)
    return y + bias if bias else y


def dynamic_product(
    product: Product,
    w: Writer,
    x: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    a, a_scale, a_zero = dynamic_quantize(w, x)
    return product_to_float(product, w, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def between_dequantizers(
    product: Product, w: Writer, x: Value, weights: Value, bias: Value | None = None, **given: Any
) -> Value | None:
    """A Conv, a MatMul or a Gemm whose operands both come from a DequantizeLinear."""
    makers = [w.scope.producer(each.name, "DequantizeLinear") for each in (x, weights)]
    sides = [Quantised.at(w, each) for each in makers if each]
    op = "Conv" if w.node.op_type == "Conv" else "MatMul"
    factors = given.pop("alpha", 1), given.pop("beta", 1)
    if len(sides) < 2 or given.pop("transA", 0) or factors != (1, 1):
        return None
    a, b = sides
    is_per_channel = b.axis % weights.rank == _channel_axis(op, given) % weights.rank
    if b.block_size or not (a.scale.is_single and (b.scale.is_single or is_per_channel)):
        return None
    if product is int8_product and a.is_symmetric(a.data.element):
        return None
    total, step = scaled_product(product, op, a, b, None, **given)
    y = (total * step).to(x.element)
    return y + _per_channel(op, bias, weights) if bias else y


def products(product: Product) -> dict[str, Callable[..., Value | None]]:
    """By operator; those of ONNX Runtime are under their full names."""
    return {
        "MatMulInteger": partial(integer_operator, product, "MatMul"),
        "ConvInteger": partial(integer_operator, product, "Conv"),
        "com.microsoft.MatMulIntegerToFloat": partial(product_to_float, product),
        "com.microsoft.DynamicQuantizeMatMul": partial(dynamic_product, product),
        **dict.fromkeys(("Conv", "MatMul", "Gemm"), partial(between_dequantizers, product)),
        **linear_products(product),
    }


def linear_products(product: Product | None) -> dict[str, Callable[..., Value | None]]:
    return {
        "QLinearConv": partial(linear_operator, product, "Conv"),
        "QLinearMatMul": partial(linear_operator, product, "MatMul"),
        "com.microsoft.QGemm": partial(gemm_operator, product),
    }
