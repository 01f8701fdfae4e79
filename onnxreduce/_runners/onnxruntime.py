"""Running a model with ONNX Runtime."""

from __future__ import annotations

import ctypes
import os
import re
import timeit
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

# A model of one Identity node, enough to see whether a provider loads.
PROBE = bytes.fromhex(
    "08073a370a100a017812017922084964656e746974791201675a0f0a0178120a0a08080112040a020801"
    "620f0a0179120a0a08080112040a0208014202100d"
)
# Types that NumPy lacks, by their numbers in ONNX. They cross as raw bits.
NARROW_TYPES = {
    "tensor(bfloat16)": (16, "bfloat16"),
    "tensor(float8e4m3fn)": (17, "float8_e4m3fn"),
    "tensor(float8e4m3fnuz)": (18, "float8_e4m3fnuz"),
    "tensor(float8e5m2)": (19, "float8_e5m2"),
    "tensor(float8e5m2fnuz)": (20, "float8_e5m2fnuz"),
    "tensor(float8e8m0)": (24, "float8_e8m0fnu"),
}
PLAIN_TENSOR = re.compile(r"tensor\((bool|double|float(16)?|u?int(8|16|32|64))\)")


def build_onnxruntime(model: Any, feeds: Any, settings: Any, stage: Any) -> Any:
    import onnxruntime as ort

    # Random operators then give the same values in every run.
    ort.set_seed(0)
    options = ort.SessionOptions()
    level = settings.get("level", "ORT_ENABLE_ALL")
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.log_severity_level = 0 if settings.get("verbose") else 3
    if "threads" in settings:
        # One of many sessions that each run once: arenas, spinning and packing would only cost.
        options.intra_op_num_threads, options.enable_cpu_mem_arena = settings["threads"], False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if level == "ORT_DISABLE_ALL":
            options.add_session_config_entry("session.disable_prepacking", "1")
    if "exact_int8" in settings:
        options.add_session_config_entry("session.x64quantprecision", "1")
    if "fp32_activations" in settings:
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    provider: Any = "CPUExecutionProvider", {}
    if "provider" in settings:
        provider = choose_provider(ort, settings)
    with stage("build"):
        if "plugins" in settings:
            for library in settings["plugins"]:
                options.register_custom_ops_library(library)
        more = {"disabled_optimizers": set(settings.get("disabled", ())), "enable_fallback": 0}
        session = ort.InferenceSession(model, options, [provider], **more)
    session.disable_fallback()
    if "provider" in settings:
        require_provider(session, provider[0])
    return session


def run_onnxruntime(model: Any, feeds: Any, settings: Any, stage: Any) -> Any:
    session = build_onnxruntime(model, feeds, settings, stage)
    names = [output.name for output in session.get_outputs()]
    if "narrow_types" in settings:
        types = {each.name: each.type for each in session.get_inputs() + session.get_outputs()}
        if re.search("bfloat16|float[48]|int[24]", " ".join(types.values())):
            values = {name: to_ort(value, types.get(name, "")) for name, value in feeds.items()}
            with stage("run"):
                results = session.run_with_ort_values(names, values)
            return {name: from_ort(each, types[name]) for name, each in zip(names, results)}
    with stage("run"):
        return dict(zip(names, session.run(names, feeds)))


def timer_onnxruntime(model: Any, feeds: Any, settings: Any, stage: Any) -> Any:
    session = build_onnxruntime(model, feeds, settings, stage)
    return lambda: timeit.timeit(lambda: session.run(None, feeds), number=1)


def choose_provider(ort: Any, settings: Any) -> tuple[str, dict[str, str]]:
    wanted, available = settings["provider"], ort.get_available_providers()
    for name in available:
        if name.lower() in (wanted.lower(), f"{wanted}ExecutionProvider".lower()):
            if name == "TensorrtExecutionProvider":
                options = dict(settings.get("provider_options", {}))
                for index, bound in enumerate(("min", "opt", "max") * ("profile" in settings)):
                    options[f"trt_profile_{bound}_shapes"] = ",".join(
                        f"{tensor}:{'x'.join(map(str, shapes[index]))}"
                        for tensor, shapes in settings["profile"].items()
                    )
                return name, {key: str(value) for key, value in options.items()}
            if name != "CUDAExecutionProvider":
                return name, {}
            if hasattr(ort, "preload_dlls"):
                ort.preload_dlls()
            return name, {"use_tf32": str(int(settings.get("tf32", True)))}
    raise OSError(
        f"ONNX Runtime has no provider {wanted!r} here, only {', '.join(available)}. CUDA needs "
        "onnxruntime-gpu, with no plain onnxruntime installed beside it."
    )


