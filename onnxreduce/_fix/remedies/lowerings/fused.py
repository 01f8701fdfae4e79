"""What ONNX Runtime's optimisers fuse, taken apart again. TensorRT makes its own fusions."""

import math
from collections.abc import Sequence
from typing import Any

from onnxreduce._fix.remedies.lowerings.lowering import Form, lowering, of_microsoft
from onnxreduce._fix.remedies.writer import INT32, Value, Writer, in_float

_LAYER_NORM_OPSET = 17
_PARAMETERS = {"LeakyRelu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "Clip": ["min", "max"]}


def _gelu(w: Writer, x: Value, bias: Value | None = None) -> Value:
    x = x + bias if bias else x
    return x * 0.5 * (w.Erf(x * math.sqrt(0.5)) + 1)


def _fast_gelu(w: Writer, x: Value, bias: Value | None = None) -> Value:
    x = x + bias if bias else x
    return x * 0.5 * (w.Tanh(x * math.sqrt(2 / math.pi) * (x * x * 0.044715 + 1)) + 1)


def _quick_gelu(w: Writer, x: Value, *, alpha: float = 1.702) -> Value:
    return x * w.Sigmoid(x * alpha)


def rms_norm(
    w: Writer, x: Value, scale: Value, *, epsilon: float = 1e-5, axis: int = -1, stash_type: int = 1
) -> list[Value]:
    wide, axes = in_float(x), list(range(axis, 0 if axis < 0 else x.rank))
    inverse = 1 / w.Sqrt(w.ReduceMean(wide * wide, axes=axes) + epsilon)
    return [(wide * inverse * scale.to(wide.element)).to(scale.element), inverse]


def _layer_norm(w: Writer, x: Value, scale: Value, bias: Value | None, epsilon: float) -> Value:
    if w.scope.opset >= _LAYER_NORM_OPSET:
        return w.LayerNormalization(x, scale, bias, epsilon=epsilon)
    wide = in_float(x)
    y = rms_norm(w, wide - w.ReduceMean(wide, axes=[-1]), scale, epsilon=epsilon)[0]
    return y + bias if bias else y


def _skip_layer_norm(
    w: Writer,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    total = x + skip + bias if bias else x + skip
    return [_layer_norm(w, total, gamma, beta, epsilon), None, None, total]


def _skip_rms_norm(
    w: Writer,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    total = x + skip + bias if bias else x + skip
    return [rms_norm(w, total, gamma, epsilon=epsilon)[0], None, None, total]


def embedding(
    w: Writer,
    ids: Value,
    segments: Value | None,
    words: Value,
    places: Value,
    segment_table: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    total = words.take(ids) + places.take(positions or w.range(ids.size(1)))
    total = total + segment_table.take(segments) if segments and segment_table else total
    lengths = (w.Equal(mask, 1).to(INT32) if mask else ids * 0).sum(1)
    return [_layer_norm(w, total, gamma, beta, epsilon), lengths, total]


def _conv(
    w: Writer,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    *,
    activation: str = "Identity",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y = w.Conv(x, weights, bias, **window)
    parameters = dict(zip(_PARAMETERS.get(activation, ()), activation_params, strict=False))
    return w.op(activation, y + skip if skip else y, **parameters)


def _gemm(w: Writer, *operands: Value, activation: str = "Identity", **given: Any) -> Value:
    own = {name: given.pop(name) for name in list(given) if name.startswith("activation_")}
    parameters = {name.removeprefix("activation_"): value for name, value in own.items()}
    return w.op(activation, w.Gemm(*operands, **given), **parameters)


def _matmul(
    w: Writer,
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, has_rows_first: int, is_transposed: int) -> Value:
        x = x.moved(0, -2) if has_rows_first else x
        return x.moved(-1, -2) if is_transposed and x.rank > 1 else x

    y = arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)
    return y if alpha == 1 else y * alpha


_FORMS: dict[str, Form] = {
    "Gelu": _gelu,
    "BiasGelu": _gelu,
    "FastGelu": _fast_gelu,
    "QuickGelu": _quick_gelu,
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "EmbedLayerNormalization": embedding,
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "TransposeMatMul": _matmul,
}
UNFUSED = lowering(
    "unfused",
    "Write {} in the operators of ONNX that ONNX Runtime fused.",
    of_microsoft(_FORMS) | {"SimplifiedLayerNormalization": rms_norm},
)
