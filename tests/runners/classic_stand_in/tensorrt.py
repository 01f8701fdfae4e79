"""Classic TensorRT's real bindings, with a builder of our own. It is no GPU run.

ONNX Runtime does the sums. Each build adds a line to the file STAND_IN_LOG. These operators have
faults:

    Sin    one in STAND_IN_ODDS timings, or with 0 each, picks a wrong tactic, which a cache keeps
    Abs    is always wrong, and Atan with SPARSE_WEIGHTS
    Erf    is an error before tactics are timed, and Cosh one while they are
    Sinh   needs 2 MiB of workspace
    Tan    fails, and logs nothing
    Ceil   writes only half of its output
    Cos    is wrong where it reads a Sqrt, in the compiler pass STAND_IN_PASS or else reshape_ppg
    ReduceL2  becomes two layers, and its sum is in FP16 unless the second one is pinned
    Softsign  has no kernel for DIRECT_IO
    Asinh  is refused by the parser, which for Acosh asks for an impossible amount of memory

An output that an Identity or a Reshape makes of another one is never written. The operator
Plugin, which ONNX Runtime lacks, is an Exp.
"""

import ctypes
import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tensorrt_bindings as real
from strict import Strict
from tensorrt_bindings import *  # noqa: F403

__version__ = real.__version__
_LOG = Path(os.environ["STAND_IN_LOG"])
_KINDS = {1: "FLOAT", 6: "INT32", 7: "INT64" if hasattr(real, "int64") else "INT32", 10: "HALF"}
_WRONG = {"Sin": "Cos", "Cos": "Tanh", "Abs": "Neg", "Atan": "Exp"}
_REFUSED = {"Asinh": "No Asinh.", "Acosh": "std::bad_alloc"}

_RECORDED = ("max_", "hardware_", "tiling_", "build_route")
_KNOWN = ("-slice_fusion=off", "-copy_ppg=off")
_ROUTES = {"-reshape_ppg": "on", "-conv_lowering": "on", "-kgen:codegen:cuda_tile": "1"}
_ROUTES |= {f"-pass{number}": "on" for number in range(20)} | {"-needed": "on", "-extra": "off"}
_HASHES = {"wrong": 0xBAD, "right": 0x600D}


def _error(text):
    print(f"[01/01/2026-00:00:00] [TRT] [E] {text}", file=sys.stderr, flush=True)


def _dims(value):
    if not value.type.tensor_type.HasField("shape"):
        return (-1,)  # It is found out by running.
    return tuple(dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim)


def _type(value):
    return getattr(real.DataType, _KINDS[value.type.tensor_type.elem_type])


class ITensor(Strict): ...


def _switches(config):
    """Those that the compiler takes. It reports the others as the real one does."""
    is_listed = "all_build_routes" in vars(config)
    words = vars(config).get("build_route", "").split()
    words += os.getenv("__LUNOWUD", "").split() if "STAND_IN_DEAF" not in os.environ else []
    known = [e for e in words if e.partition("=")[0] in _ROUTES or (e in _KNOWN and not is_listed)]
    known = [each for each in known if each.partition("=")[2] in ("on", "off", "0", "1")]
    for each in set(words).difference(known):
        print(f"{each} invalid compilation option, ignored (unknown option)", file=sys.stderr)
    return known


class ILayer(Strict):
    num_inputs = num_outputs = 1

    def get_input(self, index):
        return ITensor(dtype=real.DataType.FLOAT)

    get_output = get_input

    def set_output_type(self, index, kind):
        self._output_type = kind


class IShuffleLayer(Strict):
    def get_output(self, index):
        return ITensor()


class INetworkDefinition(Strict):
    def _load(self, model):
        self._model, nodes = model, model.graph.node
        self._shape_inputs = {node.input[1] for node in nodes if node.op_type == "Reshape"}
        self._layers = {}
        for node in nodes:
            for name in [node.name, *[f"ONNXTRT_sum_{len(nodes)}"] * (node.op_type == "ReduceL2")]:
                metadata = f"[ONNX Layer: {node.name} | Local Function: f]"
                self._layers[name] = ILayer(name=name, metadata=metadata)
        self._tensors = {
            each.name: ITensor(
                name=each.name,
                shape=_dims(each),
                dtype=_type(each),
                is_shape_tensor=each.name in self._shape_inputs,
            )
            for each in (*model.graph.input, *model.graph.output)
        }
        vars(self).update(num_inputs=len(model.graph.input), num_layers=len(self._layers))
        vars(self).update(num_outputs=len(model.graph.output))

    def get_input(self, index):
        return self._tensors[self._model.graph.input[index].name]

    def get_output(self, index):
        return self._tensors[self._model.graph.output[index].name]

    def mark_unfused_tensors_as_debug_tensors(self):
        self._is_marked = True

    def get_layer(self, index):
        return list(self._layers.values())[index]

    def add_input(self, name, kind, shape):
        return ITensor()

    def add_shuffle(self, tensor):
        return IShuffleLayer()

    def mark_output(self, tensor):
        header = '<ir_version: 8, opset_import: ["" : 17]> g (float[2,2] x) => (float[2,2] y)'
        self._load(onnx.parser.parse_model(header + "{ y = Transpose(x) }"))


