"""An engine's layers, from the JSON of TensorRT's inspector."""

import json
from typing import Any, NamedTuple

from onnxreduce._runners.tensorrt import NODE_IN_METADATA


class EngineLayer(NamedTuple):
    nodes: list[str]
    """The names of the ONNX nodes that it covers, among which may be names of TensorRT's own."""
    tactic: str
    inputs: list[str]
    outputs: list[str]


def engine_layers(inspected: str) -> list[EngineLayer]:
    """In the order in which they run; none if a quote in a name has spoilt the JSON."""
    try:
        described = json.loads(inspected, strict=False)["Layers"]
    except (ValueError, KeyError):
        return []
    return [_layer(each) for each in described if isinstance(each, dict)]


def _layer(layer: dict[str, Any]) -> EngineLayer:
    noted = NODE_IN_METADATA.findall(layer.get("Metadata", ""))
    # Where there is no metadata, a fused layer's name joins its nodes'.
    nodes = noted or layer.get("Name", "").split(" + ")
    tactic = str(layer.get("TacticName") or layer.get("TacticValue", ""))
    inputs, outputs = ([e["Name"] for e in layer.get(key, ())] for key in ("Inputs", "Outputs"))
    return EngineLayer(nodes, tactic, inputs, outputs)
