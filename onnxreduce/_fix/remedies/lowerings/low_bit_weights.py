"""ONNX Runtime's MatMul and Gather on weights of a few bits, which share a scale in blocks."""

import math
from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np
from onnx import TensorProto

from onnxreduce._fix.remedies.lowerings.lowering import Lowering, lowering, of_microsoft
from onnxreduce._fix.remedies.writer import FLOAT, Value, Writer
from onnxreduce._graph.scope import Inapplicable

_BLOCKS_OPSET = 21
_FP16_ROOM = 2**15
# TensorRT 8 divides integers in FP32, which holds this many bits.
_WORD_BITS = 24

_Product = Callable[[Value, np.ndarray, np.ndarray, int], Value]
"""Takes the activations, signed levels [K, N], scales [blocks, N], and the bits of a level."""


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, the lowest bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.reshape((packed[..., None] >> shifts) & (2**bits - 1), (*packed.shape[:-1], -1))


def _dequantizing(x: Value, levels: np.ndarray, scales: np.ndarray, bits: int) -> Value:
    weights = levels.astype(ml_dtypes.int4 if bits <= 4 else np.int8)
    block = len(levels) // len(scales)
    return x @ x.w.DequantizeLinear(weights, scales.astype(x.dtype), axis=0, block_size=block)


def _in_fp16(x: Value, levels: np.ndarray, scales: np.ndarray, bits: int) -> Value:
    """Both sides are scaled: as far from underflow as they can be, with no sum that overflows."""
    if x.element != FLOAT:
        raise Inapplicable("it is for FP32")
    w, tiny = x.w, np.float32(2.0**-100)
    columns = np.maximum(np.abs(scales).max(0) * 2 ** (bits - 1), tiny)
    by_block = np.abs(levels, dtype=np.int16).reshape(len(scales), -1, len(columns)).sum(1)
    largest_sum = max(1.0, (by_block * np.abs(scales) / columns).sum(0).max())
    rows = w.ReduceMax(w.Abs(x), axes=[-1]).at_least(tiny) * float(largest_sum / _FP16_ROOM)
    product = _dequantizing((x / rows).to(TensorProto.FLOAT16), levels, scales / columns, bits)
    return product.to(FLOAT) * rows * w.constant(columns)


def _in_float(x: Value, levels: np.ndarray, scales: np.ndarray, bits: int) -> Value:
    weights = levels.reshape(len(scales), -1, levels.shape[1]) * scales[:, None]
    return x @ x.w.constant(weights.reshape(levels.shape).astype(x.dtype))


def _matmul(
    product: _Product,
    w: Writer,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    blocks, middle = math.ceil(K / block_size), 2 ** (bits - 1)
    levels = _unpacked(packed.constant("its weights").reshape(N, -1), bits).T
    levels = (levels.astype(np.int16) - middle).astype(np.int8)
    steps = scales.constant("its scales").reshape(N, blocks).T.astype(np.float32)
    points = zeros.constant("its zero points").reshape(N, -1) if zeros else None
    if points is not None and points.dtype == np.uint8:
        points = _unpacked(points, bits)[:, :blocks]
    if groups:  # Rows are put in the order of their blocks.
        numbers = groups.constant("its g_idx")[:K]
        order = np.argsort(numbers, kind="stable")
        if not np.array_equal(numbers[order], np.arange(K) // block_size):
            raise Inapplicable("its g_idx makes blocks of several sizes")
        x, levels = x.take(order, -1), np.concatenate([levels[order], levels[K:]])
    if padding := blocks * block_size - K:
        x = w.Pad(x, [0] * (2 * x.rank - 1) + [padding])
    y = product(x, levels, steps, bits)
    if points is not None and (offsets := (points.T.astype(np.float32) - middle) * steps).any():
        sums = x.reshape(*[0] * (x.rank - 1), blocks, block_size).sum(-1)
        y = y - sums @ offsets.astype(x.dtype)
    return y + bias if bias else y


def _gather(
    w: Writer,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """The table is held in INT32 words, and only the gathered rows are unpacked."""
    levels, steps = table.constant("its table"), scales.constant("its scales")
    if levels.dtype not in (np.uint8, ml_dtypes.int4, ml_dtypes.uint4):
        raise Inapplicable("it is for integers")
    is_packed, lowest = levels.dtype == np.uint8, -8 * (levels.dtype == ml_dtypes.int4)

    def unsigned(values: np.ndarray) -> np.ndarray:
        return _unpacked(values, bits) if is_packed else (values.astype(np.int8) - lowest)

    levels, axis = unsigned(levels), gather_axis % levels.ndim
    points = np.array(2 ** (bits - 1) if is_packed else -lowest)
    if zeros:
        points = unsigned(zeros.constant("its zero points"))[..., : steps.shape[-1]]
    rows, per_word = np.moveaxis(levels, axis, 0), _WORD_BITS // bits
    width, places = rows[0].size, (2**bits) ** np.arange(per_word, dtype=np.int32)
    padded = np.pad(rows.reshape(len(rows), -1), [(0, 0), (0, -width % per_word)])
    words = np.einsum("rwp,p->rw", padded.reshape(len(rows), -1, per_word), places)
    flat = indices.reshape(-1) % len(rows)
    digits = w.constant(words).take(flat).before(1) / w.constant(places) % 2**bits
    gathered = digits.reshape(0, -1).slice(1, 0, width).reshape(0, *rows.shape[1:])

    def of_each_value(by_block: np.ndarray) -> Value:
        along = quantize_axis % levels.ndim
        own = w.constant(np.moveaxis(by_block, axis, 0).astype(np.float32))
        if along == axis:
            return own.take(flat / block_size)
        return own.take(flat).take(
            np.arange(levels.shape[along]) // block_size, along + (along < axis)
        )

    centred: Value = gathered.to(FLOAT) - (of_each_value(points) if points.ndim else float(points))
    result = (centred * of_each_value(steps)).moved(0, axis).to(scales.element)
    return result.reshape(*levels.shape[:axis], indices.shape, *levels.shape[axis + 1 :])


def _of_matmul(name: str, action: str, product: _Product, **more: int) -> Lowering:
    forms = of_microsoft({"MatMulNBits": partial(_matmul, product)})
    return lowering(
        name, action, forms, kind=lambda scope, node: scope.element(node.input[0]), **more
    )


LOWERINGS = (
    _of_matmul(
        "block-weights",
        "Write {} as a MatMul with a DequantizeLinear, whose weights keep their few bits.",
        _dequantizing,
        opset=_BLOCKS_OPSET,
    ),
    _of_matmul(
        "block-weights-fp16",
        "Write {} as an FP16 MatMul, scaled so that it cannot overflow, whose weights keep their "
        "few bits.",
        _in_fp16,
        opset=_BLOCKS_OPSET,
    ),
    _of_matmul("float-weights", "Write {} as a MatMul with its weights in float.", _in_float),
    lowering(
        "packed-gather",
        "Have {} gather packed rows, and unpack only those.",
        of_microsoft({"GatherBlockQuantized": _gather}),
    ),
)
