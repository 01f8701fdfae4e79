"""Writing nodes as Python expressions: `x * w.Sigmoid(x * 1.702)`.

A number takes the type of the tensor beside it, a list becomes a shape, and what follows from
constants is computed at once. Axes and the like go where the model's opset wants them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from onnxreduce._graph import ops, protos
from onnxreduce._graph.scope import Inapplicable, Scope, evaluated

BOOL, FLOAT, INT32, INT64 = (
    int(each)
    for each in (TensorProto.BOOL, TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64)
)
END = int(np.iinfo(np.int64).max)
# A computed constant may have this many values, or twice as many as it was computed from.
_SMALL = 1 << 16
_LONGEST_SHAPE = 64


class Value:
    """A tensor of the model, a new one, or a constant that is stored once a node reads it."""

    __array_ufunc__ = None  # NumPy leaves `array * value` to this class.

    def __init__(self, w: Writer, source: str | np.ndarray, kind: TypeProto | None = None) -> None:
        self.w, self._source = w, source
        if isinstance(source, np.ndarray):
            kind = protos.declare("", source).type
        self.kind = kind

    @cached_property
    def name(self) -> str:
        source = self._source
        return source if isinstance(source, str) else self.w.stored(source)

    @property
    def is_fixed(self) -> bool:
        """Whether it is a constant, or one of the model's that follows from weights and shapes."""
        return not isinstance(self._source, str) or self._source in self.w.scope.fixed

    @cached_property
    def known(self) -> np.ndarray | None:
        """Its values, if they are always the same."""
        if not isinstance(self._source, str):
            return self._source
        return self.w.scope.value(self._source, any_size=True) if self.is_fixed else None

    def constant(self, what: str) -> np.ndarray:
        if self.known is None:
            raise Inapplicable(f"it needs a constant for {what}")
        return self.known

    @property
    def element(self) -> int:
        if self.kind is None or not self.kind.tensor_type.elem_type:
            raise Inapplicable("the type of an operand is unknown")
        return int(self.kind.tensor_type.elem_type)

    @property
    def dtype(self) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.element)

    @property
    def dims(self) -> list[int | str | None]:
        if (dims := _dims(self.kind)) is None:
            raise Inapplicable("the rank of an operand is unknown")
        return dims

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def is_single(self) -> bool:
        """Whether it is known to hold one value."""
        return set(self.dims) <= {1}

    @cached_property
    def shape(self) -> Value:
        dims = _dims(self.kind)
        if dims is not None and all(isinstance(each, int) for each in dims):
            return self.w.constant(np.array(dims, np.int64))
        return self.w.Shape(self)

    def size(self, axis: int) -> Value:
        dims = _dims(self.kind)
        if dims and isinstance(size := dims[axis], int):
            return self.w.constant(np.int64(size))
        return self.shape.take(axis % len(dims) if dims else axis)

    def sizes(self, start: int = 0, end: int | None = None) -> list[Value]:
        return [self.size(axis) for axis in range(self.rank)[start:end]]

    def to(self, element: int) -> Value:
        return self if element == self.element else self.w.Cast(self, to=element)

    def reshape(self, *sizes: Any) -> Value:
        shape = self.w.as_shape(sizes)
        result, (rank,) = self.w.Reshape(self, shape), _dims(shape.kind) or [None]
        # Older opsets do not infer the rank.
        if self.kind and _dims(result.kind) is None and isinstance(rank, int):
            result.kind = helper.make_tensor_type_proto(self.element, [None] * rank)
        return result

    def transpose(self, *order: int) -> Value:
        return self if list(order) == sorted(order) else self.w.Transpose(self, perm=order)

    def moved(self, axis: int, to: int) -> Value:
        """With one of its axes in another place."""
        order = list(range(self.rank))
        order.insert(to % self.rank, order.pop(axis))
        return self.transpose(*order)

    def unsqueeze(self, *axes: int) -> Value:
        return self.w.Unsqueeze(self, axes=list(axes)) if axes else self

    def squeeze(self, *axes: int) -> Value:
        return self.w.Squeeze(self, axes=list(axes)) if axes else self

    def before(self, axes: int) -> Value:
        """With so many more axes of size 1 at its end, to broadcast along an earlier one."""
        return self.unsqueeze(*range(-axes, 0))

    def take(self, indices: Any, axis: int = 0) -> Value:
        return self.w.Gather(self, indices, axis=axis)

    def slice(self, axis: int, start: Any, end: Any = END) -> Value:
        return self.w.Slice(self, [start], [end], [axis])

    def sum(self, axis: int, *, keep: bool = False) -> Value:
        return self.w.ReduceSum(self, axes=[axis], keepdims=int(keep))

    def at_least(self, bound: Any) -> Value:
        # Before opset 12, Max and Min take no integers.
        return self.w.Where(self < bound, bound, self)

    def at_most(self, bound: Any) -> Value:
        return self.w.Where(self > bound, bound, self)

    def __neg__(self) -> Value:
        return self.w.Neg(self)

    def __invert__(self) -> Value:
        return self.w.Not(self)

    def __le__(self, other: Any) -> Value:
        return self.w.Not(self > other)

    def __ge__(self, other: Any) -> Value:
        return self.w.Not(self < other)

    def __add__(self, other: Any) -> Value:
        return self.w.Add(self, other)

    def __sub__(self, other: Any) -> Value:
        return self.w.Sub(self, other)

    def __rsub__(self, other: Any) -> Value:
        return self.w.Sub(other, self)

    def __mul__(self, other: Any) -> Value:
        return self.w.Mul(self, other)

    def __truediv__(self, other: Any) -> Value:
        return self.w.Div(self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return self.w.Div(other, self)

    def __mod__(self, other: Any) -> Value:
        return self.w.Mod(self, other)

    def __matmul__(self, other: Any) -> Value:
        return self.w.MatMul(self, other)

    def __lt__(self, other: Any) -> Value:
        return self.w.Less(self, other)

    def __gt__(self, other: Any) -> Value:
        return self.w.Greater(self, other)

    def __and__(self, other: Any) -> Value:
        return self.w.And(self, other)

    def __or__(self, other: Any) -> Value:
        return self.w.Or(self, other)

    __radd__, __rmul__ = __add__, __mul__


class Writer:
    """Adds the nodes that replace one. `w.Relu(x)` adds any operator of ONNX."""

    def __init__(self, scope: Scope, node: NodeProto) -> None:
        self.scope, self.node = scope, node
        self._constants: dict[Hashable, str] = {}
        self._results: dict[Hashable, list[Value]] = {}

    def __getattr__(self, op: str) -> Callable[..., Value]:
        return partial(self.op, op)

    def tensor(self, name: str) -> Value:
        """One of the model's own."""
        return Value(self, name, self.scope.types.get(name))

    def constant(self, value: Any) -> Value:
        return Value(self, np.asarray(value))

    def stored(self, value: np.ndarray) -> str:
        """The name of a constant. Equal small ones share it."""
        if value.size > _LONGEST_SHAPE:
            return self.scope.stored(value)
        if (key := (value.dtype, value.shape, value.tobytes())) not in self._constants:
            self._constants[key] = self.scope.stored(value)
        return self._constants[key]

    def gives(self, position: int) -> bool:
        """Whether the node has this output."""
        return any(self.node.output[position : position + 1])

    def op(self, op: str, *operands: Any, **named: Any) -> Value:
        return self.several(1, op, *operands, **named)[0]

    def several(self, count: int, op: str, *operands: Any, **named: Any) -> list[Value]:
        """Add a node with so many outputs. What is `named` is an attribute, or else an input."""
        if not onnx.defs.has(op, self.scope.opset):
            raise Inapplicable(f"this opset has no {op}")
        schema, given = onnx.defs.get_schema(op, self.scope.opset), list(operands)
        for position, formal in enumerate(schema.inputs):
            if named.get(formal.name) is not None:
                given += [None] * (position - len(given)) + [named.pop(formal.name)]
        while given and given[-1] is None:
            given.pop()
        node = helper.make_node(op, [], [f"result{at}" for at in range(count)], **named)
        return self.emit(node, self._as_values(given, schema))

    def emit(
        self, node: NodeProto, operands: Sequence[Value | None], label: str = ""
    ) -> list[Value]:
        """Add a node like this one on the operands, unless there is one. The label names it."""
        node, present = protos.copy(node), {f"x{at}": e for at, e in enumerate(operands) if e}
        node.input[:] = [f"x{at}" if each else "" for at, each in enumerate(operands)]
        kinds = self._inferred(node, present)
        if (values := self._folded(node, present, kinds)) is not None:
            return list(map(self.constant, values))
        results = [kinds.get(name) for name in node.output]
        node.input[:] = [each.name if each else "" for each in operands]
        key = label, ops.kind_of(node), *node.input, *map(bool, node.output)
        is_plain = all(e.type not in (e.TENSOR, e.GRAPH) for e in node.attribute)
        if key in self._results and is_plain and node.op_type not in ops.RANDOM | {"Dropout"}:
            return self._results[key]
        node.name = self.scope.new_name(label or node.op_type)
        others = [name and self.scope.new_name("result") for name in node.output[1:]]
        node.output[:] = [node.output[0] and node.name, *others]
        self.scope.append(node)
        self._results[key] = [Value(self, *pair) for pair in zip(node.output, results, strict=True)]
        return self._results[key]

    def inline(self, graph: GraphProto, operands: Iterable[Value]) -> list[Value]:
        """Add a graph's nodes. A tensor that it does not define is the model's own."""
        values = dict(zip(protos.names(graph.input), operands, strict=True))
        for tensor in graph.initializer:
            values[tensor.name] = self.constant(self.scope.array(tensor))

        def value(name: str) -> Value:
            return values.get(name) or self.tensor(name)

        for node in map(protos.copy, graph.node):
            for body in protos.bodies(node):
                self._rename(body, {name: value(name).name for name in protos.captures(body)})
            results = self.emit(node, [value(name) if name else None for name in node.input])
            values |= zip(node.output, results, strict=True)
        results = list(map(value, protos.names(graph.output)))
        for result, declared in zip(results, graph.output, strict=True):
            result.kind = result.kind or _without_sizes(declared.type)
        return results

    def concat(self, parts: Sequence[Any], axis: int) -> Value:
        return self.Concat(*parts, axis=axis)

    def range(self, count: Any) -> Value:
        return self.Range(np.int64(0), count, np.int64(1))

    def full(self, shape: Any, value: np.generic | np.ndarray) -> Value:
        return self.ConstantOfShape(shape, value=numpy_helper.from_array(np.reshape(value, 1)))

    def _rename(self, body: GraphProto, outer: Mapping[str, str]) -> None:
        """Give all that a body defines a new name, so that there may be several copies of it."""
        own = sorted(protos.defined_names(body))
        names = {**outer, **{name: self.scope.new_name("inner") for name in own}}
        declared: list[Any] = [*body.input, *body.output, *body.initializer, *body.value_info]
        for each in declared:
            each.name = names.get(each.name, each.name)
        for node in body.node:
            node.name = self.scope.new_name(node.op_type)
            for field in (node.input, node.output):
                field[:] = [names.get(name, name) for name in field]
            for inner in protos.bodies(node):
                self._rename(inner, names)

    def _as_values(self, operands: Sequence[Any], schema: Any) -> list[Value | None]:
        formals = [schema.inputs[min(at, len(schema.inputs) - 1)] for at in range(len(operands))]
        pairs = list(zip(operands, (each.type_str for each in formals), strict=True))
        alike = {group: each for each, group in pairs if isinstance(each, Value)}

        def as_value(operand: Any, group: str) -> Value | None:
            if operand is None or isinstance(operand, Value):
                return operand
            if isinstance(operand, np.ndarray | np.generic):
                return self.constant(operand)
            if isinstance(operand, list):
                return self.as_shape(operand)
            usual = np.float32 if isinstance(operand, float) else np.int64
            return self.constant(np.array(operand, alike[group].dtype if group in alike else usual))

        return [as_value(*pair) for pair in pairs]

    def as_shape(self, sizes: Sequence[Any]) -> Value:
        if not any(isinstance(each, Value) for each in sizes):
            return self.constant(np.array(sizes, np.int64))
        parts = [e.to(INT64).reshape(-1) if isinstance(e, Value) else [e] for e in sizes]
        return self.concat(parts, 0)

    def _inferred(self, node: NodeProto, operands: Mapping[str, Value]) -> dict[str, TypeProto]:
        kinds = {name: each.kind for name, each in operands.items() if each.kind}
        is_plain = onnx.defs.has(node.op_type, self.scope.opset, node.domain)
        if len(kinds) < len(operands) or not is_plain or any(protos.bodies(node)):
            return {}
        short = {name: e.known for name, e in operands.items() if _count(e.kind) <= _LONGEST_SHAPE}
        data = {name: numpy_helper.from_array(e) for name, e in short.items() if e is not None}
        schema = onnx.defs.get_schema(node.op_type, self.scope.opset, node.domain)
        imports = [helper.make_opsetid("", self.scope.opset)]
        try:
            return onnx.shape_inference.infer_node_outputs(schema, node, kinds, data, None, imports)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise Inapplicable(
                f"{node.op_type} does not take its operands in this opset"
            ) from error

    def _folded(
        self, node: NodeProto, operands: Mapping[str, Value], kinds: Mapping[str, TypeProto]
    ) -> list[np.ndarray] | None:
        if not kinds or not all(each.is_fixed for each in operands.values()):
            return None
        values = {name: each.known for name, each in operands.items()}
        most = max(_SMALL, 2 * sum(each.size for each in values.values() if each is not None))
        is_small = node.op_type == "Constant" or max(map(_count, kinds.values())) <= most
        return evaluated(node, values, self.scope.opset) if is_small else None


def _dims(kind: TypeProto | None) -> list[int | str | None] | None:
    return protos.dims(kind) if kind else None


def _without_sizes(kind: TypeProto) -> TypeProto:
    kind = protos.copy(kind)
    for dim in kind.tensor_type.shape.dim:
        dim.Clear()
    return kind


def _count(kind: TypeProto | None) -> float:
    """Infinite where it is not known."""
    dims = _dims(kind)
    sizes = [each for each in dims or () if isinstance(each, int)]
    return math.prod(sizes) if sizes == dims else math.inf


def in_float(x: Value) -> Value:
    """FP16 and BF16 as FP32, in which kernels keep their sums and their coordinates."""
    return x.to(FLOAT) if x.element in ops.HALF_TYPES else x


def lowest(x: Value) -> np.ndarray:
    """The most negative finite number of its type."""
    is_float = x.element in ops.SIGNIFICANT_BITS
    limits = (ml_dtypes.finfo if is_float else ml_dtypes.iinfo)(x.dtype)
    return np.array(limits.min, x.dtype)