def require_provider(session: Any, provider: str) -> None:
    if provider not in session.get_providers():
        raise OSError(
            f"ONNX Runtime could not start {provider} and would run on the CPU instead. Check the "
            "GPU, its driver and the CUDA and cuDNN libraries."
        )


def to_ort(value: Any, kind: str) -> Any:
    from onnxruntime import OrtValue

    if PLAIN_TENSOR.match(kind):
        return OrtValue.ortvalue_from_numpy(np.require(value, requirements="C"))
    if kind not in NARROW_TYPES:
        raise NotImplementedError("ONNX Runtime's Python API cannot take this mix of input types")
    if kind == "tensor(bfloat16)":
        bits = np.array(value.astype(np.float32).view(np.uint32) >> 16, np.uint16, order="C")
    else:
        bits = value.astype(float8_type(kind), order="C").view(np.uint8)
    return OrtValue.ortvalue_from_numpy_with_onnx_type(bits, NARROW_TYPES[kind][0])


def from_ort(value: Any, kind: str) -> Any:
    """BF16 comes back as float32, of which it is the upper half."""
    if PLAIN_TENSOR.match(kind):
        return np.array(value.numpy())
    if kind not in NARROW_TYPES:
        raise NotImplementedError(f"ONNX Runtime's Python API cannot return a {kind} here")
    is_bf16 = kind == "tensor(bfloat16)"
    array = np.empty(value.shape(), np.uint16 if is_bf16 else float8_type(kind))
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return np.asarray(array.astype(np.uint32) << np.uint32(16)).view("f4") if is_bf16 else array


def float8_type(kind: str) -> Any:
    import ml_dtypes

    return getattr(ml_dtypes, NARROW_TYPES[kind][1])


def describe(settings: Any, log: Any) -> dict[str, Any]:
    try:
        import onnxruntime as ort
    except ImportError as error:
        raise OSError(
            f"ONNX Runtime cannot be imported ({error}). Install either onnxruntime-gpu or "
            "onnxruntime, never both."
        ) from error
    provider, _ = choose_provider(ort, {"provider": "cpu", **settings})
    try:
        run_onnxruntime(PROBE, {"x": np.zeros(1, np.float32)}, settings, nullcontext)
    except Exception as error:
        if provider == "TensorrtExecutionProvider":
            raise OSError(f"{tensorrt_advice(ort, log())} ONNX Runtime said: {error}") from error
        if isinstance(error, OSError):
            raise
        raise OSError(f"ONNX Runtime does not work with {provider}: {error}") from error
    names = ("onnxruntime", "onnxruntime-gpu")
    return {
        "runtime": "ONNX Runtime",
        "version": ort.__version__,
        "provider": provider,
        "distributions": [name for name in names if list(metadata.distributions(name=name))],
        "tf32": settings.get("tf32", True)
        and "provider" in settings
        and provider != "CPUExecutionProvider",
        **({"compute_capability": compute_capability()} if provider.startswith("CUDA") else {}),
    }


def tensorrt_advice(ort: Any, log: str) -> str:
    """The provider is linked against one major release, and its own error does not say which."""
    libraries = Path(ort.__file__).parent.glob("capi/*onnxruntime_providers_tensorrt.*")
    linked = (re.search(rb"nvinfer(?:\.so\.|_)(\d+)", each.read_bytes()) for each in libraries)
    release = next((f" {int(each[1])}" for each in linked if each), "")
    missing = re.search(r"(\S+): cannot open shared object", log)
    return (
        f"ONNX Runtime {ort.__version__}'s TensorRT provider did not start"
        + (f": it cannot find {missing[1]}" if missing else "")
        + f". It works only with TensorRT{release}. Install that, and put its libraries, CUDA's "
        "and cuDNN's on LD_LIBRARY_PATH."
    )


def compute_capability() -> str:
    driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    major, minor = ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), 0)
    return f"{major.value}.{minor.value}"
