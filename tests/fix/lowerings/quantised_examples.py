"""What ONNX Runtime's quantisers write."""

import ml_dtypes
import numpy as np

from tests.fix.lowerings.examples import Fed, example, node

FLOAT = "float-arithmetic"


def parameters(c, dtype, symmetric=False, scale=0.03):
    middle = 128 if dtype == np.uint8 else 0
    zero = dtype(middle) if symmetric else c.integers(dtype, low=middle - 60, high=middle + 60)
    return c.between(scale, 2 * scale), zero


def quantised(c, x, dtype, symmetric=False):
    own = parameters(c, dtype, symmetric)
    return node("QuantizeLinear", x, *own), *own


def weights(c, dtype, shape, axis, symmetric=True):
    middle, channels = 128 if dtype == np.uint8 else 0, c.pick((), (shape[axis],))
    zero = np.full(channels, middle + (0 if symmetric else 9), dtype)
    levels = c.integers(dtype, *shape, low=middle - 119, high=middle + 127)
    return levels, c.between(0.002, 0.005, *channels), zero


def window(c):
    return {"pads": c.numbers(0, 2, 4), "strides": c.numbers(1, 2, 2), "group": 2}


def linear_product(c, symmetric):
    dtype = c.pick(np.uint8, np.int8)
    kind = c.pick(dtype, np.int8)
    result, op = parameters(c, dtype, symmetric), c.turn("QLinearConv", "QLinearMatMul", "ms.QGemm")
    bias = c.maybe(c.integers(np.int32, 6, low=-999, high=999))
    if op == "QLinearConv":
        x = quantised(c, Fed(c.floats(2, 4, 5, 6)), dtype, symmetric)
        y = node(op, *x, *weights(c, kind, (6, 2, 3, 2), 0, symmetric), *result, bias, **window(c))
    elif op == "QLinearMatMul":
        x = quantised(c, Fed(c.floats(2, 3, 8)), dtype, symmetric)
        y = node(op, *x, *weights(c, kind, (8, 6), 1, symmetric), *result)
    else:
        x, flipped = quantised(c, Fed(c.floats(3, 8)), dtype, symmetric), c.pick(0, 1)
        own = weights(c, kind, (6, 8) if flipped else (8, 6), 1 - flipped, symmetric)
        if c.pick(False, True):
            return node(op, *x, *own, bias, transB=flipped, alpha=0.5)
        y = node(op, *x, *own, bias, *result, transB=flipped)
    return node("DequantizeLinear", y, *result)


@example("int8-products", FLOAT, opsets=(13, 21), seeds=24)
def linear_products(c):
    return linear_product(c, symmetric=False)


@example("own-qdq", FLOAT, opsets=(13, 21), seeds=24)
def symmetric_linear_products(c):
    return linear_product(c, symmetric=True)


def linear_operator(c, symmetric):
    dtype = c.pick(np.uint8, np.int8)
    a, b = (quantised(c, Fed(c.floats(2, 3, 4, 5)), dtype, symmetric) for _ in range(2))
    result, last = parameters(c, dtype, symmetric), c.pick(0, 1)
    share = np.float32(1 / 256), dtype(np.iinfo(dtype).min)
    y, result = c.turn(
        (node("ms.QLinearAdd", *a, *b, *result), result),
        (node("ms.QLinearMul", *a, *b, *result), result),
        (node("ms.QLinearSigmoid", *a, *result), result),
        (node("ms.QLinearLeakyRelu", *a, *result, alpha=0.2), result),
        (node("ms.QLinearConcat", *result, *a, *b, axis=1), result),
        (node("ms.QLinearWhere", Fed(c.floats(5) > 0), *a, *b, *result), result),
        (node("ms.QLinearGlobalAveragePool", *a, *result, channels_last=last), result),
        (node("ms.QLinearAveragePool", *a, *result, kernel_shape=[2, 3], pads=[1] * 4), result),
        *[(node("ms.QLinearSoftmax", *a, *share, axis=2, opset=12 + last), share)]
        * (not symmetric),
    )
    return node("DequantizeLinear", y, *result)


@example(FLOAT, seeds=27)
def linear_operators(c):
    return linear_operator(c, symmetric=False)


