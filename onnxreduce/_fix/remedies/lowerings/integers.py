"""Operators on integer types that TensorRT lacks, or lacks them for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from onnxreduce._fix.remedies.lowerings import carriers
from onnxreduce._fix.remedies.lowerings.carriers import CARRIERS, as_integers, narrowed, widened
from onnxreduce._fix.remedies.lowerings.lowering import Form, lowering
from onnxreduce._fix.remedies.writer import BOOL, FLOAT, INT32, INT64, Value, Writer
from onnxreduce._graph import ops, protos
from onnxreduce._graph.scope import Inapplicable, Scope

_UINT64 = TensorProto.UINT64
_SIGN_BIT = np.int64(np.iinfo(np.int64).min)
_MOVING = ops.named(
    "Identity Reshape Flatten Squeeze Unsqueeze Transpose Concat Split Slice Gather GatherND Trilu "
    "Tile GatherElements Expand Pad ScatterND ScatterElements Equal NonZero Where Shape Size "
    "DepthToSpace SpaceToDepth Compress ReverseSequence"
)
_ORDERING = ops.named(
    "Min Max Clip ReduceMin ReduceMax ArgMin ArgMax TopK MaxPool Less LessOrEqual Greater "
    "GreaterOrEqual"
)
_COMPUTING = ops.named("Add Sub Mul Neg Abs Sign Relu MatMul")
_DIGIT_BITS = 4
NARROW_INTEGERS = "narrow integers"
"""The kind of every node that has such a tensor."""


def _again(
    w: Writer,
    operands: tuple[Value | None, ...],
    widen: Callable[[Value], Value],
    narrow: Callable[[Value, int], Value],
) -> list[Value] | None:
    """The node itself, with its data in another type. A Where's first operand is no data."""
    first = int(w.node.op_type == "Where")
    data = operands[first]
    if data is None or data.element not in CARRIERS:
        return None
    if protos.attribute(w.node, "reduction", b"none") != b"none":
        raise Inapplicable("a reduction would not wrap around in a wider type")
    wide = [
        widen(each) if each and at >= first and each.element == data.element else each
        for at, each in enumerate(operands)
    ]
    return [
        narrow(result, data.element) if w.scope.element(name) == data.element else result
        for name, result in zip(w.node.output, w.emit(w.node, wide), strict=True)
    ]


def _moving(w: Writer, *operands: Value | None, **_: Any) -> list[Value] | None:
    return _again(w, operands, widened, narrowed)


def _ordering(w: Writer, *operands: Value | None, **_: Any) -> list[Value] | None:
    def widen(x: Value) -> Value:
        wide = widened(x)
        if x.element == _UINT64:
            return wide + _SIGN_BIT
        # FP32 holds them too, and several of these operators have no kernel for integers.
        return wide.to(FLOAT) if wide.element == INT32 else wide

    def narrow(x: Value, element: int) -> Value:
        return narrowed(x + _SIGN_BIT if element == _UINT64 else x, element)

    return _again(w, operands, widen, narrow)


def _computing(w: Writer, *operands: Value | None, **_: Any) -> list[Value] | None:
    if w.node.op_type in ("Abs", "Sign") and w.scope.element(w.node.input[0]) == _UINT64:
        raise Inapplicable("INT64 would take the highest bit for a sign")
    return _again(w, operands, as_integers, carriers.wrapped)


def _dividing(w: Writer, x: Value, divisor: Value, **_: Any) -> Value | list[Value] | None:
    if x.element != _UINT64:
        return _again(w, (x, divisor), as_integers, carriers.wrapped)
    quotient, rest = _unsigned_division(widened(x), widened(divisor))
    return narrowed(quotient if w.node.op_type == "Div" else rest, _UINT64)


def _unsigned_division(x: Value, divisor: Value) -> tuple[Value, Value]:
    """Half of `x` is a positive INT64, and dividing that misses the quotient by at most 1."""
    half = _floored(x, 2)
    half = x.w.Where(x < 0, half + _SIGN_BIT, half)
    quotient = x.w.Where(divisor < 0, 0, half / divisor * 2)
    is_short = (x - quotient * divisor + _SIGN_BIT) >= (divisor + _SIGN_BIT)
    quotient = quotient + is_short.to(INT64)
    return quotient, x - quotient * divisor


def _floored(x: Value, divisor: Value | int) -> Value:
    return (x - x % divisor) / divisor


def _cast(w: Writer, x: Value, *, to: int, saturate: int = 1) -> Value | None:
    narrow = CARRIERS.keys() - {BOOL}
    if narrow.isdisjoint((x.element, to)) or carriers.is_ours(w.node.name):
        return None
    wide = widened(x)
    if to in ops.SIGNIFICANT_BITS and x.element == _UINT64:
        return (wide.to(FLOAT) + (wide < 0).to(FLOAT) * 2.0**64).to(to)
    if to not in narrow:
        return wide.to(to) if saturate else w.Cast(wide, to=to, saturate=0)
    if to == _UINT64 and x.element in ops.SIGNIFICANT_BITS:
        wide = w.Where(wide < 2.0**63, wide, wide - 2.0**64)
    return carriers.wrapped(wide.to(INT64 if INT64 in (wide.element, CARRIERS[to]) else INT32), to)


