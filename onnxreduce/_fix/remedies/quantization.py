"""Q/DQ nodes left out, which rounds less."""

from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import NodeProto

from onnxreduce._fix.remedies.remedy import Remedy, at_nodes
from onnxreduce._graph import ops
from onnxreduce._graph.scope import Inapplicable, Scope

FloatWeight = Callable[[str], np.ndarray | None]
"""By the result of a DequantizeLinear, the float model's weight that it stands for."""


def left_in_float(float_weight: FloatWeight) -> Remedy:
    action = "Leave the tensors at {} in float, without their Q/DQ."
    return at_nodes("leave-in-float", action, partial(_unquantized, float_weight), costs_speed=True)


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
    return scope.stored(scope.like(dequantize.input[1], weight))
