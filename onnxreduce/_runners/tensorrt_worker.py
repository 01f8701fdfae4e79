"""What a worker adds to TensorRT's runner: a self-test, reading the log, and quicker builds.

None of it goes into repro.py, which builds from nothing.
"""

from __future__ import annotations

import importlib
import json
import os
import re
import sys
from contextlib import nullcontext, suppress
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np

from . import tensorrt as runner
from .tensorrt import SEE_LOG, ModelError, checked, cuda_driver, is_always_strongly_typed

_ERROR = re.compile(r"\[TRT\] \[[EF]\] (.+)")
_SKIPPED = re.compile(r"\[[EW]\] .*Skipping tactic \S+ due to (?:exception )?(.*)")
# TensorRT logs these as errors, and goes on.
_HARMLESS = re.compile(r"timing cache|myelinCache", re.I)
_TIME = re.compile(r"\[\d+/\d+/\d+-(\d+):(\d+):(\d+)\]")
_TIMED_RUNS = 10
_NO_TACTIC = "Could not find any implementation"
_SHORTAGE = re.compile(r"insuff?icient (\w+ )?(memory|workspace)|out.?of.?memory", re.I)
_PARSED_NODE = re.compile(r'While parsing node number \d+ \[(\w+) -> "(.*)"\]')


class _Kept:
    """What this process holds on to between requests."""

    engine: tuple[str, Any] | None = None
    timings: ClassVar[dict[bool, tuple[bytes, Any]]] = {}
    """The latest timing cache that began empty, and the latest that did not, with their bytes.
    Read back from those, one would lack 8.5's Myelin part."""
    in_use: tuple[bool, Any] | None = None
    layer_names: Any = None


class _TimedEngine:
    """Stands for an engine and its one context, and times the runs between two CUDA events."""

    def __init__(self, engine: Any) -> None:
        self.seconds = 0.0
        self._engine, self._context = engine, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def create_execution_context(self, *arguments: Any) -> Any:
        # TensorRT-RTX compiles its kernels for each new one.
        self._context = self._context or self._engine.create_execution_context(*arguments)
        return self._context and _TimedContext(self._context, self)


class _TimedContext:
    def __init__(self, context: Any, owner: _TimedEngine) -> None:
        self._context, self._owner = context, owner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def execute_async_v3(self, stream: int) -> bool:
        cu, run = cuda_driver(), self._context.execute_async_v3
        start, end = (checked(cu.cuEventCreate(0)) for _ in range(2))
        has_run = run(stream)
        checked(cu.cuEventRecord(start, stream))
        has_run = has_run and all(run(stream) for _ in range(_TIMED_RUNS))
        checked(cu.cuEventRecord(end, stream))
        checked(cu.cuEventSynchronize(end))
        self._owner.seconds = checked(cu.cuEventElapsedTime(start, end)) / 1e3 / _TIMED_RUNS
        for event in (start, end):
            cu.cuEventDestroy(event)
        return bool(has_run)


def build_tensorrt(model: str, feeds: Any, settings: Any, stage: Any) -> None:
    if not _kept_engine(settings):
        _plan(model, feeds, settings, stage)
        _keep_engine(settings, True)


def run_tensorrt(model: str, feeds: Any, settings: Any, stage: Any) -> Any:
    engine = _engine(model, feeds, settings, stage)
    outputs = runner.run_engine(engine, feeds, settings, stage)
    if "engine" in settings and "timings" in settings:
        # A name with a quote in it spoils the JSON, and this is only a hint.
        with suppress(ValueError):
            _Kept.layer_names = json.loads(_layers(engine, settings), strict=False)["Layers"]
    return outputs


def inspect_tensorrt(model: str, feeds: Any, settings: Any, stage: Any) -> tuple[Any, Any]:
    trt = runner.load_tensorrt(settings)
    detailed = dict(settings.get("config", {}), profiling_verbosity=trt.ProfilingVerbosity.DETAILED)
    engine = _engine(model, feeds, {**settings, "config": detailed}, stage)
    return runner.run_engine(engine, feeds, settings, stage), {"layers": _layers(engine, settings)}


