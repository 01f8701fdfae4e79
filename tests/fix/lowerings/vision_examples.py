"""Sampling, resizing and pooling, in every rank that ONNX Runtime has."""

import numpy as np

from tests.fix.lowerings.examples import Fed, example, node


@example("gathers", opsets=(16, 20), seeds=40, tolerance=1e-4)
def grid_sample(c):
    is_old = c.opset < 20
    rank = 2 if is_old else c.pick(2, 3)
    mode = c.pick("nearest", "bi" * is_old + "linear", *["bi" * is_old + "cubic"] * (rank == 2))
    image, grid = c.floats(2, 3, *c.numbers(2, 5, rank)), c.floats(2, *c.numbers(1, 4, rank), rank)
    more = {"padding_mode": c.turn("zeros", "border", "reflection"), "align_corners": c.pick(0, 1)}
    op = "ms.GridSample" if is_old and c.seed % 8 == 0 else "GridSample"
    return node(op, Fed(image), Fed(grid), mode=mode, **more)


@example("gathers", opsets=(20,), seeds=8)
def affine_grid(c):
    rank = c.pick(2, 3)
    size = np.int64([2, 1, *c.numbers(2, 4, rank)])
    return node("AffineGrid", Fed(c.floats(2, rank, rank + 1)), size, align_corners=c.pick(0, 1))


