"""The facts about a repro that several of its files state."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxreduce._core.failure import BUILD_STAGES, Failure
from onnxreduce._core.files import CALIBRATION_CACHE, TIMING_CACHE
from onnxreduce._core.results import Result
from onnxreduce._core.settings import ORT
from onnxreduce._core.side import Side
from onnxreduce._core.thresholds import HARMLESS_ROUNDING, KEPT_SHARE
from onnxreduce._graph import ops
from onnxreduce._graph.case import Case
from onnxreduce._judge.criterion import Criterion
from onnxreduce._judge.verdict import Evidence
from onnxreduce._report.legend import Legend
from onnxreduce._report.target_setup import TargetSetup


@dataclass(frozen=True, kw_only=True)
class Finding(TargetSetup):
    """A verified repro, as the reports, repro.py and the commands see it."""

    result: Result
    draft: Path
    """Where its files are written, before they are moved into the result's directory."""
    scratch: Path
    """Where the large weights of the repro, which is the `case`, lie."""
    original: Case | None
    """None when nothing of the original may be shown."""
    evidence: Evidence
    """From verifying the written files: both sides' outputs, and the verbose log."""
    baseline: Side
    target: Mapping[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        is_weak = "strongly_typed" in self.result.needless_settings
        details = self.result.environment["target"] | ({"strongly_typed": False} if is_weak else {})
        object.__setattr__(self, "target", details)

    @property
    def failure(self) -> Failure:
        assert self.result.failure is not None
        return self.result.failure

    @cached_property
    def legend(self) -> Legend:
        return Legend(self.case, self.original, self.result)

    @cached_property
    def shown(self) -> Result:
        """The result as report.md and report.html word it, with the legend's short names."""
        return self.legend.shortened(self.result)

    @property
    def criterion(self) -> Criterion | None:
        """What the failing output was held to; None for errors, crashes, hangs and checks."""
        whole = self.evidence.criteria.get(self.failure.output or "")
        return whole and whole.within(self.failure.part)

    @property
    def is_mismatch(self) -> bool:
        return self.failure.output is not None

    @property
    def needs_a_run(self) -> bool:
        """False where building is enough to see the failure."""
        return self.failure.stage not in BUILD_STAGES

    @property
    def spare_timings(self) -> bytes:
        """The tactics of the repro's own failing build, for when a new one picks others."""
        is_wanted = not (self.result.needs_timing_cache or "anonymize" in self.result.options)
        return self.evidence.details.get("timings", b"") if is_wanted and self.is_mismatch else b""

    @property
    def has_bfloat16(self) -> bool:
        return TensorProto.BFLOAT16 in self.case.element_types

    @property
    def has_usual_reference(self) -> bool:
        """Whether anyone can compute expected.npz again, with the ONNX Runtime that they have.

        On the CPU, that has no BF16 kernels.
        """
        is_plain = self.baseline.runtime == ORT and not (
            self.baseline.python or self.result.stand_in
        )
        return is_plain and not self.result.blames_conversion and not self.has_bfloat16

    @cached_property
    def boundary_types(self) -> set[int]:
        case = self.case
        names = (*case.feeds, *(each.name for each in case.model.graph.output))
        return set(map(case.element_type, names))

    @cached_property
    def side(self) -> Side | None:
        """The target as whoever has the bundle must set it up, with its files beside the repro."""
        side = super().side
        return side and side.having(
            plugins=tuple(f"./{Path(each).name}" for each in side.settings.plugins),
            timing_cache=TIMING_CACHE if self.result.needs_timing_cache else None,
            editable_timing_cache=self.result.timing_cache_is_editable,
            calibration_cache=side.settings.calibration and CALIBRATION_CACHE,
        )

    @cached_property
    def outputs(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The failing output's expected and actual values, where both are tensors of numbers."""
        evidence, name = self.evidence, self.failure.output or ""
        expected, actual = evidence.expected.get(name), evidence.actual.get(name)
        if is_numeric(expected) and is_numeric(actual):
            return np.asarray(expected), np.asarray(actual)
        return None

    @cached_property
    def limits(self) -> Criterion | None:
        """What the script and the commands hold the failing output to.

        One flipped step of a Quantize may exceed the default limits in a sound runtime too. The
        search forgave such an error, if small and far below the failure's, and so must a replay.
        """
        criterion, seen = self.criterion, self.failure.difference
        if criterion is None or seen is None or not ops.has_steps(self.case.model):
            return criterion
        return replace(
            criterion,
            rel_l2=max(criterion.rel_l2, min(HARMLESS_ROUNDING, KEPT_SHARE * seen.rel_l2)),
            rel_max=max(criterion.rel_max, min(HARMLESS_ROUNDING, KEPT_SHARE * seen.rel_max)),
        )


def is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OSUc"
