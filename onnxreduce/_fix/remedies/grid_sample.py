"""A linear GridSample of an image, as four gathers."""

import itertools
from functools import partial, reduce

import numpy as np
from onnx import NodeProto, TensorProto

from onnxreduce._fix.remedies.remedy import at_nodes
from onnxreduce._graph import protos
from onnxreduce._graph.scope import Inapplicable, Scope

_LINEAR = (b"linear", b"bilinear")


def _gathered(scope: Scope, node: NodeProto) -> str | None:
    if node.op_type != "GridSample":
        return None
    padding, (image, grid) = protos.attribute(node, "padding_mode", b"zeros"), node.input
    if protos.attribute(node, "mode", b"linear") not in _LINEAR or padding == b"reflection":
        raise Inapplicable("it is for the linear mode, with zeros or the border as padding")
    ranks = {len(dims) for name in node.input if (dims := scope.dims(name))}
    if ranks != {4} or not scope.element(image):
        raise Inapplicable("it is for four dimensions and a known type")
    add, one, half = scope.add, np.float32(1), np.float32(0.5)
    shape, points = add("Shape", image), add("Cast", grid, to=TensorProto.FLOAT)
    zero, blank = np.float32(0), scope.like(image, 0)

    def neighbours(coordinate: int) -> list[tuple[str, str, str]]:
        """The two pixels along one axis, each with its weight and whether it is in the image."""
        size = add("Cast", add("Gather", shape, np.array(3 - coordinate)), to=TensorProto.FLOAT)
        last, at = add("Sub", size, one), add("Gather", points, np.array(coordinate), axis=3)
        at = add("Mul", add("Add", at, one), half)
        if protos.attribute(node, "align_corners"):
            at = add("Mul", at, last)
        else:
            at = add("Sub", add("Mul", at, size), half)
        # Further out nothing changes, but a coordinate may have overflowed.
        at = add("Min", add("Max", at, np.float32(-1.5)), add("Add", size, half))
        low = add("Floor", at)
        share, both = add("Sub", at, low), []
        for pixel, weight in ((low, add("Sub", one, share)), (add("Add", low, one), share)):
            inside = add("Where", add("Greater", pixel, zero), add("Min", pixel, last), zero)
            index = add("Cast", inside, to=TensorProto.INT64)
            both.append((index, weight, add("Equal", inside, pixel)))
        return both

    pixels, axis = add("Transpose", image, perm=[0, 2, 3, 1]), np.array([3])
    terms = []
    for (x, across, has_x), (y, down, has_y) in itertools.product(neighbours(0), neighbours(1)):
        index = add("Concat", add("Unsqueeze", y, axis), add("Unsqueeze", x, axis), axis=3)
        weight = add("Cast", add("Mul", across, down), to=scope.element(image))
        values = add("GatherND", pixels, index, batch_dims=1)
        if padding == b"zeros":
            values = add("Where", add("Unsqueeze", add("And", has_x, has_y), axis), values, blank)
        terms.append(add("Mul", values, add("Unsqueeze", weight, axis)))
    return add("Transpose", reduce(partial(add, "Add"), terms), perm=[0, 3, 1, 2])


GATHERS = at_nodes("gathers", "Replace {} with four gathers and their weights.", _gathered)
