"""The loop of `fix`: find a fault, reduce it, try remedies, check the whole, and take back."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnxreduce._api import conversion
from onnxreduce._api.fix import prepare
from onnxreduce._api.fix.faults import Fault, Faults
from onnxreduce._api.run import OpenRun
from onnxreduce._core.errors import InputError, Stopped
from onnxreduce._core.observation import Failure, Observation
from onnxreduce._core.results import HeldBack, Progress
from onnxreduce._fix import cures, higher_precision
from onnxreduce._fix.blind_spots import kept_where_blind
from onnxreduce._fix.choice import Chooser
from onnxreduce._fix.headroom import Headroom
from onnxreduce._fix.judge import Grade
from onnxreduce._fix.plan import Plan
from onnxreduce._fix.take_back import Pruner
from onnxreduce._graph.case import Case
from onnxreduce._graph.source import Uncarvable
from onnxreduce._oracle.differential import DifferentialOracle

_MOST_ROUNDS = 40
# Each costs a build of the whole model, and another if it is timed.
_FINALISTS = range(3, 7)


class _Trouble(NamedTuple):
    sample: Case
    failure: Failure


class FixLoop:
    """Owns the plan. It can be stopped at any check, and then holds the best so far."""

    def __init__(self, run: OpenRun) -> None:
        self._run, self._session = run, run.session
        self.workshop = prepare.workshop(run.session)
        self.judge = prepare.judge(run, self.workshop)
        self.plan = prepare.asked_for(run.session, self.workshop)
        self.faults = Faults(run)
        self.passing: list[Plan] = []
        """Plans that passed on the samples of the search, the latest last."""
        self.failure: Failure | None = None
        self.error_before: float | None = None
        self.held_back: HeldBack | None = None
        self.room: Headroom | None = None
        self.is_minimal = False
        self.is_flaky = False
        self._held = prepare.held_back(run.session, self.workshop)
        self._room_for: list[Case] = []
        self._chooser = Chooser(self.judge, self.workshop, run.session.sides, run.cursor.scheduler)

    @property
    def _samples(self) -> list[Case]:
        return [each for each in self._session.cases if each not in self._held]

    @property
    def _tries(self) -> int:
        return 2 * self._session.repeats if self.is_flaky else 1

    def search(self) -> None:
        trouble = self._first_check()
        self.report_progress("first check", self.failure)
        if trouble is None and not (self.plan or self.workshop.converts):
            self.passing.append(())
            return
        with contextlib.suppress(Stopped):
            try:
                if self.workshop.converts:
                    self._prevent_overflow(trouble)
                if self.plan or self.workshop.converts:
                    trouble = self._trouble()
                while self._remove_faults(trouble) and (trouble := self._refine()):
                    pass
            except (InputError, Uncarvable) as error:
                self.faults.is_complete = False
                self._session.note(f"The search for further faults ended early: {error}")

    def report_progress(self, phase: str, failure: Failure | None = None) -> None:
        scheduler, nodes = self._run.cursor.scheduler, self._session.nodes
        checks, seconds = scheduler.journal.checks, scheduler.budget.elapsed
        self._run.progress(Progress(phase, nodes, nodes, checks, seconds, failure))

    def _first_check(self) -> _Trouble | None:
        session, cursor, trouble = self._session, self._run.cursor, None
        if self.workshop.converts:
            grade = self.judge.grade((), self._samples)
            if not grade.failure:
                session.require_verdict(grade.sample, replace(grade.seen, forgiven=()))
            self.error_before = grade.error
            trouble = _trouble_in(grade)
        elif found := session.first_failure(cursor, session.cases):
            trouble = _Trouble(found[0], found[1].failures[0])
            checks = cursor.history(session.trials.of(found[0]))
            session.sides.pace(trouble.failure, max(each.seconds for each in checks))
            self.is_flaky = len(checks) > 1
            if trouble.failure.kind == "values" and trouble.failure.difference:
                self.error_before = trouble.failure.difference.rel_l2
        elif (loss := conversion.worst_loss(session, session.cases)) and loss.failures:
            trouble = _Trouble(loss.comparison.case, replace(loss.failures[0][0], rounding=True))
            self.error_before = loss.figures.error
        elif session.saved:
            session.saved.require_passing(session.trials.evidence_of_whole)
        if trouble:
            self.failure = trouble.failure
            self._held = [each for each in self._held if each is not trouble.sample]
        return trouble

    def _remove_faults(self, trouble: _Trouble | None) -> bool:
        """Returns whether the plan now passes."""
        self.faults.is_complete = False
        for _ in range(_MOST_ROUNDS):
            if trouble is None:
                self.faults.is_complete = True
                return not self.faults.blockers
            self.report_progress("remedies")
            if not self._get_past(trouble):
                self.faults.give_up(trouble.failure)
                return False
            if self.faults.blockers:
                failure = self.faults.next_failure(self.workshop.build(self.plan), trouble.sample)
                trouble = _Trouble(trouble.sample, failure) if failure else None
            else:
                trouble = self._trouble()
        return False

    def _trouble(self) -> _Trouble | None:
        grade = self._grade(self.plan)
        if grade.failure is None:
            self._session.require_verdict(grade.sample, replace(grade.seen, forgiven=()))
            self.passing.append(self.plan)
        return _trouble_in(grade)

    def _grade(self, plan: Plan) -> Grade:
        return self.judge.grade(plan, self._samples, self._tries)

    def _get_past(self, trouble: _Trouble) -> bool:
        """Change the plan, or put a fault among the blockers. False if neither can be done."""
        is_whole, failure = not self.faults.blockers, trouble.failure
        is_numeric = is_whole and failure.output is not None
        if is_numeric and (
            self._prevent_overflow(trouble) or (failure.rounding and self._raise_precision(trouble))
        ):
            return True
        fault = self.faults.reduced(self.workshop.build(self.plan), trouble.sample)
        if fault is None:
            return is_numeric and self._raise_precision(trouble)
        self.is_flaky |= fault.is_flaky
        self.report_progress("remedies")
        for kind in (fault.rewrites, fault.settings, fault.extra_outputs):
            if self._adopt(self._finalists(fault, kind()), trouble):
                return True
        return self.faults.block(fault) or (is_numeric and self._raise_precision(trouble))

    def _finalists(self, fault: Fault, found: Iterable[cures.Cure]) -> list[Plan]:
        """One for each remedy comes before a second for any."""
        seen: Counter[object] = Counter()
        ranked = []
        for cure in found:
            plan = cures.spread(cure, fault.repro, self.workshop, self.plan, fault.why)
            if any(each.remedy == cure.remedy for each in plan[len(self.plan) :]):
                ranked.append((seen[cure.remedy], plan))
                seen[cure.remedy] += 1
        most = min(max(self._session.jobs, _FINALISTS[0]), _FINALISTS[-1])
        return list(dict.fromkeys(plan for _, plan in sorted(ranked, key=lambda e: e[0])))[:most]

    def _adopt(self, plans: Sequence[Plan], trouble: _Trouble | None) -> bool:
        plans = [each for each in dict.fromkeys(plans) if each != self.plan]
        if self.faults.blockers and trouble:
            # The whole cannot pass, so the next check of the rest has to show whether it helped.
            plan = next(
                (e for e in plans if self.judge.keeps_the_function(e, trouble.sample)), None
            )
        else:
            before = trouble and Grade(trouble.sample, Observation((trouble.failure,)))
            plan = self._chooser.best(plans, self._grade, before)
        self.plan = self.plan if plan is None else plan
        return plan is not None

    def _prevent_overflow(self, trouble: _Trouble | None) -> bool:
        """Deal with every tensor that FP16 is too small for, once for each set of samples."""
        session, workshop, plan = self._session, self.workshop, self.plan
        is_open = workshop.has_low_precision and self._room_for != self._samples
        if not (is_open and isinstance(session.oracle, DifferentialOracle)):
            return False
        self.report_progress("ranges")
        self._room_for = self._samples
        is_lowered = session.options.convert == "fp16" or session.options.fp16
        plan = tuple(each for each in plan if each.basis != "headroom")
        samples = [workshop.unconverted(plan, each) for each in self._samples]
        room = Headroom(samples, session.sides, session.oracle, is_lowered)
        if not (room.overflows or (room.tensors and (workshop.converts or self.room))):
            return False
        self.room = room
        return self._adopt([room.rescaled(workshop, plan), room.in_fp32(workshop, plan)], trouble)

    def _raise_precision(self, trouble: _Trouble | Grade) -> bool:
        """Give more of the model a higher precision, if that is enough, with a margin at best."""
        self.report_progress("precision")
        rungs = higher_precision.rungs(
            self.workshop, self.plan, trouble.sample, self._session.float_model
        )
        passing = []
        for plan in (each for each in rungs if each != self.plan):
            grade = self._grade(plan)
            if grade.has_margin:
                self.plan = plan
                return True
            passing += [plan] * grade.passes
        if passing and isinstance(trouble, _Trouble):
            self.plan = passing[0]
            return True
        return False

    def _refine(self) -> _Trouble | None:
        """Take back what a passing plan does not need. Returns a held-back sample that fails."""
        grade = self._grade(self.plan)
        if self.workshop.converts and not grade.has_margin and self._raise_precision(grade):
            self.passing.append(self.plan)
        self.report_progress("take back")
        scheduler = self._run.cursor.scheduler
        pruner = Pruner(self.workshop, self._grade, self._session.sides, scheduler)
        self.is_minimal = False
        self.plan = kept_where_blind(self.plan, self._samples, self.judge, scheduler)
        self.passing.append(self.plan)
        for self.plan in pruner.smaller(self.plan):  # noqa: B020
            self.passing.append(self.plan)
        self.is_minimal = pruner.is_minimal
        return self._held_back_trouble() if self._held else None

    def _held_back_trouble(self) -> _Trouble | None:
        self.report_progress("held-back samples")
        grade, cases = self.judge.grade(self.plan, self._held), self._session.cases
        failed = self.held_back.failed if self.held_back else ()
        if grade.failure:
            self._held.remove(grade.sample)
            self.passing.clear()
            failed += (cases.index(grade.sample) + 1,)
        numbers = tuple(cases.index(each) + 1 for each in self._held)
        error = grade.error if grade.passes else None
        self.held_back = HeldBack(samples=numbers, error=error, failed=failed)
        return _trouble_in(grade)


def _trouble_in(grade: Grade) -> _Trouble | None:
    return _Trouble(grade.sample, grade.failure) if grade.failure else None
