"""One way in which a model fails, and whether two such failures are the same."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, Literal, cast

from onnxreduce._core.conform import restored
from onnxreduce._core.thresholds import APPROXIMATION_ERROR, KEPT_SHARE

Kind = Literal["values", "nonfinite", "shape", "unwritten", "error", "crash", "hang", "check"]
BUILD_STAGES = ("parse", "build")
STAGES = (*BUILD_STAGES, "load", "run")
# Where in a runtime's source an error was raised, which changes from release to release.
_FUNCTION = (
    r"(?:[^\s(]+ ){0,4}[^\s(]*::[^\s(]+\((?:[^()]|\([^()]*\))*\)(?: const\b)?(?: \[with .*?\])?"
)
_SOURCE_PLACE = re.compile(
    rf"(?:\b[Ii]n \S+ at )?\S+\.(?:cc|cpp|cu|h|hpp)\b\S*"
    rf"(?:(?<=\d) {_FUNCTION}| [A-Z][a-z]+[A-Z]\w*\b)?"
    r"|^\w+(?:::\w+)+:|\b[Ii]n (?:function )?\w+:"
)
# ONNX Runtime's releases give one error different classes and codes.
_WRAPPING = re.compile(r"^\w+: \[ONNXRuntimeError\] : \d+ : \w+ : (Exception during \w+: )?")


class Match(IntEnum):
    """How what a check saw relates to the failure that is sought, from nearest to farthest."""

    SAME = auto()
    FAINT = auto()
    """Wrong values too, but by far less."""
    ROUNDING = auto()
    """Wrong values too, but by no more than rounding explains."""
    DIFFERENT = auto()
    """The model ran, and an output is wrong in another way."""
    ABSENT = auto()
    UNKNOWN = auto()
    """No evidence: the check is unresolved, the reference refuses, or another error came first."""


@dataclass(frozen=True)
class Difference:
    """How far one output is from the reference, over the elements that are finite in both."""

    max_abs: float
    mean_abs: float
    rel_l2: float
    rel_max: float
    """`max_abs` as a share of the reference's largest magnitude."""
    cosine: float
    wrong_share: float

    @property
    def severity(self) -> float:
        return min(1.0, max(self.rel_l2, self.rel_max))


@dataclass(frozen=True)
class Part:
    """Values of an output that are far smaller than its largest, with a scale of their own."""

    axis: int | None
    below: float
    """The part holds the values below this size; or with an `axis`, the slices that wholly are."""
    least: float
    """An error up to this does not count."""
    is_apart: bool
    """A wide gap lies between its values and the larger ones, as below a mask."""

    def __str__(self) -> str:
        where = "values" if self.axis is None else f"slices along axis {self.axis} that stay"
        return f"the {where} below {self.below:.3g}"


@dataclass(frozen=True)
class Failure:
    """One way in which a model fails: a wrong output, an error, a crash, a hang or a check."""

    kind: Kind
    signature: str
    """Equal for two failures of the same sort: it holds no names and no numbers."""
    message: str
    stage: str = ""
    """Where an error, crash or hang happened: parse, build, load or run."""
    output: str | None = None
    difference: Difference | None = None
    rounding: bool = False
    """Rounding in the precisions in use moves the reference itself about as far."""
    rounding_untested: bool = False
    """`rounding` is not known: the reference could not run with it, or the values are strings."""
    part: Part | None = None
    """Set if only this part of the output is wrong. `difference` is then that of the part."""

    def repeats(self, first: Failure) -> bool:
        """Whether this is the same failure as `first`, even in another release's words."""
        return match_in_any_release(self, first) is Match.SAME

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Failure:
        return cast(Failure, restored(cls, data))


def match(failure: Failure, first: Failure) -> Match:
    """How a failure relates to the first one. This is the only definition of "the same"."""
    own, original = failure.difference, first.difference
    if failure.signature != first.signature:
        return Match.UNKNOWN if failure.output is None else Match.DIFFERENT
    if failure.rounding and not first.rounding:
        return Match.ROUNDING
    if failure.rounding_untested and not first.rounding_untested:
        return Match.UNKNOWN
    if failure.kind != "values" or not own or not original:
        return Match.SAME
    if failure.part and not first.part:
        return Match.FAINT
    is_large = own.severity >= KEPT_SHARE * original.severity
    is_visible = own.max_abs >= min(APPROXIMATION_ERROR, KEPT_SHARE * original.max_abs)
    return Match.SAME if is_large and is_visible else Match.FAINT


def match_in_any_release(failure: Failure, first: Failure) -> Match:
    """As `match`, for the same model on a release that may word its errors otherwise."""
    if first.kind == failure.kind == "error" and first.stage == failure.stage:
        gist = _gist(first.message)
        if gist and gist == _gist(failure.message):
            return Match.SAME
    return match(failure, first)


def lasting_text(message: str, gap: str = " ") -> str:
    """An error's first statement, with `gap` for each place in the runtime's source."""
    statement = re.split(r"(?<!:)\n", re.sub(r"[ \t\r]+\n", "\n", message.strip()))[0]
    return _SOURCE_PLACE.sub(gap, " ".join(statement[:2000].split()))


def _gist(message: str) -> list[str]:
    text = lasting_text(_WRAPPING.sub("", message))
    return re.findall(r"[A-Za-z]+|[<>=!]+|(?<=[Ee]rror )\d+", text)
