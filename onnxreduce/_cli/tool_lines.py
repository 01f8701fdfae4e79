"""A whole command line of trtexec or Polygraphy, which gets that tool's meanings and defaults."""

import os
import re
from dataclasses import dataclass, field

from onnxreduce._cli import values
from onnxreduce._core.errors import InputError
from onnxreduce._core.settings import ORT, ORT_LEVELS

_LAYER_TYPES = ("--layer-precisions", "--layer-output-types")
# trtexec's --accuracyAlgorithm as our flags, with {} for its threshold.
_LOSSES = {
    "lInf": ("--check-error-stat=max", "--rtol=0", "--atol={}"),
    "l1": ("--check-error-stat=mean", "--rtol=0", "--atol={}"),
}


@dataclass
class Word:
    """A flag of ours with one value at most, or with no flag the command's argument."""

    flag: str
    value: str | None = None
    typed: str = ""
    """The flag as the user spelled it."""

    @classmethod
    def of(cls, text: str) -> "Word":
        flag, equals, value = text.partition("=")
        return cls(flag, value if equals else None)


@dataclass
class Line:
    words: list[Word] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)

    def has(self, *flags: str) -> bool:
        return any(word.flag in flags for word in self.words)

    def value(self, flag: str, default: str = "") -> str:
        return next((e.value or "" for e in reversed(self.words) if e.flag == flag), default)

    def imply(self, *texts: str) -> None:
        """They go first, so that what the user has typed overrides them."""
        self.words[:0] = map(Word.of, texts)

    def remove(self, *flags: str) -> None:
        self.words = [word for word in self.words if word.flag not in flags]

    def ignore(self, words: list[Word], why: str = "") -> None:
        self.words = [word for word in self.words if word not in words]
        self.ignored += [f"{word.typed} ({why})" if why else word.typed for word in words]


def with_the_tools_meanings(line: Line) -> None:
    is_trtexec = any(word.typed == "--onnx" for word in line.words)
    is_polygraphy = line.has("--trt")
    if line.has("--onnxrt") and not (is_polygraphy or is_trtexec or line.has("--target")):
        _test_onnxruntime(line)
    line.remove("--trt", "--onnxrt")
    _convert_pool_limits(line, is_polygraphy)
    _convert_optimization_level(line)
    _join_routes(line)
    _require_one_cosine(line)
    checks = [word for word in line.words if word.flag == "--validate"]
    line.ignore(checks, "NaN and Inf fail only where the reference has none")
    if not (is_trtexec or is_polygraphy):
        return
    # Both tools start an empty cache in its place.
    caches = (word for word in line.words if word.flag == "--timing-cache")
    line.ignore([each for each in caches if not os.path.exists(each.value or "")], "no such file")
    if is_trtexec:
        _as_trtexec(line)
    else:
        _as_polygraphy(line)
    if line.has(*_LAYER_TYPES):
        line.imply("--exact-layers")


def _as_trtexec(line: Line) -> None:
    line.ignore([word for word in line.words if word.typed == "--iterations"])
    if line.value("--precision-constraints", "none") == "none":
        pins = [word for word in line.words if word.flag in _LAYER_TYPES]
        line.ignore(pins, "as in trtexec without --precisionConstraints")
    if line.has("--inputs"):
        line.imply("--fill-inputs")
    if line.has("--int8"):
        line.imply("--placeholder-scales")
    if line.has("--dla-core"):
        line.imply(*([] if line.has("--int8", "--best", "--strongly-typed") else ["--fp16"]))
        line.imply(*([] if line.has("--allow-gpu-fallback") else ["--direct-io"]))
    if line.has("--accuracyThreshold", "--accuracyAlgorithm"):
        _judge_as_trtexec(line)


def _judge_as_trtexec(line: Line) -> None:
    algorithm, text = line.value("--accuracyAlgorithm", "l0"), line.value("--accuracyThreshold")
    if not text:
        raise InputError("--accuracyAlgorithm needs an --accuracyThreshold. Add one.")
    try:
        threshold = float(text)
    except ValueError:
        raise InputError(f"--accuracyThreshold takes a number, not {text!r}.") from None
    if algorithm in _LOSSES:
        line.imply(*(each.format(threshold) for each in _LOSSES[algorithm]))
    elif algorithm == "cos":
        line.imply(f"--min-cosine={1 - threshold!r}")
    elif algorithm == "l0":
        line.imply(*([] if line.has("--atol", "--rtol") else ["--atol=1e-5"]))
        limits = [word for word in line.words if word.flag == "--accuracyThreshold"]
        line.ignore(limits, "one value beyond the tolerance fails")
    else:
        raise InputError(
            f"--accuracyAlgorithm={algorithm} cannot be used. Use l0, l1, lInf or cos."
        )
    line.remove("--accuracyThreshold", "--accuracyAlgorithm")


def _as_polygraphy(line: Line) -> None:
    line.imply(*([] if line.has("--tf32", "--no-tf32") else ["--no-tf32"]))
    for word in line.words:
        if word.typed == "--inputs" and re.fullmatch(r".+:\[[\d, ]*\]", word.value or ""):
            word.flag = "--input-shapes"


def _test_onnxruntime(line: Line) -> None:
    """It is the line's only runner, so its provider is the target's."""
    line.imply(f"--target={ORT}")
    for word in line.words:
        if word.flag == "--reference-provider" and not word.typed:
            word.flag = "--provider"


def _convert_pool_limits(line: Line, is_polygraphy: bool) -> None:
    """With no unit, Polygraphy counts bytes where we count MiB."""
    for word in (each for each in line.words if each.flag == "--workspace" and each.value):
        size = re.fullmatch(r"(?:workspace:)?(\d+(?:\.\d+)?(?:e\d+)?)", word.value or "", re.I)
        if size and (is_polygraphy or word.typed.endswith("pool-limit")):
            word.value = f"{float(size[1]):.0f}B"
        # Our parser keeps only the last, and another pool must not get lost that way.
        values.mebibytes(word.typed, word.value or "")


def _convert_optimization_level(line: Line) -> None:
    words = [word for word in line.words if word.flag == "--graph-optimization-level"]
    if line.value("--target") != ORT:
        line.ignore(words, "the reference is never optimised")
        return
    for word in words:
        if (level := (word.value or "").upper()) not in ORT_LEVELS:
            raise InputError(f"{word.typed} takes one of {', '.join(ORT_LEVELS)}.")
        word.flag, word.value = "--opt-level", str(ORT_LEVELS.index(level))


def _join_routes(line: Line) -> None:
    if switches := [
        word.value for word in line.words if word.flag == "--build-route" and word.value
    ]:
        line.remove("--build-route")
        line.imply(f"--build-route={' '.join(switches)}")


def _require_one_cosine(line: Line) -> None:
    limits = [word for word in line.words if word.typed == "--cosine-similarity-threshold"]
    if limits[1:] or any(":" in (word.value or "") for word in limits):
        raise InputError(
            "--cosine-similarity-threshold cannot differ by output. Give one number, and choose "
            "the outputs with --outputs."
        )
