"""The table of settings. The flags, the options, `verify` and the reports are all made from it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from onnxreduce._core.builder_names import (
    HARDWARE_LEVELS,
    LAYER_TYPES,
    TILING_LEVELS,
    preview_feature,
    preview_for_trtexec,
)
from onnxreduce._core.calibration import Calibration
from onnxreduce._core.io_formats import IOFormat
from onnxreduce._core.setting_row import Row, Spelling

TENSORRT_PACKAGES = ("tensorrt", "tensorrt_rtx")
ORT_LEVELS = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL")
TRT, ORT = "tensorrt", "onnxruntime"
TRT_PROVIDER = "ONNX Runtime's TensorRT provider"
# The parser's own choice from 10 on. Before, an engine that is to be portable needs it.
_NATIVE_NORM = {"parser_flags": {"NATIVE_INSTANCENORM": True}}


def _setting(default: Any, **row: Any) -> Any:
    return field(default=default, metadata={"row": Row(**row)})


def _builder_flag(
    name: str, polygraphy: str, trtexec: str, help: str, provider_option: str = ""
) -> Any:
    """A member of TensorRT's `BuilderFlag` that is off by default."""
    provided = {TRT_PROVIDER: lambda _: {"provider_options": {provider_option: "True"}}}
    return _tensorrt_setting(
        False,
        applied={TRT: lambda _: {"flags": {name: True}}, **(provided if provider_option else {})},
        help=help,
        polygraphy={TRT: Spelling(polygraphy)} if polygraphy else {},
        trtexec=Spelling(trtexec) if trtexec else None,
        label=name,
    )


def _config_number(attribute: str, polygraphy: str, trtexec: str, help: str) -> Any:
    """An attribute of `IBuilderConfig`."""
    return _tensorrt_setting(
        None,
        applied={TRT: lambda number: {"config": {attribute: number}}},
        help=help,
        metavar="N",
        polygraphy={TRT: Spelling(polygraphy)} if polygraphy else {},
        trtexec=Spelling(trtexec),
        label=f"{attribute} {{}}",
        limits=(0, 2**31 - 1),
    )


def _formats_of(side: str) -> Any:
    """By position as the user gives them, and by name once the model is loaded."""

    def applied(formats: Any) -> dict[str, Any]:
        named = formats.items() if isinstance(formats, Mapping) else ()
        return {"io_formats": {name: IOFormat.of(each).for_tensorrt for name, each in named}}

    return _tensorrt_setting(
        None,
        applied={TRT: applied},
        help=f"Of the engine's {side}s: one for all, or one for each.",
        metavar="TYPE:LAYOUT...",
        aliases=(f"--{side}IOFormats",),
        label=f"{side} formats {{}}",
    )


def _tensorrt_setting(default: Any, **row: Any) -> Any:
    return _setting(default, tensorrt_only=True, is_reducible=True, **row)


def _by_layer(key: str, trtexec: str, **row: Any) -> Any:
    """A type for each of some layers."""

    def applied(types: Mapping[str, str]) -> dict[str, Any]:
        return {key: {layer: LAYER_TYPES[each].tensorrt for layer, each in types.items()}}

    def spelled(pair: tuple[str, str]) -> str:
        return f"{pair[0]}:{LAYER_TYPES[pair[1]].trtexec}"

    return _tensorrt_setting(
        None,
        applied={TRT: applied},
        metavar="LAYER:TYPE...",
        trtexec=Spelling(trtexec, spelled, with_commas=True),
        label=f"{key.replace('_', ' ')} {{}}",
        holds_layers=True,
        **row,
    )


def _bound_of_values(bound: str) -> Any:
    return _tensorrt_setting(
        None,
        applied={TRT: lambda values: {f"{bound}_values": dict(values)}},
        help=f"The profile's {bound} for an axis or size as input. Default: the samples'.",
        metavar="NAME:VALUES...",
        label=f"{bound} values {{}}",
    )


def _passed_as(key: str, *runtimes: str) -> dict[str, Callable[[Any], dict[str, Any]]]:
    """For `Row.applied`: these runtimes' runners get the value as it is, under this key."""
    return dict.fromkeys(runtimes, lambda value: {key: value})