class ParserError(Strict):
    def __getattr__(self, name):
        getattr(self._real, name)
        answers = {"code": real.ErrorCode.UNSUPPORTED_NODE, "func": "importAsinh", "node": 0}
        answers |= {"desc": _REFUSED[self._node.op_type], "node_operator": self._node.op_type}
        answers |= {"node_name": self._node.name}
        return lambda: answers[name]


class OnnxParser(Strict):
    def __init__(self, network, logger):
        self._network = network
        network._parser_flags = {}

    def set_flag(self, flag):
        self._network._parser_flags[flag.name] = True

    def clear_flag(self, flag):
        self._network._parser_flags[flag.name] = False

    def parse_from_file(self, path):
        model = onnx.load(path)
        for node in (each for each in model.graph.node if each.op_type == "Plugin"):
            node.op_type = "Exp"
        self._network._load(model)
        self._refused = [node for node in model.graph.node if node.op_type in _REFUSED]
        vars(self).update(num_errors=len(self._refused))
        return not self._refused

    def get_error(self, index):
        return ParserError(_node=self._refused[index])


class IOptimizationProfile(Strict):
    def set_shape(self, name, *shapes):
        self._shapes[name] = shapes

    def set_shape_input(self, name, *values):
        self._values[name] = values


class ITimingCache(Strict):
    def serialize(self):
        return json.dumps(self._tactics).encode()

    def queryKeys(self):
        return [real.TimingCacheKey.parse(_key_of(each)) for each in self._tactics]

    def query(self, key):
        return real.TimingCacheValue(_HASHES[self._tactics[self._operator(key)]], 0.01)

    def update(self, key, value):
        names = {each: name for name, each in _HASHES.items()}
        self._tactics[self._operator(key)] = names[value.tacticHash]
        return True

    def _operator(self, key):
        return next(each for each in self._tactics if _key_of(each) == str(key))


def _key_of(operator):
    return "0x" + operator.encode().hex().zfill(32)


class IBuilderConfig(Strict):
    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.remove(flag.name)

    def set_memory_pool_limit(self, pool, size):
        self._workspace = size

    def get_memory_pool_limit(self, pool):
        return self._workspace

    def set_preview_feature(self, feature, is_on):
        self._preview[feature.name] = is_on

    def get_preview_feature(self, feature):
        return self._preview.get(feature.name, False)

    def get_tactic_sources(self):
        return self._sources

    def set_tactic_sources(self, mask):
        self._sources = mask

    def create_timing_cache(self, data):
        return ITimingCache(_tactics=json.loads(data or "{}")) if data[:1] in b"{" else None

    def set_timing_cache(self, cache, ignore_mismatch):
        self._tactics = cache._tactics
        return True

    def add_optimization_profile(self, profile):
        self._profile = profile


# Tests for a feature look at the class, which has to be the real one.
_Config, IBuilderConfig = IBuilderConfig, real.IBuilderConfig


