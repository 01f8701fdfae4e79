"""Cut some axes of inputs or weights short, and make the rest of the model fit."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from onnxreduce._core.request import Shape, ShapeRange
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.source import Source

Axis = tuple[str, int]
_PER_CHANNEL = ("BatchNormalization", "InstanceNormalization", "GroupNormalization")


def resize(source: Source, axes: Sequence[Axis], size: int, *, from_end: bool) -> Case | None:
    resizer = _Resizer(source, from_end)
    for name, axis in axes:
        resizer.crop(name, axis, size)
    try:
        for node in resizer.model.graph.node:
            resizer.fit(node)
    except (IndexError, ZeroDivisionError):
        return None  # The shapes fell apart on the way.
    return resizer.finish() if resizer.has_cropped else None


class _Resizer:
    """Goes through the nodes in order. An input or weight adapts to its first reader."""

    def __init__(self, source: Source, from_end: bool) -> None:
        self._editor = Editor(source.case)
        self.model = self._editor.model
        self._source = source
        self._from_end = from_end
        self._weights = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self._unread = {*self._weights, *source.case.feeds}
        self._arrays: dict[str, np.ndarray] = {}
        self._shapes: dict[str, Shape] = {}
        self._names = protos.all_names(self.model)

    @property
    def has_cropped(self) -> bool:
        """False if the other operands have made every axis grow back."""
        return any(self._new(name) != self._old(name) for name in self._arrays)

    def crop(self, name: str, axis: int, size: int) -> None:
        """Give an axis this size, even if it was cropped further before, up to its old one."""
        old, new = self._old(name), list(self._new(name))
        if name not in self._unread or not -len(old) <= axis < len(old):
            return
        if 0 < size <= old[axis] and size != new[axis]:
            new[axis] = size
            parts = (slice(-n, None) if self._from_end else slice(n) for n in new)
            self._set(name, self._source.value(name)[tuple(parts)].copy())

    def fit(self, node: NodeProto) -> None:
        operands = protos.reads(node)
        if any(self._new(name) != self._old(name) for name in operands):
            fitters = {
                "Conv": self._fit_convolution,
                "ConvTranspose": self._fit_convolution,
                "MatMul": self._fit_product,
                "Gemm": self._fit_product,
                "Reshape": self._fit_reshape,
                "Expand": self._fit_sizes,
                "Resize": self._fit_sizes,
                "Split": self._fit_split,
                "Gather": self._fit_indices,
            }
            fitters.get(node.op_type, self._fit_broadcast)(node)
            self._infer(node)
        self._unread.difference_update(operands)

    def finish(self) -> Case:
        case, graph = self._source.case, self.model.graph
        self._editor.set_values(self._arrays)
        for each in graph.input:
            dims = each.type.tensor_type.shape.dim
            for dim, size in zip(dims, self._new(each.name), strict=False):
                if dim.HasField("dim_value"):
                    dim.dim_value = size
        for body in protos.all_graphs(self.model)[1:]:
            del body.value_info[:]
            for each in (*body.input, *body.output):
                for dim in each.type.tensor_type.shape.dim:
                    dim.Clear()
        self._editor.profile = {}
        for name, shapes in case.profile.items():
            old, new = self._old(name), self._new(name)
            self._editor.profile[name] = ShapeRange(*(_following(e, old, new) for e in shapes))
        return self._editor.trimmed()

    def _fit_convolution(self, node: NodeProto) -> None:
        data, weight, *bias = node.input
        channels, groups = self._new(data)[1], protos.attribute(node, "group", 1)
        transposed = node.op_type == "ConvTranspose"
        if groups > 1 and groups == self._old(data)[1]:
            self.crop(weight, 0, channels * self._old(weight)[0] // groups)
            groups = next(each for each in node.attribute if each.name == "group").i = channels
        elif transposed:
            self.crop(weight, 0, channels)
        else:
            self.crop(weight, 1, channels // groups)
        for each in node.attribute:
            if each.name == "kernel_shape":
                each.ints[:] = self._new(weight)[2:]
        for name in filter(None, bias):
            filters = self._new(weight)[1] * groups if transposed else self._new(weight)[0]
            self.crop(name, 0, filters)

    def _fit_product(self, node: NodeProto) -> None:
        left, right, *bias = node.input
        left_axis = -2 if protos.attribute(node, "transA") else -1
        is_last = protos.attribute(node, "transB") or len(self._new(right)) == 1
        right_axis = -1 if is_last else -2
        inner = self._agreed((left, left_axis), (right, right_axis))
        self.crop(left, left_axis, inner)
        self.crop(right, right_axis, inner)
        self._align([left, right], skip=2)
        for name in filter(None, bias):
            self.crop(name, -1, self._new(right)[-3 - right_axis])

    def _fit_broadcast(self, node: NodeProto) -> None:
        if node.op_type in _PER_CHANNEL or node.op_type in ops.QDQ:
            for name in filter(None, node.input[1:]):
                if len(self._old(name)) == 1 and self._old(name)[0] > 1:
                    self.crop(name, 0, self._new(node.input[0])[protos.attribute(node, "axis", 1)])
        elif node.op_type not in ("Slice", "Pad", "Tile", "Squeeze", "Unsqueeze"):
            self._align([name for name in protos.reads(node) if not self._is_axes(node, name)])

    def _align(self, names: Sequence[str], skip: int = 0) -> None:
        """Axes that agreed, counted from the right as in broadcasting, agree again."""
        for name in names:
            for other in names:
                old, theirs = self._old(name), self._old(other)
                for axis in range(-1 - skip, -1 - min(len(old), len(theirs)), -1):
                    if old[axis] == theirs[axis]:
                        self.crop(other, axis, self._agreed((name, axis), (other, axis)))

    def _agreed(self, *axes: Axis) -> int:
        """The size for axes that have to match: that of one which can no longer be cropped."""
        settled = [(name, axis) for name, axis in axes if name not in self._unread]
        return min(self._new(name)[axis] for name, axis in settled or axes)

    def _fit_reshape(self, node: NodeProto) -> None:
        data = node.input[0]
        target = _regrouped(self._old(data), self._new(data), self._old(node.output[0]))
        self._replace_setting(node, 1, target)

    def _fit_sizes(self, node: NodeProto) -> None:
        position, data = 1 if node.op_type == "Expand" else 3, node.input[0]
        if node.input[position:] and node.input[position] in self._weights:
            sizes = self._array(node.input[position]).tolist()
            old, new = self._old(data), self._new(data)
            for axis in range(-1, -1 - min(len(old), len(sizes)), -1):
                sizes[axis] = max(1, sizes[axis] * new[axis] // old[axis])
            self._replace_setting(node, position, sizes)

    def _fit_split(self, node: NodeProto) -> None:
        axis, data = protos.attribute(node, "axis", 0), node.input[0]
        old, new = self._old(data)[axis], self._new(data)[axis]
        self._replace_setting(node, 1, [self._old(name)[axis] * new // old for name in node.output])

    def _fit_indices(self, node: NodeProto) -> None:
        data, indices = node.input
        size = self._new(data)[protos.attribute(node, "axis", 0)]
        if indices in self._unread:
            # `fmod` leaves an index that is in range as it is, a negative one too.
            self._set(indices, np.asarray(np.fmod(self._array(indices), size)))

    def _replace_setting(self, node: NodeProto, position: int, sizes: Sequence[int]) -> None:
        name = node.input[position] if position < len(node.input) else ""
        if name not in self._weights:
            return
        if len(self._source.topology.consumers[name]) > 1:
            name = node.input[position] = protos.unused_name(name, self._names)
            self._weights[name] = self.model.graph.initializer.add(name=name)
        self._set(name, np.array(sizes, np.int64))

    def _infer(self, node: NodeProto) -> None:
        case = self._source.case
        operands = protos.reads(node)
        elements = {name: case.element_type(name) or onnx.TensorProto.INT64 for name in operands}
        types = {n: helper.make_tensor_type_proto(e, self._new(n)) for n, e in elements.items()}
        small = (n for n in operands if n in self._weights and math.prod(self._new(n)) <= 64)
        settings = {name: numpy_helper.from_array(self._array(name), name) for name in small}
        try:
            schema = onnx.defs.get_schema(node.op_type, protos.opset(self.model), node.domain)
            inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, settings)
        except (
            onnx.defs.SchemaError,
            onnx.shape_inference.InferenceError,
            onnx.checker.ValidationError,
        ):
            inferred = {}
        # Where ONNX cannot tell, sizes are taken to follow the operands'.
        pairs = (zip(self._old(name), self._new(name), strict=False) for name in operands)
        moved = {old: new for each in pairs for old, new in each if old != new}
        for name in filter(None, node.output):
            old = self._old(name)
            dims = (protos.dims(inferred[name]) if name in inferred else None) or [None] * len(old)
            self._shapes[name] = tuple(
                dim if isinstance(dim, int) else moved.get(size, size)
                for dim, size in zip(dims, old, strict=False)
            )

    @staticmethod
    def _is_axes(node: NodeProto, name: str) -> bool:
        return node.op_type.startswith("Reduce") and name != node.input[0]

    def _old(self, name: str) -> Shape:
        return self._source.recording.shape(name) or ()

    def _new(self, name: str) -> Shape:
        return self._shapes[name] if name in self._shapes else self._old(name)

    def _array(self, name: str) -> np.ndarray:
        return self._arrays[name] if name in self._arrays else self._source.value(name)

    def _set(self, name: str, value: np.ndarray) -> None:
        self._arrays[name], self._shapes[name] = value, value.shape


def _following(shape: Shape, old: Shape, new: Shape) -> Shape:
    return tuple(n if n != o else size for size, o, n in zip(shape, old, new, strict=True))


def _regrouped(old: Shape, new: Shape, target: Shape) -> list[int]:
    """What a Reshape from `old` to `target` should make of `new`.

    A Reshape splits and merges runs of axes with equal products. Each run of the target shrinks
    by the factor that the matching run of the input did.
    """
    result = list(target)
    start = first = 0
    while start < len(old) and first < len(target):
        end, last = start + 1, first + 1
        while (have := math.prod(old[start:end])) != (want := math.prod(target[first:last])):
            if end > len(old) or last > len(target):
                return result
            end, last = (end + 1, last) if have < want else (end, last + 1)
        result[first:last] = _scaled(target[first:last], math.prod(new[start:end]))
        start, first = end, last
    return result


def _scaled(sizes: Shape, product: int) -> list[int]:
    """Sizes with the given product, as like the old ones as its factors allow."""
    result = [1] * len(sizes)
    factor = 2
    while product > 1:
        if product % factor:
            factor += 1
            continue
        # The smallest axis with room grows first, so that squares stay square.
        roomy = [i for i, size in enumerate(sizes) if result[i] * factor <= size]
        largest = max(range(len(sizes)), key=sizes.__getitem__)
        result[min(roomy, key=result.__getitem__, default=largest)] *= factor
        product //= factor
    return result
