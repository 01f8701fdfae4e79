"""ONNX Runtime: unoptimised as the reference, optimised as a target."""

import ctypes
from importlib import metadata
from typing import Any

import numpy as np

from onnxreduce._core.errors import SetupError
from onnxreduce._core.job import Job, Run, Settings
from onnxreduce._runtimes.protocol import Monitor, Unfit, stage

# A model of one Identity node, enough to see whether a provider loads.
_PROBE = bytes.fromhex(
    "08073a370a100a017812017922084964656e746974791201675a0f0a0178120a0a08080112040a020801"
    "620f0a0179120a0a08080112040a0208014202100d"
)
_NOT_IN_NUMPY = ("bfloat16", "float8", "float4", "int4", "int2")


def describe(settings: Settings, monitor: Monitor) -> dict[str, Any]:
    ort = _import()
    provider = _provider_name(ort, settings.provider)
    try:
        _session(ort, _PROBE, settings).run(None, {"x": np.zeros(1, np.float32)})
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(f"ONNX Runtime does not work with {provider}: {error}") from error
    return {
        "runtime": "ONNX Runtime",
        "version": ort.__version__,
        "provider": provider,
        "distributions": _distributions(),
        "tf32": settings.tf32 and settings.uses_gpu,
    }


def run(job: Job, monitor: Monitor) -> Run:
    ort = _import()
    # Random operators then repeat, so a resumed run records the same values.
    ort.set_seed(0)
    with stage(monitor, "build"):
        session = _session(ort, job.model, job.settings)
    if job.settings.build_only:
        return Run()
    names = [output.name for output in session.get_outputs()]
    declared = session.get_inputs() + session.get_outputs()
    if any(kind in each.type for each in declared for kind in _NOT_IN_NUMPY):
        feeds = {name: _to_ort(ort, value) for name, value in job.feeds.items()}
        with stage(monitor, "run"):
            values = session.run_with_ort_values(names, feeds)
        return Run(dict(zip(names, map(_from_ort, values), strict=True)))
    with stage(monitor, "run"):
        return Run(dict(zip(names, session.run(names, job.feeds), strict=True)))


def _import() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise SetupError(
            f"ONNX Runtime cannot be imported ({error}). Install either onnxruntime-gpu or "
            "onnxruntime, never both."
        ) from error
    return onnxruntime


def _distributions() -> list[str]:
    names = ("onnxruntime", "onnxruntime-gpu")
    return [name for name in names if any(True for _ in metadata.distributions(name=name))]


def _provider_name(ort: Any, wanted: str) -> str:
    available: list[str] = ort.get_available_providers()
    for name in available:
        if wanted.lower() in (name.lower(), name.lower().removesuffix("executionprovider")):
            return name
    raise SetupError(
        f"ONNX Runtime has no provider {wanted!r} here, only {', '.join(available)}. CUDA needs "
        "onnxruntime-gpu, with no plain onnxruntime installed beside it."
    )


def _session(ort: Any, model: str | bytes, settings: Settings) -> Any:
    levels = ort.GraphOptimizationLevel
    options = ort.SessionOptions()
    options.graph_optimization_level = {
        0: levels.ORT_DISABLE_ALL,
        1: levels.ORT_ENABLE_BASIC,
        2: levels.ORT_ENABLE_EXTENDED,
    }.get(3 if settings.opt_level is None else settings.opt_level, levels.ORT_ENABLE_ALL)
    options.log_severity_level = 0 if settings.verbose else 3
    options.intra_op_num_threads = settings.threads
    # A session runs once: arenas, spinning threads and packed weights would only cost.
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if settings.opt_level == 0:
        options.add_session_config_entry("session.disable_prepacking", "1")
    for library in settings.plugins:
        options.register_custom_ops_library(library)
    provider = _provider_name(ort, settings.provider)
    on_cuda = provider == "CUDAExecutionProvider"
    if on_cuda and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    session = ort.InferenceSession(
        model,
        options,
        providers=[(provider, {"use_tf32": str(int(settings.tf32))} if on_cuda else {})],
        disabled_optimizers=set(settings.disabled_optimizers),
        enable_fallback=0,
    )
    session.disable_fallback()
    if provider not in session.get_providers():
        raise SetupError(
            f"ONNX Runtime could not start {provider} and would run on the CPU instead. Check the "
            "GPU, its driver and the CUDA and cuDNN libraries."
        )
    return session


def _to_ort(ort: Any, value: Any) -> Any:
    from onnx import helper

    if not isinstance(value, np.ndarray) or value.dtype == object or _is_packed(value.dtype):
        raise Unfit("ONNX Runtime's Python API cannot take this mix of input types")
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    raw = np.require(value, requirements="C").view(f"u{value.itemsize}")
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(raw, element)


def _from_ort(value: Any) -> np.ndarray:
    from onnx import helper

    if not value.is_tensor():
        raise Unfit("ONNX Runtime's Python API cannot return this mix of output types")
    dtype = helper.tensor_dtype_to_np_dtype(value.element_type())
    if _is_packed(dtype) or dtype.kind == "O":
        raise Unfit(f"ONNX Runtime's Python API cannot return {dtype} here")
    array = np.empty(value.shape(), dtype)
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def _is_packed(dtype: np.dtype) -> bool:
    return any(kind in dtype.name for kind in ("float4", "float6", "int4", "int2"))
