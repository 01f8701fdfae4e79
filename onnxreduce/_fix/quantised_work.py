"""How much of a model's work TensorRT can do on quantised operands."""

import math
from collections.abc import Iterator

from onnx import ModelProto, NodeProto

from onnxreduce._graph.source import Source

_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
# TensorRT moves a DequantizeLinear past these.
_TRANSPARENT = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


def work_by_product(source: Source) -> dict[str, float]:
    """The multiplications of each convolution and matrix product on the sample, by its name."""
    products = (each for each in source.case.model.graph.node if each.op_type in _PRODUCTS)
    return {each.name: _multiplications(source, each) for each in products}


def quantised_products(model: ModelProto) -> dict[str, list[str]]:
    """For each product whose two operands are both quantised, the nodes that read them so."""
    producers = {name: node for node in model.graph.node for name in node.output}

    def readers(product: NodeProto) -> Iterator[str]:
        for name in product.input[:2]:
            reader = product
            while (node := producers.get(name)) and node.op_type in _TRANSPARENT:
                reader, name = node, node.input[0]
            if node and node.op_type.endswith("DequantizeLinear"):
                yield reader.name

    found = {e.name: list(readers(e)) for e in model.graph.node if e.op_type in _PRODUCTS}
    return {name: own for name, own in found.items() if len(own) == 2}


def quantised_share(model: ModelProto, work: dict[str, float]) -> float:
    return sum(work.get(name, 0) for name in quantised_products(model)) / (sum(work.values()) or 1)


def _multiplications(source: Source, node: NodeProto) -> float:
    left, right, result = (source.value(name) for name in (*node.input[:2], node.output[0]))
    if not result.size:
        return 0
    if node.op_type == "MatMul":
        return float(result.size * left.shape[-1])
    if node.op_type == "Gemm":
        return math.sqrt(left.size * right.size * result.size)
    positions = result.size if node.op_type == "Conv" else left.size
    return float(positions * right.size / right.shape[0])
