"""A model that rounds on purpose, to show how far rounding alone can move its outputs.

Each operand is rounded to fewer bits by Veltkamp's splitting. That leaves exact values
(masks, counts) exact and never overflows, so an FP16 overflow is not mistaken for rounding.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto, TensorProto, TypeProto

from onnxreduce._core.thresholds import (
    BITS_LOST_IN_A_TRANSFORM,
    FP32_BITS,
    FP64_BITS,
    STEP_BITS,
    TF32_BITS,
)
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.functions import without_functions
from onnxreduce._graph.scope import Scope
from onnxreduce._graph.widen import widen

_LARGEST_ROUNDED_WEIGHT = 1 << 20
_LARGE = 150
# Adding this in FP32 rounds a small value to a multiple of 2**-24, as FP16 does below 2**-14.
_SUBNORMAL = 0.75
# Their error is a share of their largest result, even where the right result is zero.
_TRANSFORMS = frozenset(["DFT", "STFT"])
_CALIBRATED = (TensorProto.FLOAT, TensorProto.FLOAT16)


@dataclass(frozen=True)
class Precision:
    """The significant bits with which a target computes FP32 tensors."""

    bits: int = FP32_BITS
    tensor_core_bits: int = FP32_BITS
    weight_only_bits: int = FP32_BITS
    """For the activations of a product in which only the weights are quantised."""
    has_fp64: bool = True
    """Otherwise it computes FP64 tensors as FP32."""
    int8_scales: Mapping[str, float] = field(default_factory=dict)
    """Of the tensors that it may hold in INT8, though the model has no Q/DQ for them."""

    def lowest(self, case: Case) -> int:
        declared = (ops.SIGNIFICANT_BITS.get(each, FP32_BITS) for each in case.element_types)
        return min(self.bits, self.tensor_core_bits, *declared)


def with_rounding(case: Case, precision: Precision, coarser: int = 0) -> Case:
    """The case in FP32, rounded as the target would round it, less `coarser` further bits."""
    case = without_functions(case)
    editor = Editor(widen(case), typed_like=case)
    outputs = set(protos.names(case.model.graph.output))
    # In a large network, FP32's rounding at its products is noise enough, and far cheaper.
    every = list(protos.all_nodes(editor.model))
    is_sparse = len(every) > _LARGE and any(node.op_type in ops.TENSOR_CORE for node in every)

    @functools.cache
    def constant(scope: Scope, value: float, is_double: bool = False) -> str:
        return scope.constant(np.array(value, np.float64 if is_double else np.float32))

    @functools.cache
    def rounded(scope: Scope, name: str, bits: int) -> str:
        add, is_double = scope.add, scope.element(name) == TensorProto.DOUBLE
        is_half = scope.element(name) == TensorProto.FLOAT16 or precision.bits == TF32_BITS
        if is_half and not is_double and name not in scope.fixed:
            offset = constant(scope, _SUBNORMAL)
            name = add("Sub", add("Add", name, offset), offset)
        factor = 2.0 ** ((53 if is_double else 24) - bits + coarser) + 1
        scaled = add("Mul", name, constant(scope, factor, is_double))
        high = add("Sub", scaled, add("Sub", scaled, name))
        # Splitting turns infinities and huge mask values into NaN.
        return add("Where", add("IsNaN", high), name, high) if scope.opset >= 9 else high

    def int8_scale(scope: Scope, name: str) -> float | None:
        scale = precision.int8_scales.get(name, 0)
        is_held = scale > 0 and name not in scope.fixed and scope.element(name) in _CALIBRATED
        return scale if is_held else None

    @functools.cache
    def quantized(scope: Scope, name: str, scale: float) -> str:
        """Without Round and Clip, whose forms depend on the opset."""
        add, step = scope.add, constant(scope, scale)
        steps = add("Floor", add("Add", add("Div", name, step), constant(scope, 0.5)))
        steps = add("Max", add("Min", steps, constant(scope, 127)), constant(scope, -128))
        return add("Mul", steps, step)

    def blurred(scope: Scope, sharp: str, is_double: bool) -> str:
        add, bits = scope.add, (FP64_BITS if is_double else FP32_BITS) - BITS_LOST_IN_A_TRANSFORM
        share = constant(scope, 2.0 ** (coarser - bits), is_double)
        error = add("Mul", add("ReduceMax", add("Abs", sharp)), share)
        # With an infinite result, this is NaN, and the result stays as it is.
        result = add("Sub", add("Add", sharp, add("Add", error, error)), error)
        return add("Where", add("IsNaN", result), sharp, result)

    def operand(scope: Scope, node: NodeProto, position: int, name: str) -> str:
        if scale := int8_scale(scope, name):
            return quantized(scope, name, scale)
        bits = _operand_bits(scope.element(name), node, precision)
        if not position and _has_only_its_weights_quantized(scope, node):
            bits = min(bits, precision.weight_only_bits)
        is_product = not position and node.op_type in ops.TENSOR_CORE
        if not bits or (is_sparse and bits >= FP32_BITS and not is_product):
            return name
        is_rounded = name not in scope.fixed or _is_small_weight(scope.types[name], node)
        return rounded(scope, name, bits) if is_rounded else name

    def round_node(scope: Scope, node: NodeProto) -> list[str] | None:
        operands = [operand(scope, node, *each) for each in enumerate(node.input)]
        transformed = scope.element(node.input[0]) if node.op_type in _TRANSFORMS else 0
        scales = [int8_scale(scope, name) if name in outputs else None for name in node.output]
        if operands == list(node.input) and not (transformed or any(scales)):
            return None
        results = scope.again(*operands)
        if transformed:
            results[0] = blurred(scope, results[0], transformed == TensorProto.DOUBLE)
        pairs = zip(results, scales, strict=True)
        return [quantized(scope, result, scale) if scale else result for result, scale in pairs]

    editor.rewrite(round_node)
    return Case(editor.model, editor.feeds)


def _has_only_its_weights_quantized(scope: Scope, node: NodeProto) -> bool:
    if node.op_type not in ("MatMul", "Gemm"):
        return False
    data, weight = (scope.producer(name, "DequantizeLinear") for name in node.input[:2])
    return data is None and weight is not None and node.input[1] in scope.fixed


def _operand_bits(element: int, node: NodeProto, precision: Precision) -> int:
    """0 for an operand that stays as it is."""
    if node.op_type in ops.EXACT or element not in ops.SIGNIFICANT_BITS:
        return 0
    if element == TensorProto.DOUBLE and precision.has_fp64:
        return FP64_BITS - (FP32_BITS - STEP_BITS if ops.is_discontinuous(node) else 0)
    bits = min(ops.SIGNIFICANT_BITS[element], precision.bits)
    if node.op_type in ops.TENSOR_CORE:
        return min(bits, precision.tensor_core_bits)
    return min(bits, STEP_BITS) if ops.is_discontinuous(node) else bits


def _is_small_weight(kind: TypeProto, node: NodeProto) -> bool:
    if node.op_type not in ops.TENSOR_CORE:
        return False
    sizes = [dim for dim in protos.dims(kind) or () if isinstance(dim, int)]
    return math.prod(sizes) <= _LARGEST_ROUNDED_WEIGHT
