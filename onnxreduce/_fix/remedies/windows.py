"""Convolutions and poolings, without the strides or the large windows that a kernel gets wrong."""

import math
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from onnxreduce._fix.remedies.remedy import at_nodes
from onnxreduce._graph import protos
from onnxreduce._graph.scope import Inapplicable, Scope

# Its compiler fuses the halves again, in a time that grows with the number of values.
_LARGEST_HALVED_WINDOW = 128 * 128
_END = np.iinfo(np.int64).max


class _Window(NamedTuple):
    """Each has a value for every spatial axis."""

    sizes: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def of(cls, scope: Scope, node: NodeProto, sizes: list[int]) -> "_Window":
        if protos.attribute(node, "auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
            raise Inapplicable("it has auto_pad")
        if protos.attribute(node, "ceil_mode") or any(node.output[1:]):
            raise Inapplicable("it has ceil_mode, or gives indices")
        scope.require_opset(11)
        rank = len(sizes)
        strides, dilations = (
            protos.attribute(node, n, [1] * rank) for n in ("strides", "dilations")
        )
        pads = protos.attribute(node, "pads", [0] * 2 * rank)
        return cls(sizes, strides, dilations, pads[:rank], pads[rank:])

    def padded(self, scope: Scope, tensor: str, value: np.ndarray) -> str:
        pads = np.array([0, 0, *self.before, 0, 0, *self.after])
        return scope.add("Pad", tensor, pads, value) if pads.any() else tensor

    def thinned(self, scope: Scope, tensor: str) -> str:
        """Only the positions that the strides reach."""
        rank = len(self.sizes)
        ends = np.zeros(rank, np.int64), np.full(rank, _END)
        return scope.add("Slice", tensor, *ends, np.arange(2, 2 + rank), np.array(self.strides))


def _without_strides(scope: Scope, node: NodeProto) -> str | None:
    if node.op_type != "Conv" or set(protos.attribute(node, "strides", [1])) == {1}:
        return None
    sizes = [each if isinstance(each, int) else 0 for each in scope.dims(node.input[1]) or ()][2:]
    if not sizes:
        raise Inapplicable("the shape of its weights is unknown")
    window, (data, *weights) = _Window.of(scope, node, sizes), node.input
    if set(sizes) != {1}:
        return window.thinned(scope, scope.again(strides=None)[0])
    data = window.thinned(scope, window.padded(scope, data, scope.like(data, 0)))
    return scope.again(data, *weights, strides=None, pads=None)[0]


def _by_halves(scope: Scope, node: NodeProto) -> str | None:
    if node.op_type not in ("MaxPool", "AveragePool"):
        return None
    window, data = _Window.of(scope, node, protos.attribute(node, "kernel_shape")), node.input[0]
    if scope.like(data, 0).dtype.kind in "iu":
        raise Inapplicable("it is for floating-point types")
    if math.prod(window.sizes) > _LARGEST_HALVED_WINDOW:
        raise Inapplicable("TensorRT would take minutes to build that for so large a window")

    def pooled(tensor: str, op: str, padding: float) -> str:
        tensor = window.padded(scope, tensor, scope.like(data, padding))
        for axis, (size, dilation) in enumerate(
            zip(window.sizes, window.dilations, strict=True), 2
        ):
            tensor = _sliding(scope, op, tensor, axis, size, dilation)
        return window.thinned(scope, tensor)

    if node.op_type == "MaxPool":
        return pooled(data, "Max", -np.inf)
    # Divided first, as the sum could overflow.
    share = scope.like(data, 1 / math.prod(window.sizes))
    mean = pooled(scope.add("Mul", data, share), "Add", 0)
    if protos.attribute(node, "count_include_pad") or not any(window.before + window.after):
        return mean
    shares = scope.add("Expand", share, scope.add("Shape", data))
    return scope.add("Div", mean, pooled(shares, "Add", 0))


def _sliding(scope: Scope, op: str, tensor: str, axis: int, size: int, dilation: int) -> str:
    """The sum or maximum of each run of `size` values, from those of runs half as long."""

    def shortened(name: str, front: int, back: int) -> str:
        bounds = [front * dilation], [-back * dilation or _END], [axis]
        return scope.add("Slice", name, *map(np.array, bounds))

    if size == 1:
        return tensor
    half = size // 2
    halves = _sliding(scope, op, tensor, axis, half, dilation)
    result = scope.add(op, shortened(halves, 0, size - half), shortened(halves, half, size % 2))
    return scope.add(op, result, shortened(tensor, size - 1, 0)) if size % 2 else result


NO_STRIDES = at_nodes("no-strides", "Take the strides of {} with a Slice.", _without_strides)
BY_HALVES = at_nodes("halved-windows", "Compute {} from Slices, by halving its window.", _by_halves)