def timer_tensorrt(model: str, feeds: Any, settings: Any, stage: Any) -> Any:
    engine = _TimedEngine(_engine(model, feeds, settings, stage))

    def seconds() -> float:
        runner.run_engine(engine, feeds, settings, stage)
        return engine.seconds

    return seconds


def handover() -> dict[str, Any]:
    """What was learnt from the request that has just ended, even if its build failed."""
    found = {"layer_names": _Kept.layer_names} if _Kept.layer_names else {}
    if _Kept.in_use:
        began_empty, cache = _Kept.in_use
        found["timings"] = bytes(cache.serialize())
        _Kept.timings[began_empty] = found["timings"], cache
    _Kept.in_use = _Kept.layer_names = None
    return found


def _layers(engine: Any, settings: Any) -> str:
    as_json = runner.load_tensorrt(settings).LayerInformationFormat.JSON
    return str(engine.create_engine_inspector().get_engine_information(as_json))


def _engine(model: str, feeds: Any, settings: Any, stage: Any) -> Any:
    cuda_driver()
    engine = _kept_engine(settings)
    if engine is None:
        engine = runner.load_engine(_plan(model, feeds, settings, stage), settings, stage)
        _keep_engine(settings, engine)
    return engine


def _kept_engine(settings: Any) -> Any:
    if _Kept.engine and _Kept.engine[0] != settings.get("engine"):
        _Kept.engine = None
    return _Kept.engine and _Kept.engine[1]


def _keep_engine(settings: Any, engine: Any) -> None:
    if "engine" in settings:
        _Kept.engine = settings["engine"], engine


def _plan(model: str, feeds: Any, settings: Any, stage: Any) -> Any:
    """None if `stop_after` has ended the build early, with no error up to there."""
    trt = runner.load_tensorrt(settings)
    network, _parser = runner.parse_network(trt, model, settings, stage)
    if settings.get("stop_after") == "parse":
        return None
    config = runner.configure(trt, network, feeds, settings)
    if settings.get("stop_after") == "optimize":
        return _plan_up_to_timing(trt, network, config, stage)
    if "timings" in settings:
        _use_timings(config, settings["timings"])
    return runner.build_plan(trt, network, config, stage)


def _use_timings(config: Any, timings: bytes) -> None:
    known = (slot for slot, (data, _) in _Kept.timings.items() if timings and data == timings)
    slot = next(known, None)
    cache = config.create_timing_cache(timings) if slot is None else _Kept.timings.pop(slot)[1]
    if cache is not None and config.set_timing_cache(cache, False):
        _Kept.in_use = not timings, cache


def _plan_up_to_timing(trt: Any, network: Any, config: Any, stage: Any) -> Any:
    """Optimise the graph, and cancel the build once it starts to time tactics."""
    builder, has_monitor = runner.builder_of(trt), hasattr(trt, "IProgressMonitor")
    if has_monitor:
        hook = config.progress_monitor = _cancelling_monitor(trt)
    else:
        hook = builder.gpu_allocator = _cancelling_allocator(trt)
    try:
        return runner.build_plan(trt, network, config, stage)
    except ModelError:
        if not hook.has_cancelled:
            raise
    finally:
        if not has_monitor:
            builder.gpu_allocator = None
    return None


def _cancelling_monitor(trt: Any) -> Any:
    class Monitor(trt.IProgressMonitor):
        has_cancelled = False

        def phase_start(self, name: str, parent: str, steps: int) -> None:
            self.has_cancelled |= name.startswith("Timing")

        def step_complete(self, name: str, step: int) -> bool:
            return not self.has_cancelled

        def phase_finish(self, name: str) -> None:
            pass

    return Monitor()


def _cancelling_allocator(trt: Any) -> Any:
    """TensorRT 8 cannot cancel a build, but it cannot time anything without GPU memory either."""

    class Allocator(trt.IGpuAllocator):
        has_cancelled = False

        def allocate(self, size: int, alignment: int, flags: int) -> int:
            self.has_cancelled = True
            return 0

        def deallocate(self, memory: int) -> bool:
            return True

    return Allocator()


