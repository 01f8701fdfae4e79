"""The loop of `fix`: find a fault, try remedies, check the whole, and take back what is needless.

It knows neither ONNX nor a runtime. `Repairs` does, and tests put one of their own in its place.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence

from onnxreduce._core.errors import Stopped
from onnxreduce._core.failure import STAGES
from onnxreduce._core.minimise import first_that_suffices, minimise
from onnxreduce._core.results import HeldBack
from onnxreduce._core.thresholds import APPROXIMATION_ERROR, MOST_ERROR_GROWTH
from onnxreduce._fix.plan import Change, Plan
from onnxreduce._fix.repairs import Repairs
from onnxreduce._graph.case import Case
from onnxreduce._judge.verdict import Verdict
from onnxreduce._shrink.fault import Fault

_MOST_ROUNDS = 40
# Each is a build of the whole model, which classic TensorRT takes far longer over.
_MOST_BUILDS, _MOST_TIMED_BUILDS = 96, 24
_SMALL_SHARE = 6


class FixLoop:
    """Owns the plan. It can be stopped at any check, and then holds the best so far."""

    def __init__(
        self, repairs: Repairs, plan: Plan, samples: Sequence[Case], held_back: Sequence[Case]
    ) -> None:
        """`plan` has what the user asked for. Of the samples, those `held_back` come in last."""
        self.further: dict[Case, Verdict | None] = {}
        """Derived inputs that the search does not see, each with its latest verdict."""
        self.joined: dict[Case, Verdict] = {}
        """Those that it sees since they failed, each with that verdict."""
        self.plan = plan
        self.passing: list[Plan] = []
        """Plans that passed on the samples of the search, the latest last."""
        self.held_back: HeldBack | None = None
        self.is_minimal = False
        self.is_complete = True
        """With the blockers' nodes cut out, the rest was seen to pass."""
        self._repairs, self._all_samples, self._held = repairs, samples, list(held_back)
        self._withdrawn: set[Change] = set()

    @property
    def samples(self) -> list[Case]:
        """Those that the search may see."""
        return [each for each in self._all_samples if each not in self._held] + [*self.joined]

    def run(self, unchanged: Verdict, further: Sequence[Case] = ()) -> None:
        """`unchanged` is the verdict with no change. The `further` inputs have to pass too."""
        self.further = dict.fromkeys(further)
        trouble = unchanged if unchanged.fails else None
        self._held = [each for each in self._held if not (trouble and each is trouble.sample)]
        if self._repairs.converts:
            self._adopt(self._repairs.with_headroom(self.plan, self.samples), trouble)
        if self.plan or self._repairs.converts:
            trouble = self._trouble()
        elif not (trouble := trouble or self._check_further()):
            self.passing.append(())
            return
        while self._remove_faults(trouble) and (trouble := self._refine()):
            pass

    def _ask(self, plan: Plan) -> Verdict:
        return self._repairs.ask(plan, self.samples)

    def _trouble(self) -> Verdict | None:
        """Check the plan, and return the verdict if it fails."""
        while (verdict := self._ask(self.plan)).answer is None and self._lower(verdict):
            pass
        if verdict.fails:
            return verdict
        self._repairs.require_verdict(verdict)
        self.passing.append(self.plan)
        return None

    def _remove_faults(self, trouble: Verdict | None) -> bool:
        """Returns whether the plan now passes."""
        repairs, self.is_complete = self._repairs, False
        rounds = iter(range(_MOST_ROUNDS))
        while trouble:
            repairs.report_progress("remedies")
            sample = trouble.sample
            if self._lower(trouble):
                pass  # Each lowering uses up nodes, so these rounds end by themselves.
            elif next(rounds, None) is None:
                return False
            elif not self._get_past(trouble):
                repairs.give_up(trouble)
                repairs.complete_the_table(self.plan, sample)
                return False
            if repairs.blockers:
                trouble = repairs.beside_blockers(self.plan, sample)
                self.is_complete = not trouble and repairs.complete_the_table(self.plan, sample)
            else:
                trouble = self._trouble()
        self.is_complete |= not repairs.blockers
        return not repairs.blockers

    def _lower(self, verdict: Verdict) -> bool:
        """Lower what the target refuses. False if there is nothing to lower."""
        plan, self.plan = self.plan, self._repairs.lowered(self.plan, verdict, self._withdrawn)
        return plan != self.plan

    def _get_past(self, trouble: Verdict) -> bool:
        """Change the plan, or put a fault among the blockers. False if neither can be done."""
        repairs, failure = self._repairs, trouble.seen.failures[0]
        if repairs.lacks_a_type_of_the_interface(trouble):
            return False
        is_numeric = not repairs.blockers and failure.output is not None
        if is_numeric and self._adopt(repairs.with_headroom(self.plan, self.samples), trouble):
            return True
        if is_numeric and failure.rounding and self._raise_precision(trouble):
            return True
        if is_numeric and repairs.forgive_quantisers(self.plan, trouble):
            return True
        fault = repairs.next_fault(self.plan, trouble.sample)
        if fault and self._deal_with(fault, trouble):
            return True
        if is_numeric and self._raise_precision(trouble):
            return True
        return self._withdraw(repairs.spoiling(self.plan, trouble.sample))

    def _deal_with(self, fault: Fault, trouble: Verdict) -> bool:
        repairs = self._repairs
        try:
            if any(self._adopt(plans, trouble) for plans in repairs.cures(fault, self.plan)):
                return True
            return self._withdraw(repairs.to_blame(fault, self.plan)) or repairs.block(fault)
        except Stopped:
            repairs.note_unfinished(fault, self.plan)
            raise

    def _withdraw(self, changes: Collection[Change]) -> bool:
        """Undo changes that do harm, for good. What they mended is then mended in another way."""
        self._withdrawn.update(changes)
        self.plan = self._repairs.applicable(tuple(e for e in self.plan if e not in changes))
        return bool(changes)

    def _adopt(self, plans: Sequence[Plan], trouble: Verdict | None) -> bool:
        """Go on with the best of the plans, if any will do."""
        new = (each for each in dict.fromkeys(plans) if each != self.plan)
        plans = [each for each in new if self._withdrawn.isdisjoint(each)]
        keeps = self._repairs.keeps_the_function
        if self._repairs.blockers and trouble:
            # The whole cannot pass, so the next check of the rest has to show whether it helped.
            plan = next((each for each in plans if keeps(each, trouble.sample)), None)
        else:
            plan = self._best(plans, _stage_reached(trouble) if trouble else 0)
        self.plan = self.plan if plan is None else plan
        return plan is not None

    def _best(self, plans: Sequence[Plan], least_stage: int) -> Plan | None:
        """The fastest that passes. Else the one that gets furthest: it may meet another fault."""
        verdicts = dict(zip(plans, self._repairs.scheduler.each(self._ask, plans), strict=True))
        passing = [plan for plan in plans if verdicts[plan].has_margin]
        if passing := passing or [plan for plan in plans if verdicts[plan].passes]:
            return self._repairs.fastest(passing)
        stages = {plan: _stage_reached(each) for plan, each in verdicts.items() if each.fails}
        failing = [plan for plan, stage in stages.items() if stage >= least_stage]
        failing.sort(key=lambda p: (-stages[p], verdicts[p].error or math.inf))
        keeps = self._repairs.keeps_the_function
        return next((plan for plan in failing if keeps(plan, verdicts[plan].sample)), None)

    def _raise_precision(self, verdict: Verdict) -> bool:
        """Give more of the model a higher precision, if that makes it pass or gives it a margin."""
        self._repairs.report_progress("precision")
        guesses = self._repairs.higher_precisions(self.plan, verdict.sample)
        first, again, ahead = itertools.tee((each for each in guesses if each != self.plan), 3)
        if (scheduler := self._repairs.scheduler).jobs > 1:
            scheduler.each(self._ask, list(ahead))
        plan = first_that_suffices(first, lambda each: self._ask(each).has_margin)
        if plan is None and verdict.fails:
            plan = first_that_suffices(again, lambda each: self._ask(each).answer)
        self.plan = self.plan if plan is None else plan
        return plan is not None

    def _refine(self) -> Verdict | None:
        """Take back what a passing plan does not need. Returns a failure on other inputs."""
        repairs = self._repairs
        if repairs.converts:
            self._keep(repairs.with_free_accuracy(self.plan, self.samples))
            if not (verdict := self._ask(self.plan)).has_margin and self._raise_precision(verdict):
                self.passing.append(self.plan)
        self._keep(repairs.with_precautions(self.plan, self.samples))
        builds = most = _MOST_TIMED_BUILDS if repairs.builds_are_slow else _MOST_BUILDS
        steps = [self.plan]

        def keep(plan: Plan) -> None:
            steps.append(plan)
            self._keep(plan)

        while True:
            repairs.report_progress("take back")
            self.is_minimal = False
            self.is_minimal, builds = take_back(self.plan, repairs, self._ask, keep, builds)
            if (trouble := self._check_further() or self._check_held_back()) is None:
                return None
            # Too much may have been taken back.
            if not self._ask(steps[0]).passes:
                return trouble
            while steps[1:] and not self._ask(steps[-1]).has_margin:
                steps.pop()
            self._keep(steps[-1])
            builds = max(builds, most // _SMALL_SHARE)

    def _keep(self, plan: Plan) -> None:
        self.plan = plan
        self.passing.append(plan)

    def _check_further(self) -> Verdict | None:
        self._repairs.report_progress("further inputs")
        for case in self.further:
            if (verdict := self._repairs.ask(self.plan, [case])).fails:
                del self.further[case]
                self.joined[case] = verdict
                self.passing.clear()
                return verdict
            self.further[case] = verdict
        return None

    def _check_held_back(self) -> Verdict | None:
        if not self._held:
            return None
        self._repairs.report_progress("held-back samples")
        verdict, cases = self._repairs.ask(self.plan, self._held), self._all_samples
        failed = self.held_back.failed if self.held_back else ()
        if verdict.fails:
            self._held.remove(verdict.sample)
            self.passing.clear()
            failed += (cases.index(verdict.sample) + 1,)
        numbers = tuple(cases.index(each) + 1 for each in self._held)
        error, score = (verdict.error, verdict.score) if verdict.passes else (None, None)
        self.held_back = HeldBack(samples=numbers, error=error, score=score, failed=failed)
        return verdict if verdict.fails else None


def _stage_reached(failing: Verdict) -> int:
    """How far the target got. Wrong outputs count as past the last stage."""
    return (*STAGES, "").index(failing.seen.failures[0].stage)


def take_back(
    plan: Plan,
    repairs: Repairs,
    ask: Callable[[Plan], Verdict],
    keep: Callable[[Plan], None],
    builds: int,
) -> tuple[bool, int]:
    """Call `keep` with ever smaller plans that pass.

    Returns whether the last is known to be minimal, and how many of the `builds` are left.
    """
    full, firm = ask(plan), {each for each in plan if not each.is_optional}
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

    optional = [each for each in plan if each.is_optional]
    costly = [each for each in optional if each.remedy.costs_speed]
    rewrites = _by_remedy(each for each in optional if not each.remedy.costs_speed)
    kept, is_minimal = list(plan), True
    dear: list[list[Change]] = []
    free: list[list[Change]] = []
    if costly:
        cost = repairs.costs(plan)
        dear = _by_cost([each for each in costly if cost(each.place)[1]], cost)
        free = _by_cost([each for each in costly if not cost(each.place)[1]], cost)
    # What gains no time is not worth many builds.
    for chunks, most in ((rewrites, builds), (dear, builds), (free, builds // _SMALL_SHARE)):
        least = minimise(
            kept,
            suffices,
            chunks,
            # With no change at all, it is the original, which is known to fail.
            may_be_empty=repairs.converts,
            most_tests=min(builds, most),
            at_once=repairs.scheduler.jobs,
            each=repairs.scheduler.each,
            on_smaller=lambda changes: keep(repairs.applicable(tuple(changes))),
        )
        kept, builds, is_minimal = least.items, builds - least.tests, is_minimal and least.is_proven
    return is_minimal, builds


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
