"""The search for one fault's repro, until its written files have been seen to fail."""

import contextlib
import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.errors import Stopped
from onnxreduce._core.results import AttributionEvidence, OtherSite, Result, Status
from onnxreduce._core.side import EVALUATOR
from onnxreduce._core.topology import Origin
from onnxreduce._explain.appearance import appearance_in
from onnxreduce._explain.causes import explain, try_workarounds
from onnxreduce._explain.lab import Workarounds
from onnxreduce._graph.space import case_of
from onnxreduce._judge.verdict import Verdict
from onnxreduce._report import write
from onnxreduce._search import strategy
from onnxreduce._search.attribution.hunt import Attribution, Hunt
from onnxreduce._search.passes.delete import unchecked_removals
from onnxreduce._search.search import Milestone, Search
from onnxreduce._session.run import RunSession
from onnxreduce._shrink.fault import Fault, use_own_timings, with_attribution
from onnxreduce._shrink.in_place import InPlace
from onnxreduce._shrink.needless import needless_settings
from onnxreduce._shrink.verification import verified

_NEARLY_DONE = 16
# With this many, builds that turn out to be needless hold nothing up.
_JOBS_TO_SPARE = 6
# From this on, diagnosing the repro twice takes less time than one build of the whole model.
_SLOW_SECONDS = 2


def shrink(
    session: RunSession,
    first: Verdict,
    start: Candidate,
    directory: Path,
    workarounds: Workarounds | None = None,
) -> Fault:
    """Shrink `start`, which failed in the check `first`. A stop ends it with the best so far.

    Give `workarounds` if they are going to be looked for, so that their builds can start early.
    """
    fault = Fault(session, first, start, directory)
    use_own_timings(session, fault.search)
    fault.report_progress()
    reduction = _Reduction(fault, workarounds)
    with session.cursor.announcing(reduction.checkpoint):
        reduction.search()
        if not reduction.has_builds_ahead:
            session.scheduler.abandon()
        reduction.verify()
    return fault


