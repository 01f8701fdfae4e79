"""A quantised tensor, as the whole numbers that it holds: its levels."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx import NodeProto, TensorProto, helper

from onnxreduce._fix.remedies.lowerings.carriers import CARRIERS, narrowed, widened
from onnxreduce._fix.remedies.writer import FLOAT, INT32, Value, Writer
from onnxreduce._graph import protos
from onnxreduce._graph.scope import Inapplicable

INT8, UINT8 = int(TensorProto.INT8), int(TensorProto.UINT8)
MIDDLE = {INT8: 0, UINT8: 128}


@dataclass(frozen=True)
class Quantised:
    """The operands of a Q or DQ node, with its attributes."""

    data: Value
    scale: Value
    zero: Value | None = None
    axis: int = 1
    block_size: int = 0

    @classmethod
    def at(cls, w: Writer, node: NodeProto) -> "Quantised":
        data, scale, *zero = (w.tensor(name) for name in node.input if name)
        axis, block_size = (protos.attribute(node, *e) for e in (("axis", 1), ("block_size", 0)))
        return cls(data, scale, next(iter(zero), None), axis, block_size)

    def spread(self, parameter: Value) -> Value:
        """The scale or the zero point in FP32, in a shape that broadcasts to the data's."""
        data, wide = self.data, widened(parameter).to(FLOAT)
        if parameter.is_single:
            return wide.reshape() if parameter.rank else wide
        if self.block_size:
            return wide.take(data.w.range(data.size(self.axis)) / self.block_size, self.axis)
        return wide.before(data.rank - 1 - self.axis % data.rank) if wide.rank == 1 else wide

    def levels(self) -> Value:
        """Of the data, which is quantised already."""
        w, data = self.data.w, self.data
        if quantize := w.scope.producer(data.name, "QuantizeLinear"):
            return Quantised.at(w, quantize).rounded(data.element)
        if data.element not in (*CARRIERS, INT32):
            raise Inapplicable("it is for integers")
        return widened(data).to(FLOAT)

    def centred(self) -> Value:
        """The levels less the zero point."""
        return self.levels() if self.has_zero(0) else self.levels() - self.zeros()

    def zeros(self) -> Value:
        return self.spread(self.zero or self.data.w.constant(np.float32(0)))

    def in_float(self) -> Value:
        return self.centred() * self.spread(self.scale)

    def rounded(self, element: int) -> Value:
        """The levels of the data, which is in floating point."""
        return self.nearest(self.data.to(FLOAT) / self.spread(self.scale), element)

    def nearest(self, steps: Value, element: int) -> Value:
        """The levels that lie about so many steps from the zero point."""
        if element not in CARRIERS:
            raise Inapplicable("it is for integers")
        w, dtype = steps.w, helper.tensor_dtype_to_np_dtype(element)
        limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        levels = w.Round(steps) if self.has_zero(0) else w.Round(steps) + self.zeros()
        return w.Clip(levels, int(limits.min), int(limits.max))

    def has_zero(self, level: int) -> bool:
        zero = np.zeros(()) if self.zero is None else self.zero.known
        return zero is not None and bool((zero.astype(np.int32) == level).all())

    def is_symmetric(self, element: int) -> bool:
        """Whether INT8 with no zero point has the same levels."""
        return element in MIDDLE and self.has_zero(MIDDLE[element])

    def as_int8_weights(self) -> Value | None:
        """The centred levels, if they are constants that INT8 holds."""
        values = self.centred().known if self.data.is_fixed else None
        if values is None or not -128 <= values.min(initial=0) <= values.max(initial=0) <= 127:
            return None
        return self.data.w.constant(values.astype(np.int8))

    def own(self, op: str, data: Value) -> Value:
        """TensorRT's own Q or DQ with this scale."""
        scale = self.scale.reshape() if self.scale.is_single and self.scale.rank else self.scale
        zero = np.zeros(scale.constant("its scale").shape, np.int8)
        axis = self.axis if scale.rank else None
        return data.w.op(op, data, scale, zero, axis=axis, block_size=self.block_size or None)


def own_levels(x: Quantised) -> Value | None:
    """The data as INT8, if it is symmetric. UINT8 from a QuantizeLinear is quantised anew."""
    w, element = x.data.w, x.data.element
    if not x.is_symmetric(element):
        return None
    if element == INT8:
        return x.data
    quantize = w.scope.producer(x.data.name, "QuantizeLinear")
    source = quantize and Quantised.at(w, quantize)
    if not (source and source.is_symmetric(element)):
        return None
    return source.own("QuantizeLinear", source.data)


def own_operand(x: Quantised) -> Value | None:
    """Through a DequantizeLinear. One for UINT8 is mended when its producer is a Q node."""
    if not x.is_symmetric(x.data.element):
        return None
    return x.data.w.DequantizeLinear(x.data, x.scale, x.zero)


def own_result(y: Value, scale: Value, zero: Value | None) -> Value | None:
    is_symmetric = zero and Quantised(y, scale, zero).is_symmetric(zero.element)
    return y.w.QuantizeLinear(y, scale, zero) if is_symmetric else None


def dynamically_quantised(x: Value) -> tuple[Value, Value, Value]:
    """The levels, the scale and the zero point that DynamicQuantizeLinear gives, in FP32."""
    w = x.w
    low, high = w.ReduceMin(x, keepdims=0).at_most(0), w.ReduceMax(x, keepdims=0).at_least(0)
    scale = w.Where(high > low, (high - low) / 255, 1)
    zero = w.Round(w.Clip(-low / scale, 0, 255))
    return w.Clip(w.Round(x / scale) + zero, 0, 255), scale, zero


def dynamic_quantize(w: Writer, x: Value) -> list[Value]:
    levels, scale, zero = dynamically_quantised(x)
    return [narrowed(levels, UINT8), scale, narrowed(zero, UINT8)]
