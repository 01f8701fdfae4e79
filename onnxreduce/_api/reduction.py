"""The reduction of one fault: search, verify the written files, then explain and report."""

import contextlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxreduce._api import side_files, wrong_values
from onnxreduce._api.anonymize import anonymized, why_not_to_share
from onnxreduce._api.final_check import FinalCheck
from onnxreduce._api.needless import needless_settings
from onnxreduce._api.outcome import base_result, with_attribution, with_repro
from onnxreduce._api.session import Session
from onnxreduce._core import files
from onnxreduce._core.candidate import Candidate
from onnxreduce._core.errors import Stopped
from onnxreduce._core.file_names import TIMING_CACHE
from onnxreduce._core.observation import Observation
from onnxreduce._core.results import (
    Diagnosis,
    Progress,
    Result,
    Status,
)
from onnxreduce._diagnose.diagnose import diagnose
from onnxreduce._diagnose.experiments.third_opinion import EVALUATOR
from onnxreduce._diagnose.lab import Lab, Setting
from onnxreduce._fix.workarounds import workarounds
from onnxreduce._graph import protos, weights
from onnxreduce._graph.case import Case
from onnxreduce._graph.rename import renamed
from onnxreduce._graph.space import case_of, source_of
from onnxreduce._oracle.oracle import Evidence
from onnxreduce._report import wording, write
from onnxreduce._report.finding import Finding
from onnxreduce._search import strategy
from onnxreduce._search.attribution.hunt import Attribution, Hunt
from onnxreduce._search.attribution.repair import failing_sites
from onnxreduce._search.attribution.sites import Site
from onnxreduce._search.cursor import JournalCursor
from onnxreduce._search.passes.delete import unchecked_removals
from onnxreduce._search.search import Search, Step
from onnxreduce._search.space import Space

_NEARLY_DONE = 16