@dataclass(frozen=True, kw_only=True)
class BuilderSettings:
    """How a runtime builds a model, as far as a user can say."""

    build_only: bool = _setting(
        False,
        applied=_passed_as("build_only", TRT),
        help="Only parse and build; RTX then needs no GPU.",
        aliases=("--skipInference", "--buildOnly"),
    )
    provider: str = _setting(
        "cpu",
        applied=_passed_as("provider", ORT),
        help="Execution provider of --target onnxruntime.",
        metavar="P",
        own_process=True,
    )
    tf32: bool = _setting(
        True,
        applied={TRT: lambda _: {"flags": {"TF32": False}}, **_passed_as("tf32", ORT)},
        help="Allow TF32. Default: on, as in TensorRT.",
        # Unlike the builder and trtexec, Polygraphy turns TF32 off unless told otherwise.
        polygraphy={TRT: Spelling("--tf32", when=True)},
        trtexec=Spelling("--noTF32"),
    )
    fp16: bool = _builder_flag(
        "FP16", "--fp16", "--fp16", "Allow FP16 (up to TensorRT 10).", "trt_fp16_enable"
    )
    bf16: bool = _builder_flag(
        "BF16", "--bf16", "--bf16", "Allow BF16 (TensorRT 10).", "trt_bf16_enable"
    )
    int8: bool = _builder_flag(
        "INT8", "--int8", "--int8", "Allow INT8 (up to TensorRT 10).", "trt_int8_enable"
    )
    fp8: bool = _builder_flag("FP8", "--fp8", "--fp8", "Allow FP8 (TensorRT 8.6 and 10).")
    int4: bool = _builder_flag("INT4", "", "--int4", "Allow INT4 (TensorRT 10).")
    # These two give way to other settings once the model and the GPU are known.
    best: bool = _setting(
        False,
        applied=_passed_as("best", TRT),
        help="Allow FP16, INT8 and, where there is one, BF16; with --placeholder-scales.",
        tensorrt_only=True,
    )
    placeholder_scales: bool = _setting(
        False,
        applied={TRT: lambda _: {}, TRT_PROVIDER: lambda _: {}},
        help="If --int8 has no scales, make some up, as trtexec does.",
        tensorrt_only=True,
    )
    strongly_typed: bool = _tensorrt_setting(
        False,
        applied=_passed_as("strongly_typed", TRT),
        help="Take precisions from the model.",
        polygraphy={TRT: Spelling("--strongly-typed")},
        trtexec=Spelling("--stronglyTyped"),
        label="strongly typed",
    )
    opt_level: int | None = _setting(
        None,
        applied={
            TRT: lambda level: {"config": {"builder_optimization_level": level}},
            ORT: lambda level: {"level": ORT_LEVELS[min(level, 3)]},
        },
        help="Optimisation level: 0-5, or 0-3 for onnxruntime.",
        metavar="N",
        polygraphy={
            TRT: Spelling("--builder-optimization-level"),
            ORT: Spelling("--graph-optimization-level", lambda level: ORT_LEVELS[min(level, 3)]),
        },
        trtexec=Spelling("--builderOptimizationLevel"),
        label="optimisation level {}",
        default_label="default optimisation",
        limits=(0, 5),
        is_reducible=True,
    )
    workspace: int | None = _tensorrt_setting(
        None,
        applied={
            TRT: lambda size: {"memory_pools": {"WORKSPACE": size << 20}},
            TRT_PROVIDER: lambda size: {"provider_options": {"trt_max_workspace_size": size << 20}},
        },
        help="Workspace limit: MiB, or 2G.",
        metavar="SIZE",
        polygraphy={TRT: Spelling("--pool-limit", lambda size: f"workspace:{size << 20}")},
        trtexec=Spelling("--memPoolSize", "workspace:{}".format),
        aliases=("--memory-pool-limit",),
        label="workspace {} MiB",
        limits=(0, float("inf")),
    )
    sparse_weights: bool = _builder_flag(
        "SPARSE_WEIGHTS",
        "--sparse-weights",
        "--sparsity=enable",
        "Allow tactics for sparse weights.",
        "trt_sparsity_enable",
    )
    tactic_sources: Sequence[str] = _tensorrt_setting(
        (),
        applied={TRT: lambda sources: {"tactic_sources": [each.upper() for each in sources]}},
        help="All that are allowed, or none; or +NAME and -NAME to change the default.",
        metavar="SOURCE...",
        polygraphy={TRT: Spelling("--tactic-sources", lambda each: each[1:] * (each[0] == "+"))},
        trtexec=Spelling("--tacticSources", with_commas=True),
        label="tactic sources {}",
    )
    precision_constraints: str = _tensorrt_setting(
        "none",
        applied={TRT: lambda mode: {"flags": {f"{mode.upper()}_PRECISION_CONSTRAINTS": True}}},
        help="none (default), prefer or obey the layers' precisions.",
        metavar="MODE",
        polygraphy={TRT: Spelling("--precision-constraints")},
        trtexec=Spelling("--precisionConstraints"),
        label="{} precision constraints",
        choices=("none", "prefer", "obey"),
    )
    layer_precisions: Mapping[str, str] | None = _by_layer(
        "layer_precisions",
        "--layerPrecisions",
        help="The precision of layers, by their nodes' names; * is a wildcard.",
        polygraphy={
            TRT: Spelling(
                "--layer-precisions", lambda pair: f"{pair[0]}:{LAYER_TYPES[pair[1]].polygraphy}"
            )
        },
    )
    layer_output_types: Mapping[str, str] | None = _by_layer(
        "layer_output_types", "--layerOutputTypes", help="The type of those layers' outputs."
    )
    exact_layers: bool = _setting(
        False,
        applied=_passed_as("exact_layers", TRT),
        help="A name above means that layer alone, and not all layers of its node.",
        tensorrt_only=True,
    )
    input_formats: Mapping[str, str] | Sequence[str] | None = _formats_of("input")
    output_formats: Mapping[str, str] | Sequence[str] | None = _formats_of("output")
    direct_io: bool = _builder_flag(
        "DIRECT_IO", "--direct-io", "--directIO", "Do not reformat inputs and outputs."
    )
    build_route: str = _tensorrt_setting(
        "",
        applied=_passed_as("build_route", TRT),
        help="Switches of the compiler, as in '-reshape_ppg=off'.",
        metavar="ROUTE",
        trtexec=Spelling("--setBuildRoute"),
        label="build route {}",
    )
    refit: bool = _builder_flag("REFIT", "--refittable", "--refit", "Build a refittable engine.")
    weight_streaming: bool = _builder_flag(
        "WEIGHT_STREAMING",
        "--weight-streaming",
        "--allowWeightStreaming",
        "Build an engine that can stream its weights.",
    )
    version_compatible: bool = _tensorrt_setting(
        False,
        applied={
            TRT: lambda _: {
                "flags": {"VERSION_COMPATIBLE": True},
                "host_code": True,
                **_NATIVE_NORM,
            }
        },
        help="Build an engine that later releases can load.",
        polygraphy={TRT: Spelling("--version-compatible")},
        trtexec=Spelling("--versionCompatible"),
        aliases=("--vc",),
        label="VERSION_COMPATIBLE",
    )
    exclude_lean_runtime: bool = _builder_flag(
        "EXCLUDE_LEAN_RUNTIME",
        "--exclude-lean-runtime",
        "--excludeLeanRuntime",
        "Leave the runtime out of such an engine.",
    )
    hardware_compatibility: str = _tensorrt_setting(
        "none",
        applied={
            TRT: lambda level: {
                "levels": {"hardware_compatibility_level": HARDWARE_LEVELS[level]},
                **_NATIVE_NORM,
            }
        },
        help="none (default), ampere+ or sameComputeCapability.",
        metavar="LEVEL",
        polygraphy={TRT: Spelling("--hardware-compatibility-level", lambda e: HARDWARE_LEVELS[e])},
        trtexec=Spelling("--hardwareCompatibilityLevel"),
        label="hardware compatibility {}",
        choices=tuple(HARDWARE_LEVELS),
    )
    native_instance_norm: bool = _tensorrt_setting(
        False,
        applied={TRT: lambda _: _NATIVE_NORM},
        help="Parse InstanceNormalization into a layer (TensorRT 8.6).",
        polygraphy={TRT: Spelling("--onnx-flags=native_instancenorm")},
        trtexec=Spelling("--nativeInstanceNorm"),
        aliases=("--ni",),
        label="native InstanceNorm",
    )
    plugin_instance_norm: bool = _tensorrt_setting(
        False,
        applied={TRT: lambda _: {"parser_flags": {"NATIVE_INSTANCENORM": False}}},
        help="Parse it into a plugin (from TensorRT 10 on).",
        polygraphy={TRT: Spelling("--plugin-instancenorm")},
        trtexec=Spelling("--pluginInstanceNorm"),
        aliases=("--pi",),
        label="plugin InstanceNorm",
    )
    preview: Sequence[str] = _tensorrt_setting(
        (),
        applied={TRT: lambda features: {"preview": [*map(preview_feature, features)]}},
        help="All preview features that are on, or none; or +NAME and -NAME to change the default.",
        metavar="FEATURE...",
        polygraphy={TRT: Spelling("--preview-features", lambda e: e[1:] * (e[0] == "+"))},
        trtexec=Spelling("--preview", preview_for_trtexec, with_commas=True),
        label="preview features {}",
    )
    max_aux_streams: int | None = _config_number(
        "max_aux_streams", "--max-aux-streams", "--maxAuxStreams", "Auxiliary streams at most."
    )
    max_tactics: int | None = _config_number(
        "max_num_tactics", "", "--maxTactics", "Tactics to time for a layer, at most."
    )
    tiling_level: int | None = _tensorrt_setting(
        None,
        applied={TRT: lambda n: {"levels": {"tiling_optimization_level": TILING_LEVELS[n]}}},
        help="Tiling optimisation level: 0-3.",
        metavar="N",
        polygraphy={TRT: Spelling("--tiling-optimization-level", lambda n: TILING_LEVELS[n])},
        trtexec=Spelling("--tilingOptimizationLevel"),
        label="tiling level {}",
        limits=(0, len(TILING_LEVELS) - 1),
    )
    min_values: Mapping[str, Sequence[int]] | None = _bound_of_values("min")
    max_values: Mapping[str, Sequence[int]] | None = _bound_of_values("max")
    calibration_cache: str | os.PathLike[str] | None = _tensorrt_setting(
        None,
        # The runner gets `calibration`, which is the part of it that suits the model.
        applied={TRT: lambda _: {}},
        help="INT8 scales for a model with no Q/DQ. It is only read.",
        metavar="FILE",
        polygraphy={TRT: Spelling("--calibration-cache")},
        trtexec=Spelling("--calib"),
        label="calibration cache",
        holds_paths=True,
    )
    timing_cache: str | os.PathLike[str] | None = _setting(
        None,
        applied=_passed_as("timing_cache", TRT),
        help="The timing cache that your builds use. It is only read.",
        metavar="FILE",
        polygraphy={TRT: Spelling("--load-timing-cache")},
        trtexec=Spelling("--timingCacheFile"),
        label="timing cache {}",
        holds_paths=True,
        tensorrt_only=True,
    )
    editable_timing_cache: bool = _setting(
        False,
        applied={TRT: lambda _: {"flags": {"EDITABLE_TIMING_CACHE": True}}},
        help="That cache was made with EDITABLE_TIMING_CACHE.",
        tensorrt_only=True,
    )
    dla_core: int | None = _tensorrt_setting(
        None,
        applied={
            **_passed_as("dla_core", TRT),
            TRT_PROVIDER: lambda core: {
                "provider_options": {"trt_dla_enable": "True", "trt_dla_core": core}
            },
        },
        help="Build for this DLA core.",
        metavar="N",
        polygraphy={TRT: Spelling("--use-dla", lambda _: "")},
        trtexec=Spelling("--useDLACore"),
        label="DLA core {}",
        limits=(0, float("inf")),
    )
    allow_gpu_fallback: bool = _builder_flag(
        "GPU_FALLBACK", "--allow-gpu-fallback", "--allowGPUFallback", "For what DLA cannot run."
    )
    plugins: Sequence[str | os.PathLike[str]] = _setting(
        (),
        applied=_passed_as("plugins", TRT, ORT),
        help="Plugin libraries to load.",
        metavar="LIBRARY...",
        polygraphy={TRT: Spelling("--plugins")},
        trtexec=Spelling("--staticPlugins"),
        aliases=("--dynamicPlugins",),
        label="plugin {}",
        holds_paths=True,
        is_reducible=True,
        own_process=True,
    )
    tensorrt_package: str | None = _setting(
        None,
        applied=_passed_as("package", TRT),
        help="tensorrt or tensorrt_rtx, if both are installed.",
        metavar="P",
        choices=TENSORRT_PACKAGES,
        own_process=True,
    )


