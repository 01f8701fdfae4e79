"""Running a built TensorRT engine once."""

import re
from typing import Any

import numpy as np

from onnxreduce._core.job import Job, Run, Tensors
from onnxreduce._runtimes.cuda import Device
from onnxreduce._runtimes.protocol import ModelFailed, Monitor, Unfit, stage

# `trt.nptype` raises for the types that NumPy lacks.
_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "FP8": "float8_e4m3fn",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}
_LOGGED_ERROR = re.compile(r"\[TRT\] \[[EF]\] (.+)")


def logged_failure(monitor: Monitor, fallback: str) -> ModelFailed:
    """TensorRT returns None or False, and leaves the reason in its log."""
    first = _LOGGED_ERROR.search(monitor.log())
    return ModelFailed(first[1].strip() if first else fallback)


def feed_for(name: str, feeds: Tensors) -> np.ndarray:
    # The parser puts two underscores before an input that is also an output.
    value = feeds.get(name, feeds.get(name.removeprefix("__")))
    if value is None:
        raise ModelFailed(f"The network asks for an input '{name}' that the model does not have.")
    if not isinstance(value, np.ndarray):
        raise Unfit(f"the input {name!r} is not a tensor")
    return value


def execute(trt: Any, runtime: Any, plan: Any, job: Job, monitor: Monitor) -> Run:
    with stage(monitor, "load"):
        engine = runtime.deserialize_cuda_engine(plan)
        context = None if engine is None else _context(trt, engine)
    if context is None:
        raise logged_failure(monitor, "The engine could not be loaded.")
    monitor.enter("run")
    with Device() as device:
        result = Run(_infer(trt, engine, context, device, job.feeds, monitor))
    if job.settings.inspect:
        inspector = engine.create_engine_inspector()
        result.details["layers"] = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
    return result


def _context(trt: Any, engine: Any) -> Any:
    strategies = getattr(trt, "DynamicShapesKernelSpecializationStrategy", None)
    if strategies is None:
        return engine.create_execution_context()
    # By default RTX swaps kernels in the background, so that no two runs need agree.
    config = engine.create_runtime_config()
    config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
    return engine.create_execution_context(config)


def _infer(
    trt: Any, engine: Any, context: Any, device: Device, feeds: Tensors, monitor: Monitor
) -> Tensors:
    def on_host(name: str) -> bool:
        return bool(engine.get_tensor_location(name) == trt.TensorLocation.HOST)

    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    inputs = {
        name: _as_engine_type(name, feed_for(name, feeds), _dtype(engine, name))
        for name in names
        if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
    }
    for name, value in inputs.items():
        dynamic = -1 in tuple(engine.get_tensor_shape(name))
        if dynamic and not context.set_input_shape(name, value.shape):
            raise logged_failure(monitor, f"The engine refused the shape of '{name}'.")
        address = value.ctypes.data if on_host(name) else device.upload(value)
        context.set_tensor_address(name, address)

    allocator = _allocator(trt, device)
    outputs: Tensors = {}
    for name in (name for name in names if name not in inputs):
        shape = tuple(context.get_tensor_shape(name))
        if -1 in shape:
            context.set_output_allocator(name, allocator)
            outputs[name] = None
            continue
        outputs[name] = array = np.zeros(shape, _dtype(engine, name))
        if not on_host(name):
            allocator.addresses[name] = device.allocate(array.nbytes)
        context.set_tensor_address(name, allocator.addresses.get(name, array.ctypes.data))

    device.synchronize()
    if not context.execute_async_v3(device.stream):
        raise logged_failure(monitor, "The engine did not run.")
    device.synchronize()
    for name, array in outputs.items():
        if array is None:
            outputs[name] = array = np.zeros(allocator.shapes[name], _dtype(engine, name))
        if name in allocator.addresses:
            device.download(allocator.addresses[name], array)
    return outputs


def _dtype(engine: Any, name: str) -> np.dtype:
    kind = engine.get_tensor_dtype(name).name
    if kind not in _DTYPES:
        raise Unfit(f"{name!r} has the type {kind}, which cannot be copied to or from an engine")
    if kind in ("BF16", "FP8"):
        import ml_dtypes  # noqa: F401  # Teaches NumPy these types, and can take a second.
    return np.dtype(_DTYPES[kind])


def _as_engine_type(name: str, value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Engines narrow float64, and before version 10 int64 too."""
    narrowed = value.astype(dtype, order="C")
    if value.dtype.kind in "iu" and not np.array_equal(narrowed, value):
        raise Unfit(f"the values of {name!r} do not fit the engine's {dtype}")
    return narrowed


def _allocator(trt: Any, device: Device) -> Any:
    """For outputs whose size depends on the data."""

    class Allocator(trt.IOutputAllocator):
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.addresses: dict[str, int] = {}
            self.shapes: dict[str, tuple[int, ...]] = {}

        def reallocate_output(self, name: str, _memory: int, size: int, *_: int) -> int:
            self.addresses[name] = device.allocate(size)
            return self.addresses[name]

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()
