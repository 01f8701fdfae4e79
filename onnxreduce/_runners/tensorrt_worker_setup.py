"""Whether this TensorRT works here, with the settings that are asked for, and what it can do."""

from __future__ import annotations

import importlib
import json
import os
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import numpy as np

from . import tensorrt as runner
from .tensorrt import ModelError, checked, cuda_driver, is_always_strongly_typed
from .tensorrt_worker_log import missing_gpu, reason_in_log

ROUTE_VARIABLE = "__LUNOWUD"
OWN_ROUTE = os.environ.get(ROUTE_VARIABLE, "")
"""The switches that the user's environment gives every build."""
_FOR_ANY_NETWORK = {"strongly_typed", "config", "levels", "preview", "host_code"}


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
    details.update({"switches": OWN_ROUTE} if OWN_ROUTE else {})
    if not (settings.get("build_only") and is_rtx):
        details.update(_describe_gpu(is_rtx))
    details["traits"] = traits = {
        "times_tactics": not is_rtx,
        "has_levels": hasattr(trt.IBuilderConfig, "builder_optimization_level"),
        "has_strong_typing": hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"),
        "has_weak_typing": not is_always_strongly_typed(trt),
        "has_bf16": hasattr(trt.BuilderFlag, "BF16"),
        "has_editable_cache": not is_rtx and hasattr(trt.BuilderFlag, "EDITABLE_TIMING_CACHE"),
        "has_debug_tensors": hasattr(trt.IExecutionContext, "unfused_tensors_debug_state"),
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
            has_flags = "flags" in settings or not _FOR_ANY_NETWORK.isdisjoint(settings)
            raise OSError(
                f"{release} cannot handle even a one-layer network on "
                f"{details.get('gpu', 'this machine')}: {reason_in_log(str(error), log())} "
                "Install a release that supports it"
                + (", or try without the builder's flags." if has_flags else ".")
            ) from error
    return details


def _require_features(trt: Any, settings: Any, release: str) -> None:
    def require(is_there: bool, what: str, advice: str = "Leave it out.") -> None:
        if not is_there:
            raise OSError(f"{release} has no {what}. {advice}")

    is_weak = not is_always_strongly_typed(trt)
    for flag in [*settings.get("flags", {}), *(["BEST"] if "best" in settings else [])]:
        is_known = flag == "BEST" or hasattr(trt.BuilderFlag, flag)
        if flag in ("FP16", "BF16", "INT8", "FP8", "INT4", "BEST"):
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
    for key, what in (("strongly_typed", "strong typing"), ("build_route", "build routes")):
        if key in settings:
            require(hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"), what)
    for attribute in (*settings.get("config", ()), *settings.get("levels", ())):
        require(hasattr(trt.IBuilderConfig, attribute), attribute.replace("_", " "))
    if "parser_flags" in settings:
        require(hasattr(trt, "OnnxParserFlag"), "choice of InstanceNormalization")
    if "timing_cache" in settings:
        require(trt.__name__ == "tensorrt", "working timing cache")
    members = {
        "tactic source": settings.get("tactic_sources", ()),
        "preview feature": settings.get("preview", ()),
        **{name.replace("_", " "): [each] for name, each in settings.get("levels", {}).items()},
    }
    for what, names in members.items():
        for name in (each.lstrip("+-") for each in names if each != "NONE"):
            known = getattr(trt, what.title().replace(" ", "")).__members__
            require(name in known, f"{what} {name}", f"It has {', '.join(known)}.")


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
    traits: dict[str, Any] = {"switches": _listed_switches(config)}
    for name in (each.partition("=")[0] for each in settings.get("build_route", "").split()):
        if traits["switches"] and name not in traits["switches"]:
            raise OSError(f"{release} has no switch {name}. trtexec --helpBuildRoute lists them.")
    if "tactic_sources" in settings:
        mask = runner.tactic_mask(trt, config, settings["tactic_sources"])
        sources = trt.TacticSource.__members__.items()
        traits["tactic_sources"] = ["-+"[mask >> int(bit) & 1] + name for name, bit in sources]
    if "preview" in settings:
        features = trt.PreviewFeature.__members__.items()
        are_on = {name: config.get_preview_feature(each) for name, each in features}
        are_on.update(runner.preview_features(trt, settings["preview"]))
        traits["preview"] = ["-+"[is_on] + name for name, is_on in are_on.items()]
    return traits


def _listed_switches(config: Any) -> dict[str, str]:
    """The default of each switch for a build route. There are none before 11.1, nor on RTX."""
    listed = json.loads(getattr(config, "all_build_routes", "") or "{}").get("tuner_options", ())
    return {each["option"]: str(each.get("default_value", "")) for each in listed}


def _self_test(trt: Any, settings: Any) -> None:
    """A release may build for a GPU and refuse to run on it, or fail any build with some flag."""
    plain = {key: settings[key] for key in settings.keys() & _FOR_ANY_NETWORK}
    # INT8 would ask for scales.
    flags = {name: on for name, on in settings.get("flags", {}).items() if name != "INT8"}
    plain.update(package=trt.__name__, flags=flags)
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
