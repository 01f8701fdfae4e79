"""The benchmark's cases: real faults and planted ones, early, midway and late in real networks."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from benchmarks import exports
from benchmarks.networks import Network, downloaded, fixture, network, splice, spliced, with_opset


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], Network]
    target: str = "onnxruntime"
    is_error: bool = False
    flags: tuple[str, ...] = ()
    """Builder flags, such as --fp16, for both tools."""
    planted: Callable[[Network], list[str]] | None = None
    """Gives the kind of planted fault and its nodes."""

    def check_command(self, net, model, inputs):
        kind, *names = self.planted(net)
        return [
            sys.executable,
            str(Path(__file__).with_name("planted.py")),
            kind,
            model,
            inputs,
            *names,
        ]


def minilm(opset):
    model = onnx.load(downloaded("minilm", "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    for each in model.graph.input:
        for dim, size in zip(each.type.tensor_type.shape.dim, (1, 64), strict=True):
            dim.dim_value = size
    ids = np.random.default_rng(0).integers(1000, 30000, (1, 64))
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return Network(with_opset(model, opset), inputs)


def _into(host, fault_name, where):
    fault = fixture(fault_name)
    return splice(host(fault.model.opset_import[0].version), fault, where)


def _real(host, fault, where, **settings):
    place = "early" if where < 0.3 else "late" if where > 0.7 else "midway"
    hosts = {"minilm": minilm, "bert": lambda _: exports.transformers_network("bert")}

    def build():
        return _into(hosts[host], fault, where) if host in hosts else spliced(host, fault, where)

    return Case(f"{fault} {place} in {host}", build, **settings)


def pick(net, op, where):
    nodes = [node for node in net.model.graph.node if node.op_type == op]
    return nodes[round(where * (len(nodes) - 1))]


def chain(net, first, length):
    """The names of `first` and of the nodes that follow it."""
    nodes = [first]
    while len(nodes) < length:
        nodes.append(next(n for n in net.model.graph.node if nodes[-1].output[0] in n.input))
    return [node.name for node in nodes]


def _planted(label, host, kind, nodes):
    return Case(
        f"{label} in {host}", lambda: network(host), planted=lambda net: [kind, *nodes(net)]
    )


def with_bad_clip(net, where):
    """After one Relu comes a Clip whose minimum is above its maximum. TensorRT gets that wrong."""
    graph, relu = net.model.graph, pick(net, "Relu", where)
    clip = onnx.helper.make_node("Clip", ["unclipped", "clip_min", "clip_max"], relu.output, "Clip")
    relu.output[0] = "unclipped"
    graph.node.insert(list(graph.node).index(relu) + 1, clip)
    for name, value in (("clip_min", 2), ("clip_max", 1)):
        graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
    return net


def _resnet18():
    return exports.timm_network("resnet18", opset=16)


def _picks(op, *places):
    return lambda net: [pick(net, op, where).name for where in places]


CPU = [
    _real("resnet50", "qgemm_bias_scale", 0.1),
    _real("resnet50", "transpose_matvec", 0.5),
    _real("resnet50", "relu_clip_double", 0.9, is_error=True),
    _real("densenet121", "double_qdq", 0.1),
    _real("densenet121", "layernorm_pow4", 0.5),
    _real("densenet121", "transpose_resize_axes", 0.9),
    _real("minilm", "transpose_matvec", 0.1),
    _real("minilm", "skip_layernorm_axis", 0.5),
    _real("minilm", "layernorm_pow4", 0.9),
    _planted("one node early", "resnet50", "present", _picks("Conv", 0.1)),
    _planted("one node midway", "densenet121", "present", _picks("Conv", 0.5)),
    _planted("a fusion late", "inception_v2", "fused", lambda n: chain(n, pick(n, "Conv", 0.9), 3)),
    _planted("two distant nodes", "densenet121", "present", _picks("Conv", 0.15, 0.8)),
    _planted("A feeding a far B", "resnet50", "feeds", _picks("Relu", 0.5, 0.75)),
]
GPU = [
    _real("resnet50", "gridsample_linear", 0.5, target="tensorrt"),
    _real("densenet121", "clip_min_above_max", 0.9, target="tensorrt"),
    _real("bert", "fp16_layernorm", 0.1, target="tensorrt"),
    Case("stock pvt_v2_b0", lambda: exports.timm_network("pvt_v2_b0", batch=2), "tensorrt"),
]
CLASSIC = [
    Case("a Clip midway in resnet18", lambda: with_bad_clip(_resnet18(), 0.5), "tensorrt"),
    Case(
        "builder error in QDQ resnet18",
        lambda: exports.quantized(_resnet18()),
        "tensorrt",
        is_error=True,
        flags=("--int8", "--fp16"),
    ),
]
