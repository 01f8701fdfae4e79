"""What a worker adds to TensorRT's runner: quicker builds, a timer, a self-test and the log.

None of it goes into repro.py, which builds from nothing.
"""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np

from . import tensorrt as runner
from .tensorrt import ModelError, checked, cuda_driver
from .tensorrt_worker_debug import ListeningEngine
from .tensorrt_worker_log import reason_in_log
from .tensorrt_worker_setup import OWN_ROUTE, ROUTE_VARIABLE
from .tensorrt_worker_setup import describe as describe

_TIMED_RUNS = 10
_BAD_ALLOC, _LARGEST_TENSOR = "std::bad_alloc", 8 << 30
# With no GPU, TensorRT-RTX adds this line to the parser's errors.
_NO_DEVICE = re.compile(r"\n.*catchCudaError::.*")


class _Kept:
    """What this process holds on to between requests."""

    engine: tuple[str, Any, dict[str, Any]] | None = None
    """Its key, itself, and the values of the inputs for which alone it was built."""
    timings: ClassVar[dict[bool, tuple[bytes, Any]]] = {}
    """The latest timing cache that began empty, and the latest that did not, with their bytes.
    Read back from those, one would lack 8.5's Myelin part."""
    in_use: tuple[bool, Any] | None = None
    layer_names: Any = None
    pinned: Any = None
    refused: Any = None
    layer_types: Any = None
    """By setting, the type that each layer got, under the parser's name for the layer."""
    workspace = 0
    """The limit of the latest build, in bytes."""


class _OneContext:
    """Stands for an engine, and gives the same context for as long as that has the same name.

    TensorRT-RTX compiles its kernels for each new one, which can take longer than the build.
    """

    def __init__(self, engine: Any) -> None:
        self._engine, self._context, self._name = engine, None, None

    def use_context(self, name: Any) -> None:
        if name != self._name:
            self._context, self._name = None, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def create_execution_context(self, *arguments: Any) -> Any:
        self._context = self._context or self._engine.create_execution_context(*arguments)
        return self._context


class _TimedEngine(_OneContext):
    """Times the runs between two CUDA events."""

    seconds = 0.0

    def create_execution_context(self, *arguments: Any) -> Any:
        context = super().create_execution_context(*arguments)
        return context and _TimedContext(context, self)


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
    if not _kept_engine(settings, feeds):
        _plan(model, feeds, settings, stage)
        _keep_engine(settings, True, feeds)


def run_tensorrt(model: str, feeds: Any, settings: Any, stage: Any) -> Any:
    engine = _engine(model, feeds, settings, stage)
    try:
        outputs = runner.run_engine(engine, feeds, settings, stage)
    except ModelError:
        if isinstance(engine, _OneContext):  # Its context may be spoilt.
            _Kept.engine = None
        raise
    if "engine" in settings and "timings" in settings:
        # A name with a quote in it spoils the JSON, and this is only a hint.
        with suppress(ValueError):
            _Kept.layer_names = json.loads(_layers(engine, settings), strict=False)["Layers"]
    return outputs


def inspect_tensorrt(model: str, feeds: Any, settings: Any, stage: Any) -> tuple[Any, Any]:
    trt = runner.load_tensorrt(settings)
    detailed = dict(settings.get("config", {}), profiling_verbosity=trt.ProfilingVerbosity.DETAILED)
    engine = _engine(model, feeds, {**settings, "config": detailed}, stage)
    details: dict[str, Any] = {"layers": _layers(engine, settings)}
    if _Kept.in_use and "EDITABLE_TIMING_CACHE" in settings.get("flags", ()):
        cache = _Kept.in_use[1]
        details["tactics"] = {str(e): hex(cache.query(e).tacticHash) for e in cache.queryKeys()}
    if "debug_tensors" in settings:
        engine = ListeningEngine(trt, engine)
        details["debug_tensors"] = engine.tensors
    return runner.run_engine(engine, feeds, settings, stage), details


def timer_tensorrt(model: str, feeds: Any, settings: Any, stage: Any) -> Any:
    engine = _TimedEngine(_engine(model, feeds, settings, stage))

    def seconds() -> float:
        runner.run_engine(engine, feeds, settings, stage)
        return engine.seconds

    return seconds


def explain(message: str, log: str) -> str:
    return reason_in_log(message, log, _room)


def _room() -> int:
    """The bytes that a tactic of the latest build could have had."""
    status, free, _ = cuda_driver().cuMemGetInfo()
    return 0 if int(status) else min(int(free), _Kept.workspace)


def handover() -> dict[str, Any]:
    """What was learnt from the request that has just ended, even if its build failed."""
    names = "layer_names", "pinned", "refused", "layer_types"
    found = {name: getattr(_Kept, name) for name in names if getattr(_Kept, name)}
    if _Kept.in_use:
        began_empty, cache = _Kept.in_use
        found["timings"] = bytes(cache.serialize())
        _Kept.timings[began_empty] = found["timings"], cache
    _Kept.in_use = _Kept.layer_names = _Kept.pinned = _Kept.refused = _Kept.layer_types = None
    return found


