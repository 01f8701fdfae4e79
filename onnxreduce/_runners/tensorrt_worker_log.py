"""Why TensorRT failed, from what it logged."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable

from .tensorrt import SEE_LOG, ModelError, cuda_driver

_ERROR = re.compile(r"\[TRT\] \[[EF]\] (.+)")
_SKIPPED = re.compile(r"\[[EW]\] .*Skipping tactic \S+ due to (?:exception )?(.*)")
# TensorRT logs these as errors, and goes on.
_HARMLESS = re.compile(r"timing cache|myelinCache", re.I)
_TIME = re.compile(r"\[\d+/\d+/\d+-(\d+):(\d+):(\d+)\]")
_NO_TACTIC = "Could not find any implementation"
_SHORTAGE = re.compile(r"insuff?icient (\w+ )?(memory|workspace)|out.?of.?memory", re.I)
_REQUEST = re.compile(r"(?:requested size of|request(?:ed)?:?|need) (\d+) ?(Mi?B|bytes)?", re.I)
# A request this many times smaller than the room for it was not refused for its size.
_AMPLE = 64
_CUDA_ERROR = re.compile(r"Cuda Runtime|CUDA_SUCCESS|CUDA_ERROR|cuda(Success|Error)")
_PARSED_NODE = re.compile(r'While parsing node number \d+ \[(\w+) -> "(.*)"\]')


def reason_in_log(message: str, log: str, room: Callable[[], int] = int) -> str:
    """TensorRT returns None or False, and leaves the reason in what the failing stage logged.

    `room` gives the bytes that a tactic could have had.
    """
    if not message.endswith(SEE_LOG):
        # Before 10, only the log says which node the parser was at.
        node = " node '" not in message and _PARSED_NODE.search(log)
        return f"{node[1]} node with the output '{node[2]}': {message}" if node else message
    message = _cause(log, room) or message[: -len(SEE_LOG)]
    # Some types and flags, FP8 and REFIT among them, make even RTX turn to the GPU for a build.
    if _CUDA_ERROR.search(message) and missing_gpu():
        raise NotImplementedError(f"building this model takes a GPU, and there is none ({message})")
    return message


def _cause(log: str, room: Callable[[], int]) -> str:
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
    no_tactic = [each for each in errors if _NO_TACTIC in each]
    if not no_tactic:
        return errors[0] if errors else ""
    # 8.6 says it twice, and only the second time that it is an error of its own.
    cause = next((each for each in no_tactic if "Internal Error" in each), no_tactic[0])
    # That line is the same whatever went wrong. The reason is why the last tactic was skipped.
    reason = skipped or (errors[0] if errors[0] not in no_tactic else "")
    if _SHORTAGE.search(f"{cause} {reason}") and not _would_have_fitted(reason, room):
        raise MemoryError(f"TensorRT had too little memory or workspace for any tactic ({cause})")
    return f"{cause} {reason}".strip()


def _would_have_fitted(reason: str, room: Callable[[], int]) -> bool:
    if not (request := _REQUEST.search(reason)):
        return False
    # With no unit, some releases count MiB and others bytes. No tactic asks for a TiB.
    size, unit = int(request[1]), (request[2] or "").lower()
    size <<= 20 if unit.startswith("m") or (not unit and size < 1 << 20) else 0
    return _AMPLE * size < room()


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