@example("gathers", opsets=(19, 22), seeds=16)
def deformable_convolution(c):
    kernel, strides, dilations = (np.array(c.numbers(1, most, 2)) for most in (3, 2, 2))
    pads, group, offsets = c.numbers(0, 2, 4), c.pick(1, 2), c.pick(1, 2, 4)
    result = (np.array([6, 7]) + pads[:2] + pads[2:] - (kernel - 1) * dilations - 1) // strides + 1
    operands = (
        *(Fed(c.floats(2, 4, 6, 7)), c.floats(6, 4 // group, *kernel)),
        Fed(c.floats(2, offsets * kernel.prod() * 2, *result, scale=2)),
        *(c.maybe(c.floats(6)), c.maybe(Fed(c.floats(2, offsets * kernel.prod(), *result)))),
    )
    window = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads}
    return node("DeformConv", *operands, group=group, offset_group=offsets, **window)


def boxes(c, count):
    starts = c.between(-4, 14, count, 2)
    return np.concatenate([starts, starts + c.between(0, 14, count, 2)], 1)


@example("gathers", opsets=(11, 16), seeds=32)
def roi_align(c):
    centring = c.pick(None, "half_pixel", "output_half_pixel") if c.opset >= 16 else None
    operands = c.floats(2, 3, 8, 9), boxes(c, 5), c.integers(np.int64, 5, low=0, high=1)
    sizes = {"output_height": c.number(1, 3), "output_width": c.number(1, 3), "spatial_scale": 0.5}
    more = {"mode": c.pick("avg", "max"), "sampling_ratio": c.turn(0, 1, 2)}
    return node(
        "RoiAlign", *map(Fed, operands), coordinate_transformation_mode=centring, **sizes, **more
    )


@example("gathers", seeds=6)
def roi_pool(c):
    rois = np.concatenate([np.float32(c.numbers(0, 1, (5, 1))), boxes(c, 5)], 1)
    more = {"pooled_shape": c.numbers(1, 3, 2), "spatial_scale": 0.5}
    return node("MaxRoiPool", Fed(c.floats(2, 3, 8, 9)), Fed(rois), **more)


@example("resize-by-axis", opsets=(11, 19, 19), seeds=84, tolerance=1e-4)
def resize(c):
    mode, is_new = c.pick("nearest", "linear", "cubic"), c.opset >= 19
    coordinates = c.turn(
        *("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"),
        "half_pixel_symmetric" if is_new else "tf_half_pixel_for_nn",
        "half_pixel",
    )
    axes = c.maybe([2, 3]) if is_new else None
    x, kept = Fed(c.floats(2, 3, 9, 11)), 0 if axes else 2
    roi, scales, sizes = np.float32([]), np.float32([]), None
    more = {"mode": mode, "coordinate_transformation_mode": coordinates, "axes": axes}
    if coordinates == "tf_crop_and_resize":
        roi = np.float32([*[0] * kept, -0.11, 0.23, *[1] * kept, 0.87, 1.13])
        more["extrapolation_value"] = 7.0
    if c.pick(False, True):
        # With antialiasing, ONNX Runtime skips an axis whose size stays, whatever its scale.
        scales = np.float32(
            [*[1] * kept, *(c.pick(*c.between(0.3, 0.9, 2), *c.between(1.2, 2.5, 2)) for _ in "hw")]
        )
    elif axes:
        sizes = np.int64(c.numbers(2, 20, 2))
        more["keep_aspect_ratio_policy"] = c.pick("stretch", "not_larger", "not_smaller")
    else:
        first = node("Slice", node("Shape", x), np.int64([0]), np.int64([2]))
        sizes = node("Concat", first, np.int64([c.pick(4, 13), c.pick(1, 5, 23)]), axis=0)
    if mode == "nearest":
        more["nearest_mode"] = c.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    else:
        more["antialias"] = c.pick(0, 1) if is_new else None
    if mode == "cubic":
        more |= {"exclude_outside": c.pick(0, 1), "cubic_coeff_a": c.maybe(-0.5)}
    if is_new:
        roi, scales = (each if each.size else None for each in (roi, scales))
    return node("Resize", x, roi, scales, sizes, **more)


def window(c, dilates=True):
    rank = c.number(1, 3)
    kernel = np.array(c.numbers(1, 4, rank))
    given = {"kernel_shape": kernel.tolist(), "strides": c.numbers(1, 3, rank)}
    dilations = np.ones(rank, int)
    if c.seed % 5 == 4:
        given |= {"auto_pad": c.pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        given |= {"strides": np.minimum(given["strides"], kernel).tolist()}
    else:
        dilations += c.numbers(0, dilates, rank)
        given |= {"pads": c.numbers(0, np.tile(kernel, 2) // 2, 2 * rank)}
        given |= {"dilations": dilations.tolist(), "ceil_mode": c.pick(0, 1)} if dilates else {}
    return (2, 2, *((kernel - 1) * dilations + c.numbers(2, 5, rank))), given


@example("gathered-windows", opsets=(11, 19), seeds=30)
def max_pool(c):
    shape, given = window(c)
    x = Fed(c.floats(*shape).round())
    return node("MaxPool", x, count=2, storage_order=c.pick(0, 0, 1), **given)


@example("gathered-windows", opsets=(19,), seeds=30)
def other_pools(c):
    shape, given = window(c)
    x = Fed(c.floats(*shape))
    return c.turn(
        node("AveragePool", x, count_include_pad=c.pick(0, 1), **given),
        node("LpPool", x, p=c.number(1, 3), **given),
        node("GlobalLpPool", x, p=3),
    )


@example("gathered-windows")
def unpooling(c):
    shape, given = window(c, dilates=False)
    given = {"kernel_shape": given["kernel_shape"], "strides": given["kernel_shape"]}
    shape = (2, 2, *(3 * each for each in given["kernel_shape"]))
    pooled = node("MaxPool", Fed(c.floats(*shape)), count=2, **given)
    return node("MaxUnpool", pooled[0], pooled[1], c.maybe(np.int64(shape)), **given)


@example("gathered-windows", opsets=(18,), seeds=16)
def columns_to_image(c):
    rank = c.number(1, 3)
    block, strides, dilations = (np.array(c.numbers(1, most, rank)) for most in (3, 3, 2))
    image, pads = np.array(c.numbers(5, 7, rank)), c.numbers(0, 2, 2 * rank)
    # In three dimensions, ONNX Runtime differs from onnx.reference if there are dilations.
    dilations = dilations if rank < 3 else np.ones(3, int)
    counts = (image + pads[:rank] + pads[rank:] - (block - 1) * dilations - 1) // strides + 1
    x = Fed(c.floats(2, 2 * block.prod(), counts.prod()))
    more = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads}
    return node("Col2Im", x, image, block, **more)
