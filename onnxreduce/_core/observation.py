"""What one check saw."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from onnxreduce._core.sameness import Match, Sought
from onnxreduce._core.stored import checked

Kind = Literal["values", "nonfinite", "shape", "error", "crash", "hang", "check"]
BUILD_STAGES = ("parse", "build")
STAGES = (*BUILD_STAGES, "load", "run")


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
        return Sought(first).grade_in_any_release(self) is Match.SAME

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Failure:
        difference = data["difference"] and Difference(**data["difference"])
        part = data.get("part") and Part(**data["part"])
        return cls(**{**data, "difference": difference, "part": part})


@dataclass(frozen=True)
class Observation:
    """What one run of a trial saw. The journal stores it."""

    failures: tuple[Failure, ...] = ()
    """The most telling comes first."""
    unresolved: str = ""
    """Why the check says nothing either way, such as a lack of memory."""
    reference_error: str = ""
    seconds: float = 0.0
    forgiven: Sequence[str] = ()
    """The outputs that exceed the default limits, but by little and by what rounding explains."""
    void: str = ""
    """Why no value could be compared, though both sides ran."""
    is_cut_short: bool = False
    """The build was stopped on purpose, having got past where the sought error comes."""
    fused: Sequence[Sequence[str]] = ()
    """For a whole model that fails: the names of the nodes in each layer that has several."""
    reading: Any = None
    """What an experiment measured beside the verdict, as JSON."""

    @property
    def passed(self) -> bool:
        return not (self.failures or self.unresolved or self.reference_error or self.is_cut_short)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Observation:
        return checked(cls(**{**data, "failures": tuple(map(Failure.from_json, data["failures"]))}))
