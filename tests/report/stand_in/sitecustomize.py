"""Stands in for TensorRT and CUDA under repro.py: the engine computes y = SIGN * x on the host."""

import ctypes
import os
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import ml_dtypes
import numpy as np

KIND, DTYPE = {"float": ("FLOAT", np.float32), "bfloat16": ("BF16", ml_dtypes.bfloat16)}[
    os.environ["ELEMENT"]
]
memory, addresses, shapes = {}, {}, {}


def allocate(size):
    buffer = np.empty(size, np.uint8)
    memory[buffer.ctypes.data] = buffer
    return 0, buffer.ctypes.data


def copy(to, source, size):
    ctypes.memmove(to, source, size)
    return (0,)


def execute(stream):
    x, y = (memory[addresses[name]].view(DTYPE) for name in "xy")
    y[:] = x * DTYPE(float(os.environ["SIGN"]))
    return True


cu = MagicMock(cuMemAlloc=allocate, cuMemcpyHtoD=copy, cuMemcpyDtoH=copy)
for call in (cu.cuDeviceGet, cu.cuDevicePrimaryCtxRetain, cu.cuStreamCreate):
    call.return_value = 0, 1
for call in (cu.cuInit, cu.cuCtxSetCurrent, cu.cuMemsetD8, cu.cuCtxSynchronize):
    call.return_value = (0,)

trt = MagicMock(__name__="tensorrt", IOutputAllocator=type("IOutputAllocator", (), {}))
builder = trt.Builder()
builder.create_optimization_profile().set_shape = lambda *given: print("profile", *given)
builder.create_network().configure_mock(
    num_inputs=1, get_input=lambda _: SimpleNamespace(name="x", shape=(-1, 3), is_shape_tensor=0)
)
engine = trt.Runtime().deserialize_cuda_engine()
engine.configure_mock(
    num_io_tensors=2,
    get_tensor_name="yx".__getitem__,
    get_tensor_mode={"x": trt.TensorIOMode.INPUT}.get,
    get_tensor_dtype=lambda _: SimpleNamespace(name=KIND),
    get_tensor_shape=lambda _: (-1, 3),
)
engine.create_execution_context().configure_mock(
    set_input_shape=lambda name, shape: shapes.setdefault(name, shape),
    get_tensor_shape=lambda _: shapes["x"],
    set_tensor_address=addresses.__setitem__,
    execute_async_v3=execute,
)
cuda = MagicMock(driver=cu)
sys.modules.update({"tensorrt": trt, "tensorrt_rtx": trt, "cuda": cuda, "cuda.bindings": cuda})
