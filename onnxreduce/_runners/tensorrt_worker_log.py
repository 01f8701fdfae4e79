"""Why TensorRT failed, from what it logged."""

from __future__ import annotations

import re
import sys

from .tensorrt import SEE_LOG, ModelError, cuda_driver

_ERROR = re.compile(r"\[TRT\] \[[EF]\] (.+)")
_SKIPPED = re.compile(r"\[[EW]\] .*Skipping tactic \S+ due to (?:exception )?(.*)")
# TensorRT logs these as errors, and goes on.
_HARMLESS = re.compile(r"timing cache|myelinCache", re.I)
_TIME = re.compile(r"\[\d+/\d+/\d+-(\d+):(\d+):(\d+)\]")
_NO_TACTIC = "Could not find any implementation"
_SHORTAGE = re.compile(r"insuff?icient (\w+ )?(memory|workspace)|out.?of.?memory", re.I)
_PARSED_NODE = re.compile(r'While parsing node number \d+ \[(\w+) -> "(.*)"\]')


def explain(message: str, log: str) -> str:
    """TensorRT returns None or False, and leaves the reason in what the failing stage logged."""
    if not message.endswith(SEE_LOG):
        # Before 10, only the log says which node the parser was at.
        node = " node '" not in message and _PARSED_NODE.search(log)
        return f"{node[1]} node with the output '{node[2]}': {message}" if node else message
    message = _cause(log) or message[: -len(SEE_LOG)]
    # Some types, FP8 among them, make even RTX ask which GPU it is building for.
    if "Cuda Runtime" in message and missing_gpu():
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


def missing_gpu(is_rtx: bool = True) -> str:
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
