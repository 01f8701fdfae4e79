"""One fault on its way to a repro, and the `Result` that describes it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.failure import Failure
from onnxreduce._core.results import AttributionEvidence, HistoryStep, ReproNode, Result, Status
from onnxreduce._explain.lab import Lab, Setting
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.provenance import position_of
from onnxreduce._graph.space import case_of, source_of
from onnxreduce._judge.verdict import Job, Verdict
from onnxreduce._search.search import Search
from onnxreduce._session.run import RunSession
from onnxreduce._shrink import identity


class Fault:
    """What is known of one failure. `shrink` finds its repro, and `publish` writes its reports."""

    def __init__(
        self, session: RunSession, first: Verdict, start: Candidate, directory: Path
    ) -> None:
        """`first` is the check in which `start` failed."""
        self.session, self.start, self.directory = session, start, directory
        self.failure = first.seen.failures[0]
        """As the whole model shows it."""
        self.build_seconds = first.seen.seconds
        self.source = source_of(start)
        self.draft = session.folder.new_draft()
        space, repeats = session.space(self.source), session.judge.repeats
        self.search = Search(session.cursor, space, start, first.seen, repeats, session.patterns)
        self.result = self.describe("running")
        self.verified: Verdict | None = None
        """The run in which the written repro failed, under the user's own names."""
        self.needless: dict[str, Any] = {}
        """The default of each of the user's settings that the repro fails without."""
        self.has_a_culprit = False
        """False if it is mere rounding, or if every smaller model was refuted."""
        self.helpful_settings: list[Setting] | None = None
        """Set once it is diagnosed."""

    @property
    def likeness(self) -> str:
        """Equal for repros that are so alike that one diagnosis serves both."""
        return identity.by_operators(self.result)

    def describe(self, status: Status, repro: Case | None = None) -> Result:
        """The result as it stands, for the search's best unless another repro is given."""
        search, result = self.search, self.session.result(self.directory)
        steps = dict.fromkeys(HistoryStep(s.phase, s.nodes, s.checks) for s in search.steps)
        result = replace(result, status=status, original_failure=self.failure, history=tuple(steps))
        repro = repro or case_of(search.best)
        return with_repro(result, repro, search.failure, self.session.exported_from)

    def report_progress(self, phase: str = "") -> None:
        searching, nodes = self.search.activity
        self.session.report_progress(phase or searching, self.failure, nodes)

    def lab(self) -> Lab:
        """For experiments on the verified repro."""
        result, verified, rebase = self.result, self.verified, self.search.space.rebase
        assert verified and verified.evidence and verified.failure
        repro, original = (source_of(rebase(each)) for each in (self.search.best, self.start))
        is_minimal = result.status == "reduced" or len(result.nodes) == 1
        is_flaky = result.failed_builds < result.builds
        seen = verified.evidence, verified.failure
        return Lab(self.session, repro, original, *seen, is_minimal, is_flaky)

    def rehearse(self, search: Search, work: Callable[[Lab], object]) -> None:
        """Make experiments on the best as it stands, in the background, for the journal to have."""
        session, sought, is_flaky = self.session, search.sought, search.flaky
        repro, original = (source_of(search.space.rebase(e)) for e in (search.best, self.start))

        def in_a_lab() -> None:
            evidence = session.judge.examine(Job(repro.case, {"verbose": True}))
            if failure := sought.find(evidence.observation):
                work(Lab(session, repro, original, evidence, failure, True, is_flaky))

        session.scheduler.rehearse(in_a_lab)

    def note_sample(self, case: Case) -> None:
        if (sample := self.session.sample_label(case)) and self.result.verified:
            self.result = replace(self.result, notes=(f"{sample} was used.", *self.result.notes))


def use_own_timings(session: RunSession, search: Search) -> None:
    """Have the builds from now on share the timing cache of this search."""
    timings, first = session.sides.timings, search.steps[0]
    # A worker that died with the failing engine took its tactics along.
    timings.is_off = first.failure.kind in ("crash", "hang") and first.failure.stage != "build"
    timings.keep_in(session.folder.timings / f"{first.trial.key}.cache")


def with_repro(
    result: Result, case: Case, failure: Failure, exported_from: Mapping[str, str]
) -> Result:
    nodes = list(protos.all_nodes(case.model))
    listed = (
        ReproNode(n.name, n.op_type, position_of(n), exported_from.get(n.name, "")) for n in nodes
    )
    profile = {name: [list(each) for each in shapes] for name, shapes in case.profile.items()}
    result = replace(result, failure=failure, nodes=tuple(listed), profile=profile)
    return replace(result, fault=identity.by_operators(result))


def with_attribution(result: Result, evidence: AttributionEvidence, is_confirmed: bool) -> Result:
    result = replace(result, attribution_evidence=evidence)
    return replace(result, attribution="confirmed" if is_confirmed else "inconclusive")
