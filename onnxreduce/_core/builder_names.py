"""What TensorRT, trtexec and Polygraphy each call the values of the builder's settings."""

from typing import NamedTuple


class LayerType(NamedTuple):
    tensorrt: str
    trtexec: str
    polygraphy: str


LAYER_TYPES = {
    spelling: each
    for each in (
        LayerType("FLOAT", "fp32", "float32"),
        LayerType("HALF", "fp16", "float16"),
        LayerType("BF16", "bf16", "bfloat16"),
        LayerType("INT8", "int8", "int8"),
        LayerType("INT32", "int32", "int32"),
    )
    for spelling in each[1:]
}


# By trtexec's name for each. Polygraphy takes TensorRT's own.
PREVIEW_FEATURES = {
    "fasterDynamicShapes0805": "FASTER_DYNAMIC_SHAPES_0805",
    "disableExternalTacticSourcesForCore0805": "DISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805",
    "profileSharing0806": "PROFILE_SHARING_0806",
    "aliasedPluginIO1003": "ALIASED_PLUGIN_IO_10_03",
    "runtimeActivationResize": "RUNTIME_ACTIVATION_RESIZE_10_10",
    "multiDeviceRuntime": "MULTIDEVICE_RUNTIME_10_16",
}
HARDWARE_LEVELS = {
    "none": "NONE",
    "ampere+": "AMPERE_PLUS",
    "sameComputeCapability": "SAME_COMPUTE_CAPABILITY",
}
TILING_LEVELS = ("NONE", "FAST", "MODERATE", "FULL")


def preview_feature(word: str) -> str:
    """TensorRT's name for a feature in either tool's spelling, with any + or - before it."""
    name = word.lstrip("+-")
    return word.removesuffix(name) + PREVIEW_FEATURES.get(name, name.upper())


def preview_for_trtexec(word: str) -> str:
    names = {own: theirs for theirs, own in PREVIEW_FEATURES.items()}
    return word[0] + names.get(preview_feature(word[1:]), word[1:])
