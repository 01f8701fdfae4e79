"""Building and running an engine, with TensorRT 8.5 to 11, or TensorRT-RTX.

The versions differ in many details, so this asks for features and not for version numbers.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import re
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import numpy as np

SEE_LOG = " Any detail is in the log."
# Output buffers start out full of one of these bytes, so that what is never written shows.
FILLS = 0x5A, 0xA5
# The parser notes on each layer which node it comes from.
NODE_IN_METADATA = re.compile(r"\[ONNX Layer: (.*?)(?: \| |\](?=$|[\x1e\x1f\n]|\[ONNX Layer))")


def build_tensorrt(model: str, feeds: Any, settings: Any, stage: Any) -> Any:
    trt = load_tensorrt(settings)
    # The parser owns the weights, so it has to outlive the build.
    network, _parser = parse_network(trt, model, settings, stage)
    return build_plan(trt, network, configure(trt, network, feeds, settings), stage)


def run_tensorrt(model: str, feeds: Any, settings: Any, stage: Any) -> Any:
    cuda_driver()
    engine = load_engine(build_tensorrt(model, feeds, settings, stage), settings, stage)
    return run_engine(engine, feeds, settings, stage)


def parse_network(trt: Any, model: str, settings: Any, stage: Any) -> tuple[Any, Any]:
    network = create_network(trt, settings)
    parser = trt.OnnxParser(network, logger_of(trt))
    if "parser_flags" in settings:
        set_parser_flags(trt, parser, settings["parser_flags"])
    with stage("parse"):
        parsed = parser.parse_from_file(model)
    if not parsed:
        require(parser.num_errors > 0, "The parser gave no reason.")
        raise ModelError(parser_message(parser.get_error(0)))
    return network, parser


def set_parser_flags(trt: Any, parser: Any, flags: Any) -> None:
    for name, on in flags.items():
        (parser.set_flag if on else parser.clear_flag)(getattr(trt.OnnxParserFlag, name))


def parser_message(error: Any) -> str:
    is_named, code = hasattr(error, "node_name") and error.node() >= 0, error.code().name
    where = f"{error.node_operator()} node '{error.node_name()}': " if is_named else ""
    code = code().split(".")[-1] if callable(code) else code  # Before 10 it is a method.
    return f"{where}{code} in {error.func()}: {error.desc()}"


def create_network(trt: Any, settings: Any) -> Any:
    flags = trt.NetworkDefinitionCreationFlag
    if not hasattr(flags, "STRONGLY_TYPED"):
        return builder_of(trt).create_network(1 << int(flags.EXPLICIT_BATCH))
    is_strong = settings.get("strongly_typed") or is_always_strongly_typed(trt)
    return builder_of(trt).create_network(1 << int(flags.STRONGLY_TYPED) if is_strong else 0)


def configure(trt: Any, network: Any, feeds: Any, settings: Any) -> Any:
    builder = builder_of(trt)
    config = builder.create_builder_config()  # TF32 is on by default, where the GPU has it.
    if "flags" in settings:
        for name, on in settings["flags"].items():
            (config.set_flag if on else config.clear_flag)(getattr(trt.BuilderFlag, name))
    if "config" in settings:
        for name, value in settings["config"].items():
            setattr(config, name, value)
    if "levels" in settings:
        for name, level in settings["levels"].items():
            setattr(config, name, getattr(getattr(trt, name.title().replace("_", "")), level))
    if "preview" in settings:
        for name, on in preview_features(trt, settings["preview"]).items():
            config.set_preview_feature(getattr(trt.PreviewFeature, name), on)
    if "build_route" in settings:
        take_route(config, settings["build_route"])
    if "io_formats" in settings:
        set_formats(trt, network, settings["io_formats"])
    if "memory_pools" in settings:
        for name, size in settings["memory_pools"].items():
            config.set_memory_pool_limit(getattr(trt.MemoryPoolType, name), size)
    if "tactic_sources" in settings:
        config.set_tactic_sources(tactic_mask(trt, config, settings["tactic_sources"]))
    if "dla_core" in settings:
        config.default_device_type, config.DLA_core = trt.DeviceType.DLA, settings["dla_core"]
    if "layer_precisions" in settings:
        for layer, kind in named_layers(network, "layer_precisions", settings):
            layer.precision = getattr(trt.DataType, kind)
    if "layer_output_types" in settings:
        for layer, kind in named_layers(network, "layer_output_types", settings):
            for index in range(layer.num_outputs):
                layer.set_output_type(index, getattr(trt.DataType, kind))
    if "calibration" in settings:
        config.int8_calibrator = calibrator_of(trt, settings["calibration"])
    if "timing_cache" in settings:
        if not load_timing_cache(config, settings["timing_cache"]):
            print("The timing cache is from another GPU or release, and is not used.")
    # Even with static inputs, an output whose size depends on the data needs a profile.
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        value = feed_for(tensor.name, feeds)
        if -1 in tuple(tensor.shape):
            shapes = settings.get("profile", {}).get(tensor.name, [value.shape] * 3)
            profile.set_shape(tensor.name, *shapes)  # min, opt, max
        if tensor.is_shape_tensor and value.dtype.kind in "iub":
            low = high = own = value.astype(int).reshape(-1).tolist()
            if "min_values" in settings:
                low = list(map(min, own, settings["min_values"].get(tensor.name, own)))
            if "max_values" in settings:
                high = list(map(max, own, settings["max_values"].get(tensor.name, own)))
            profile.set_shape_input(tensor.name, low, own, high)
    config.add_optimization_profile(profile)
    return config


def load_timing_cache(config: Any, path: str) -> bool:
    with open(path, "rb") as file:
        cache = config.create_timing_cache(file.read())
    return cache is not None and bool(config.set_timing_cache(cache, False))


def tactic_mask(trt: Any, config: Any, sources: Any) -> int:
    """+NAME and -NAME change the default sources. Plain names replace them."""
    mask = config.get_tactic_sources() if all(each[0] in "+-" for each in sources) else 0
    for each in (each for each in sources if each != "NONE"):
        bit = 1 << int(getattr(trt.TacticSource, each.lstrip("+-")))
        mask = mask & ~bit if each[0] == "-" else mask | bit
    return int(mask)


def preview_features(trt: Any, features: Any) -> dict[str, bool]:
    """+NAME and -NAME change the default features. Plain names replace them."""
    if all(each[0] in "+-" for each in features):
        return {each[1:]: each[0] == "+" for each in features}
    return {name: name in features for name in trt.PreviewFeature.__members__}


def take_route(config: Any, route: str) -> None:
    if getattr(config, "all_build_routes", ""):
        config.build_route = route
    else:  # The compiler reads this variable at each build.
        os.environ["__LUNOWUD"] = f"{os.environ.get('__LUNOWUD', '')} {route}".strip()


def set_formats(trt: Any, network: Any, formats: Any) -> None:
    tensors = [*map(network.get_input, range(network.num_inputs))]
    tensors += map(network.get_output, range(network.num_outputs))
    for tensor in (each for each in tensors if each.name in formats):
        kind, layouts = formats[tensor.name]
        if kind and kind != tensor.dtype.name:
            tensor.dtype = getattr(trt.DataType, kind)
        tensor.allowed_formats = sum({1 << int(getattr(trt.TensorFormat, e)) for e in layouts})


def named_layers(network: Any, key: str, settings: Any) -> Any:
    """The layers to which this setting gives a type, each with that type.

    A node can become several layers, of which one at most has its name. As in trtexec, a layer
    that is not named itself gets a type only if it is a floating-point one.
    """
    types = settings[key]
    longest_first = sorted(types, key=lambda name: (len(name), name), reverse=True)
    wild = {re.escape(e).replace(r"\*", ".*"): types[e] for e in longest_first if "*" in e}
    for layer in map(network.get_layer, range(network.num_layers)):
        names = [layer.name]
        if "exact_layers" not in settings:
            names += NODE_IN_METADATA.findall(getattr(layer, "metadata", ""))
        kinds = [types[layer.name]] if layer.name in types else []
        tensors = [*map(layer.get_output, range(layer.num_outputs))]
        tensors += map(layer.get_input, range(min(1, layer.num_inputs)))
        if all(each and each.dtype.name in ("FLOAT", "HALF", "BF16") for each in tensors):
            kinds += [types[name] for name in names if name in types]
            kinds += [wild[each] for each in wild if any(re.fullmatch(each, n) for n in names)]
        if kinds:
            yield layer, kinds[0]


@lru_cache(maxsize=1)
def calibrator_of(trt: Any, cache: str) -> Any:
    """It has no data, and only hands over the cache, whose first line names the algorithm."""
    algorithm = cache.splitlines()[0].rpartition("-")[2]
    base: Any = getattr(trt, "IInt8" + algorithm.replace("Calibration", "Calibrator"))

    class Calibrator(base):
        def get_batch_size(self) -> int:
            return 1

        def get_batch(self, names: Any) -> None:
            return None

        def read_calibration_cache(self) -> bytes:
            return cache.encode()

        def write_calibration_cache(self, cache: Any) -> None:
            pass

    return Calibrator()


def build_plan(trt: Any, network: Any, config: Any, stage: Any) -> Any:
    with stage("build"):
        plan = builder_of(trt).build_serialized_network(network, config)
    return require(plan, "The builder gave no reason.")


def load_engine(plan: Any, settings: Any, stage: Any) -> Any:
    runtime = runtime_of(load_tensorrt(settings))
    if "dla_core" in settings:
        runtime.DLA_core = settings["dla_core"]
    if "host_code" in settings:
        runtime.engine_host_code_allowed = True  # A version-compatible engine holds its runtime.
    with stage("load"):
        return require(runtime.deserialize_cuda_engine(plan), "The engine could not be loaded.")


def run_engine(engine: Any, feeds: Any, settings: Any, stage: Any) -> Any:
    """An output is a masked array if the engine leaves any of its values unwritten."""
    trt, cu = load_tensorrt(settings), cuda_driver()
    with stage("load"):
        arguments = []
        if hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
            # By default TensorRT-RTX swaps kernels in the background, and no two runs need agree.
            arguments = [engine.create_runtime_config()]
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            arguments[0].dynamic_shapes_kernel_specialization_strategy = eager
        context = engine.create_execution_context(*arguments)
        require(context, "The engine could not be loaded.")
    runs = []
    for fill in FILLS:
        with stage("run"):
            buffers, stream = device_buffers(trt, cu, fill), checked(cu.cuStreamCreate(0))
        try:
            runs.append(execute(trt, engine, context, buffers, int(stream), feeds, settings))
        finally:
            for address in buffers.allocated:
                cu.cuMemFree(address)
            cu.cuStreamDestroy(stream)
        if not any(holds(array, fill).any() for array in runs[-1].values()):
            break
    outputs = {}
    for name, array in runs[0].items():
        # A real result can look like one fill, but not like both.
        last = runs[-1][name]
        lost = holds(array, FILLS[0]) & (last.shape == array.shape and holds(last, FILLS[1]))
        if "narrow_types" in settings:
            if array.dtype == np.uint16:  # BF16 comes back as float32.
                array = np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)
        outputs[name] = np.ma.masked_array(array, lost) if lost.any() else array
    return outputs


def holds(array: Any, fill: int) -> Any:
    return array.view(f"u{array.itemsize}") == int.from_bytes([fill] * array.itemsize, "big")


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
            if "io_formats" in settings:
                if engine.get_tensor_format(name).name != "LINEAR":
                    raise NotImplementedError(f"{name!r} has a layout, and no size before the run")
            context.set_output_allocator(name, buffers)
            continue
        else:
            array = np.empty(tuple(context.get_tensor_shape(name)), dtype)
            array.reshape(-1).view(np.uint8).fill(buffers.fill)
        if "io_formats" in settings:
            array = in_layout(engine, name, array)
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
        if "io_formats" in settings:
            if name not in buffers.shapes:
                arrays[name] = array[places_of(engine, name, context.get_tensor_shape(name))[0]]
    return {name: arrays[name] for name in outputs}


def in_layout(engine: Any, name: str, array: Any) -> Any:
    places, size = places_of(engine, name, array.shape)
    buffer = np.zeros(size, array.dtype)
    buffer[places] = array
    return buffer


def places_of(engine: Any, name: str, shape: Any) -> tuple[Any, int]:
    """Where each value lies in a buffer of the engine's layout, and that buffer's length."""
    shape, layout = tuple(shape), engine.get_tensor_format(name).name
    parts = re.fullmatch(r"(C?)(D?HW)C?(\d*)", layout)
    if not parts:
        size = int(np.prod(shape))
        return np.arange(size).reshape(shape), size
    axis, width = len(shape) - len(parts[2]) - 1, int(parts[3] or 1)
    outer, channels, spatial = shape[:axis], shape[axis], shape[axis + 1 :]
    padded = -(-channels // width) * width
    width = width if parts[1] else padded  # With channels last, all of them are one vector.
    places = np.arange(np.prod([*outer, padded, *spatial])).reshape(*outer, -1, *spatial, width)
    places = np.moveaxis(places, -1, axis + 1).reshape(*outer, padded, *spatial)
    return places.take(range(channels), axis), places.size


def device_buffers(trt: Any, cu: Any, fill: int) -> Any:
    class Buffers(trt.IOutputAllocator):
        """Filled device memory, by tensor. TensorRT calls back where a size depends on the data."""

        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.fill = fill
            self.allocated: list[int] = []
            self.addresses: dict[str, int] = {}
            self.shapes: dict[str, Any] = {}

        def reallocate_output(self, name: str, memory: int, size: int, *rest: int) -> int:
            size = max(size, 1)  # An empty tensor needs an address too.
            address = self.addresses[name] = int(checked(cu.cuMemAlloc(size)))
            self.allocated.append(address)
            checked(cu.cuMemsetD8(address, fill, size))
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
def load_plugin(trt: Any, path: str) -> bool:
    """Returns whether the library waits to be asked. The others register as they load."""
    try:
        library = ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise OSError(f"The plugin library {path} cannot be loaded: {error}.") from error
    waits = hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
    if waits and not trt.get_plugin_registry().load_library(path):
        raise OSError(f"TensorRT could not register the plugins in {path}.")
    return waits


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
    try:
        from cuda.bindings import driver
    except ImportError:  # For Python 3.8, there is only an older cuda-python.
        from cuda import cuda as driver
    checked(driver.cuInit(0))
    context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(0))))
    checked(driver.cuCtxSetCurrent(context))
    return driver


def checked(result: Any) -> Any:
    if int(result[0]):
        raise ModelError(result[0].name)
    return result[1] if len(result) > 1 else None


def require(result: Any, message: str) -> Any:
    if result is None or result is False:
        raise ModelError(message + SEE_LOG)
    return result


class ModelError(Exception):
    """TensorRT or CUDA gave up on the model."""