def explain(message: str, log: str) -> str:
    """TensorRT returns None or False, and leaves the reason in what the failing stage logged."""
    if not message.endswith(SEE_LOG):
        # Before 10, only the log says which node the parser was at.
        node = " node '" not in message and _PARSED_NODE.search(log)
        return f"{node[1]} node with the output '{node[2]}': {message}" if node else message
    message = _cause(log) or message[: -len(SEE_LOG)]
    # Some types, FP8 among them, make even RTX ask which GPU it is building for.
    if "Cuda Runtime" in message and _missing_gpu():
        raise NotImplementedError(f"building this model takes a GPU, and there is none ({message})")
    return message


def _cause(log: str) -> str:
    """The first error that TensorRT did not get over by skipping a tactic."""
    errors: list[str] = []
    skipped, skipped_at = "", 0
    for line in log.splitlines():
        if found := _SKIPPED.search(line):
            errors, skipped, skipped_at = [], found[1].strip(), _seconds(line)
        elif (found := _ERROR.search(line)) and not _HARMLESS.search(line):
            # Nothing else says that a tactic was skipped for an earlier layer, and not this one.
            skipped = skipped if errors or (_seconds(line) - skipped_at) % 86400 <= 1 else ""
            errors.append(found[1].strip())
    cause = next((each for each in errors if _NO_TACTIC in each), "")
    if not cause:
        return errors[0] if errors else ""
    # That line is the same whatever went wrong. The reason is why the last tactic was skipped.
    reason = skipped or (errors[0] if errors[0] != cause else "")
    if _SHORTAGE.search(f"{cause} {reason}"):
        raise MemoryError(f"TensorRT had too little memory or workspace for any tactic ({cause})")
    return f"{cause} {reason}".strip()


def _seconds(line: str) -> int:
    found = _TIME.search(line)
    return 3600 * int(found[1]) + 60 * int(found[2]) + int(found[3]) if found else 0


def describe(settings: Any, log: Any) -> dict[str, Any]:
    package = settings.get("package") or runner.installed_package()
    if not package or not find_spec(package):
        raise OSError(
            f"{package or 'TensorRT'} is not installed. Run pip install cuda-bindings with either "
            "tensorrt or tensorrt-rtx. --target onnxruntime needs neither."
        )
    try:
        importlib.import_module(package)
    except (ImportError, OSError) as error:
        raise OSError(f"{package} cannot be imported ({error}). Reinstall it.") from error
    trt, is_rtx = runner.load_tensorrt({"package": package}), package == "tensorrt_rtx"
    name = "TensorRT-RTX" if is_rtx else "TensorRT"
    release = f"{name} {trt.__version__}"
    _require_features(trt, settings, release)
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
        details.update(_describe_gpu(is_rtx))
    details["traits"] = traits = {
        "times_tactics": not is_rtx,
        "has_levels": hasattr(trt.IBuilderConfig, "builder_optimization_level"),
        "has_strong_typing": hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"),
        "has_weak_typing": not is_always_strongly_typed(trt),
        "dynamic_plugins": [
            os.path.basename(path)
            for path in settings.get("plugins", ())
            if runner.load_plugin(trt, path)
        ],
    }
    if not settings.get("untested"):
        traits.update(_try_settings(trt, settings, release))
        try:
            _self_test(trt, settings)
        except Exception as error:
            raise OSError(
                f"{release} cannot handle even a one-layer network on "
                f"{details.get('gpu', 'this machine')}: {explain(str(error), log())} "
                "Install a release that supports it."
            ) from error
    return details