class Builder(Strict):
    num_DLA_cores = 1

    def __init__(self, logger):
        if "STAND_IN_OLD_DRIVER" in os.environ:
            real.Builder(logger)  # Its library returns a null pointer, as with such a driver.

    def create_network(self, flags):
        return INetworkDefinition(_creation_flags=flags)

    def create_optimization_profile(self):
        return IOptimizationProfile(_shapes={}, _values={})

    def create_builder_config(self):
        sources = 1 << int(real.TacticSource.JIT_CONVOLUTIONS)
        sources |= 1 << int(real.TacticSource.EDGE_MASK_CONVOLUTIONS)
        state = {"_flags": {"TF32"}, "_tactics": {}, "_workspace": 1 << 40, "_profile": None}
        if hasattr(real.IBuilderConfig, "all_build_routes"):
            options = [{"option": name, "default_value": each} for name, each in _ROUTES.items()]
            state["all_build_routes"] = json.dumps({"tuner_options": options})
        return _Config(_sources=sources, _preview={}, **state)

    def build_serialized_network(self, network, config):
        record = {"network": network._creation_flags, "timed": []}
        record["flags"] = sorted(config._flags - {"EDITABLE_TIMING_CACHE"})
        record["is_editable"] = "EDITABLE_TIMING_CACHE" in config._flags
        record |= {"nodes": [node.op_type for node in network._model.graph.node]}
        record |= {"sources": config._sources, "dla": vars(config).get("DLA_core")}
        record |= {"preview": config._preview, "parser": vars(network).get("_parser_flags")}
        record |= {name: str(e) for name, e in vars(config).items() if name.startswith(_RECORDED)}
        record["process"] = os.getpid()
        record["route"] = config._switches = _switches(config)
        record["pinned"] = [name for name, e in network._layers.items() if "precision" in vars(e)]
        try:
            return _build(network, config, vars(self).get("gpu_allocator"), record)
        finally:
            with _LOG.open("a") as log:
                print(json.dumps(record), file=log)


def _build(network, config, allocator, record):
    graph, operators, profile = network._model.graph, record["nodes"], config._profile
    covered = {*profile._shapes, *profile._values} if profile else set()
    dynamic = {e.name for e in graph.input if -1 in _dims(e) or e.name in network._shape_inputs}
    if dynamic - covered or ("NonZero" in operators and not profile):
        return _error("4: Network has dynamic or shape inputs, but no profile for them.")
    if "Erf" in operators:
        return _error("2: [scale.cpp::check::29] Error Code 2: Internal Error (Assertion failed)")
    if "DIRECT_IO" in config._flags and "Softsign" in operators:
        return _error("10: Internal Error (Could not find any implementation for node n0.)")
    if "-needed=off" in config._switches:
        return _error("2: Internal Error (A pass is missing)")
    if "EXCLUDE_LEAN_RUNTIME" in config._flags and "VERSION_COMPATIBLE" not in config._flags:
        return _error("3: There is no lean runtime to exclude.")
    is_half = any(_type(each) == real.DataType.HALF for each in graph.output)
    if "Tan" in operators or (is_half and "FP16" not in config._flags):
        return None
    if _is_cancelled(vars(config).get("progress_monitor"), allocator):
        return _error("Error Code 7: BuildCanceled")
    _error("9: Skipping tactic 0x01 due to exception Assertion vol == 1 failed.")
    for node in graph.node:
        reasons = {"Cosh": "exception No cosh kernel"}
        reasons |= (
            {"Sinh": "insufficient memory on requested size"} if config._workspace < 2 << 20 else {}
        )
        if node.op_type in reasons:
            _error(f"9: Skipping tactic 0x00 due to {reasons[node.op_type]}")
            where = f"node {{ForeignNode[{node.name}]}}"
            return _error(f"10: Internal Error (Could not find any implementation for {where}.)")
        if node.op_type not in config._tactics:
            timings = _LOG.read_text().count('"Sin timed"') + 1 if _LOG.exists() else 1
            odds = int(os.getenv("STAND_IN_ODDS", 3))
            is_unlucky = node.op_type == "Sin" and (odds == 0 or timings % odds == 2)
            config._tactics[node.op_type] = "wrong" if is_unlucky else "right"
            record["timed"].append(f"{node.op_type} timed")
            if "EDITABLE_TIMING_CACHE" in config._flags:
                _log_tactics(node, config._tactics[node.op_type])
    return IHostMemory(_network=network, _config=config, _tactics=dict(config._tactics))


def _log_tactics(node, winner):
    """Only Sin has more than one."""
    names = sorted(_HASHES, key=winner.__ne__) if node.op_type == "Sin" else [winner]
    rows = (f"  {n}, 0.01, 1.0, 0.5, sm90_{e}, {_HASHES[e]:#x}," for n, e in enumerate(names))
    lines = [
        f"[01/01/2026-00:00:00] [TRT] [V] Autotuning op {node.name}(key: {_key_of(node.op_type)}):",
        "tactic_id, cost(in ms), cost/fastest_cost, correlation, kernel_name, tactic_hash",
        *rows,
        f"The selected tactic is (tactic hash, cost(in ms)):{_HASHES[winner]:#x},  0.01",
    ]
    print(*lines, sep="\n", file=sys.stderr, flush=True)


