"""Operators whose function body in ONNX overflows or cancels, in simpler ones that do not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from onnxreduce._graph import ops, protos
from onnxreduce._graph.scope import Inapplicable, Operand, Scope

# Below this, 1 + u loses too many of u's digits, and four terms of the series are enough.
_SERIES_BELOW = 1 / 32


@dataclass(frozen=True)
class _Writer:
    """Adds the nodes for one operator. FP16 and BF16 are computed in FP32, as kernels do."""

    scope: Scope
    node: NodeProto

    def operand(self, position: int) -> str:
        name = self.node.input[position]
        return self.scope.add("Cast", name, to=TensorProto.FLOAT) if self._is_half else name

    def result(self, name: str) -> str:
        own = self.scope.element(self.node.input[0])
        return self.scope.add("Cast", name, to=own) if self._is_half else name

    def number(self, value: float) -> Operand:
        return np.float32(value) if self._is_half else self.scope.like(self.node.input[0], value)

    def reduced_like_the_node(self, op: str, name: str, *, keepdims: int | None = None) -> str:
        axes = (self.node.input[1:] or [protos.attribute(self.node, "axes")])[0] or None
        more = {each.name: each.i for each in self.node.attribute if each.name != "axes"}
        more |= {} if keepdims is None else {"keepdims": keepdims}
        if isinstance(axes, list):
            return self.scope.add_along(op, name, axes, **more)
        return self.scope.add(op, name, *filter(None, [axes]), **more)

    def moments(self, name: str, axes: Sequence[int]) -> tuple[str, str, str]:
        """The mean, the distances from it, and the variance."""
        mean = self.scope.add_along("ReduceMean", name, axes)
        apart = self.scope.add("Sub", name, mean)
        return (
            mean,
            apart,
            self.scope.add_along("ReduceMean", self.scope.add("Mul", apart, apart), axes),
        )

    def deviation(self, variance: str) -> str:
        epsilon = self.number(protos.attribute(self.node, "epsilon", 1e-5))
        return self.scope.add("Sqrt", self.scope.add("Add", variance, epsilon))

    @property
    def _is_half(self) -> bool:
        return self.scope.element(self.node.input[0]) in ops.HALF_TYPES


def _softplus_of(write: _Writer, x: str) -> str:
    add, number = write.scope.add, write.number
    small = add("Exp", add("Neg", add("Abs", x)))
    series = add("Mul", small, number(1 / 4))
    for term in (1 / 3, 1 / 2, 1):
        series = add("Mul", small, add("Sub", number(term), series))
    plain = add("Log", add("Add", small, number(1)))
    tail = add("Where", add("Less", small, number(_SERIES_BELOW)), series, plain)
    return add("Add", add("Relu", x), tail)


def _softplus(write: _Writer) -> list[str]:
    return [write.result(_softplus_of(write, write.operand(0)))]


def _mish(write: _Writer) -> list[str]:
    x, add = write.operand(0), write.scope.add
    return [write.result(add("Mul", x, add("Tanh", _softplus_of(write, x))))]


def _celu(write: _Writer) -> list[str]:
    x, add, alpha = write.operand(0), write.scope.add, protos.attribute(write.node, "alpha", 1.0)
    curve = add("Sub", add("Exp", add("Div", x, write.number(alpha))), write.number(1))
    below = add("Mul", curve, write.number(alpha))
    return [write.result(add("Where", add("Less", x, write.number(0)), below, x))]


def _log_sum_exp(write: _Writer) -> list[str]:
    x, add = write.operand(0), write.scope.add
    peak = write.reduced_like_the_node("ReduceMax", x, keepdims=1)
    is_finite = add("Less", add("Abs", peak), write.number(np.inf))
    peak = add("Where", is_finite, peak, write.number(0))
    total = write.reduced_like_the_node("ReduceSum", add("Exp", add("Sub", x, peak)))
    # The second reduction only drops the axes, if the node does.
    peak = write.reduced_like_the_node("ReduceMax", peak)
    return [write.result(add("Add", add("Log", total), peak))]


def _l2(write: _Writer) -> list[str]:
    x, add = write.operand(0), write.scope.add
    return [write.result(add("Sqrt", write.reduced_like_the_node("ReduceSum", add("Mul", x, x))))]


def _mean_variance(write: _Writer) -> list[str]:
    node, add = write.node, write.scope.add
    _, apart, variance = write.moments(write.operand(0), protos.attribute(node, "axes", [0, 2, 3]))
    epsilon = write.number(protos.attribute(node, "epsilon", 1e-9))
    return [write.result(add("Div", apart, add("Add", add("Sqrt", variance), epsilon)))]


def _layer_norm(write: _Writer) -> list[str]:
    node, add = write.node, write.scope.add
    axis = protos.attribute(node, "axis", -1)
    axes = range(axis, 0 if axis < 0 else _rank(write))
    mean, apart, variance = write.moments(write.operand(0), axes)
    deviation = write.deviation(variance)
    result = add("Mul", add("Div", apart, deviation), write.operand(1))
    result = add("Add", result, write.operand(2)) if any(node.input[2:]) else result
    stash = protos.attribute(node, "stash_type", TensorProto.FLOAT)
    others = (mean, add("Reciprocal", deviation))[: len(node.output) - 1]
    return [write.result(result), *(add("Cast", each, to=stash) for each in others)]


def _group_norm(write: _Writer) -> list[str]:
    if write.scope.opset < 21:
        raise Inapplicable("ONNX has withdrawn this version of it")
    x, add, groups = write.operand(0), write.scope.add, protos.attribute(write.node, "num_groups")
    _, apart, variance = write.moments(add("Reshape", x, np.array([0, groups, -1])), [2])
    result = add("Reshape", add("Div", apart, write.deviation(variance)), add("Shape", x))
    column = np.array([-1] + [1] * (_rank(write) - 2))
    scale, bias = (add("Reshape", write.operand(position), column) for position in (1, 2))
    return [write.result(add("Add", add("Mul", result, scale), bias))]


def _rank(write: _Writer) -> int:
    if (dims := write.scope.dims(write.node.input[0])) is None:
        raise Inapplicable("the rank of its input is unknown")
    return len(dims)


_Form = Callable[[_Writer], list[str]]
WITH_SQUARES: dict[str, _Form] = {
    "ReduceL2": _l2,
    "MeanVarianceNormalization": _mean_variance,
    "LayerNormalization": _layer_norm,
    "GroupNormalization": _group_norm,
}
FORMS = WITH_SQUARES | {
    "Celu": _celu,
    "Softplus": _softplus,
    "Mish": _mish,
    "ReduceLogSumExp": _log_sum_exp,
}


def in_a_stable_form(scope: Scope, node: NodeProto) -> list[str]:
    if scope.element(node.input[0]) not in ops.SIGNIFICANT_BITS or scope.opset < 11:
        raise Inapplicable("it is for floating-point types, from opset 11 on")
    return FORMS[node.op_type](_Writer(scope, node))
