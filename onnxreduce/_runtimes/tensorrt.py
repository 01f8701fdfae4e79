"""TensorRT 8.6, 10 and 11, and TensorRT-RTX: from a model to an engine.

The versions differ in many details, so this asks for features and not for version numbers.
"""

import ctypes
import functools
import importlib
import importlib.util
import os
from typing import Any

import numpy as np

from onnxreduce._core.errors import SetupError
from onnxreduce._core.job import Job, Run, Settings, ShapeRange
from onnxreduce._core.options import TENSORRT_PACKAGES
from onnxreduce._runtimes import cuda
from onnxreduce._runtimes.protocol import ModelFailed, Monitor, Unfit, stage
from onnxreduce._runtimes.tensorrt_engine import execute, feed_for, logged_failure


def describe(settings: Settings, monitor: Monitor) -> dict[str, Any]:
    trt = _load(settings.package, settings.plugins)
    is_rtx = trt.__name__ == "tensorrt_rtx"
    name = "TensorRT-RTX" if is_rtx else "TensorRT"
    for flag in _precision_flags(settings):
        if _always_strongly_typed(trt) or not hasattr(trt.BuilderFlag, flag):
            raise SetupError(
                f"{name} {trt.__version__} has no --{flag.lower()}: it takes precisions from the "
                "model. Convert the model (ModelOpt's AutoCast, or its quantiser for INT8) and "
                "leave the flag out."
            )
    if settings.strongly_typed and not hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"):
        raise SetupError(f"{name} {trt.__version__} has no strong typing. Leave the flag out.")
    details = {
        "runtime": name,
        "package": trt.__name__,
        "version": trt.__version__,
        "strongly_typed": settings.strongly_typed or _always_strongly_typed(trt),
        # RTX ignores the builder's TF32 flag; only the driver's override turns TF32 off there.
        "tf32": (settings.tf32 or is_rtx) and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0",
    }
    if not (settings.build_only and is_rtx):
        details |= cuda.describe()
    try:
        _self_test(trt, settings, monitor)
    except ModelFailed as error:
        raise SetupError(
            f"{name} {trt.__version__} cannot handle even a one-layer network on "
            f"{details.get('gpu', 'this machine')}: {error} Install a release that supports it."
        ) from error
    return details


def run(job: Job, monitor: Monitor) -> Run:
    settings = job.settings
    trt = _load(settings.package, settings.plugins)
    logger = _logger(trt)
    logger.min_severity = trt.Logger.VERBOSE if settings.verbose else trt.Logger.WARNING
    if not settings.build_only:
        cuda.driver()
    network = _network(trt, settings)
    parser = trt.OnnxParser(network, logger)
    with stage(monitor, "parse"):
        parsed = parser.parse_from_file(job.model)
    if not parsed:
        raise _parser_failure(parser, monitor)
    config = _config(trt, network, job)
    try:
        plan = _build(trt, network, config, monitor)
    except ModelFailed as error:
        # Some types, FP8 among them, make even RTX ask which GPU it is building for.
        if "Cuda Runtime" in str(error) and not cuda.is_available():
            raise Unfit(f"building this model takes a GPU, and there is none ({error})") from error
        raise
    if settings.build_only:
        return Run()
    result = execute(trt, _runtime(trt), plan, job, monitor)
    if settings.inspect and trt.__name__ == "tensorrt":
        result.details["timing_cache"] = bytes(config.get_timing_cache().serialize())
    return result


@functools.cache
def _load(package: str | None, plugins: tuple[str, ...]) -> Any:
    installed = [name for name in TENSORRT_PACKAGES if importlib.util.find_spec(name)]
    if not installed or (package and package not in installed):
        raise SetupError(
            f"{package or 'TensorRT'} is not installed. In onnxreduce's folder, run pip install "
            "'.[tensorrt]' or '.[tensorrt-rtx]'. --target onnxruntime needs neither."
        )
    package = package or installed[0]
    try:
        trt = importlib.import_module(package)
    except (ImportError, OSError) as error:
        raise SetupError(f"{package} cannot be imported ({error}). Reinstall it.") from error
    if package == "tensorrt":
        trt.init_libnvinfer_plugins(_logger(trt), "")
    for path in plugins:
        try:
            library = ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise SetupError(f"The plugin library {path} cannot be loaded: {error}.") from error
        # Such a library waits to be asked; the others register themselves as they load.
        if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
            trt.get_plugin_registry().load_library(path)
    return trt