@example("own-qdq", opsets=(13, 21), seeds=18)
def symmetric_linear_operators(c):
    return linear_operator(c, symmetric=True)


@example("own-qdq", opsets=(13, 21), seeds=8)
def values_that_move_between_q_and_dq(c):
    x, *own = quantised(c, Fed(c.floats(2, 1, 4, 6)), c.pick(np.int8, np.uint8), symmetric=True)
    moved = c.turn(
        node("MaxPool", x, kernel_shape=[2, 2]),
        node("Reshape", x, np.int64([0, -1])),
        node("Flatten", x),
        node("Squeeze", x, np.int64([1])),
        node("Unsqueeze", x, np.int64([1])),
        node("Transpose", x),
        node("Slice", x, np.int64([1]), np.int64([3]), np.int64([2])),
        node("Gather", x, np.int64([1, 0])),
    )
    return node("DequantizeLinear", moved, *own)


def between_pairs(c, symmetric):
    dtype, op = c.pick(np.uint8, np.int8), c.turn("Conv", "MatMul", "Gemm")
    shape, own, axis = ((2, 4, 5, 6), (6, 2, 3, 2), 0) if op == "Conv" else ((3, 8), (8, 6), 1)
    domain = "ms." * (symmetric and c.seed % 4 == 0)
    x = node(f"{domain}DequantizeLinear", *quantised(c, Fed(c.floats(*shape)), np.uint8, symmetric))
    stored = weights(c, dtype, own, axis, symmetric)
    bias = node("DequantizeLinear", c.integers(np.int32, 6, low=-999, high=999), np.float32(1e-3))
    operands = x, node("DequantizeLinear", *stored, axis=axis), *[bias] * (op != "MatMul")
    return node(op, *operands, **(window(c) if op == "Conv" else {}))


@example("int8-products", FLOAT, opsets=(13, 21))
def products_between_pairs(c):
    return between_pairs(c, symmetric=False)


@example("own-qdq", opsets=(13, 21))
def symmetric_unsigned_pairs(c):
    return between_pairs(c, symmetric=True)


@example(FLOAT, opsets=(21,), seeds=20)
def pairs(c):
    dtype = c.turn(np.uint8, np.int8, np.uint16, np.int16, ml_dtypes.uint4)
    shape, more = c.pick(((), {}), ((3,), {"axis": 1}), ((2, 3, 2), {"axis": -1, "block_size": 4}))
    own = c.between(0.01, 0.1, *shape), c.integers(np.uint8, *shape, high=15).astype(dtype)
    domain = "ms." if "block_size" not in more and c.seed % 4 == 0 else ""
    q = node(f"{domain}QuantizeLinear", Fed(c.floats(2, 3, 7, scale=4)), *own, **more)
    return node(f"{domain}DequantizeLinear", q, *own, **more)


@example("int8-products", FLOAT, seeds=24)
def dynamic_products(c):
    op = c.turn(
        "MatMulInteger", "ms.MatMulIntegerToFloat", "ms.DynamicQuantizeMatMul", "ConvInteger"
    )
    x = Fed(c.pick(0, 1, 1, 1) * c.floats(2, 4, 5, 8) + c.pick(0, 0, 5))
    q = node("DynamicQuantizeLinear", x, count=3)
    levels, scale, zero = weights(c, c.pick(np.uint8, np.int8), (8, 6), 1, c.pick(True, False))
    if op == "ConvInteger":
        levels = c.integers(np.uint8, 6, 2, 3, 2)
        return [node(op, q[0], levels, q[2], np.uint8(128), **window(c)), q[1]]
    if op == "MatMulInteger":
        return [node(op, q[0], levels, q[2], zero), q[1]]
    if op == "ms.DynamicQuantizeMatMul":
        return node(op, x, levels, scale, zero, c.maybe(c.floats(6)))
    return node(op, q[0], levels, q[1], scale, q[2], zero, c.maybe(c.floats(6)))


@example("int8-products", FLOAT, seeds=6)
def quantised_attention(c):
    q = node("DynamicQuantizeLinear", Fed(c.floats(2, 5, 8)), count=3)
    levels, scale, zero = weights(c, np.int8, (8, 24), 1)
    mask = c.maybe(Fed(np.int32([5, 3])))
    operands = q[0], levels, c.floats(24), q[1], scale, mask, q[2], zero
    return node("ms.QAttention", *operands, num_heads=2, unidirectional=c.pick(0, 1))


