"""Stands in for classic TensorRT and for CUDA. It is no GPU run, and proves only our own logic.

STAND_IN_VERSION selects the features. ONNX Runtime does the sums, host memory plays the device's,
and every third build picks a tactic that gets Sin wrong, unless a timing cache names the tactic.
A build with a Tan fails, and logs nothing.
"""

import ctypes
import enum
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace as Bag
from unittest.mock import MagicMock

import numpy as np
import onnx
import onnxruntime

__version__ = os.environ["STAND_IN_VERSION"]
_MAJOR = int(__version__.split(".")[0])
_LOG = Path(os.environ["STAND_IN_LOG"])
_KINDS = {1: "FLOAT", 6: "INT32", 7: "INT32" if _MAJOR == 8 else "INT64"}


def _flags(names):
    return enum.IntEnum("Flags", names, start=0)


NetworkDefinitionCreationFlag = _flags(
    {8: "EXPLICIT_BATCH", 10: "EXPLICIT_BATCH STRONGLY_TYPED", 11: "STRONGLY_TYPED"}[_MAJOR]
)
BuilderFlag = _flags(
    {8: "TF32 FP16 INT8", 10: "TF32 FP16 INT8 BF16 SPARSE_WEIGHTS", 11: "TF32"}[_MAJOR]
)
TensorIOMode, TensorLocation = _flags("INPUT OUTPUT"), _flags("DEVICE HOST")
IOutputAllocator = type("IOutputAllocator", (), {})
Logger = init_libnvinfer_plugins = ActivationType = MemoryPoolType = MagicMock()
ProfilingVerbosity = LayerInformationFormat = LayerType = float32 = MagicMock()

_buffers = []


def _allocate(size):
    _buffers.append(np.empty(size, np.uint8))
    return 0, _buffers[-1].ctypes.data


def _copy(to, source, size):
    ctypes.memmove(to, source, size)
    return (0,)


class _Driver:
    CUdevice_attribute = MagicMock()

    def __getattr__(self, name):
        special = {"cuMemAlloc": _allocate, "cuMemcpyHtoD": _copy, "cuMemcpyDtoH": _copy}
        answer = {"cuDeviceGetName": b"no GPU\0", "cuDeviceTotalMem": 1 << 40}.get(name, 1)
        if name == "cuDeviceGetAttribute":
            answer = int(os.environ.get("STAND_IN_CAPABILITY", 8))
        return special.get(name, lambda *_: (0, answer))


sys.modules["cuda.bindings"] = Bag(driver=_Driver())


def _dims(value):
    return tuple(dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim)


class _Network(MagicMock):
    def load(self, model):
        self.model, self.num_inputs, self.num_layers = model, len(model.graph.input), 0
        inputs = [
            Bag(name=i.name, shape=_dims(i), is_shape_tensor=False) for i in model.graph.input
        ]
        self.get_input = inputs.__getitem__
        return True


def OnnxParser(network, logger):
    return Bag(parse_from_file=lambda path: network.load(onnx.load(path)))


class Builder:
    def __init__(self, logger):
        self.create_optimization_profile = MagicMock()

    def create_network(self, flags):
        network = _Network(creation_flags=flags)
        header = '<ir_version: 8, opset_import: ["" : 17]> g (float[1,2] x) => (float[1,2] y)'
        network.load(onnx.parser.parse_model(header + "{ y = Relu(x) }"))
        return network

    def create_builder_config(self):
        config = MagicMock(flags={"TF32"}, tactic="", create_timing_cache=bytes.decode)
        config.set_flag = lambda flag: config.flags.add(flag.name)
        config.clear_flag = lambda flag: config.flags.remove(flag.name)
        config.set_timing_cache = lambda cache, _: setattr(config, "tactic", cache)
        config.get_timing_cache = lambda: Bag(serialize=config.tactic.encode)
        return config

    def build_serialized_network(self, network, config):
        with _LOG.open("a") as log:
            print(json.dumps([network.creation_flags, sorted(config.flags)]), file=log)
        if any(node.op_type == "Tan" for node in network.model.graph.node):
            return None
        outputs = network.model.graph.output
        is_half = any(
            each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16 for each in outputs
        )
        if is_half and "FP16" not in config.flags:
            return None
        unlucky = len(_LOG.read_text().splitlines()) % 3 == 0
        config.tactic = config.tactic or ("wrong" if unlucky else "right")
        return _Engine(network.model, config.tactic)


def Runtime(logger):
    return Bag(deserialize_cuda_engine=lambda plan: plan)


class _Engine:
    """Its own execution context too."""

    def __init__(self, model, tactic):
        self.model, self.tactic, graph = model, tactic, model.graph
        self.tensors = {each.name: each for each in (*graph.input, *graph.output)}
        self.inputs = [each.name for each in graph.input]
        self.shapes = {name: _dims(each) for name, each in self.tensors.items()}
        self.addresses, self.allocators = {}, {}
        self.num_io_tensors = len(self.tensors)
        self.get_tensor_name = list(self.tensors).__getitem__
        self.get_tensor_shape = self.shapes.get
        self.set_tensor_address = self.addresses.__setitem__
        self.set_output_allocator = self.allocators.__setitem__
        self.get_tensor_location = lambda name: TensorLocation.DEVICE
        self.get_tensor_mode = lambda name: TensorIOMode(name not in self.inputs)
        self.create_execution_context = self.create_engine_inspector = lambda: self
        self.set_input_shape = lambda name, shape: not self.shapes.update({name: shape})

    def get_tensor_dtype(self, name):
        return Bag(name=_KINDS[self.tensors[name].type.tensor_type.elem_type])

    def get_engine_information(self, _):
        metadata = "\x1f".join(f"[ONNX Layer: {node.name}]" for node in self.model.graph.node)
        return json.dumps({"Layers": [{"Metadata": metadata, "TacticName": self.tactic}]})

    def _dtype(self, name):
        return self.get_tensor_dtype(name).name.lower().replace("float", "float32")

    def execute_async_v3(self, stream):
        feeds = {}
        for name in self.inputs:
            value = np.empty(self.shapes[name], self._dtype(name))
            _copy(value.ctypes.data, self.addresses[name], value.nbytes)
            element = self.tensors[name].type.tensor_type.elem_type
            feeds[name] = value.astype(onnx.helper.tensor_dtype_to_np_dtype(element))
        for node in self.model.graph.node:
            if (node.op_type, self.tactic) == ("Sin", "wrong"):
                node.op_type = "Cos"
        session = onnxruntime.InferenceSession(
            self.model.SerializeToString(), None, ["CPUExecutionProvider"]
        )
        for output, value in zip(self.model.graph.output, session.run(None, feeds), strict=True):
            name, value = output.name, value.astype(self._dtype(output.name), order="C")
            if allocator := self.allocators.get(name):
                self.addresses[name] = allocator.reallocate_output(name, 0, value.nbytes, 256)
                allocator.notify_shape(name, value.shape)
            _copy(self.addresses[name], value.ctypes.data, value.nbytes)
        return True