def _is_cancelled(monitor, allocator):
    if monitor:
        monitor.phase_start("Timing tactics", "Computing profile costs", 3)
        return not monitor.step_complete("Timing tactics", 0)
    return allocator and not allocator.allocate(256, 256, 0)


class IHostMemory(Strict): ...


class Runtime(Strict):
    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, plan):
        is_allowed = vars(self).get("engine_host_code_allowed")
        if "VERSION_COMPATIBLE" in plan._config._flags and not is_allowed:
            return _error("4: The engine holds host code, which is not allowed.")
        graph = plan._network._model.graph
        tensors = {each.name: each for each in (*graph.input, *graph.output)}
        return ICudaEngine(_plan=plan, _tensors=tensors, num_io_tensors=len(tensors))


class EngineInspector(Strict):
    def get_engine_information(self, _):
        if "profiling_verbosity" not in vars(self._plan._config):
            nodes = self._plan._network._model.graph.node
            joined = "".join((" + " if e.op_type == "Relu" else "\n") + e.name for e in nodes)
            return json.dumps({"Layers": joined.strip(" +\n").split("\n")})
        layers = [
            {
                "Metadata": f"[ONNX Layer: {node.name}]",
                "TacticName": self._plan._tactics[node.op_type],
                "Inputs": [{"Name": f"{name}_myl"} for name in node.input],
                "Outputs": [{"Name": f"{node.output[0]}_myl"}],
            }
            for node in self._plan._network._model.graph.node
        ]
        return json.dumps({"Layers": layers})


class ICudaEngine(Strict):
    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_shape(self, name):
        return _dims(self._tensors[name])

    def get_tensor_dtype(self, name):
        return self._plan._network._tensors[name].dtype

    def get_tensor_format(self, name):
        return _layout(self._plan, name)

    def get_tensor_location(self, name):
        is_shape = name in self._plan._network._shape_inputs
        return real.TensorLocation.HOST if is_shape else real.TensorLocation.DEVICE

    def get_tensor_mode(self, name):
        is_input = any(each.name == name for each in self._plan._network._model.graph.input)
        return real.TensorIOMode.INPUT if is_input else real.TensorIOMode.OUTPUT

    def create_engine_inspector(self):
        return EngineInspector(_plan=self._plan)

    def create_execution_context(self):
        shapes = {name: _dims(each) for name, each in self._tensors.items()}
        return _Context(_plan=self._plan, _shapes=shapes, _addresses={}, _allocators={})


