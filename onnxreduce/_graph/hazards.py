"""Values on which sound runtimes may disagree: FP16 overflow, and what ONNX leaves undefined."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from onnxreduce._graph import ops, protos
from onnxreduce._graph.source import Source, Uncarvable

FP16_MAX = float(np.finfo(np.float16).max)


def hazards(source: Source, fp32_as_fp16: bool) -> set[str]:
    """The sorts of hazard in the model. `fp32_as_fp16`: the target may lower the precision."""
    sorts = {"overflows FP16"} if any(beyond(source, FP16_MAX, fp32_as_fp16)) else set()
    with contextlib.suppress(Uncarvable):
        sorts.update(what for _, what in undefined(source, source.whole.nodes))
    return sorts


def beyond(
    source: Source, limit: float, fp32_as_fp16: bool = False
) -> Iterator[tuple[str, float, float]]:
    """FP16 tensors whose true values exceed the limit, in order, each with its range."""
    types = (TensorProto.FLOAT16, TensorProto.FLOAT) if fp32_as_fp16 else (TensorProto.FLOAT16,)
    weights = [each.name for each in source.case.model.graph.initializer if fp32_as_fp16]
    for name in (*source.case.feeds, *source.topology.producer, *weights):
        if source.case.element_type(name) not in types:
            continue
        value = source.recording.widest(name)
        if isinstance(value, np.ndarray):
            low, high = _finite_range(value)
            if max(-low, high) > limit:
                yield name, low, high


def _finite_range(value: np.ndarray) -> tuple[float, float]:
    """From Inf to -Inf if it has no finite value."""
    # NumPy is many times slower on FP16, and picking values out would copy them.
    value = value.astype(np.result_type(value, np.float32), copy=False)
    low, high = value.min(initial=np.inf), value.max(initial=-np.inf)
    if not np.isfinite([low, high]).all():
        finite = value[np.isfinite(value)]
        low, high = finite.min(initial=np.inf), finite.max(initial=-np.inf)
    return float(low), float(high)


def undefined(source: Source, indices: Iterable[int]) -> Iterator[tuple[NodeProto, str]]:
    """Those of the nodes whose result is undefined on the real values, each with what it does."""
    for node in (source.case.model.graph.node[index] for index in sorted(indices)):
        check = None if node.domain else _CHECKS.get(node.op_type)
        if check and (what := check(source, node)):
            yield node, what


def all_finite(value: Any) -> bool:
    is_float = isinstance(value, np.ndarray) and "float" in value.dtype.name
    return not is_float or bool(np.isfinite(value).all())


def first_to_lose_a_number(source: Source, indices: Iterable[int]) -> int | None:
    """The first of the nodes to make NaN or Inf from finite values, when computed in FP32."""

    def is_finite(name: str) -> bool:
        return all_finite(source.recording.widest(name))

    for index in sorted(indices):
        node = source.topology.nodes[index]
        had_numbers = node.inputs and all(map(is_finite, node.inputs))
        if had_numbers and not all(map(is_finite, node.outputs)):
            return index
    return None


def _quantize(source: Source, node: NodeProto) -> str:
    values = source.value(node.input[0])
    is_integer = source.case.element_type(node.output[0]) in (TensorProto.INT8, TensorProto.UINT8)
    return "turns NaN into an integer" if is_integer and np.isnan(values).any() else ""


def _cast(source: Source, node: NodeProto) -> str:
    dtype = helper.tensor_dtype_to_np_dtype(protos.attribute(node, "to"))
    if dtype.kind not in "iu" or "float" not in (value := source.value(node.input[0])).dtype.name:
        return ""
    whole, limits = np.trunc(value.astype(np.float64)), np.iinfo(dtype)
    fits = (whole >= limits.min) & (whole <= limits.max)
    return "" if fits.all() else f"turns NaN, Inf or a value out of range into {dtype}"


def _division(source: Source, node: NodeProto) -> str:
    if source.case.element_type(node.input[1]) in ops.SIGNIFICANT_BITS:
        return ""
    divisor = source.value(node.input[1])
    return "divides an integer by zero" if divisor.dtype.kind in "iu" and not divisor.all() else ""


def _overflow(source: Source, node: NodeProto) -> str:
    if source.case.element_type(node.output[0]) not in (TensorProto.INT32, TensorProto.INT64):
        return ""
    first = source.value(node.input[0])
    if node.op_type == "ReduceSum":
        # The mean of its sums, which no axes are needed for.
        exact = first.astype(np.float64).sum() / max(1, source.value(node.output[0]).size)
    else:
        operation = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}[node.op_type]
        exact = operation(first.astype(np.float64), source.value(node.input[1]))
    return (
        f"overflows {first.dtype}" if np.any(np.abs(exact) > np.iinfo(first.dtype).max + 1) else ""
    )


def _scatter(source: Source, node: NodeProto) -> str:
    data, indices = source.value(node.input[0]), source.value(node.input[1])
    if protos.attribute(node, "reduction", b"none") != b"none" or not indices.size:
        return ""
    if node.op_type == "ScatterND":
        places = indices.reshape(-1, indices.shape[-1]) % data.shape[: indices.shape[-1]]
        repeats = len(np.unique(places, axis=0)) < len(places)
    else:
        axis = protos.attribute(node, "axis", 0)
        repeats = not np.diff(np.sort(indices % data.shape[axis], axis), axis=axis).all()
    return "writes to one place more than once" if repeats else ""


def _top_k(source: Source, node: NodeProto) -> str:
    if protos.attribute(node, "sorted", 1):
        return ""
    count = source.value(node.output[0]).shape[protos.attribute(node, "axis", -1)]
    return "returns its elements in no set order" if count > 1 else ""


_CHECKS = {
    **dict.fromkeys(("Add", "Sub", "Mul", "ReduceSum"), _overflow),
    "Cast": _cast,
    "QuantizeLinear": _quantize,
    "Div": _division,
    "Mod": _division,
    "ScatterND": _scatter,
    "ScatterElements": _scatter,
    "TopK": _top_k,
}
