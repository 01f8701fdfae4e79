"""A model that rounds on purpose, to show how far rounding alone can move its outputs.

Each operand is rounded to fewer bits by Veltkamp's splitting. That leaves exact values
(masks, counts) exact and never overflows, so an FP16 overflow is not mistaken for rounding.
"""

import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.functions import without_functions
from onnxreduce._graph.widen import widen

# FP32 sums lose a few bits to their order.
FP32_BITS = 22
TF32_BITS = 11
# Ties are rare, so steps are probed more coarsely: a flip that the target shows must show here.
STEP_BITS = 18
_FP64_BITS = 51
_LARGEST_ROUNDED_WEIGHT = 1 << 20
_LARGE = 150
# Adding this in FP32 rounds a small value to a multiple of 2**-24, as FP16 does below 2**-14.
_SUBNORMAL = 0.75
# Their error is a share of their largest result, even where the right result is zero. The
# reference's is about 2**-17 at 400 points.
_TRANSFORMS = frozenset(["DFT", "STFT"])
_LOST_IN_A_TRANSFORM = 4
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
    wide = widen(case)
    model = protos.copy(wide.model)
    taken, can_guard = protos.all_names(model), protos.opset(model) >= 9
    graphs = protos.all_graphs(model)
    own_types = {id(graph): each for graph, each in zip(graphs, case.types_by_graph, strict=True)}
    # In a large network, FP32's rounding at its products is noise enough, and far cheaper.
    every = list(protos.all_nodes(model))
    is_sparse = len(every) > _LARGE and any(node.op_type in ops.TENSOR_CORE for node in every)
    numbers = itertools.count()

    @functools.cache
    def constant(value: float, dtype: type = np.float32) -> str:
        name = protos.unused_name("rounding_constant", taken)
        model.graph.initializer.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name

    def instrument(graph: GraphProto, outer: ChainMap[str, TypeProto], known: Set[str]) -> None:
        types, fixed = outer.new_child(own_types[id(graph)]), ops.fixed_tensors(graph, known)
        weight_only = _weight_only_products(graph, fixed)
        nodes: list[NodeProto] = []

        def add(op: str, *inputs: str) -> str:
            name = protos.unused_name(f"rounding_{next(numbers)}", taken)
            nodes.append(helper.make_node(op, inputs, [name], name))
            return name

        @functools.cache
        def rounded(name: str, bits: int) -> str:
            is_half = (
                protos.element_type(types, name) == TensorProto.FLOAT16
                or precision.bits == TF32_BITS
            )
            is_double = protos.element_type(types, name) == TensorProto.DOUBLE
            if is_half and not is_double and name not in fixed:
                name = add("Sub", add("Add", name, constant(_SUBNORMAL)), constant(_SUBNORMAL))
            width, dtype = (53, np.float64) if is_double else (24, np.float32)
            scaled = add("Mul", name, constant(2.0 ** (width - bits + coarser) + 1, dtype))
            high = add("Sub", scaled, add("Sub", scaled, name))
            # Splitting turns infinities and huge mask values into NaN.
            return add("Where", add("IsNaN", high), name, high) if can_guard else high

        @functools.cache
        def quantized(name: str) -> str:
            scale = precision.int8_scales.get(name, 0)
            if (
                not scale > 0
                or name in fixed
                or protos.element_type(types, name) not in _CALIBRATED
            ):
                return name
            # Without Round and Clip, whose forms depend on the opset.
            steps = add("Floor", add("Add", add("Div", name, constant(scale)), constant(0.5)))
            steps = add("Max", add("Min", steps, constant(127)), constant(-128))
            return add("Mul", steps, constant(scale))

        def blur_result(node: NodeProto, element: int) -> None:
            name, sharp = node.output[0], protos.unused_name("rounding_sharp", taken)
            node.output[0] = sharp
            is_double = element == TensorProto.DOUBLE
            bits = (_FP64_BITS if is_double else FP32_BITS) - _LOST_IN_A_TRANSFORM
            share = constant(2.0 ** (coarser - bits), np.float64 if is_double else np.float32)
            error = add("Mul", add("ReduceMax", add("Abs", sharp)), share)
            # With an infinite result, this is NaN, and the result stays as it is.
            blurred = add("Sub", add("Add", sharp, add("Add", error, error)), error)
            add("Where", add("IsNaN", blurred), sharp, blurred)
            nodes[-1].output[0] = name

        for index, node in enumerate(graph.node):
            operand = (
                protos.element_type(types, node.input[0]) if node.op_type in _TRANSFORMS else 0
            )
            for body in protos.bodies(node):
                instrument(body, types, fixed)
            for position, name in enumerate(node.input):
                if (stored := quantized(name)) != name:
                    node.input[position] = stored
                    continue
                bits = _operand_bits(protos.element_type(types, name), node, precision)
                if index in weight_only and not position:
                    bits = min(bits, precision.weight_only_bits)
                is_product = not position and node.op_type in ops.TENSOR_CORE
                if not bits or (is_sparse and bits >= FP32_BITS and not is_product):
                    continue
                if name not in fixed or _is_small_weight(types[name], node):
                    node.input[position] = rounded(name, bits)
            nodes.append(node)
            if operand:
                blur_result(node, operand)
        for output in graph.output if graph is graphs[0] else ():
            if (name := output.name) not in case.feeds and (last := quantized(name)) != name:
                own = protos.unused_name("rounding_own", taken)
                protos.redirect(nodes, {name: own})
                for each in nodes:
                    each.output[:] = [own if made == name else made for made in each.output]
                nodes.append(helper.make_node("Identity", [last], [name]))
        protos.assign(graph.node, nodes)

    instrument(graphs[0], ChainMap(), set())
    return Case(model, wide.feeds)


def _weight_only_products(graph: GraphProto, fixed: Set[str]) -> set[int]:
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    return {
        index
        for index, node in enumerate(graph.node)
        if node.op_type in ("MatMul", "Gemm") and node.input[0] not in dequantized
        if node.input[1] in dequantized and node.input[1] in fixed
    }


def _operand_bits(element: int, node: NodeProto, precision: Precision) -> int:
    """0 for an operand that stays as it is."""
    if node.op_type in ops.EXACT or element not in ops.SIGNIFICANT_BITS:
        return 0
    if element == TensorProto.DOUBLE and precision.has_fp64:
        return _FP64_BITS - (FP32_BITS - STEP_BITS) * ops.is_discontinuous(node)
    bits = min(ops.SIGNIFICANT_BITS[element], precision.bits)
    if node.op_type in ops.TENSOR_CORE:
        return min(bits, precision.tensor_core_bits)
    return min(bits, STEP_BITS) if ops.is_discontinuous(node) else bits


def _is_small_weight(kind: TypeProto, node: NodeProto) -> bool:
    if node.op_type not in ops.TENSOR_CORE:
        return False
    sizes = [dim for dim in protos.dims(kind) or () if isinstance(dim, int)]
    return math.prod(sizes) <= _LARGEST_ROUNDED_WEIGHT
