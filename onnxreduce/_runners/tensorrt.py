"""Building and running an engine, with TensorRT 8.6, 10 or 11, or TensorRT-RTX.

The versions differ in many details, so this asks for features and not for version numbers.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import re
from contextlib import nullcontext
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np

SEE_LOG = " Any detail is in the log."
NO_GPU_ADVICE = (
    "Check nvidia-smi, --gpus and CUDA_VISIBLE_DEVICES. With no GPU, use --build-only for parser "
    "and builder failures, or --target onnxruntime or --target onnx-reference."
)


def build_tensorrt(model: str, feeds: Any, settings: Any, stage: Any) -> Any:
    trt = load_tensorrt(settings)
    network = create_network(trt, settings)
    parser = trt.OnnxParser(network, logger_of(trt))
    with stage("parse"):
        parsed = parser.parse_from_file(model)
    if not parsed:
        require(parser.num_errors > 0, "The parser gave no reason.")
        error, where = parser.get_error(0), ""
        if hasattr(error, "node_name") and error.node() >= 0:
            where = f"{error.node_operator()} node '{error.node_name()}': "
        raise ModelError(f"{where}{error.code().name} in {error.func()}: {error.desc()}")
    return build_plan(trt, network, feeds, settings, stage)


def run_tensorrt(model: str, feeds: Any, settings: Any, stage: Any) -> Any:
    cuda_driver()
    plan, _ = build_tensorrt(model, feeds, settings, stage)
    return run_plan(plan, feeds, settings, stage)[0]


def inspect_tensorrt(model: str, feeds: Any, settings: Any, stage: Any) -> tuple[Any, Any]:
    cuda_driver()
    trt = load_tensorrt(settings)
    detailed = dict(settings.get("config", {}), profiling_verbosity=trt.ProfilingVerbosity.DETAILED)
    # TensorRT-RTX has a timing cache in name only.
    cache = {"timing_cache": b""} if trt.__name__ == "tensorrt" else {}
    plan, config = build_tensorrt(model, feeds, {**cache, **settings, "config": detailed}, stage)
    outputs, engine = run_plan(plan, feeds, settings, stage)
    inspector = engine.create_engine_inspector()
    details = {"layers": inspector.get_engine_information(trt.LayerInformationFormat.JSON)}
    if cache:
        details["timing_cache"] = bytes(config.get_timing_cache().serialize())
    return outputs, details


def create_network(trt: Any, settings: Any) -> Any:
    flags = trt.NetworkDefinitionCreationFlag
    if not hasattr(flags, "STRONGLY_TYPED"):
        return builder_of(trt).create_network(1 << int(flags.EXPLICIT_BATCH))
    is_strong = settings.get("strongly_typed") or is_always_strongly_typed(trt)
    return builder_of(trt).create_network(1 << int(flags.STRONGLY_TYPED) if is_strong else 0)


def build_plan(trt: Any, network: Any, feeds: Any, settings: Any, stage: Any) -> tuple[Any, Any]:
    builder = builder_of(trt)
    config = builder.create_builder_config()  # TF32 is on by default, where the GPU has it.
    if "flags" in settings:
        for name, on in settings["flags"].items():
            (config.set_flag if on else config.clear_flag)(getattr(trt.BuilderFlag, name))
    if "config" in settings:
        for name, value in settings["config"].items():
            setattr(config, name, value)
    if "memory_pools" in settings:
        for name, size in settings["memory_pools"].items():
            config.set_memory_pool_limit(getattr(trt.MemoryPoolType, name), size)
    if "timing_cache" in settings:
        config.set_timing_cache(config.create_timing_cache(settings["timing_cache"]), False)
    profile, needed = builder.create_optimization_profile(), False
    for tensor in map(network.get_input, range(network.num_inputs)):
        value = feed_for(tensor.name, feeds)
        if -1 in tuple(tensor.shape):
            shapes = settings.get("profile", {}).get(tensor.name, [value.shape] * 3)
            profile.set_shape(tensor.name, *shapes)  # min, opt, max
            needed = True
        if tensor.is_shape_tensor and value.dtype.kind in "iub":
            profile.set_shape_input(tensor.name, *[value.astype(int).reshape(-1).tolist()] * 3)
            needed = True
    if needed:
        config.add_optimization_profile(profile)
    with stage("build"):
        plan = builder.build_serialized_network(network, config)
    return require(plan, "The builder gave no reason."), config


def run_plan(plan: Any, feeds: Any, settings: Any, stage: Any) -> tuple[Any, Any]:
    trt, cu = load_tensorrt(settings), cuda_driver()
    with stage("load"):
        engine = runtime_of(trt).deserialize_cuda_engine(plan)
        require(engine, "The engine could not be loaded.")
        arguments = []
        if hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
            # By default TensorRT-RTX swaps kernels in the background, and no two runs need agree.
            arguments = [engine.create_runtime_config()]
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            arguments[0].dynamic_shapes_kernel_specialization_strategy = eager
        context = engine.create_execution_context(*arguments)
        require(context, "The engine could not be loaded.")
    with stage("run"):
        buffers, stream = device_buffers(trt, cu), checked(cu.cuStreamCreate(0))
    try:
        return execute(trt, engine, context, buffers, int(stream), feeds, settings), engine
    finally:
        for address in buffers.allocated:
            cu.cuMemFree(address)
        cu.cuStreamDestroy(stream)


def execute(
    trt: Any, engine: Any, context: Any, buffers: Any, stream: int, feeds: Any, settings: Any
) -> Any:
    cu, arrays = cuda_driver(), {}
    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    outputs = [name for name in names if engine.get_tensor_mode(name) != trt.TensorIOMode.INPUT]
    for name in sorted(names, key=outputs.__contains__):  # Inputs first: they fix the shapes.
        dtype = numpy_type(engine, name, settings)
        if name not in outputs:
            value = feed_for(name, feeds)
            if "narrow_types" in settings:
                if dtype == np.uint16:  # BF16 is the upper half of a float32.
                    value = value.astype(np.float32).view(np.uint32) >> 16
            array = np.array(value, dtype, order="C")
            # Engines narrow float64, and before TensorRT 10 int64 too.
            if value.dtype.kind in "iu" and not np.array_equal(array, value):
                raise NotImplementedError(f"the values of {name!r} do not fit the engine's {dtype}")
            if -1 in tuple(engine.get_tensor_shape(name)):
                accepted = context.set_input_shape(name, array.shape)
                require(accepted, f"The engine refused the shape of '{name}'.")
        elif -1 in tuple(context.get_tensor_shape(name)):
            context.set_output_allocator(name, buffers)
            continue
        else:
            array = np.zeros(tuple(context.get_tensor_shape(name)), dtype)
        arrays[name], address = array, array.ctypes.data
        if engine.get_tensor_location(name) != trt.TensorLocation.HOST:
            address = buffers.reallocate_output(name, 0, array.nbytes)
            if array.nbytes and name not in outputs:
                checked(cu.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes))
        context.set_tensor_address(name, address)
    checked(cu.cuCtxSynchronize())
    require(context.execute_async_v3(stream), "The engine did not run.")
    checked(cu.cuCtxSynchronize())
    for name in outputs:
        if name not in arrays:
            arrays[name] = np.zeros(buffers.shapes[name], numpy_type(engine, name, settings))
        array = arrays[name]
        if name in buffers.addresses and array.nbytes:
            checked(cu.cuMemcpyDtoH(array.ctypes.data, buffers.addresses[name], array.nbytes))
        if "narrow_types" in settings:
            if array.dtype == np.uint16:  # BF16 comes back as float32.
                arrays[name] = np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return {name: arrays[name] for name in outputs}


def device_buffers(trt: Any, cu: Any) -> Any:
    class Buffers(trt.IOutputAllocator):
        """Zeroed device memory, by tensor. TensorRT calls back where a size depends on the data."""

        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.allocated: list[int] = []
            self.addresses: dict[str, int] = {}
            self.shapes: dict[str, Any] = {}

        def reallocate_output(self, name: str, memory: int, size: int, *rest: int) -> int:
            size = max(size, 1)  # An empty tensor needs an address too.
            address = self.addresses[name] = int(checked(cu.cuMemAlloc(size)))
            self.allocated.append(address)
            checked(cu.cuMemsetD8(address, 0, size))
            return address

        reallocate_output_async = reallocate_output

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Buffers()


def feed_for(name: str, feeds: Any) -> Any:
    # The parser puts two underscores before an input that is also an output.
    value = feeds.get(name, feeds.get(name[2:] if name.startswith("__") else name))
    if value is None:
        raise ModelError(f"The network asks for an input '{name}' that the model does not have.")
    if not isinstance(value, np.ndarray):
        raise NotImplementedError(f"the input {name!r} is not a tensor")
    return value


def numpy_type(engine: Any, name: str, settings: Any) -> Any:
    kind = engine.get_tensor_dtype(name).name
    if "narrow_types" in settings:
        # NumPy has neither of these, so BF16 crosses as its bits.
        if kind == "BF16":
            return np.dtype(np.uint16)
        if kind == "FP8":
            return np.dtype(importlib.import_module("ml_dtypes").float8_e4m3fn)
    if kind not in ("FLOAT", "HALF", "INT8", "UINT8", "INT32", "INT64", "BOOL"):
        raise NotImplementedError(f"{name!r} has the type {kind}, which cannot be copied")
    return np.dtype({"FLOAT": "float32", "HALF": "float16"}.get(kind, kind.lower()))


def load_tensorrt(settings: Any) -> Any:
    if "package" not in settings:
        settings = {**settings, "package": installed_package()}
    trt = importlib.import_module(settings["package"])
    logger = logger_of(trt)
    logger.min_severity = trt.Logger.VERBOSE if settings.get("verbose") else trt.Logger.WARNING
    if "plugins" in settings:
        for path in settings["plugins"]:
            load_plugin(trt, path)
    return trt


def installed_package() -> str | None:
    return next(filter(find_spec, ("tensorrt", "tensorrt_rtx")), None)


@lru_cache
def load_plugin(trt: Any, path: str) -> None:
    try:
        library = ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise OSError(f"The plugin library {path} cannot be loaded: {error}.") from error
    # Such a library waits to be asked; the others register themselves as they load.
    if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
        trt.get_plugin_registry().load_library(path)


@lru_cache
def logger_of(trt: Any) -> Any:
    logger = trt.Logger(trt.Logger.WARNING)
    if trt.__name__ == "tensorrt":
        trt.init_libnvinfer_plugins(logger, "")
    return logger


@lru_cache
def builder_of(trt: Any) -> Any:
    return trt.Builder(logger_of(trt))


@lru_cache
def runtime_of(trt: Any) -> Any:
    return trt.Runtime(logger_of(trt))


def is_always_strongly_typed(trt: Any) -> bool:
    return trt.__name__ == "tensorrt_rtx" or not hasattr(trt.BuilderFlag, "FP16")


@lru_cache
def cuda_driver() -> Any:
    from cuda.bindings import driver

    checked(driver.cuInit(0))
    context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(0))))
    checked(driver.cuCtxSetCurrent(context))
    return driver


def checked(result: Any) -> Any:
    status, *values = result
    if int(status):
        raise ModelError(status.name)
    return values[0] if values else None


def require(result: Any, message: str) -> Any:
    if result is None or result is False:
        raise ModelError(message + SEE_LOG)
    return result


class ModelError(Exception):
    """TensorRT or CUDA gave up on the model."""


def explain(message: str, log: str) -> str:
    """TensorRT returns None or False, and leaves the reason in its log."""
    if not message.endswith(SEE_LOG):
        return message
    first = re.search(r"\[TRT\] \[[EF]\] (.+)", log)
    message = first[1].strip() if first else message[: -len(SEE_LOG)]
    # Some types, FP8 among them, make even RTX ask which GPU it is building for.
    if "Cuda Runtime" in message and missing_gpu():
        raise NotImplementedError(f"building this model takes a GPU, and there is none ({message})")
    return message


def describe(settings: Any, log: Any) -> dict[str, Any]:
    package = settings.get("package") or installed_package()
    if not package or not find_spec(package):
        raise OSError(
            f"{package or 'TensorRT'} is not installed. In onnxreduce's folder, run pip install "
            "'.[tensorrt]' or '.[tensorrt-rtx]'. --target onnxruntime needs neither."
        )
    try:
        importlib.import_module(package)
    except (ImportError, OSError) as error:
        raise OSError(f"{package} cannot be imported ({error}). Reinstall it.") from error
    trt, is_rtx = load_tensorrt(settings), package == "tensorrt_rtx"
    name = "TensorRT-RTX" if is_rtx else "TensorRT"
    require_features(trt, settings, f"{name} {trt.__version__}")
    # RTX ignores the builder's TF32 flag; only the driver's override turns TF32 off there.
    allows_tf32 = is_rtx or settings.get("flags", {}).get("TF32", True)
    details = {
        "runtime": name,
        "package": package,
        "version": trt.__version__,
        "strongly_typed": "strongly_typed" in settings or is_always_strongly_typed(trt),
        "tf32": allows_tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0",
    }
    if not (settings.get("build_only") and is_rtx):
        details.update(describe_gpu())
    try:
        self_test(trt, settings)
    except Exception as error:
        raise OSError(
            f"{name} {trt.__version__} cannot handle even a one-layer network on "
            f"{details.get('gpu', 'this machine')}: {explain(str(error), log())} "
            "Install a release that supports it."
        ) from error
    return details


def require_features(trt: Any, settings: Any, release: str) -> None:
    for flag in settings.get("flags", {}):
        is_known = hasattr(trt.BuilderFlag, flag)
        if flag in ("FP16", "BF16", "INT8") and (is_always_strongly_typed(trt) or not is_known):
            raise OSError(
                f"{release} has no --{flag.lower()}: it takes precisions from the model. Convert "
                "the model (ModelOpt's AutoCast, or its quantiser for INT8) and leave the flag out."
            )
        if not is_known:
            raise OSError(f"{release} has no builder flag {flag}. Leave it out.")
    is_known = hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")
    if "strongly_typed" in settings and not is_known:
        raise OSError(f"{release} has no strong typing. Leave the flag out.")


def self_test(trt: Any, settings: Any) -> None:
    """A release that builds for a GPU may still refuse to run on it."""
    feeds, network = {"x": np.array([[-1, 2]], np.float32)}, create_network(trt, settings)
    source = network.add_input("x", trt.float32, (1, 2))
    output = network.add_activation(source, trt.ActivationType.RELU).get_output(0)
    output.name = "y"
    network.mark_output(output)
    # With no Q/DQ, INT8 would ask for a calibrator.
    flags = {name: on for name, on in settings.get("flags", {}).items() if name != "INT8"}
    plan, _ = build_plan(trt, network, feeds, {**settings, "flags": flags}, nullcontext)
    if not settings.get("build_only"):
        result = run_plan(plan, feeds, settings, nullcontext)[0]["y"].tolist()
        if result != [[0, 2]]:
            raise ModelError(f"Relu([[-1, 2]]) came out as {result}.")


def missing_gpu() -> str:
    """Why no GPU can be used, or an empty string."""
    try:
        cuda_driver()
    except ImportError as error:
        return f"cuda-bindings cannot be imported ({error}). Install it: pip install cuda-bindings."
    except ModelError as error:
        return f"There is no usable GPU ({error}). {NO_GPU_ADVICE}"
    except (RuntimeError, OSError):
        return f"There is no usable GPU: NVIDIA's driver cannot be loaded. {NO_GPU_ADVICE}"
    return ""


def describe_gpu() -> dict[str, Any]:
    if reason := missing_gpu():
        raise OSError(reason)
    cu = cuda_driver()
    device, version = checked(cu.cuDeviceGet(0)), checked(cu.cuDriverGetVersion())
    names = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
    capability = (cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, n), device) for n in names)
    return {
        "gpu": checked(cu.cuDeviceGetName(256, device)).split(b"\0")[0].decode().strip(),
        "gpu_memory": checked(cu.cuDeviceTotalMem(device)),
        "compute_capability": ".".join(str(checked(each)) for each in capability),
        "cuda": f"{version // 1000}.{version % 1000 // 10}",
    }