@example(FLOAT, seeds=4)
def quantised_embedding(c):
    ids = [Fed(c.integers(np.int32, 2, 5, low=0, high=high)) for high in (9, 1)]
    tables = [c.integers(np.uint8, *shape) for shape in ((10, 8), (7, 8), (2, 8), (8,), (8,))]
    scales, zeros = zip(*(parameters(c, np.uint8, scale=0.01) for _ in tables), strict=True)
    mask = Fed(np.int32([[1] * 5, [1, 1, 0, 0, 0]]))
    return node("ms.QEmbedLayerNormalization", *ids, *tables, mask, *scales, *zeros, count=2)


@example(FLOAT, opsets=(13, 21), seeds=6, tolerance=1e-4)
def quantised_lstm(c):
    direction = c.turn("forward", "reverse", "bidirectional")
    ways = 1 + (direction == "bidirectional")
    shape = c.pick((ways,), (ways, 16))
    stored = [c.integers(np.uint8, ways, rows, 16) for rows in (3, 4)]
    first = [c.maybe(Fed(c.floats(ways, 2, 4))) for _ in range(2)]
    own = [
        e for _ in stored for e in (c.between(0.002, 0.005, *shape), np.full(shape, 120, np.uint8))
    ]
    operands = (
        Fed(c.floats(3, 2, 3)),
        *stored,
        c.maybe(c.floats(ways, 32)),
        None,
        *first,
        None,
        *own,
    )
    return node("ms.DynamicQuantizeLSTM", *operands, count=3, hidden_size=4, direction=direction)


def low_bit_product(c):
    bits, block, depth = c.pick(4, 4, 8, 2), c.pick(16, 32), c.pick(64, 40)
    blocks = -(-depth // block)
    zeros = c.turn(
        None,
        c.integers(np.uint8, 6, -(-blocks * bits // 8)),
        c.between(0, 3, 6, blocks) if bits == 4 else None,
    )
    is_shuffled = c.seed % 4 == 3 and depth == 64 and bits == 4
    groups = np.int32(c.shuffled(np.arange(depth) // block)) if is_shuffled else None
    stored = c.integers(np.uint8, 6, blocks, block * bits // 8), c.floats(6, blocks, scale=2**-bits)
    x, bias = Fed(c.floats(2, 3, depth, scale=c.pick(1, 1e6)), (2,)), c.maybe(c.floats(6))
    sizes = {"K": depth, "N": 6, "bits": bits, "block_size": block}
    return node("ms.MatMulNBits", x, *stored, zeros, groups, bias, **sizes)


@example("block-weights", "float-weights", opsets=(21,), seeds=24)
def low_bit_products(c):
    return low_bit_product(c)


@example("block-weights-fp16", opsets=(21,), tolerance=2e-3)
def low_bit_products_in_fp16(c):
    return low_bit_product(c)


@example("packed-gather", opsets=(21,), seeds=18)
def low_bit_tables(c):
    indices = Fed(c.integers(np.int64, *c.pick((2, 3), (4,)), low=-3, high=4))
    if c.seed % 3 == 0:
        bits = c.pick(4, 8)
        table, scales = c.integers(np.uint8, 5, 48 * bits // 8), c.floats(5, 3)
        zeros = c.maybe(c.integers(np.uint8, 5, -(-3 * bits // 8)))
        return node(
            "ms.GatherBlockQuantized", table, indices, scales, zeros, block_size=16, bits=bits
        )
    dtype, low = c.pick((ml_dtypes.int4, -8), (ml_dtypes.uint4, 0))
    along, shape = c.number(0, 2), [20, 18, 33]
    blocks = [-(-size // 16) if axis == along else size for axis, size in enumerate(shape)]
    table, zeros = (
        c.integers(np.int8, *e, low=low, high=low + 15).astype(dtype) for e in (shape, blocks)
    )
    axes = {"gather_axis": c.number(0, 2), "quantize_axis": along, "block_size": 16}
    return node(
        "ms.GatherBlockQuantized", table, indices, c.floats(*blocks), c.maybe(zeros), **axes
    )