def _filled(w: Writer, shape: Value, *, value: TensorProto | None = None) -> Value | None:
    if value is None or value.data_type not in CARRIERS.keys() - {BOOL}:
        return None
    carrier = helper.tensor_dtype_to_np_dtype(CARRIERS[value.data_type])
    return narrowed(w.full(shape, numpy_helper.to_array(value).astype(carrier)), value.data_type)


def _resized(w: Writer, *operands: Value | None, **_: Any) -> list[Value] | None:
    def narrow(x: Value, element: int) -> Value:
        limits = np.iinfo(helper.tensor_dtype_to_np_dtype(element))
        whole = w.Round(x) if protos.attribute(w.node, "antialias") else x.to(INT32).to(FLOAT)
        return narrowed(whole.at_least(limits.min).at_most(limits.max), element)

    return _again(w, operands, lambda x: widened(x).to(FLOAT), narrow)


def _kind(scope: Scope, node: NodeProto) -> str:
    """Booleans are refused by only a few operators, and the other types by all."""
    elements = {scope.element(name) for name in (*node.input, *node.output)}
    return node.op_type if elements.isdisjoint(CARRIERS.keys() - {BOOL}) else NARROW_INTEGERS


WIDER_TYPE = lowering(
    "wider-type",
    "Compute {} in a wider type, which wraps around as the narrow one does.",
    {
        **dict.fromkeys(_MOVING, _moving),
        **dict.fromkeys(_ORDERING, _ordering),
        **dict.fromkeys(_COMPUTING, _computing),
        **dict.fromkeys(("Div", "Mod"), _dividing),
        "Cast": _cast,
        "ConstantOfShape": _filled,
        "Resize": _resized,
    },
    kind=_kind,
)


def _shifted(w: Writer, x: Value, by: Value, *, direction: str) -> Value:
    bits, wide = 8 * x.dtype.itemsize, as_integers(x)
    powers = np.left_shift(np.uint64(1), np.arange(bits, dtype=np.uint64)).astype(wide.dtype)
    count = as_integers(by)
    is_inside = (count >= 0) & (count < bits)
    power = w.constant(powers).take(w.Where(is_inside, count, 0))
    if direction == "LEFT":
        return carriers.wrapped(w.Where(is_inside, wide * power, 0), x.element)
    if x.dtype.kind == "u":
        result = _unsigned_division(wide, power)[0] if x.element == _UINT64 else wide / power
        return narrowed(w.Where(is_inside, result, 0), x.element)
    sign = -(wide < 0).to(wide.element)
    return narrowed(w.Where(is_inside & (power > 0), _floored(wide, power), sign), x.element)


def _both_bits(w: Writer, a: Value, b: Value, bits: int) -> Value:
    """And, by a table of digits. The signs are the digits that go on for ever."""
    for x, mask in ((a, b), (b, a)):
        count = None if mask.known is None else mask.known + 1
        if count is not None and ((count > 0) & (count & (count - 1) == 0)).all():
            return x % w.constant(count)
    base = 2**_DIGIT_BITS
    table = w.constant(np.bitwise_and.outer(*[np.arange(base, dtype=a.dtype)] * 2).ravel())
    digits = []
    for _ in range(bits // _DIGIT_BITS):
        digits.append(table.take(a % base * base + b % base))
        a, b = _floored(a, base), _floored(b, base)
    result = -(a * b)
    for digit in reversed(digits):
        result = result * base + digit
    return result


def _bitwise(formula: Callable[[Value, Value], Value], w: Writer, a: Value, b: Value) -> Value:
    """`formula` takes the sum of the operands and the bits that both have."""
    left, right = as_integers(a), as_integers(b)
    both = _both_bits(w, left, right, 8 * a.dtype.itemsize)
    return narrowed(formula(left + right, both), a.element)


_BITS: dict[str, Form] = {
    "BitShift": _shifted,
    "BitwiseAnd": partial(_bitwise, lambda total, both: both),
    "BitwiseOr": partial(_bitwise, lambda total, both: total - both),
    "BitwiseXor": partial(_bitwise, lambda total, both: total - both - both),
    "BitwiseNot": lambda w, x: carriers.wrapped(-1 - as_integers(x), x.element),
}
BITS = lowering("bit-arithmetic", "Compute {} with integer arithmetic.", _BITS)


def _summed_products(w: Writer, a: Value, b: Value) -> Value | None:
    """Floats would round, so all products are held at once."""
    if a.element not in (INT32, INT64):
        return None
    if b.rank == 1:
        return (a * b).sum(-1)
    return (a.before(1) * (b.unsqueeze(-3) if a.rank > 1 else b)).sum(-2)


def _rectified(w: Writer, x: Value) -> Value | None:
    return x.at_least(0) if x.element in (INT32, INT64) else None


INTEGER_ARITHMETIC = lowering(
    "integer-arithmetic",
    "Compute {} with operators that take integers.",
    {"MatMul": _summed_products, "Relu": _rectified},
)
