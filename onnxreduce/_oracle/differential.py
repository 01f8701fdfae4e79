"""The usual check: does the target agree with the baseline?"""

import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxreduce._core.observation import Failure, Observation, Part
from onnxreduce._core.options import Options
from onnxreduce._core.request import Run, Tensors
from onnxreduce._core.settings import TRT
from onnxreduce._core.side import Side
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.hazards import all_finite
from onnxreduce._oracle import noise
from onnxreduce._oracle.compare import Criterion, compare
from onnxreduce._oracle.oracle import Evidence, Oracle
from onnxreduce._oracle.parts import parts
from onnxreduce._oracle.selection import Selection
from onnxreduce._oracle.sides import Sides
from onnxreduce._oracle.signature import signature

_ORDER = ("shape", "nonfinite", "values")
_UNSUPPORTED = re.compile(
    r"NOT_IMPLEMENTED|not a registered function|Unsupported model IR|under development"
    r"|No Op registered|support.{0,40}opset",
    re.I,
)


def is_unsupported(reference_error: str) -> bool:
    """Whether the reference lacks a feature, as opposed to finding the model invalid."""
    return bool(_UNSUPPORTED.search(reference_error))


class DifferentialOracle(Oracle):
    """Runs a case on the target and on the baseline, and compares the outputs."""

    has_settings = runs_beside_itself = True

    def __init__(self, options: Options, sides: Sides) -> None:
        super().__init__(options, sides)
        self._names: set[str] = set()
        self._selection = Selection(options, sides)

    def examine(self, case: Case, path: Path | None = None, **settings: Any) -> Evidence:
        sides = self._sides
        side = sides.target.having(**settings)
        if side.settings.build_only:
            baseline, target = Run(), sides.run(case, side, path=path)
        elif sides.times_tactics and sides.baseline.runtime == TRT:
            # The baseline's build would change which tactics the target's picks.
            target = sides.run(case, side, path=path)
            baseline = sides.run_or_widen(case, sides.baseline)
        else:
            with ThreadPoolExecutor(1) as pool:
                pending = pool.submit(sides.run_or_widen, case, sides.baseline)
                target = sides.run(case, side, path=path)
            baseline = pending.result()
        found = self.judge(case, baseline, target, compares=not side.settings.stop_after)
        seen = replace(found.observation, is_cut_short=bool(side.settings.stop_after))
        if seen.failures:
            seen = replace(seen, fused=_fused(case, target.details.get("layer_names", ())))
        return replace(found, observation=seen)

    def criteria(self, case: Case, expected: Tensors) -> dict[str, Criterion]:
        return self._selection.criteria(case, expected)

    def judge(
        self, case: Case, baseline: Run, target: Run, *, compares: bool = True, probes: bool = True
    ) -> Evidence:
        """Compare two runs of the case, wherever the target's outputs come from.

        Rounding `probes` are of use only if the reference itself gives the outputs of `baseline`.
        """
        baseline = baseline if compares else replace(baseline, outputs={})
        criteria = self.criteria(case, baseline.outputs)
        seen = self._observation(case, baseline, target, criteria, probes)
        seen = replace(seen, seconds=target.seconds)
        return Evidence(
            seen, baseline.outputs, target.outputs, target.log, target.details, criteria
        )

    def describe(self) -> dict[str, Any]:
        return self._sides.target_details

    @property
    def sides_in_use(self) -> Sequence[Side]:
        target, baseline = self._sides.target, self._sides.baseline
        return [target] if target.settings.build_only else [target, baseline]

    @property
    def may_vary(self) -> bool:
        return self._sides.target.uses_gpu

    def admit(self, case: Case) -> list[str]:
        self.meet(case)
        return [*self._sides.admit(case), *self._selection.admit(case)]

    def meet(self, case: Case) -> None:
        self._names |= protos.all_names(case.model)

    def follow_renaming(self, new_names: dict[str, str]) -> None:
        self._names.update(new_names.values())
        self._selection.follow_renaming(new_names)
        self._sides.follow_renaming(new_names)

    def _observation(
        self, case: Case, baseline: Run, target: Run, criteria: dict[str, Criterion], probes: bool
    ) -> Observation:
        for run in (target, baseline):
            if run.problem in ("memory", "unfit", "lost"):
                return Observation(unresolved=f"{run.problem}: {run.message}")
        rejection = baseline.message if baseline.problem else ""
        if target.problem:
            return Observation((self._stoppage(target),), reference_error=rejection)
        if rejection:
            return Observation(reference_error=rejection)
        seen = self._compared(case, baseline.outputs, target.outputs, criteria, probes)
        return (
            seen if seen.failures else replace(seen, void=_void(case, baseline.outputs, criteria))
        )

    def _stoppage(self, run: Run) -> Failure:
        if run.problem == "error":
            text = f"{run.stage} error: {signature(run.message, self._names)}"
            return Failure("error", text, run.message, run.stage)
        if run.problem == "hang":
            return Failure("hang", f"hang in {run.stage}", run.message, run.stage)
        return Failure("crash", f"{run.message} in {run.stage}", run.message, run.stage)

    def _compared(
        self,
        case: Case,
        expected: Tensors,
        actual: Tensors,
        criteria: dict[str, Criterion],
        probes: bool,
    ) -> Observation:
        """With at most one failure for each output: of the whole, or else of its worst part."""
        suspected: list[str] = []

        def weighed(asked: Iterable[tuple[str, Criterion]]) -> list[Failure]:
            suspects = [
                noise.Suspect(failure, expected[name], actual.get(name), criterion)
                for name, criterion in asked
                if (failure := compare(name, expected[name], actual.get(name), criterion))
                if failure.kind == "values" or not failure.part
            ]
            suspected.extend(
                each.failure.output or "" for each in suspects if not each.failure.part
            )
            noise.probe(case, suspects if probes else (), self._sides)
            return [failure for each in suspects if (failure := each.weighed())]

        failures = weighed(criteria.items())
        settled = {each.output for each in failures if each.kind == "shape" or not each.rounding}
        failures += weighed(
            [
                (name, whole.within(part))
                for name, whole in criteria.items()
                if name not in settled
                for part in _parts(expected[name], actual[name], whole, name in suspected)
            ]
        )
        found: dict[str | None, Failure] = {}
        for failure in sorted(failures, key=_precedence):
            found.setdefault(failure.output, failure)
        return Observation(
            tuple(found.values()), forgiven=tuple(e for e in suspected if e not in found)
        )


