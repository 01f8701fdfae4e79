"""A model with noise wherever a target rounds, to show how far that alone can move its outputs.

The noise is seeded, and can be mirrored: of two mirrored runs, one crosses any threshold that a
value lies on. What every runtime computes exactly (masks, counts, moved values) stays exact, and
nothing overflows, so that an FP16 overflow is not mistaken for rounding.
"""

import functools
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto, TensorProto

from onnxreduce._core.thresholds import (
    BITS_LOST_IN_A_TRANSFORM,
    COARSER_BITS,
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

_LARGEST_NOISY_WEIGHT = 1 << 20
_LARGE = 150
_NO_NOISE = 64  # More bits than any type has.
# A round number has at most so many bits, and so many fewer than its type.
_ROUND_BITS, _SPARE_BITS = 12, 3
# From there on ONNX Runtime has no random operators, and the noise comes from a table.
_FIRST_OPSET_WITHOUT_RANDOM, _TABLE_SIZE = 22, 4099
# Adding the second in FP32 rounds a small value to a multiple of the first, as FP16 does.
_FP16_STEP, _SUBNORMAL = 2.0**-24, 0.75
_MASK_SIZE, _NEARLY_DENORMAL = 1e30, 2.0**-120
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

    def lowest(self, case: Case, output: str) -> int:
        declared = (ops.SIGNIFICANT_BITS[each] for each in case.halves_behind(output))
        return min(FP32_BITS, self.bits, self.tensor_core_bits, *declared)


@dataclass(frozen=True)
class Noise:
    seed: int = 0
    coarser: int = COARSER_BITS
    """By how many bits it exceeds the target's rounding."""
    is_gentle: bool = False
    """It spares constants and all round numbers, for a model that makes indices of them."""


def with_noise(case: Case, precision: Precision, noise: Noise) -> Case:
    """The case with FP16 and BF16 as FP32. Its tensors keep their names."""
    return _with_noise(case, precision, noise)[0]


def with_mirrored_noise(case: Case, precision: Precision, noise: Noise) -> tuple[Case, Case]:
    """The same, and its twin in which all the noise has the other sign."""
    noisy, adders = _with_noise(case, precision, noise)
    mirror = protos.copy(noisy.model)
    for node in (each for each in protos.all_nodes(mirror) if each.name in adders):
        node.op_type = "Sub"
    return noisy, Case(mirror, noisy.feeds)


def _with_noise(case: Case, precision: Precision, noise: Noise) -> tuple[Case, set[str]]:
    case = without_functions(case)
    editor, rule = Editor(widen(case), typed_like=case), _NoisyNodes(case, precision, noise)
    editor.rewrite(rule)
    return Case(editor.model, editor.feeds), rule.adders


class _NoisyNodes:
    """A rule. Noise goes on a node's results, and on those operands that lack as much."""

    def __init__(self, case: Case, precision: Precision, noise: Noise) -> None:
        self._precision, self._noise = precision, noise
        self.adders: set[str] = set()
        """The names of the nodes that add the noise."""
        self._outputs = set(protos.names(case.model.graph.output))
        self._bits_left: dict[str, int] = {}
        """By tensor, the precision that the noise in it stands for."""
        self._has_steps = ops.has_steps(case.model)
        # In a large network, FP32's rounding at its products is noise enough, and far cheaper.
        every = [node for node in protos.all_nodes(case.model) if node.op_type not in ops.EXACT]
        has_products = any(node.op_type in ops.TENSOR_CORE for node in every)
        self._is_sparse = len(every) > _LARGE and has_products
        is_large = self._is_sparse or case.size.values > _LARGEST_NOISY_WEIGHT
        self._before_steps = _before_steps(case) if is_large else None
        self._settings = functools.cache(_settings)
        self._shared = functools.cache(
            lambda scope, value, kind: scope.constant(np.array(value, kind))
        )
        self._table = functools.cache(self._new_table)
        self._operand = functools.cache(self._noisy_operand)

    def __call__(self, scope: Scope, node: NodeProto) -> list[str] | None:
        operands = [self._as_read(scope, node, *each) for each in enumerate(node.input)]
        bits = [self._result_bits(scope, node, name) for name in node.output]
        scales = [name in self._outputs and self._int8_scale(scope, name) for name in node.output]
        inherited = min(
            (self._bits_left.get(name, _NO_NOISE) for name in node.input), default=_NO_NOISE
        )
        self._bits_left.update(zip(node.output, (each or inherited for each in bits), strict=True))
        if operands == list(node.input) and not (any(bits) or any(scales)):
            return None
        results = []
        for name, result, own, scale in zip(
            node.output, scope.again(*operands), bits, scales, strict=True
        ):
            moved = self._result(scope, node, name, result, own) if own else result
            results.append(self._quantized(scope, name, moved, scale) if scale else moved)
        return results

    def _as_read(self, scope: Scope, node: NodeProto, position: int, name: str) -> str:
        if self._int8_scale(scope, name):
            return self._operand(scope, name, 0, False)
        bits = self._bits(scope.element(name), node)
        if not position and _has_only_its_weights_quantized(scope, node):
            bits = min(bits, self._precision.weight_only_bits)
        if not position and node.op_type in ops.QUANTIZERS:
            bits = min(bits, STEP_BITS)
        # Such a node has no rounding of its own, but the builder may narrow what it reads.
        only_reads = node.op_type in ops.NEVER_ROUNDING and bits >= FP32_BITS
        is_spared = only_reads or node.op_type in ops.EXACT or self._is_left_out(node, bits)
        if name in scope.fixed:
            is_spared |= node.op_type not in ops.TENSOR_CORE or not _is_small(scope, name)
        if not bits or is_spared or bits >= self._bits_left.get(name, _NO_NOISE):
            return name
        return self._operand(scope, name, bits, self._needs_no_care(scope, node, name, bits))

    def _result_bits(self, scope: Scope, node: NodeProto, name: str) -> int:
        """0 for a result that stays as it is."""
        bits = self._bits(scope.element(name), node)
        if node.op_type in ops.EXACT | ops.NEVER_ROUNDING or self._is_left_out(node, bits):
            return 0
        if name in scope.fixed:
            is_data = name not in self._settings(scope) and node.op_type not in {"Cast", *ops.QDQ}
            if self._noise.is_gentle or not (is_data and _is_small(scope, name)):
                return 0
        if not self._has_steps:
            return bits
        return bits - (FP32_BITS - STEP_BITS) if bits >= FP32_BITS else bits

    def _is_left_out(self, node: NodeProto, bits: int) -> bool:
        return self._is_sparse and bits >= FP32_BITS and node.op_type not in ops.TENSOR_CORE

    def _needs_no_care(self, scope: Scope, node: NodeProto, name: str, bits: int) -> bool:
        """Whether noise may move round numbers too. Sparing them is most of a probe's time.

        At a large network's products, FP32's noise on them shows only if it reaches a step.
        """
        if self._before_steps is None or node.op_type not in ops.TENSOR_CORE:
            return False
        is_fine = bits >= STEP_BITS and self._bits(scope.element(name), node) == FP32_BITS
        return is_fine and node.name not in self._before_steps

    def _bits(self, element: int, node: NodeProto) -> int:
        if element == TensorProto.DOUBLE and self._precision.has_fp64:
            return FP64_BITS
        bits = min(ops.SIGNIFICANT_BITS.get(element, 0), self._precision.bits)
        if node.op_type not in ops.TENSOR_CORE:
            return bits
        # For a product's result too: TF32 may cut operands short, and those errors do not cancel.
        return min(bits, self._precision.tensor_core_bits)

    def _int8_scale(self, scope: Scope, name: str) -> float:
        scale = self._precision.int8_scales.get(name, 0)
        is_held = scale > 0 and name not in scope.fixed and scope.element(name) in _CALIBRATED
        return scale if is_held else 0

    def _noisy_operand(self, scope: Scope, name: str, bits: int, is_plain: bool) -> str:
        if scale := self._int8_scale(scope, name):
            return self._quantized(scope, name, name, scale)
        if is_plain:
            return self._in_proportion(scope, name, name, bits)
        return self._moved(scope, name, name, bits, spares_round_numbers=True)

    def _in_proportion(self, scope: Scope, like: str, name: str, bits: int) -> str:
        size = scope.add("Mul", name, self._constant(scope, like, self._share(bits)))
        return self._dithered(scope, like, name, size)

    def _result(self, scope: Scope, node: NodeProto, name: str, result: str, bits: int) -> str:
        if self._needs_no_care(scope, node, name, bits):
            return self._in_proportion(scope, name, result, bits)
        add, floor = scope.add, ""
        full = FP64_BITS if bits > FP32_BITS else FP32_BITS
        if node.op_type in ops.TRANSFORMS:
            share = self._share(full - BITS_LOST_IN_A_TRANSFORM)
            floor = add("Mul", add("ReduceMax", add("Abs", result)), _number(scope, name, share))
        elif node.op_type in ops.INTERPOLATING and not self._noise.is_gentle:
            peak = add("ReduceMax", add("Abs", node.input[0]))
            floor = add("Mul", peak, _number(scope, name, self._share(full)))
        elif node.op_type in ops.APPROXIMATED and not self._noise.is_gentle:
            size = add("Min", add("Abs", node.input[0]), _number(scope, name, 1))
            floor = add("Mul", size, _number(scope, name, self._share(full)))
        elif node.op_type in ops.UNDERFLOWING and not self._noise.is_gentle:
            floor = scope.constant(_number(scope, name, _NEARLY_DENORMAL))
        is_exact = self._noise.is_gentle or node.op_type in ops.EXACT_ON_ROUND_NUMBERS
        moved = self._moved(scope, name, result, bits, floor, spares_round_numbers=is_exact)
        return add("Relu", moved) if node.op_type in ops.NEVER_NEGATIVE else moved

    def _moved(
        self,
        scope: Scope,
        like: str,
        name: str,
        bits: int,
        floor: str = "",
        *,
        spares_round_numbers: bool,
    ) -> str:
        """The tensor with noise in proportion to its values, and of `floor` beside that.

        `like` is the model's own tensor that it stands for.
        """
        add, element = scope.add, scope.element(like)
        number = functools.partial(self._constant, scope, like)
        is_half = element == TensorProto.FLOAT16 or self._precision.bits == TF32_BITS
        underflows = is_half and element != TensorProto.DOUBLE and like not in scope.fixed
        magnitude = add("Abs", name)
        size = add("Mul", magnitude, number(self._share(bits)))
        size = add("Add", size, floor) if floor else size
        if underflows:
            size = add("Add", size, add("Min", magnitude, number(_FP16_STEP)))
        moved = self._dithered(scope, like, name, size)
        if scope.opset >= 9 and spares_round_numbers:
            head = self._rounded(scope, like, name, min(bits - _SPARE_BITS, _ROUND_BITS))
            tail = add("Sub", name, head)
            moved = add("Where", add("Greater", add("Abs", tail), number(0)), moved, name)
        elif scope.opset >= 9:
            moved = add("Where", add("Less", size, number(_MASK_SIZE)), moved, name)
        if underflows:
            return add("Sub", add("Add", moved, number(_SUBNORMAL)), number(_SUBNORMAL))
        return moved

    def _rounded(self, scope: Scope, like: str, name: str, bits: int) -> str:
        """By Veltkamp's splitting. An infinity or a huge mask value becomes NaN."""
        add, full = scope.add, 53 if scope.element(like) == TensorProto.DOUBLE else 24
        scaled = add("Mul", name, self._constant(scope, like, 2.0 ** (full - bits) + 1))
        return add("Sub", scaled, add("Sub", scaled, name))

    def _quantized(self, scope: Scope, like: str, name: str, scale: float) -> str:
        add, step = scope.add, np.float32(scale)
        clipped = add("Max", add("Min", name, 127 * step), -128 * step)
        return self._dithered(scope, like, clipped, add("Min", add("Abs", name), step))

    def _dithered(self, scope: Scope, like: str, name: str, size: str) -> str:
        # Of the shape of `size`, which unlike `name` is never a weight: TensorRT's parser minds.
        moved = scope.add("Add", name, scope.add("Mul", size, self._draws(scope, like, size)))
        self.adders.add(moved)
        return moved

    def _draws(self, scope: Scope, like: str, tensor: str) -> str:
        """Random numbers from -1 to 1, in the tensor's shape."""
        # By name, so that a tensor has the same noise in every cut that holds it.
        add, seed = scope.add, zlib.crc32(f"{self._noise.seed} {like}".encode()) >> 8
        if scope.opset < _FIRST_OPSET_WITHOUT_RANDOM:
            return add("RandomUniformLike", tensor, low=-1.0, high=1.0, seed=float(seed))
        start = np.array([seed % _TABLE_SIZE], np.int64)
        end = add("Add", add("Size", tensor), start)
        times = add("Add", add("Div", end, np.int64(_TABLE_SIZE)), np.int64(1))
        table = self._table(scope, _number(scope, like, 0).dtype.name)
        draws = add("Slice", add("Tile", table, times), start, end)
        return add("Reshape", draws, add("Shape", tensor), allowzero=1)

    def _constant(self, scope: Scope, like: str, value: float) -> str:
        return str(self._shared(scope, value, _number(scope, like, value).dtype))

    def _new_table(self, scope: Scope, dtype: str) -> str:
        draws = np.random.default_rng(self._noise.seed).uniform(-1, 1, _TABLE_SIZE)
        return scope.constant(draws.astype(dtype))

    def _share(self, bits: int) -> float:
        """Noise up to this share of a value is, on average, as large as rounding to these bits."""
        return float(2.0 ** (self._noise.coarser - bits - 1 / 2))


def _number(scope: Scope, like: str, value: float) -> np.ndarray:
    return np.array(value, np.float64 if scope.element(like) == TensorProto.DOUBLE else np.float32)


def _before_steps(case: Case) -> set[str] | None:
    """The names of the nodes whose values reach a discontinuous one; None if bodies hide that."""
    if case.size.bodies:
        return None
    names, tensors = set[str](), set[str]()
    for node in reversed(case.model.graph.node):
        leads_there = ops.is_discontinuous(node) or not tensors.isdisjoint(node.output)
        if leads_there and node.op_type not in ops.SHAPE_READERS:
            names.add(node.name)
            tensors.update(node.input)
    return names


def _settings(scope: Scope) -> set[str]:
    """The constants that become sizes, indices or scales, and so are no data."""
    found: set[str] = set()
    for node in (e for e in reversed(scope.graph.node) if e.op_type not in ops.SHAPE_READERS):
        takes_scales = node.op_type in {"Resize", "Upsample", *ops.QDQ}
        moves_values = node.op_type in ops.EXACT - {"Concat", "Where"}
        takes_only_sizes = node.op_type in ("Range", "ConstantOfShape")
        makes_one = takes_only_sizes or not found.isdisjoint(node.output)
        for position, name in enumerate(node.input):
            is_index = moves_values and scope.element(name) not in ops.SIGNIFICANT_BITS
            if name in scope.fixed and (makes_one or (position and (is_index or takes_scales))):
                found.add(name)
    return found


def has_weight_only_products(case: Case) -> bool:
    """Whether a product outside of any body has quantised weights and float activations."""
    if not ops.has_qdq(case.model):
        return False
    editor = Editor(without_functions(case))
    scope = editor.scope(editor.model.graph)
    return any(_has_only_its_weights_quantized(scope, node) for node in scope.graph.node)


def _has_only_its_weights_quantized(scope: Scope, node: NodeProto) -> bool:
    if node.op_type not in ("MatMul", "Gemm"):
        return False
    data, weight = (scope.producer(name, "DequantizeLinear") for name in node.input[:2])
    return data is None and weight is not None and node.input[1] in scope.fixed


def _is_small(scope: Scope, name: str) -> bool:
    sizes = [dim for dim in scope.dims(name) or () if isinstance(dim, int)]
    return math.prod(sizes) <= _LARGEST_NOISY_WEIGHT
