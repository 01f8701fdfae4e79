"""Whether this TensorRT works here, with the settings that are asked for, and what it can do."""

from __future__ import annotations

import importlib
import os
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import numpy as np

from . import tensorrt as runner
from .tensorrt import ModelError, checked, cuda_driver, is_always_strongly_typed
from .tensorrt_worker_log import explain, missing_gpu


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


def _describe_gpu(is_rtx: bool) -> dict[str, Any]:
    if reason := missing_gpu(is_rtx):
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