class _Reduction:
    def __init__(self, fault: Fault, workarounds: Workarounds | None) -> None:
        self._fault, self._session, self._search = fault, fault.session, fault.search
        judge, whole = fault.session.judge, fault.source.whole
        in_place = None if judge.check else InPlace(judge)
        uncut, options = None if fault.start == whole else whole, fault.session.options
        same_error = in_place.same_error if in_place else None
        self._hunt = Hunt(in_place, same_error, keep_values=options.keep_values, uncut=uncut)
        self._status: Status = "partial"
        self._attribution: Attribution | None = None
        self._unfinished = ["search", "anonymize"] if options.anonymize else ["search"]
        self._notes: list[str] = []
        self._checkpoint = self._search.steps[0].checks  # The user has the whole model already.
        self._workarounds = workarounds
        self._rehearsed_nodes: set[Origin] = set()
        self._search.on_milestone = self._look_ahead

    @property
    def has_builds_ahead(self) -> bool:
        """Whether checks that are under way will be of use."""
        return bool(self._workarounds and self._rehearsed_nodes) and not self._unfinished

    def _look_ahead(self, search: Search, milestone: Milestone) -> None:
        """Start the builds that come after the search, to run beside it."""
        session, fault, workarounds = self._session, self._fault, self._workarounds
        scheduler, options = session.scheduler, session.options
        # Builds side by side change each other's tactics.
        if scheduler.jobs == 1 or session.sides.times_tactics:
            return
        if milestone == "likely nodes" and scheduler.jobs < _JOBS_TO_SPARE:
            return
        is_diagnosed = options.diagnose and not session.judge.check
        workarounds = workarounds if is_diagnosed and fault.build_seconds >= _SLOW_SECONDS else None
        # Other shapes and values change no attribution, and seldom what cures the model.
        if search.best.origins != self._rehearsed_nodes:
            self._rehearsed_nodes = search.best.origins
            self._hunt.rehearse(search)
            if workarounds:
                fault.rehearse(search, partial(try_workarounds, workarounds=workarounds))
        if workarounds and milestone == "repro" and not options.anonymize:
            fault.rehearse(search, partial(explain, directory=None, workarounds=workarounds))

    def search(self) -> None:
        search = self._search
        with contextlib.suppress(Stopped):
            self._status, self._attribution = self._hunt.run(search)
            self._unfinished.remove("search")
            if self._hunt.is_stuck:
                self._notes = ["No smaller model was found that has the original model's failure."]
            elif self._status == "partial":
                self._notes = [
                    "The failure was too intermittent to finish reducing. A higher --repeats may "
                    "help."
                ]
            if self._unfinished and self._status != "no-local-culprit":
                # In a fork, since a check that does not hold up would undo the search's steps too.
                with search.fork() as fork:
                    strategy.make_values_synthetic(fork)
                    if len(fork.steps) >= len(search.steps):
                        search.take_over(fork)
            self._unfinished = []
            if self._status == "reduced":
                search.enter("settings")
                self._fault.needless = needless_settings(self._session.judge, search)

    def verify(self) -> None:
        """Go back to ever larger models until the written files of one fail."""
        fault, search = self._fault, self._search
        while True:
            if self._status == "partial":
                # The search did not get as far as this, and no repro goes without it.
                with self._session.scheduler.budget.overtime():
                    self._attribution = self._hunt.settle_for_partial(search)
            fault.report_progress("verify")
            verdict, note = verified(fault, self._session.judge, case_of(search.best), self._status)
            if verdict.failure:
                return self._conclude(verdict, note)
            if fault.needless:
                fault.needless = {}
            elif len(search.steps) > 1:
                search.rewind(len(search.steps) - 1)
                self._status = "partial"
                self._notes = [
                    "A smaller model failed during the search, but not when rerun in a new process."
                ]
            else:
                rate = f"{verdict.failed_builds} of {verdict.builds} builds"
                result = self._session.result(fault.directory)
                note = f"The model failed in {rate}, which is too rare to reduce."
                result = replace(result, status="flaky", original_failure=fault.failure)
                fault.result = replace(result, notes=(*result.notes, note))
                return None

    def checkpoint(self) -> None:
        """Before new checks start: say how far the search is, and save its best if that is new."""
        fault, session, step = self._fault, self._session, self._search.steps[-1]
        fault.report_progress()
        # Classic TensorRT takes seconds to start, and a search may be over by then.
        if step.nodes <= _NEARLY_DONE or session.sides.times_tactics:
            for side in session.sides.in_use:
                session.sides.workers.reserve(side, session.scheduler.jobs)
            if session.options.diagnose and self._search.failure.output is not None:
                session.sides.workers.warm(EVALUATOR)
        if step.checks != self._checkpoint and fault.directory == session.folder.path:
            case, draft = case_of(step.candidate), session.folder.new_draft()
            write.repro(draft, case, session.folder.scratch, linked=write.is_large(case))
            write.json_report(draft, fault.describe("running"))
            session.folder.checkpoint(draft)
            self._checkpoint = step.checks

    def _conclude(self, verdict: Verdict, timing_note: str) -> None:
        fault, attribution, is_reduced = self._fault, self._attribution, self._status == "reduced"
        result = fault.describe(self._status)
        notes = [*result.notes, *self._hunt.notes, *self._notes]
        if unchecked := unchecked_removals(self._search) if is_reduced else 0:
            nodes = f"{unchecked} of its nodes"
            notes.append(
                f"The repro could not be checked without {nodes}, which may not be needed."
            )
        if attribution:
            result = self._attributed(result, attribution)
            is_refuted = self._hunt.is_stuck or attribution.assessment.standing == "refuted"
            fault.has_a_culprit = not is_refuted
        fault.verified = verdict
        fault.result = replace(
            result,
            unfinished=tuple(self._unfinished),
            failure=verdict.failure,
            appearance=appearance_in(verdict.evidence, verdict.failure),
            stand_in=verdict.seen.stand_in,
            verified=True,
            seconds_to_repro=result.seconds,
            minimal=is_reduced and self._hunt.is_minimal and not unchecked,
            repro_bytes=write.repro_bytes(fault.draft),
            needless_settings=tuple(fault.needless),
            failed_builds=verdict.failed_builds,
            builds=verdict.builds,
            notes=tuple(filter(None, [*notes, timing_note])),
        )

    def _attributed(self, result: Result, attribution: Attribution) -> Result:
        assessment, nodes = attribution.assessment, attribution.host.topology.nodes
        has_as_many = len(result.nodes) == self._fault.source.case.size.nodes
        if has_as_many and attribution.site == attribution.host.nodes:
            if self._status == "reduced":
                return result  # The model is its own repro, so there is nothing to attribute.
            evidence = AttributionEvidence(
                "No node could be removed, so the failure has not been narrowed down."
            )
            return with_attribution(result, evidence, is_confirmed=False)
        tested = itertools.zip_longest(attribution.others, assessment.wrong_sites)
        sites = (OtherSite(tuple(nodes[i].name for i in sorted(e)), wrong) for e, wrong in tested)
        evidence = AttributionEvidence(assessment.evidence, assessment.share, tuple(sites))
        return with_attribution(result, evidence, is_confirmed=assessment.standing == "confirmed")
