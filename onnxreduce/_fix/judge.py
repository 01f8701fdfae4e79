"""Whether a changed model passes, against the outputs that the original gives on the reference."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxreduce._conversion.float_model import FloatModel
from onnxreduce._core.observation import STAGES, Failure, Observation
from onnxreduce._core.request import Run
from onnxreduce._core.settings import TRT
from onnxreduce._core.trial import Trial, short_key
from onnxreduce._fix.plan import Plan, Workshop
from onnxreduce._graph.case import Case
from onnxreduce._graph.randomness import random_tensors
from onnxreduce._graph.rounding import TF32_BITS, Precision
from onnxreduce._oracle.compare import Criterion, compare, differences
from onnxreduce._oracle.differential import DifferentialOracle
from onnxreduce._oracle.oracle import Evidence, Oracle
from onnxreduce._oracle.sides import Sides
from onnxreduce._oracle.trials import what_is_built
from onnxreduce._search.scheduler import Scheduler

# Other inputs will round otherwise, so precision is only given up to this share of the tolerance.
_MARGIN = 0.8
_STAGES = (*STAGES, "")
_MOST_BASELINES = 32


@dataclass(frozen=True)
class Grade:
    """What a plan does on some samples. They are checked up to the first that does not pass."""

    sample: Case
    seen: Observation
    """Of that `sample`, which is the last one checked."""
    error: float | None = None
    """The largest relative L2 error of any output; None if no values were compared."""
    has_margin: bool = False

    @property
    def passes(self) -> bool:
        return self.seen.passed

    @property
    def failure(self) -> Failure | None:
        return next(iter(self.seen.failures), None)

    @property
    def stage(self) -> int:
        """How far the target got. Wrong outputs count as past the last stage."""
        if self.failure is None:
            return len(_STAGES) if self.passes else -1
        return _STAGES.index(self.failure.stage)


class Judge:
    """Checks plans on whole models. All but the last verification goes through the journal."""

    def __init__(
        self,
        oracle: Oracle,
        sides: Sides,
        scheduler: Scheduler,
        workshop: Workshop,
        float_model: FloatModel | None = None,
        against_saved: Callable[[Case, Evidence, Case], Evidence] = lambda _, found, __: found,
    ) -> None:
        self._oracle, self._sides, self._scheduler = oracle, sides, scheduler
        self._workshop, self._float_model = workshop, float_model
        self._against_saved = against_saved
        self._baseline = functools.lru_cache(_MOST_BASELINES)(self._on_the_reference)

    @property
    def runs_the_target(self) -> bool:
        """False if it is only built, or is hidden behind a check of the user's."""
        return self._oracle.has_settings and not self._sides.target.settings.build_only

    def grade(self, plan: Plan, samples: Sequence[Case], tries: int = 1) -> Grade:
        build = self._workshop.build(plan)
        settings = short_key(repr(sorted(build.settings.items())))

        def observe(sample: Case, attempt: int) -> Observation:
            case = build.on(sample)
            run = functools.partial(self._observe, plan, sample, attempt, None, bool(attempt))
            key = f"{case.key}-{sample.key[:16]}-{settings}"
            return self._scheduler.result(Trial(key, case.size, run), attempt)

        return _graded(samples, tries, observe)

    def verified(self, plan: Plan, samples: Sequence[Case], builds: int, path: Path) -> Grade:
        """The written file, in new processes, and with tactics timed as the user's build would."""
        with self._sides.workers.fresh():
            return _graded(samples, builds, lambda s, n: self._observe(plan, s, n, path, True))

    def keeps_the_function(self, plan: Plan, sample: Case, bits: int = TF32_BITS) -> bool:
        """On the reference. It is taken for granted where that cannot run the original."""
        original = self._baseline(sample)
        if original.problem:
            return True
        changed = self._on_the_reference(self._workshop.unconverted(plan, sample))
        compared = original.outputs.keys() - random_tensors(self._sides.source(sample))
        usual = Criterion.usual(Precision(bits).lowest(sample))
        return not changed.problem and not any(
            compare(name, original.outputs[name], changed.outputs.get(name), usual)
            for name in compared
        )

    def _observe(
        self, plan: Plan, sample: Case, attempt: int, path: Path | None, retime: bool
    ) -> Observation:
        build, oracle, sides = self._workshop.build(plan), self._oracle, self._sides
        case, settings = build.on(sample), dict(build.settings)
        if oracle.has_settings and sides.target.runtime == TRT:
            engine = f"{what_is_built(case)}-{attempt}-{retime}-{sorted(settings.items())}"
            settings |= {"retime": retime, "engine": engine}
        if not (self.runs_the_target and isinstance(oracle, DifferentialOracle)):
            seen = oracle.examine(case, path, **settings).observation
            if seen.passed and not self.keeps_the_function(plan, sample):
                return Observation(unresolved="the change does not keep the model's function")
            return seen
        if self._float_model:
            return self._against_float_model(
                self._float_model, case, oracle.examine(case, path, **settings)
            )
        run = sides.run(case, sides.target.having(**settings), path=path)
        # Tolerance and rounding come from the model without remedies, so none can loosen them.
        yardstick = self._workshop.build(()).on(sample)
        found = oracle.judge(yardstick, self._baseline(sample), run)
        found = self._against_saved(sample, found, yardstick)
        seen, figures = found.observation, _figures(found)
        if self._workshop.converts and seen.forgiven and not seen.failures:
            # This rounding is of our own making, so it is no excuse.
            wrong = (_mismatch(found, name, found.criteria[name]) for name in seen.forgiven)
            seen = replace(seen, failures=tuple(replace(e, rounding=True) for e in wrong if e))
        return replace(seen, reading=figures)

    def _against_float_model(self, model: FloatModel, case: Case, own: Evidence) -> Observation:
        seen = own.observation
        if not own.actual or any(not each.rounding for each in seen.failures):
            return replace(seen, reading=_figures(own))
        found = model.comparison(case)
        lost = tuple(replace(each, rounding=True) for each, _ in found.failures(own.actual))
        figures = {"error": found.error(own.actual), "has_margin": not lost}
        return replace(seen, failures=lost, reading=figures)

    def _on_the_reference(self, case: Case) -> Run:
        return self._sides.run_or_widen(case, self._sides.baseline)