class Reduction:
    """Takes one failure from its first check to a verified repro, and keeps the folder current."""

    def __init__(
        self,
        session: Session,
        cursor: JournalCursor,
        space: Space,
        start: Candidate,
        first: Observation,
        directory: Path,
        progress: Callable[[Progress], None],
    ) -> None:
        self.space = space
        self.start = start
        self.source = source_of(start)
        self._session = session
        self._cursor = cursor
        self._scheduler = cursor.scheduler
        self._first = first
        self._directory = directory
        self._draft = session.folder.new_draft()
        self._progress = progress
        self._search = Search(cursor, space, start, first, session.repeats)
        self._hunt = Hunt(
            session.in_place,
            keep_values=session.options.keep_values,
            uncut=None if start == self.source.whole else self.source.whole,
        )
        self._attribution: Attribution | None = None
        self._unfinished: list[str] = []
        self._renamed: Candidate | None = None
        self._saved: Step | None = None
        self._evidence: Evidence | None = None
        self._needless: dict[str, Any] = {}
        self.result = self._describe("running")
        self.helpful_settings: list[Setting] | None = None
        """Set once it is diagnosed."""

    @property
    def _repro(self) -> Candidate:
        return self._renamed or self._search.best

    @property
    def _is_diagnosed(self) -> bool:
        return self._session.options.diagnose and self._session.oracle.has_settings

    def search_and_verify(self) -> None:
        self._use_own_timings()
        with self._cursor.announcing(self._checkpoint):
            status, notes = self._shrink()
            self._scheduler.abandon()
            self._verify(status, notes)

    @property
    def has_a_culprit(self) -> bool:
        """False if it is mere rounding, or if every smaller model was refuted."""
        found = self._attribution
        is_refuted = self._hunt.is_stuck or found is None or found.assessment.standing == "refuted"
        return self.result.verified and not is_refuted

    def note_sample(self, case: Case) -> None:
        if (sample := self._session.sample_label(case)) and self.result.verified:
            self.result = replace(self.result, notes=(f"{sample} was used.", *self.result.notes))

    def publish(self, further: Sequence[Result], *, with_workarounds: bool = True) -> Result:
        """Diagnose the verified repro and write its reports; or say that there is none."""
        session = self._session
        if not self.result.verified or self._evidence is None:
            write.summary(draft := session.folder.new_draft(), self.result)
            return session.publish(draft, self.result)
        self._use_own_timings()
        is_pinned = (self._draft / TIMING_CACHE).exists()
        diagnosis = self._diagnose(with_workarounds)
        if session.options.anonymize and not is_pinned:
            (self._draft / TIMING_CACHE).unlink(missing_ok=True)
        looks = self.result.appearance
        if diagnosis and not looks and not session.options.anonymize:
            looks = wrong_values.before_cropping(self._search, session.trials, self._scheduler)
        latest = base_result(session, self._scheduler, self._directory)
        is_cut_short = bool(self._is_diagnosed and self._scheduler.budget.spent)
        unfinished = self.result.unfinished + ("diagnosis",) * is_cut_short
        self.result = replace(
            self.result,
            further=tuple(further),
            appearance=looks,
            diagnosis=diagnosis,
            needs_timing_cache=(self._draft / TIMING_CACHE).exists(),
            checks=latest.checks,
            work=latest.work,
            unfinished=unfinished,
            notes=(
                *self.result.notes,
                *wording.unfinished(unfinished, self._scheduler.budget.spent),
            ),
        )
        if session.options.anonymize and (reason := why_not_to_share(self.result)):
            self.result = replace(self.result, notes=(*self.result.notes, reason))
            write.summary(self._draft, self.result, reason)
            return session.publish(self._draft, self.result)
        if session.options.anonymize:
            self._anonymize()
        else:
            others = side_files.save(self._search, self._draft)
            self.result = replace(self.result, other_failures=others)
        result = replace(self.result, seconds=round(self._scheduler.budget.elapsed, 2))
        original = None if session.options.anonymize else self.source.case
        sides, has_settings = session.sides, session.oracle.has_settings
        finding = Finding(
            result,
            self._draft,
            case_of(self._repro),
            sides.scratch.folder,
            original,
            self._evidence,
            sides.target.having(**self._needless) if has_settings else None,
            sides.baseline,
            sides.traits if has_settings else {},
        )
        published = session.publish(self._draft, write.reports(finding))
        # The search for further faults goes on in the model, with its own names.
        session.oracle.follow_renaming({})
        return published

    def lab(self) -> Lab:
        """For experiments on the verified repro."""
        result, rebase = self.result, self._search.space.rebase
        assert self._evidence and result.failure
        return self._session.lab(
            self._scheduler,
            source_of(rebase(self._search.best)),
            source_of(rebase(self.start)),
            self._evidence,
            result.failure,
            is_minimal=result.status == "reduced" or len(result.nodes) == 1,
            flaky=result.failed_builds < result.builds,
        )

    def failing_sites(self) -> list[Site]:
        return failing_sites(self._search, self.start)

    def _use_own_timings(self) -> None:
        sides, failure = self._session.sides, self._first.failures[0]
        # A worker that died with the failing engine took its tactics along.
        sides.timings.is_off = failure.kind in ("crash", "hang") and failure.stage != "build"
        folder = self._session.folder.timings
        sides.timings.keep_in(folder / f"{self._search.steps[0].trial.key}.cache")

    def _diagnose(self, with_workarounds: bool) -> Diagnosis | None:
        if not self._is_diagnosed or self._scheduler.budget.spent:
            return None
        self._report_progress("diagnose")
        lab = self.lab()
        found, self.helpful_settings = diagnose(lab, self._draft)
        if not with_workarounds:
            return found
        tried = workarounds(lab, self._session.oracle, self.helpful_settings, self._draft)
        return replace(found, workarounds=tried)

    def _anonymize(self) -> None:
        search, oracle, before = self._search, self._session.oracle, self.result
        case, names = renamed(case_of(search.best))
        oracle.follow_renaming(names)
        self._renamed = self.source.derived(case).whole
        failure = self._check_written_files(before.status).failure
        if failure is None:
            self._renamed = None
            write.repro(self._draft, case_of(search.best), self.source.scratch.folder)
        else:
            now = self._describe(before.status)
            self.result = replace(
                before,
                failure=failure,
                nodes=tuple(replace(node, position=None, exported_from="") for node in now.nodes),
                profile=now.profile,
                repro_bytes=write.repro_bytes(self._draft),
            )
        oracle.follow_renaming(names if failure else {})
        repro = source_of(search.space.rebase(self._repro))
        original = self.source.case.model
        dims = (dim for each in original.graph.input for dim in protos.dims(each.type) or ())
        old_names = (
            protos.all_names(original) | names.keys() | {d for d in dims if isinstance(d, str)}
        )
        self.result = anonymized(self.result, repro, names if failure else None, old_names)

    def discard(self) -> None:
        shutil.rmtree(self._draft)

    def culprits(self) -> set[int]:
        """The nodes of the original's main graph that are in the repro, or hold one that is."""
        return {origin[0] for origin in self._search.best.origins}

    def _shrink(self) -> tuple[Status, list[str]]:
        search, anonymize = self._search, self._session.options.anonymize
        status: Status = "partial"
        self._unfinished = ["search", *["anonymize"] * anonymize]
        with contextlib.suppress(Stopped):
            status, self._attribution = self._hunt.run(search)
            self._unfinished.remove("search")
            if anonymize and status != "no-local-culprit":
                self._make_values_synthetic()
            self._unfinished = []
            if status == "reduced":
                search.enter("settings")
                self._needless = needless_settings(self._session, search)
        if status != "partial" or "search" in self._unfinished:
            return status, []
        if self._hunt.is_stuck:
            return status, ["No smaller model was found that shows the original's own failure."]
        return status, ["Checks were too erratic to finish. A higher --repeats may help."]

    def _make_values_synthetic(self) -> None:
        # In a fork, since a check that does not hold up would undo steps of the search as well.
        with self._search.fork() as fork:
            strategy.make_values_synthetic(fork)
            if len(fork.steps) >= len(self._search.steps):
                self._search.take_over(fork)

    def _verify(self, status: Status, notes: list[str]) -> None:
        search = self._search
        while True:
            if status == "partial":
                # The search did not get as far as this, and no repro goes without it.
                with self._scheduler.budget.overtime():
                    self._attribution = self._hunt.settle_for_partial(search)
            self._report_progress("verify")
            found = self._check_written_files(status)
            failure, failed, total = found.failure, found.failed, found.builds
            if failure is not None:
                break
            if self._needless:
                self._needless = {}
                continue
            if len(search.steps) == 1:
                note = f"The model failed in {failed} of {total} builds: too rarely to reduce."
                self.result = base_result(self._session, self._scheduler, self._directory)
                self.result = replace(self.result, notes=(*self.result.notes, note))
                return
            search.rewind(len(search.steps) - 1)
            status, notes = "partial", ["A smaller model failed, but not again in a fresh process."]
        result = with_attribution(self._describe(status), self._attribution)
        if unchecked := unchecked_removals(search) if status == "reduced" else 0:
            notes = [
                *notes,
                f"It could not be checked without {unchecked} of its nodes, which may be needless.",
            ]
        self.result = replace(
            result,
            unfinished=tuple(self._unfinished),
            failure=failure,
            appearance=wrong_values.seen_in(self._evidence, failure),
            verified=True,
            seconds_to_repro=result.seconds,
            minimal=status == "reduced" and not unchecked,
            repro_bytes=write.repro_bytes(self._draft),
            needless_settings=tuple(self._needless),
            failed_builds=failed,
            builds=total,
            notes=(*result.notes, *self._hunt.notes, *notes, *filter(None, [found.note])),
        )

    def _check_written_files(self, status: Status) -> FinalCheck:
        session, search = self._session, self._search
        found = FinalCheck(session, self._draft, search.sought, self._needless)
        # The search's builds count if they had the same names, settings and chance of tactics.
        if not (self._renamed or self._needless or session.sides.times_tactics):
            found.failed, found.builds = search.tally()
        # Where builds can differ, one failure may be a fluke: a flaky or shrunk model fails thrice.
        wanted = 1 if session.repeats == 1 else 3 if search.flaky or len(search.steps) > 1 else 2
        self._saved = search.steps[-1]
        found.may_pin = not self._renamed
        found.run(case_of(self._repro), wanted, 0 if status == "reduced" else 1 / 4)
        self._evidence = found.evidence or self._evidence
        return found

    def _checkpoint(self) -> None:
        """Before new checks start: say how far the search is, and save its best if that is new."""
        step = self._search.steps[-1]
        self._report_progress()
        # Classic TensorRT takes seconds to start, and a search may be over by then.
        if step.nodes <= _NEARLY_DONE or self._session.sides.times_tactics:
            for side in self._session.oracle.sides_in_use:
                self._session.sides.workers.reserve(side)
            if self._is_diagnosed and self._search.failure.output is not None:
                self._session.sides.workers.warm(EVALUATOR)
        folder = self._session.folder
        is_new = self._saved is None or step.checks != self._saved.checks
        if is_new and self._directory == folder.path:
            case, draft = case_of(step.candidate), folder.new_draft()
            if side_files.is_large(case):
                files.write_npz(draft / "inputs.npz", case.feeds)
                weights.save_linked(case.model, draft / "repro.onnx")
            else:
                write.repro(draft, case, folder.scratch)
            write.json_report(draft, self._describe("running"))
            folder.checkpoint(draft)
            self._saved = step

    def _report_progress(self, phase: str = "") -> None:
        checks, seconds = self._scheduler.journal.checks, self._scheduler.budget.elapsed
        searching, nodes = self._search.activity
        failure = self._first.failures[0]
        self._progress(
            Progress(phase or searching, nodes, self._session.nodes, checks, seconds, failure)
        )

    def _describe(self, status: Status) -> Result:
        base = base_result(self._session, self._scheduler, self._directory)
        base = replace(base, status=status, original_failure=self._first.failures[0])
        return with_repro(base, self._search, case_of(self._repro), self._session.exported_from)