def _require_features(trt: Any, settings: Any, release: str) -> None:
    def require(is_there: bool, what: str, advice: str = "Leave it out.") -> None:
        if not is_there:
            raise OSError(f"{release} has no {what}. {advice}")

    is_weak = not is_always_strongly_typed(trt)
    for flag in settings.get("flags", {}):
        is_known = hasattr(trt.BuilderFlag, flag)
        if flag in ("FP16", "BF16", "INT8"):
            require(
                is_weak,
                f"--{flag.lower()}: it takes precisions from the model",
                "Convert the model (ModelOpt's AutoCast, or its quantiser for INT8) and leave the "
                "flag out.",
            )
            require(is_known, f"--{flag.lower()}")
        require(is_known, f"builder flag {flag}")
    for key in ("layer_precisions", "layer_output_types"):
        for kind in settings.get(key, {}).values():
            require(is_weak, f"--{key.replace('_', '-')}: it takes precisions from the model")
            require(hasattr(trt.DataType, kind), f"type {kind}")
    if "strongly_typed" in settings:
        require(hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"), "strong typing")
    for attribute in settings.get("config", {}):
        require(hasattr(trt.IBuilderConfig, attribute), attribute.replace("_", " "))
    if "timing_cache" in settings:
        require(trt.__name__ == "tensorrt", "working timing cache")
    known = trt.TacticSource.__members__
    for source in (e.lstrip("+-") for e in settings.get("tactic_sources", ()) if e != "NONE"):
        require(source in known, f"tactic source {source}", f"It has {', '.join(known)}.")


def _try_settings(trt: Any, settings: Any, release: str) -> dict[str, Any]:
    """Those that only a builder can judge. Returns what they come to."""
    try:
        builder = runner.builder_of(trt)
    except TypeError:  # How the bindings report a null pointer.
        raise OSError(
            f"{release} cannot start CUDA. Most often the driver is too old for it: update the "
            "driver, or install a TensorRT that is built for the CUDA that nvidia-smi shows."
        ) from None
    config = builder.create_builder_config()
    if "dla_core" in settings and settings["dla_core"] >= builder.num_DLA_cores:
        raise OSError(
            f"There is no DLA core {settings['dla_core']}: {release} finds "
            f"{builder.num_DLA_cores} here."
        )
    if "timing_cache" in settings:
        if not runner.load_timing_cache(config, settings["timing_cache"]):
            raise OSError(
                f"{settings['timing_cache']} is no timing cache of {release} on this GPU. Name "
                "one that was made here, or leave it out."
            )
    if "tactic_sources" not in settings:
        return {}
    mask = runner.tactic_mask(trt, config, settings["tactic_sources"])
    sources = trt.TacticSource.__members__.items()
    return {"tactic_sources": ["-+"[mask >> int(bit) & 1] + name for name, bit in sources]}


def _self_test(trt: Any, settings: Any) -> None:
    """A release that builds for a GPU may still refuse to run on it."""
    plain = {"package": trt.__name__}
    feeds, network = {"x": np.array([[1, 2], [3, 4]], "f4")}, runner.create_network(trt, plain)
    # Classic TensorRT would spend seconds on compiling kernels for any arithmetic.
    layer = network.add_shuffle(network.add_input("x", trt.float32, (2, 2)))
    layer.first_transpose = (1, 0)
    output = layer.get_output(0)
    output.name = "y"
    network.mark_output(output)
    config = runner.configure(trt, network, feeds, plain)
    plan = runner.build_plan(trt, network, config, nullcontext)
    if not settings.get("build_only"):
        engine = runner.load_engine(plan, plain, nullcontext)
        result = runner.run_engine(engine, feeds, plain, nullcontext)["y"].tolist()
        if result != [[1, 3], [2, 4]]:
            raise ModelError(f"The transpose of [[1, 2], [3, 4]] came out as {result}.")


def _missing_gpu(is_rtx: bool = True) -> str:
    """Why no GPU can be used, or an empty string."""
    build = "TensorRT-RTX's --build-only" if is_rtx else "TensorRT-RTX, which builds without one,"
    advice = (
        f"Check nvidia-smi, --gpus and CUDA_VISIBLE_DEVICES. With no GPU, use {build} for parser "
        "and builder failures, or --target onnxruntime or --target onnx-reference."
    )
    try:
        cuda_driver()
    except ImportError as error:
        package = "cuda-bindings" if sys.version_info >= (3, 9) else "cuda-python"
        return f"{package} cannot be imported ({error}). Install it: pip install {package}."
    except ModelError as error:
        return f"There is no usable GPU ({error}). {advice}"
    except (RuntimeError, OSError):
        return f"There is no usable GPU: NVIDIA's driver cannot be loaded. {advice}"
    return ""


def _describe_gpu(is_rtx: bool) -> dict[str, Any]:
    if reason := _missing_gpu(is_rtx):
        raise OSError(reason if is_rtx else f"Classic TensorRT needs a GPU even to build. {reason}")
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