def _fused(case: Case, layer_names: Iterable[str]) -> list[list[str]]:
    """TensorRT names a fused layer after its nodes: `conv + relu`, `PWN(PWN(a), b)`."""
    nodes = {node.name for node in case.model.graph.node}
    words = (re.split(r"[\s(),]+", each) for each in layer_names)
    layers = dict.fromkeys(tuple(filter(nodes.__contains__, each)) for each in words)
    return [list(each) for each in layers if len(each) > 1]


def _parts(expected: Any, actual: Any, whole: Criterion, is_suspected: bool) -> Iterator[Part]:
    """The user's own tolerances decide what is wrong, but no large value may excuse it."""
    for want, got in zip(noise.arrays_in(expected), noise.arrays_in(actual), strict=False):
        if (is_suspected or whole.atol is None) and not np.array_equal(want, got):
            found = parts(want, whole)
            yield from (e for e in found if is_suspected or whole.is_default or e.is_apart)


def _void(case: Case, expected: Tensors, criteria: dict[str, Criterion]) -> str:
    """Why no value was compared; empty if one was."""
    if not expected:
        return ""
    if not criteria:
        return "all outputs to compare are random"
    if not any(each.unpadded is None or each.unpadded.any() for each in criteria.values()):
        return "every position is padding"

    def is_blank(values: np.ndarray) -> bool:
        return not values.size or bool(
            "float" in values.dtype.name and np.isnan(np.fmax.reduce(values, None))
        )

    # Empty or NaN inputs are meant to give the like.
    is_meant = any(not each.size or not all_finite(each) for each in case.feeds.values())
    arrays = (array for name in criteria for array in noise.arrays_in(expected[name]))
    return "" if is_meant or not all(map(is_blank, arrays)) else "every output is empty or NaN"


def _precedence(failure: Failure) -> tuple[bool, bool, int, float]:
    severity = failure.difference.severity if failure.difference else 1
    return failure.rounding, failure.part is not None, _ORDER.index(failure.kind), -severity
