"""Integer types, bits, and the limits of operators that TensorRT has."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.fix.lowerings.examples import Fed, example, node

WIDE = (np.uint16, np.int16, np.uint32, np.uint64)


def sizes(*values):
    return np.int64(values)


@example("wider-type", opsets=(18,), seeds=52, tolerance=0)
def moving_bytes(c):
    dtype = c.pick(np.uint8, np.int8)
    x, z = (Fed(c.integers(dtype, 1, 4, 2, 2)) for _ in range(2))
    indices, unsigned = np.zeros((1, 4, 2, 1), np.int64), Fed(c.integers(np.uint8, 1, 4, 2, 2))
    return c.turn(
        *(node(op, x) for op in ("Identity", "Flatten", "Transpose", "Shape", "Size")),
        *(node(op, x, sizes(0)) for op in ("Squeeze", "Unsqueeze", "Gather")),
        *(node(op, x, sizes(1, 4, 2, 2)) for op in ("Reshape", "Tile", "Expand")),
        *(node(op, unsigned, blocksize=2) for op in ("DepthToSpace", "SpaceToDepth")),
        node("Concat", x, z, axis=1),
        node("Split", x, count=2, axis=1, num_outputs=2),
        node("Slice", x, sizes(1), sizes(3), sizes(1)),
        node("GatherND", x, sizes([0, 1])),
        node("GatherElements", x, indices, axis=3),
        node("Pad", x, sizes(0, 0, 1, 0, 0, 0, 0, 2), dtype(7)),
        node("ScatterND", x, sizes([0]), z),
        node("ScatterElements", x, indices, c.integers(dtype, 1, 4, 2, 1), axis=3),
        node("Where", Fed(c.floats(2) > 0), unsigned, np.uint8(200)),
        node("NonZero", unsigned),
        node("ReverseSequence", x, sizes(3), batch_axis=0, time_axis=1),
        node("Compress", x, np.array([True, False]), axis=2),
        [node("Trilu", Fed(c.floats(3, 3) > 0)), node("Equal", x, z)],
    )


@example("wider-type", opsets=(20,), seeds=28, tolerance=0)
def ordering(c):
    dtype = c.pick(np.uint8, np.int8, np.uint32, np.uint64)
    x, z, byte = (
        Fed(c.integers(dtype, 3, 8)),
        Fed(c.integers(dtype, 3, 8)),
        Fed(c.integers(np.uint8, 1, 2, 8)),
    )
    return c.turn(
        *(
            node(op, x, z)
            for op in ("Min", "Max", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
        ),
        *(
            node(op, c.pick(byte, Fed(c.floats(3, 2) > 0)), sizes(1))
            for op in ("ReduceMin", "ReduceMax")
        ),
        *(node(op, byte, axis=2) for op in ("ArgMin", "ArgMax")),
        node("Clip", x, dtype(9), dtype(100)),
        node("TopK", byte, sizes(3), count=2),
        node("MaxPool", byte, kernel_shape=[3]),
        node("Resize", byte, None, np.float32([1, 1, 2])),
    )


@example("wider-type", opsets=(18,), seeds=54, tolerance=0)
def wrapping_arithmetic(c):
    dtype = c.pick(np.uint8, np.int8, *WIDE)
    x, z = (
        Fed(c.integers(dtype, 3, 8)),
        Fed(c.integers(dtype, 3, 8) >> dtype(c.pick(0, 4)) | dtype(1)),
    )
    signed = Fed(np.int8([-128, -1, 0, 127]))
    return c.turn(
        *(node(op, x, z) for op in ("Add", "Sub", "Mul", "Div", "Mod")),
        *(node(op, signed) for op in ("Neg", "Abs", "Relu")),
        [
            node("Sign", signed),
            node("MatMul", *(Fed(c.integers(np.uint32, 2, 2)) for _ in range(2))),
        ],
    )


@example("wider-type", seeds=48, tolerance=1e-7)
def casts(c):
    source = c.turn(np.uint8, np.int8, *WIDE, np.int64, np.float32)
    x = c.between(0, 127, 9) if source == np.float32 else c.integers(source, 9)
    between = helper.np_dtype_to_tensor_dtype(np.dtype(c.pick(np.uint8, np.int8, *WIDE)))
    filled = node("ConstantOfShape", sizes(9), value=numpy_helper.from_array(np.uint8([200])))
    last = c.pick(TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL)
    return [node("Cast", each, to=last) for each in (node("Cast", Fed(x), to=between), filled)]


@example("bit-arithmetic", opsets=(18,), seeds=60, tolerance=0)
def bits(c):
    op = c.turn("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift")
    signed = (np.int8, np.int16, np.int32, np.int64) * (op != "BitShift")
    dtype = c.pick(np.uint8, np.uint32, np.uint64, *signed)
    x = Fed(c.integers(dtype, 3, 8))
    if op == "BitShift":
        by = Fed(c.integers(dtype, 8, high=8 * np.dtype(dtype).itemsize - 1))
        return node(op, x, by, direction=c.pick("LEFT", "RIGHT"))
    other = c.pick(Fed(c.integers(dtype, 8)), dtype(63), dtype(44))
    return node(op, x) if op == "BitwiseNot" else node(op, x, other)


@example("integer-arithmetic", opsets=(17,), tolerance=0)
def integer_products(c):
    shapes = c.turn(
        ((2, 3), (3, 4)), ((3,), (2, 3, 4)), ((2, 1, 4, 3), (5, 3, 2)), ((2, 3), (3,)), ((3,), (3,))
    )
    dtype, most = c.pick((np.int32, 9_999), (np.int64, 9_999_999))
    product = node("MatMul", *(Fed(c.integers(dtype, *e, low=-most, high=most)) for e in shapes))
    return [product, node("Relu", Fed(c.integers(np.int32, 5)))]


@example("two-dimensions", seeds=8, tolerance=0)
def vectors(c):
    x, axis = Fed(c.floats(9)), c.pick(0, -1)
    return c.turn(
        node("ArgMax", x, axis=axis, keepdims=c.pick(0, 1)),
        node("ArgMin", x, keepdims=c.pick(0, 1)),
        node("TopK", x, sizes(3), count=2, axis=axis),
        node("Hardmax", x, axis=axis),
    )


@example("top-k-in-rounds", seeds=8, tolerance=0)
def large_k(c):
    x, axis = c.floats(8000, 2).round(1), c.pick(0, -1)
    x = c.turn(x, np.where(x > 0, x, -np.inf), np.int64(10 * x))
    k = sizes(c.pick(3841, 8000))
    return node("TopK", Fed(x.T if axis else x), k, count=2, axis=axis, largest=c.pick(0, 1))


@example("explicit-axes", seeds=4, tolerance=0)
def squeeze_with_no_axes(c):
    return node("Squeeze", node("GlobalMaxPool", Fed(c.floats(2, 3, 4, 5))))


@example("one-hot", opsets=(18,), seeds=24)
def scatters_that_reduce(c):
    data, reduction = Fed(c.floats(3, 4, 2)), c.pick("add", "mul", "max", "min")
    if c.seed % 4 < 2:
        shape = c.pick((3, 6, 2), (2, 6, 1))
        indices = Fed(c.integers(np.int64, *shape, low=-4, high=3))
        return node(
            "ScatterElements", data, indices, Fed(c.floats(*shape)), axis=-2, reduction=reduction
        )
    depth = c.number(1, 3)
    indices = Fed(c.integers(np.int64, 2, 5, depth, low=-2, high=1), (2,))
    updates = Fed(c.floats(2, 5, *(3, 4, 2)[depth:]))
    return node("ScatterND", data, indices, updates, reduction=reduction)


@example("dft-matrix", opsets=(17, 20), seeds=20, tolerance=1e-4)
def fourier(c):
    parts, axis = c.pick(1, 2), c.pick(None, 1, 2)
    onesided = c.pick(0, 1) * (parts == 1)
    more = {"onesided": onesided, "inverse": c.pick(0, 1) * (not onesided)}
    operands = Fed(c.floats(2, 6, 7, parts), (3,)), c.pick(None, np.int64(4), np.int64(9))
    if c.opset < 20:
        return node("DFT", *operands, axis=axis, **more)
    return node("DFT", *operands, axis and np.int64(axis), **more)
