"""Operators whose function body in ONNX overflows or cancels, in simpler ones that do not."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import mul

import numpy as np
from onnx import NodeProto

from onnxreduce._fix.remedies.writer import FLOAT, Value, Writer, in_float
from onnxreduce._graph import ops, protos
from onnxreduce._graph.scope import Inapplicable, Scope

# Below this, 1 + u loses too many of u's digits, and four terms of the series are enough.
_SERIES_BELOW = 1 / 32


def _softplus(w: Writer, x: Value) -> Value:
    small = w.Exp(-w.Abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4))))
    return w.Relu(x) + w.Where(small < _SERIES_BELOW, series, w.Log(small + 1))


def _mish(w: Writer, x: Value) -> Value:
    return x * w.Tanh(_softplus(w, x))


def _celu(w: Writer, x: Value) -> Value:
    alpha = protos.attribute(w.node, "alpha", 1.0)
    return w.Where(x < 0, (w.Exp(x / alpha) - 1) * alpha, x)


def _reduced_like_the_node(op: str, x: Value, **changes: int) -> Value:
    w, node = x.w, x.w.node
    axes = w.tensor(node.input[1]) if any(node.input[1:]) else protos.attribute(node, "axes")
    more = {each.name: each.i for each in node.attribute if each.name != "axes"}
    return w.op(op, x, axes=axes or None, **more | changes)


def _log_sum_exp(w: Writer, x: Value, *axes: Value) -> Value:
    peak = _reduced_like_the_node("ReduceMax", x, keepdims=1)
    peak = w.Where(w.Abs(peak) < np.inf, peak, 0)
    total = _reduced_like_the_node("ReduceSum", w.Exp(x - peak))
    # The second reduction only drops the axes, if the node does.
    return w.Log(total) + _reduced_like_the_node("ReduceMax", peak)


def _l2(w: Writer, x: Value, *axes: Value) -> Value:
    return w.Sqrt(_reduced_like_the_node("ReduceSum", x * x))


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, the distances from it, and the variance."""
    mean = x.w.ReduceMean(x, axes=list(axes))
    apart = x - mean
    return mean, apart, x.w.ReduceMean(apart * apart, axes=list(axes))


def _deviation(variance: Value) -> Value:
    w = variance.w
    return w.op("Sqrt", variance + protos.attribute(w.node, "epsilon", 1e-5))


def _mean_variance(w: Writer, x: Value) -> Value:
    _, apart, variance = _moments(x, protos.attribute(w.node, "axes", [0, 2, 3]))
    epsilon: float = protos.attribute(w.node, "epsilon", 1e-9)
    return apart / (w.Sqrt(variance) + epsilon)


def _layer_norm(w: Writer, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    axis = protos.attribute(w.node, "axis", -1)
    mean, apart, variance = _moments(x, range(axis, 0 if axis < 0 else x.rank))
    y = apart / _deviation(variance) * scale
    results, stash = [y + bias if bias else y], protos.attribute(w.node, "stash_type", FLOAT)
    if len(w.node.output) > 1:
        results += mean.to(stash), w.Reciprocal(_deviation(variance)).to(stash)
    return results


def _group_norm(w: Writer, x: Value, scale: Value, bias: Value) -> Value:
    if w.scope.opset < 21:
        raise Inapplicable("ONNX has withdrawn this version of it")
    groups = protos.attribute(w.node, "num_groups")
    _, apart, variance = _moments(x.reshape(0, groups, reduce(mul, x.sizes(1)) / groups), [2])
    y = w.Reshape(apart / _deviation(variance), x.shape)
    return y * scale.before(x.rank - 2) + bias.before(x.rank - 2)


_Form = Callable[..., Value | list[Value]]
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
    """FP16 and BF16 are computed in FP32, as kernels do."""
    w, element = Writer(scope, node), scope.element(node.input[0])
    if element not in ops.SIGNIFICANT_BITS or scope.opset < 11:
        raise Inapplicable("it is for floating-point types, from opset 11 on")
    written = FORMS[node.op_type](w, *(in_float(w.tensor(name)) for name in node.input if name))
    y, *others = [written] if isinstance(written, Value) else written
    return [each.name for each in (y.to(element), *others)][: len(node.output)]