def forget() -> None:
    _Kept.engine = None


def _layers(engine: Any, settings: Any) -> str:
    as_json = runner.load_tensorrt(settings).LayerInformationFormat.JSON
    return str(engine.create_engine_inspector().get_engine_information(as_json))


def _engine(model: str, feeds: Any, settings: Any, stage: Any) -> Any:
    cuda_driver()
    engine = _kept_engine(settings, feeds)
    if engine is None:
        engine = runner.load_engine(_plan(model, feeds, settings, stage), settings, stage)
        engine = _OneContext(engine) if "context" in settings else engine
        _keep_engine(settings, engine, feeds)
    if isinstance(engine, _OneContext):
        engine.use_context(settings.get("context"))
    return engine


def _kept_engine(settings: Any, feeds: Any) -> Any:
    if _Kept.engine:
        key, _, pinned = _Kept.engine
        has_other_values = any(feeds[n].tolist() != e for n, e in pinned.items() if n in feeds)
        if key != settings.get("engine") or has_other_values:
            _Kept.engine = None
    return _Kept.engine and _Kept.engine[1]


def _keep_engine(settings: Any, engine: Any, feeds: Any) -> None:
    if "engine" in settings:
        pinned = {name: feeds[name].tolist() for name in _Kept.pinned or ()}
        _Kept.engine = settings["engine"], engine, pinned


def _plan(model: str, feeds: Any, settings: Any, stage: Any) -> Any:
    """None if `stop_after` has ended the build early, with no error up to there."""
    trt = runner.load_tensorrt(settings)
    # An earlier build may have added its route.
    os.environ.pop(ROUTE_VARIABLE, None)
    os.environ.update({ROUTE_VARIABLE: OWN_ROUTE} if OWN_ROUTE else {})
    network, _parser = _parsed(trt, model, settings, stage)
    inputs = map(network.get_input, range(network.num_inputs))
    names = [each.name for each in inputs if each.is_shape_tensor and each.name in feeds]
    _Kept.pinned = [name for name in names if _has_one_value(name, feeds[name], settings)]
    _Kept.layer_types = {
        key: {layer.name: kind for layer, kind in runner.named_layers(network, key, settings)}
        for key in settings.keys() & {"layer_precisions", "layer_output_types"}
    }
    if settings.get("stop_after") == "parse":
        return None
    if "debug_tensors" in settings:
        network.mark_unfused_tensors_as_debug_tensors()
    config = runner.configure(trt, network, feeds, settings)
    _Kept.workspace = config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE)
    if settings.get("stop_after") == "optimize":
        return _plan_up_to_timing(trt, network, config, stage)
    if "timings" in settings:
        _use_timings(config, settings["timings"])
    for key, tactic in settings.get("tactics", ()):
        entry = trt.TimingCacheKey.parse(key), trt.TimingCacheValue(tactic, 1.0)
        if not (_Kept.in_use and _Kept.in_use[1].update(*entry)):
            raise NotImplementedError("the timing cache does not take another tactic")
    return runner.build_plan(trt, network, config, stage)


def _parsed(trt: Any, model: str, settings: Any, stage: Any) -> tuple[Any, Any]:
    """As `parse_network`, and it keeps every error that names a node."""
    network = runner.create_network(trt, settings)
    parser = trt.OnnxParser(network, runner.logger_of(trt))
    runner.set_parser_flags(trt, parser, settings.get("parser_flags", {}))
    with stage("parse"):
        if parser.parse_from_file(model):
            return network, parser
    errors = [*map(parser.get_error, range(parser.num_errors))]
    runner.require(bool(errors), "The parser gave no reason.")
    messages = [_NO_DEVICE.sub("", runner.parser_message(each)) for each in errors]
    if any(_BAD_ALLOC in each for each in messages) and _can_allocate(_LARGEST_TENSOR):
        messages = [e.replace(_BAD_ALLOC, "It asks for an impossible size.") for e in messages]
    named = (e for e in zip(errors, messages) if hasattr(e[0], "node_name") and e[0].node() >= 0)
    _Kept.refused = [[error.node_name(), message] for error, message in named]
    raise ModelError(messages[0])


def _can_allocate(size: int) -> bool:
    """The pages are never touched, so this takes no memory."""
    try:
        return bool(np.empty(size, np.uint8).size)
    except MemoryError:
        return False


def _has_one_value(name: str, value: Any, settings: Any) -> bool:
    own = value.reshape(-1).tolist()
    bounds = (settings.get(key, {}).get(name, own) for key in ("min_values", "max_values"))
    return all(list(each) == own for each in bounds)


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