class IExecutionContext(Strict):
    def get_tensor_shape(self, name):
        return self._shapes[name]

    def set_input_shape(self, name, shape):
        low, _, high = self._plan._config._profile._shapes[name]
        self._shapes[name] = shape
        return all(a <= b <= c for a, b, c in zip(low, shape, high, strict=True))

    def set_tensor_address(self, name, address):
        self._addresses[name] = address

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator

    def set_debug_listener(self, listener):
        self._listener = listener

    def execute_async_v3(self, stream):
        graph, values = self._plan._network._model.graph, {}
        for each in graph.input:
            offsets = _offsets(self._plan, each.name, self._shapes[each.name])
            value = np.empty(offsets.max(initial=-1) + 1, _numpy_type(self._plan, each.name))
            ctypes.memmove(value.ctypes.data, self._addresses[each.name], value.nbytes)
            value = np.asarray(value[offsets])
            allowed = self._plan._config._profile._values.get(each.name, [value.tolist()])
            if value.tolist() not in allowed:
                return _error("3: The values of a shape input are outside its profile.") or False
            element = each.type.tensor_type.elem_type
            values[each.name] = value.astype(onnx.helper.tensor_dtype_to_np_dtype(element))
        values |= {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
        for node in graph.node:
            values[node.output[0]] = _compute(self._plan, node, values)
            if vars(self).get("unfused_tensors_debug_state") and self._plan._network._is_marked:
                seen = values[node.output[0]].T.astype(np.float32, order="C")
                where = seen.ctypes.data, real.TensorLocation.DEVICE, real.DataType.FLOAT
                self._listener.process_debug_tensor(*where, seen.shape, f"{node.output[0]}_myl", 0)
        for name in (each.name for each in graph.output):
            value = np.array(values[name], _numpy_type(self._plan, name), order="C")
            if _layout(self._plan, name).name != "LINEAR":
                offsets, plain = _offsets(self._plan, name, value.shape), value
                value = np.zeros(offsets.max() + 1, plain.dtype)
                value[offsets] = plain
            if allocator := self._allocators.get(name):
                self._addresses[name] = allocator.reallocate_output(name, 0, value.nbytes, 256)
                allocator.notify_shape(name, value.shape)
            size = int(value.nbytes * _share_written(graph, name))
            ctypes.memmove(self._addresses[name], value.ctypes.data, size)
        return True


_Context, IExecutionContext = IExecutionContext, real.IExecutionContext


def _share_written(graph, output):
    outputs = [each.name for each in graph.output]
    for node in (each for each in graph.node if each.output[0] == output):
        if node.op_type in ("Identity", "Reshape") and node.input[0] in outputs:
            return 0
        if node.op_type == "Ceil":
            return 1 / 2
    return 1


def _numpy_type(plan, name):
    kind = plan._network._tensors[name].dtype.name
    return kind.lower().replace("float", "float32").replace("half", "float16")


def _layout(plan, name):
    allowed = vars(plan._network._tensors[name]).get("allowed_formats", 1)
    return real.TensorFormat(allowed.bit_length() - 1)


def _offsets(plan, name, shape):
    """Of each value in its buffer, by the formulas in NvInferRuntimeBase.h."""
    if (layout := _layout(plan, name).name) == "LINEAR":
        return np.arange(int(np.prod(shape))).reshape(shape)
    (_, channels, height, width), (n, c, h, w) = shape, np.indices(shape)
    if layout == "HWC8":
        return ((n * height + h) * width + w) * ((channels + 7) // 8 * 8) + c
    assert layout == "CHW4"
    return (((n * ((channels + 3) // 4) + c // 4) * height + h) * width + w) * 4 + c % 4


@np.errstate(over="ignore")
def _compute(plan, node, values):
    flags, layer = plan._config._flags, vars(plan._network._layers[node.name])
    operands = {name: values[name] for name in filter(None, node.input)}
    operands = {k: v.astype(np.float32) if v.dtype.kind == "f" else v for k, v in operands.items()}
    is_wrong = plan._tactics[node.op_type] == "wrong" or node.op_type == "Abs"
    is_wrong |= node.op_type == "Atan" and "SPARSE_WEIGHTS" in flags
    roots = (each for each in plan._network._model.graph.node if each.op_type == "Sqrt")
    if node.op_type == "Cos" and any(each.output[0] in node.input for each in roots):
        is_wrong = f"-{os.getenv('STAND_IN_PASS', 'reshape_ppg')}=off" not in plan._config._switches
    own = onnx.NodeProto.FromString(node.SerializeToString())
    own.op_type = _WRONG[node.op_type] if is_wrong else node.op_type
    inputs = [
        onnx.helper.make_tensor_value_info(
            name, onnx.helper.np_dtype_to_tensor_dtype(v.dtype), None
        )
        for name, v in operands.items()
    ]
    graph = onnx.helper.make_graph([own], "g", inputs, [onnx.ValueInfoProto(name=node.output[0])])
    opsets = plan._network._model.opset_import
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    (value,) = session.run(None, {name: np.asarray(each) for name, each in operands.items()})
    if node.op_type == "ReduceL2" and "FP16" in flags:
        total = next(vars(e) for name, e in plan._network._layers.items() if "ONNXTRT" in name)
        if total.get("precision") != real.DataType.FLOAT:
            value = np.sqrt(np.square(value).astype(np.float16))
    if any(each.name == node.output[0] for each in plan._network._model.graph.output):
        layer = {"_output_type": real.DataType.FLOAT, **layer}
    is_pinned = "OBEY_PRECISION_CONSTRAINTS" in flags and all(
        layer.get(key) == real.DataType.FLOAT for key in ("precision", "_output_type")
    )
    if "FP16" in flags and value.dtype.kind == "f" and not is_pinned:
        value = value.astype(np.float16)
    if "INT8" in flags and (calibrator := vars(plan._config).get("int8_calibrator")):
        lines = calibrator.read_calibration_cache().decode().splitlines()[1:]
        if scale := dict(line.split(": ") for line in lines).get(node.output[0]):
            scale = np.frombuffer(bytes.fromhex(scale), ">f4")[0]
            value = np.clip(np.round(value / scale), -128, 127) * scale
    return np.asarray(value)