@functools.cache
def _logger(trt: Any) -> Any:
    return trt.Logger(trt.Logger.WARNING)


@functools.cache
def _builder(trt: Any) -> Any:
    return trt.Builder(_logger(trt))


@functools.cache
def _runtime(trt: Any) -> Any:
    return trt.Runtime(_logger(trt))


def _always_strongly_typed(trt: Any) -> bool:
    return trt.__name__ == "tensorrt_rtx" or not hasattr(trt.BuilderFlag, "FP16")


def _precision_flags(settings: Settings) -> list[str]:
    wanted = {"FP16": settings.fp16, "BF16": settings.bf16, "INT8": settings.int8}
    return [flag for flag, on in wanted.items() if on]


def _network(trt: Any, settings: Settings) -> Any:
    flags = trt.NetworkDefinitionCreationFlag
    if not hasattr(flags, "STRONGLY_TYPED"):
        bits = 1 << int(flags.EXPLICIT_BATCH)
    elif settings.strongly_typed or _always_strongly_typed(trt):
        bits = 1 << int(flags.STRONGLY_TYPED)
    else:
        bits = 0
    return _builder(trt).create_network(bits)


def _parser_failure(parser: Any, monitor: Monitor) -> ModelFailed:
    if not parser.num_errors:
        return logged_failure(monitor, "The parser gave no reason.")
    error = parser.get_error(0)
    where = ""
    if hasattr(error, "node_name") and error.node() >= 0:
        where = f"{error.node_operator()} node '{error.node_name()}': "
    return ModelFailed(f"{where}{error.code().name} in {error.func()}: {error.desc()}")


def _config(trt: Any, network: Any, job: Job) -> Any:
    settings = job.settings
    config = _builder(trt).create_builder_config()
    if not settings.tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    layers = (network.get_layer(index).type for index in range(network.num_layers))
    for flag in _precision_flags(settings):
        # A cut with no Q/DQ left would ask for a calibrator under the INT8 flag.
        if flag != "INT8" or trt.LayerType.DEQUANTIZE in layers:
            config.set_flag(getattr(trt.BuilderFlag, flag))
    if settings.opt_level is not None:
        config.builder_optimization_level = settings.opt_level
    if settings.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace << 20)
    if settings.inspect:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if trt.__name__ == "tensorrt":
        config.set_timing_cache(config.create_timing_cache(settings.timing_cache or b""), False)
    _add_profile(trt, network, config, job)
    return config


def _add_profile(trt: Any, network: Any, config: Any, job: Job) -> None:
    profile = _builder(trt).create_optimization_profile()
    needed = False
    for tensor in map(network.get_input, range(network.num_inputs)):
        value = feed_for(tensor.name, job.feeds)
        if -1 in tuple(tensor.shape):
            shapes = job.profile.get(tensor.name, ShapeRange(*[value.shape] * 3))
            profile.set_shape(tensor.name, *shapes)
            needed = True
        if tensor.is_shape_tensor and value.dtype.kind in "iub":
            profile.set_shape_input(tensor.name, *[value.astype(int).reshape(-1).tolist()] * 3)
            needed = True
    if needed:
        config.add_optimization_profile(profile)


def _build(trt: Any, network: Any, config: Any, monitor: Monitor) -> Any:
    with stage(monitor, "build"):
        plan = _builder(trt).build_serialized_network(network, config)
    if plan is None:
        raise logged_failure(monitor, "The builder gave no reason.")
    return plan


def _self_test(trt: Any, settings: Settings, monitor: Monitor) -> None:
    """A release that builds for a GPU may still refuse to run on it."""
    job = Job(settings, feeds={"x": np.array([[-1, 2]], np.float32)})
    network = _network(trt, settings)
    source = network.add_input("x", trt.float32, (1, 2))
    output = network.add_activation(source, trt.ActivationType.RELU).get_output(0)
    output.name = "y"
    network.mark_output(output)
    plan = _build(trt, network, _config(trt, network, job), monitor)
    if not settings.build_only:
        result = execute(trt, _runtime(trt), plan, job, monitor).outputs["y"].tolist()
        if result != [[0, 2]]:
            raise ModelFailed(f"Relu([[-1, 2]]) came out as {result}.")
