"""Real topologies with seeded weights, and small real faults spliced into them."""

import functools
import math
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxreduce._core.files import write_npz
from onnxreduce._graph import protos
from onnxreduce._setup.demo import encoder

FIXTURES = Path(__file__).parents[1] / "fixtures"
CACHE = Path.home() / ".cache" / "onnxreduce-benchmarks"
_TOPOLOGIES = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


@dataclass
class Network:
    model: onnx.ModelProto
    inputs: dict

    def save(self, folder, name="model"):
        """Write NAME.onnx and NAME.npz, and return both paths."""
        paths = Path(folder) / f"{name}.onnx", Path(folder) / f"{name}.npz"
        onnx.save(self.model, paths[0])
        write_npz(paths[1], self.inputs)
        return paths


def fixture(name):
    (path,) = FIXTURES.glob(f"*/{name}.onnx")
    return load(path)


def downloaded(name, repository, file):
    """The path of a model from Hugging Face, which is fetched once."""
    if not (path := CACHE / f"{name}.onnx").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        address = f"https://huggingface.co/{repository}/resolve/main/{file}"
        Path(urllib.request.urlretrieve(address, path.with_suffix(".part"))[0]).rename(path)
    return path


def load(path):
    with np.load(path.with_suffix(".npz")) as inputs:
        return Network(onnx.load(path), dict(inputs))


def network(name, opset=17, size=224):
    """resnet50, densenet121, inception_v2 and so on for images of `size`, or transformer."""
    serialized, inputs = _network(name, opset, size)
    return Network(onnx.load_from_string(serialized), dict(inputs))


@functools.lru_cache(maxsize=4)
def _network(name, opset, size):
    if name == "transformer":
        model, inputs = encoder(np.float32, layers=12)
        return with_opset(model, opset).SerializeToString(), inputs
    model = onnx.load(_TOPOLOGIES / f"light_{name}.onnx")
    graph = model.graph
    random = np.random.default_rng(0)
    given = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    # The files hold each weight as a ConstantOfShape.
    shapes = {n.output[0]: given[n.input[0]] for n in graph.node if n.op_type == "ConstantOfShape"}
    nodes = [node for node in graph.node if node.op_type not in ("ConstantOfShape", "Softmax")]
    (image,) = (each.name for each in graph.input if each.name not in given)
    # Weights are inputs until the opset is converted, which would copy them many times.
    declared = [helper.make_tensor_value_info(image, 1, [1, 3, size, size])]
    declared += [helper.make_tensor_value_info(n, 1, shape.tolist()) for n, shape in shapes.items()]
    last_pool = [node for node in nodes if "AveragePool" in node.op_type][-1]
    last_pool.op_type = "GlobalAveragePool"
    del last_pool.attribute[:]
    for index, node in enumerate(nodes):
        node.name = f"{node.op_type}_{index}"
    used = {each for node in nodes for each in node.input}
    constants = [each for each in graph.initializer if each.name in used]
    output = helper.make_empty_tensor_value_info(nodes[-1].output[0])
    graph = helper.make_graph(nodes, name, declared, [output], constants)
    model = helper.make_model(graph, ir_version=10, opset_imports=model.opset_import)
    model = with_opset(onnx.shape_inference.infer_shapes(model), opset)
    del model.graph.input[1:]
    del model.graph.value_info[:]
    weights = {each.name: tuple(each.dims) for each in constants if each.data_type == 1}
    weights |= {each: tuple(shape) for each, shape in shapes.items()}
    others = [each for each in model.graph.initializer if each.name not in weights]
    del model.graph.initializer[:]
    model.graph.initializer.extend(others + _seeded_weights(nodes, weights, random))
    image_values = random.standard_normal((1, 3, size, size), np.float32)
    return model.SerializeToString(), {image: image_values}


def _seeded_weights(nodes, shapes, random):
    readers = {name: (node, position) for node in nodes for position, name in enumerate(node.input)}
    weights = []
    for name, shape in shapes.items():
        node, position = readers[name]
        if node.op_type == "Unsqueeze":
            node, position = readers[node.output[0]]
        noise = random.standard_normal(shape, np.float32)
        if len(shape) > 1:
            value = noise * math.sqrt(1.5 / math.prod(shape[1:]))
        elif node.op_type == "Mul" or (node.op_type == "BatchNormalization" and position in (1, 4)):
            value = np.exp(noise / 10)
        else:
            value = noise / 10
        weights.append(numpy_helper.from_array(value.astype(np.float32), name))
    return weights


def with_opset(model, opset):
    if opset > model.opset_import[0].version:
        model = onnx.version_converter.convert_version(model, opset)
    model.ir_version = 10
    return model


def spliced(host_name, fault_name, where=0.5, size=224):
    """The fault inside a named network. Its nodes' names start with `fault/`."""
    fault = fixture(fault_name)
    return splice(network(host_name, fault.model.opset_import[0].version, size), fault, where)


def splice(host, fault, where):
    """Feed the fault from a tensor `where` of the way through the host, and add its result back.

    A result that cannot be added (its shape or its NaN is the fault) becomes an output instead.
    """
    graph = host.model.graph
    index, tensor = _splice_point(host.model, where)
    inner = onnx.compose.add_prefix_graph(fault.model.graph, "fault/")
    nodes = []

    def add(op, *operands, output=None, **attributes):
        names = [each if isinstance(each, str) else constant(each) for each in operands]
        name = f"glue/{op}_{len(nodes)}"
        nodes.append(helper.make_node(op, names, [output or name], name, **attributes))
        return output or name

    def constant(value):
        name = f"glue/constant_{len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    flat = add("Reshape", tensor, [-1])
    for name, value in fault.inputs.items():
        piece = add("Reshape", add("Slice", flat, [0], [value.size]), list(value.shape))
        add("Add", add("Mul", add("Sin", piece), np.float32(0.01)), value, output=f"fault/{name}")
    nodes += inner.node
    graph.initializer.extend(inner.initializer)
    result = inner.output[0]
    if fault.model.graph.name in ("transpose_resize_axes", "maxpool_ceil", "min_nan"):
        graph.output.append(result)
    else:
        # Tiled along the last axis of a transformer's tensor, and along the channels of an image's.
        shape = _shapes(host.model)[tensor]
        axis = 1 if len(shape) == 4 else len(shape) - 1
        count = shape[axis]
        values = add("Slice", add("Tile", add("Reshape", result.name, [-1]), [count]), [0], [count])
        values = add("Reshape", values, [count] + [1] * (len(shape) - 1 - axis))
        scale = add("ReduceMax", add("Abs", tensor), keepdims=0)
        changed = add("Add", tensor, add("Mul", add("Tanh", values), scale))
        for node in graph.node[index + 1 :]:
            node.input[:] = [changed if each == tensor else each for each in node.input]
    protos.assign(graph.node, [*graph.node[: index + 1], *nodes, *graph.node[index + 1 :]])
    return host


def _splice_point(model, where):
    shapes = _shapes(model)
    points = [
        (index, node.output[0])
        for index, node in enumerate(model.graph.node[:-1])
        if (node.op_type, len(shape := shapes.get(node.output[0], ()))) in (("Relu", 4), ("Add", 3))
        and shape[1 if len(shape) == 4 else -1]
        and math.prod(size or 16 for size in shape) >= 512
    ]
    return points[round(where * (len(points) - 1))]


def _shapes(model):
    """Of the FP32 tensors."""
    return {
        each.name: [dim.dim_value or None for dim in each.type.tensor_type.shape.dim]
        for each in onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
        if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    }