@dataclass(frozen=True, kw_only=True)
class Settings(BuilderSettings):
    """A side's settings: the user's, and those that only onnxreduce itself sets."""

    environment: tuple[tuple[str, str], ...] = _setting((), own_process=True)
    verbose: bool = _setting(False, applied=_passed_as("verbose", TRT, ORT))
    threads: int = _setting(0, applied=_passed_as("threads", ORT))
    disabled_optimizers: tuple[str, ...] = _setting((), applied=_passed_as("disabled", ORT))
    exact_int8: bool = _setting(False, applied=_passed_as("exact_int8", ORT))
    fp32_activations: bool = _setting(False, applied=_passed_as("fp32_activations", ORT))
    calibration: Calibration | None = _setting(
        None, applied={TRT: lambda scales: {"calibration": scales.text}}
    )
    retime: bool = _setting(False)
    """Time tactics as the user's build would, without the timing cache that the search shares."""
    repeat: int = _setting(0)
    """Which repeat of a whole model's first check this is. In a batch, these share timings."""
    engine: str = _setting("", applied=_passed_as("engine", TRT))
    """Runs with the same text here may use one engine."""
    context: str = _setting("", applied=_passed_as("context", TRT))
    """Those of them in a row with the same text here share its execution context too."""
    stop_after: str = _setting("", applied=_passed_as("stop_after", TRT))
    """parse, optimize (before tactics are timed) or build."""
    untested: bool = _setting(False, applied=_passed_as("untested", TRT))
    """Describe the runtime without making a builder, which takes seconds."""
    command: tuple[str, ...] = _setting((), applied=_passed_as("command", "command"))
    inspect: bool = _setting(False)
    """Return the engine's layers."""
    debug_tensors: bool = _setting(False, applied=_passed_as("debug_tensors", TRT))
    """With `inspect`, also return the tensors that lie between the engine's layers."""
    tactics: tuple[tuple[str, int], ...] = _setting((), applied=_passed_as("tactics", TRT))
    """For keys of an editable timing cache, the hash of the tactic to use."""
    timed: str = _setting("", applied=_passed_as("timed", TRT, ORT))
    """Measure the latency. The worker keeps what it has built under this name."""


ROWS: dict[str, Row] = {each.name: each.metadata["row"] for each in fields(Settings)}
DEFAULTS: dict[str, Any] = {each.name: each.default for each in fields(BuilderSettings)}
"""Of the settings that a user can give."""
PATH_SETTINGS = [name for name in DEFAULTS if ROWS[name].holds_paths]
FORMAT_SETTINGS = ("input_formats", "output_formats")
WITHOUT_FP16 = {"fp16": False, "layer_precisions": None, "layer_output_types": None}
"""A layer that is pinned to FP16 would not build without the flag."""


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def short_provider(name: str) -> str:
    """`cuda`, for CUDAExecutionProvider too."""
    return name.lower().removesuffix("executionprovider")


def with_paths(value: Any, change: Callable[[Any], str]) -> Any:
    """The value of a setting that holds one path, several or none, with each of them changed."""
    if isinstance(value, tuple | list):
        return [*map(change, value)]
    return value and change(value)


def paths_in(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value] if value else []
