"""Q/DQ nodes as plain arithmetic, which takes any zero point; or left out, which rounds less."""

from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto, helper

from onnxreduce._fix.remedies.remedy import Remedy, at_nodes
from onnxreduce._graph import ops, protos
from onnxreduce._graph.scope import Inapplicable, Operand, Scope

_LEVELS = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)

FloatWeight = Callable[[str], np.ndarray | None]
"""By the result of a DequantizeLinear, the float model's weight that it stands for."""


def left_in_float(float_weight: FloatWeight) -> Remedy:
    action = "Leave the tensors at {} in float, without their Q/DQ."
    return at_nodes("leave-in-float", action, partial(_unquantized, float_weight), costs_speed=True)


def _in_arithmetic(scope: Scope, node: NodeProto) -> str | None:
    if node.op_type != "DequantizeLinear":
        return None
    if (parameters := _parameters(scope, node)) is None:
        raise Inapplicable("it is for integers with a constant scale and zero point, and no blocks")
    stored, quantize = node.input[0], scope.producer(node.input[0], "QuantizeLinear")
    if quantize and scope.opset >= 11 and (own := _parameters(scope, quantize)):
        limits = np.iinfo(helper.tensor_dtype_to_np_dtype(scope.element(stored)))
        values = scope.add("Cast", quantize.input[0], to=TensorProto.FLOAT)
        levels = scope.add("Add", scope.add("Round", scope.add("Div", values, own[0])), own[1])
        levels = scope.add("Clip", levels, np.float32(limits.min), np.float32(limits.max))
    elif scope.producer(stored) is None and (weight := scope.value(stored)) is not None:
        levels = scope.constant(weight.astype(np.float32))
    else:
        levels = scope.add("Cast", stored, to=TensorProto.FLOAT)
    result = scope.add("Mul", scope.add("Sub", levels, parameters[1]), parameters[0])
    element = scope.element(node.output[0])
    return result if element in (0, TensorProto.FLOAT) else scope.add("Cast", result, to=element)


def _parameters(scope: Scope, node: NodeProto) -> tuple[Operand, Operand] | None:
    """The scale and the zero point in FP32, in the shape that their axis gives them."""
    is_quantize = node.op_type == "QuantizeLinear"
    stored = scope.element((node.output if is_quantize else node.input)[0])
    is_integer = stored in _LEVELS or (stored == TensorProto.INT32 and not is_quantize)
    scale = scope.value(node.input[1])
    zero = scope.value(node.input[2]) if any(node.input[2:]) else np.zeros(())
    if not is_integer or scale is None or zero is None or protos.attribute(node, "block_size"):
        return None
    shape: list[int] = []
    if scale.size > 1:
        if not (dims := scope.dims(node.input[0])):
            return None
        shape = [-1] + [1] * (len(dims) - 1 - protos.attribute(node, "axis", 1) % len(dims))
    return scale.astype(np.float32).reshape(shape), zero.astype(np.float32).reshape(shape)


def _unquantized(
    float_weight: FloatWeight, scope: Scope, node: NodeProto
) -> str | list[str] | None:
    """At a DequantizeLinear, all of its readers get floats. At another node, only that does."""
    if node.op_type == "DequantizeLinear":
        return _float_of(float_weight, scope, node)
    makers = filter(None, (scope.producer(name, "DequantizeLinear") for name in node.input))
    floats = {each.output[0]: _float_of(float_weight, scope, each) for each in makers}
    return scope.again_reading(floats) if floats and node.op_type not in ops.QDQ else None


def _float_of(float_weight: FloatWeight, scope: Scope, dequantize: NodeProto) -> str:
    if quantize := scope.producer(dequantize.input[0], "QuantizeLinear"):
        return str(quantize.input[0])
    weight = float_weight(dequantize.output[0])
    if weight is None or list(weight.shape) != scope.dims(dequantize.input[0]):
        raise Inapplicable("the float model has no such weight")
    return scope.constant(scope.like(dequantize.input[1], weight))


_ACTION = "Compute the quantisation at {} in floating point, which gives up INT8 kernels there."
IN_ARITHMETIC = at_nodes("float-arithmetic", _ACTION, _in_arithmetic)
