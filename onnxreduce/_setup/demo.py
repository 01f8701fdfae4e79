"""The built-in examples: FP16 networks in which one tensor overflows."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import ModelProto, helper, numpy_helper

from onnxreduce._core import files
from onnxreduce._core.request import Tensors
from onnxreduce._core.settings import Settings
from onnxreduce._core.side import Side
from onnxreduce._report import wording
from onnxreduce._setup.doctor import describe


class Demo(NamedTuple):
    model: ModelProto
    inputs: Tensors
    options: dict[str, Any]
    about: str

    def save(self, directory: Path) -> None:
        """Leave the example beside its repro, for trying other options on."""
        if not (directory / "demo.onnx").exists() and not (directory / "demo.npz").exists():
            onnx.save(self.model, directory / "demo.onnx")
            files.write_npz(directory / "demo.npz", self.inputs)


def on_tensorrt() -> Demo:
    """Raises `SetupError` if there is no TensorRT, or no GPU."""
    details = describe(Side("tensorrt", Settings(untested=True)))
    about = f"Using {wording.runtime_and_gpu(details)}"
    if not details["traits"]["times_tactics"]:
        return Demo(*encoder(np.float16, layers=12, outlier_layer=7), {}, f"{about}.")
    # Classic TensorRT takes minutes over a transformer, and seconds over each new shape.
    typing = "strongly_typed" if details["traits"]["has_strong_typing"] else "fp16"
    about += f", with --{typing.replace('_', '-')} --keep-values --repeats 2."
    # Large enough that FP16 always wins the timing.
    model, inputs = convolutions(np.float16, layers=12, channels=128, side=56)
    return Demo(model, inputs, {typing: True, "keep_values": True, "repeats": 2}, about)


def without_tensorrt() -> Demo:
    about = (
        "TensorRT cannot run here (onnxreduce doctor says why), so the target is "
        "onnx-reference: it rounds FP16 at every node, as a GPU does."
    )
    model, inputs = encoder(np.float16, layers=12, outlier_layer=7)
    return Demo(model, inputs, {"target": "onnx-reference"}, about)


def convolutions(
    dtype: Any, layers: int = 18, channels: int = 64, side: int = 32
) -> tuple[ModelProto, Tensors]:
    """Two thirds along, one layer's results are huge, and the next undoes that.

    There is no activation: for one that stands alone, TensorRT 8.5 compiles for most of a minute.
    """
    builder, outlier = _Builder(dtype, channels, 0), 2 * layers // 3
    gains = {outlier: 4e4, outlier + 1: 1e-4}
    hidden, shape = "image", [1, channels, side, side]
    for layer in range(layers):
        kernel = builder.random.normal(size=(channels, channels, 3, 3)) * (9 * channels) ** -0.5
        weight = builder.weight(f"layer{layer}/weight", kernel * gains.get(layer, 1))
        window = {"kernel_shape": [3, 3], "pads": [1] * 4}
        hidden = builder.add(f"layer{layer}", "Conv", hidden, weight, **window)
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    image, result = (helper.make_tensor_value_info(n, element, shape) for n in ("image", hidden))
    graph = helper.make_graph(builder.nodes, "cnn", [image], [result], builder.weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 16)])
    return model, {"image": (4 * builder.random.normal(size=shape)).astype(dtype)}


def encoder(
    dtype: Any, layers: int, outlier_layer: int | None = None, width: int = 64, tokens: int = 16
) -> tuple[ModelProto, Tensors]:
    """A BERT-like encoder. In `outlier_layer`, two channels grow large, as in trained models."""
    builder = _Builder(dtype, width, tokens)
    table = builder.weight("embed/table", builder.random.normal(size=(1000, width)))
    hidden = builder.layer_norm("embed/norm", builder.add("embed", "Gather", table, "input_ids"))
    for layer in range(layers):
        scope = f"layer{layer}"
        attended = builder.attention(f"{scope}/attention", hidden)
        hidden = builder.layer_norm(f"{scope}/norm1", builder.add(scope, "Add", hidden, attended))
        fed = builder.feed_forward(f"{scope}/mlp", hidden, outliers=layer == outlier_layer)
        hidden = builder.layer_norm(f"{scope}/norm2", builder.add(scope, "Add", hidden, fed))
    builder.nodes[-1].output[0] = "hidden_states"
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        builder.nodes,
        "encoder",
        [helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, [1, tokens])],
        [helper.make_tensor_value_info("hidden_states", element, [1, tokens, width])],
        builder.weights,
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return model, {"input_ids": builder.random.integers(0, 1000, (1, tokens), np.int64)}


class _Builder:
    HEADS = 4

    def __init__(self, dtype: Any, width: int, tokens: int) -> None:
        self.dtype, self.width, self.tokens = dtype, width, tokens
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def add(self, scope: str, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{scope}/{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def weight(self, name: str, value: Any, dtype: Any = None) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(value, dtype or self.dtype), name))
        return name

    def linear(self, scope: str, x: str, rows: int, columns: int, gain: Any = 1) -> str:
        matrix = self.random.normal(size=(rows, columns)) / np.sqrt(rows) * gain
        product = self.add(scope, "MatMul", x, self.weight(f"{scope}/weight", matrix))
        bias = self.weight(f"{scope}/bias", self.random.normal(size=columns) / 10)
        return self.add(scope, "Add", product, bias)

    def layer_norm(self, scope: str, x: str) -> str:
        centred = self.add(scope, "Sub", x, self.add(scope, "ReduceMean", x, axes=[-1]))
        squared = self.add(scope, "Pow", centred, self.weight(f"{scope}/two", 2))
        variance = self.add(scope, "ReduceMean", squared, axes=[-1])
        padded = self.add(scope, "Add", variance, self.weight(f"{scope}/epsilon", 1e-4))
        unit = self.add(scope, "Div", centred, self.add(scope, "Sqrt", padded))
        gain, bias = self.random.normal(size=(2, self.width)) / 10
        scaled = self.add(scope, "Mul", unit, self.weight(f"{scope}/gain", 1 + gain))
        return self.add(scope, "Add", scaled, self.weight(f"{scope}/bias", bias))

    def attention(self, scope: str, x: str) -> str:
        depth = self.width // self.HEADS
        split = self.weight(f"{scope}/split", [1, self.tokens, self.HEADS, depth], np.int64)
        merge = self.weight(f"{scope}/merge", [1, self.tokens, self.width], np.int64)

        def heads(part: str, order: list[int]) -> str:
            projected = self.linear(f"{scope}/{part}", x, self.width, self.width)
            by_head = self.add(scope, "Reshape", projected, split)
            return self.add(scope, "Transpose", by_head, perm=order)

        scores = self.add(scope, "MatMul", heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]))
        scores = self.add(scope, "Mul", scores, self.weight(f"{scope}/scale", depth**-0.5))
        shares = self.add(scope, "Softmax", scores, axis=-1)
        mixed = self.add(scope, "MatMul", shares, heads("value", [0, 2, 1, 3]))
        by_token = self.add(scope, "Transpose", mixed, perm=[0, 2, 1, 3])
        merged = self.add(scope, "Reshape", by_token, merge)
        return self.linear(f"{scope}/out", merged, self.width, self.width, gain=0.5)

    def feed_forward(self, scope: str, x: str, *, outliers: bool) -> str:
        wide = self.linear(f"{scope}/up", x, self.width, 4 * self.width)
        active = self.add(scope, "Mul", wide, self.add(scope, "Sigmoid", wide))
        gain = np.ones(self.width)
        if outliers:
            gain[:2] = 1000
        return self.linear(f"{scope}/down", active, 4 * self.width, self.width, gain)
