"""Build routes: switches of TensorRT's compiler, as `-name=value` words in one string."""

import re
from collections.abc import Sequence

from onnxreduce._core.words import listed

VARIABLE = "__LUNOWUD"
"""Where the builder's configuration has no route, the compiler reads one from here."""
EXPERIMENT = "compiler-pass"
# From trtexec's manual and NVIDIA's TensorRT-Edge-LLM. Of those that cure a failure, the earliest
# is named, so the order is part of a fault's id.
PUBLISHED = (
    "-peep:match_dual_gemm=off",
    "-peep:fc_h_fusion=off",
    "-match_ragged_mha=off",
    "-slice_fusion=off",
    "-conv_lowering=off",
    "-conv_use_long_w=off",
    "-quantize_ppg=off",
    "-reshape_ppg=off",
    "-transpose_ppg=off",
    "-copy_ppg=off",
    "-cask_fusion:num_tactics=1",
    "-kgen:codegen:cuda_tile=0",
)
_SWITCH = re.compile(r"-[\w:.]+=[\w:.,+-]+", re.ASCII)
_IGNORED = re.compile(r"(-\S+) invalid compilation option, ignored")


def is_route(text: str) -> bool:
    return all(map(_SWITCH.fullmatch, text.split()))


def name_of(switch: str) -> str:
    return switch.partition("=")[0].lstrip("-")


def ignored_in(log: str) -> list[str]:
    """The compiler drops a switch that it does not know, and says so only on stderr."""
    return list(dict.fromkeys(_IGNORED.findall(log)))


def passes_of(switches: Sequence[str]) -> str:
    """As in "compiler pass reshape_ppg"."""
    return f"compiler pass{'es' * (len(switches) > 1)} {listed([*map(name_of, switches)])}"


def how_to_take(route: str, is_listed: bool) -> str:
    """`is_listed` says whether the builder's configuration has routes."""
    if is_listed:
        return f"Set config.build_route = '{route}', or use trtexec --setBuildRoute='{route}'."
    return (
        f"Build with {VARIABLE}='{route}' in the environment. NVIDIA does not support this "
        "variable, and another release may ignore it."
    )


def extended(route: str, switches: Sequence[str]) -> str:
    return " ".join([*route.split(), *switches])
