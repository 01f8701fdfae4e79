"""Removing from a plan that passes every change that it passes without."""

import math
from collections.abc import Callable, Iterable

from onnxreduce._core.minimise import minimise
from onnxreduce._core.thresholds import APPROXIMATION_ERROR, MOST_ERROR_GROWTH
from onnxreduce._fix.plan import Change, Plan
from onnxreduce._fix.repairs import Repairs
from onnxreduce._judge.verdict import Verdict

# Each is a build of the whole model, which classic TensorRT takes far longer over.
_MOST_BUILDS, _MOST_TIMED_BUILDS = 96, 24


def take_back(
    plan: Plan, repairs: Repairs, ask: Callable[[Plan], Verdict], keep: Callable[[Plan], None]
) -> bool:
    """Call `keep` with ever smaller plans that pass. Returns whether the last is known minimal."""
    full, firm = ask(plan), {each for each in plan if each.is_firm}
    error = math.inf if full.error is None else full.error
    most_error = MOST_ERROR_GROWTH * error + APPROXIMATION_ERROR

    def suffices(changes: list[Change]) -> bool | None:
        if not firm.issubset(smaller := repairs.applicable(tuple(changes))):
            return False
        if not (verdict := ask(smaller)).passes:
            return verdict.answer
        # Precision is bought by degrees, up to the margin. A fault is mended wherever it is.
        is_less_precise = any(each.remedy.costs_speed for each in set(plan).difference(smaller))
        if is_less_precise:
            return verdict.has_margin or not full.has_margin
        return (verdict.error or 0) <= most_error

    optional = [each for each in plan if not each.is_firm]
    costly = [each for each in optional if each.remedy.costs_speed]
    rewrites = _by_remedy(each for each in optional if not each.remedy.costs_speed)
    builds, is_minimal = _MOST_TIMED_BUILDS if repairs.builds_are_slow else _MOST_BUILDS, True
    kept = list(plan)
    for chunks in (rewrites, _by_cost(costly, repairs.costs(plan)) if costly else []):
        least = minimise(
            kept,
            suffices,
            chunks,
            # With no change at all, it is the original, which is known to fail.
            may_be_empty=repairs.converts,
            most_tests=builds,
            at_once=repairs.scheduler.jobs,
            each=repairs.scheduler.each,
            on_smaller=lambda changes: keep(repairs.applicable(tuple(changes))),
        )
        kept, builds, is_minimal = least.items, builds - least.tests, is_minimal and least.is_proven
    return is_minimal


def _by_remedy(changes: Iterable[Change]) -> list[list[Change]]:
    """Last resorts come first, and then the places that only look like the repro's."""
    chunks: dict[object, list[Change]] = {}
    for change in sorted(changes, key=lambda e: (not e.remedy.is_last_resort, e.basis == "repro")):
        chunks.setdefault((change.remedy, change.basis), []).append(change)
    return list(chunks.values())


def _by_cost(changes: list[Change], cost: Callable[[str], tuple[str, float]]) -> list[list[Change]]:
    """A chunk for each operator, the dearest first."""
    chunks: dict[str, list[Change]] = {}
    for change in sorted(changes, key=lambda each: -cost(each.place)[1]):
        chunks.setdefault(cost(change.place)[0], []).append(change)
    return sorted(chunks.values(), key=lambda chunk: -sum(cost(e.place)[1] for e in chunk))