def _graded(
    samples: Sequence[Case], tries: int, observe: Callable[[Case, int], Observation]
) -> Grade:
    errors, has_margin = [], True
    for attempt in range(tries):
        for sample in samples:
            seen = observe(sample, attempt)
            figures = seen.reading or {}
            errors += [figures["error"]] if figures.get("error") is not None else []
            has_margin = has_margin and seen.passed and figures.get("has_margin", True)
            if not seen.passed:
                return Grade(sample, seen, max(errors, default=None))
    return Grade(sample, seen, max(errors, default=None), has_margin)


def _figures(found: Evidence) -> dict[str, Any]:
    measured = differences(found.expected, found.actual, found.criteria).values()
    is_numeric = all(each.kind == "values" for each in found.observation.failures)
    close = (_mismatch(found, name, _tighter(each)) for name, each in found.criteria.items())
    return {
        "error": max((each.rel_l2 for each in measured), default=None) if is_numeric else None,
        "has_margin": not any(close),
    }


def _mismatch(found: Evidence, name: str, criterion: Criterion) -> Failure | None:
    return compare(name, found.expected[name], found.actual.get(name), criterion)


def _tighter(own: Criterion) -> Criterion:
    return replace(
        own,
        rel_l2=_MARGIN * own.rel_l2,
        rel_max=_MARGIN * own.rel_max,
        atol=own.atol and _MARGIN * own.atol,
        rtol=own.rtol and _MARGIN * own.rtol,
        min_cosine=own.min_cosine and 1 - _MARGIN * (1 - own.min_cosine),
    )
