"""The session of `reduce` or `fix`, which adds a run folder, a journal and progress reports."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from onnxreduce._core.failure import Failure
from onnxreduce._core.files import OF_A_FIX, OF_A_REPRO, REPORTS
from onnxreduce._core.options import Options, has_own_judge
from onnxreduce._core.repro_pattern import Pattern
from onnxreduce._core.results import FixResult, Progress, Result
from onnxreduce._core.settings import DEFAULTS
from onnxreduce._core.trial import Trial
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.source import Source
from onnxreduce._graph.space import OnnxSpace
from onnxreduce._hosted import system
from onnxreduce._inputs.expected import expected_paths
from onnxreduce._inputs.samples import Inputs, input_paths
from onnxreduce._judge.users_check import reads_fixed_path
from onnxreduce._judge.verdict import Job
from onnxreduce._run.folder import RunFolder
from onnxreduce._run.journal import Journal
from onnxreduce._run.workers import Workers
from onnxreduce._session.fingerprint import fingerprint
from onnxreduce._session.session import Model, Session
from onnxreduce._session.unsuitable_settings import require_convertible

_MOST_JOBS_TO_SUGGEST = 8
_Result = TypeVar("_Result", Result, FixResult)


class RunSession(Session):
    def __init__(
        self, model: Model, inputs: Inputs, options: Options, folder: RunFolder, workers: Workers
    ) -> None:
        sources = [model, *input_paths(inputs), options.timing_cache, options.calibration_cache]
        sources += [options.reference_model, *expected_paths(options)]
        folder.require_apart(sources, (*REPORTS, *(OF_A_FIX if options.fix else OF_A_REPRO)))
        folder.expect(anonymous=options.anonymize)
        super().__init__(model, inputs, options, workers, "shrink")
        self.folder = folder
        self.on_progress: Callable[[Progress], None] | None = None
        self.patterns: Sequence[Pattern] = ()
        """Those of a batch's repros so far. A search tries their places in this model first."""

    def resume(self) -> None:
        """Take up the folder's journal, with the checks of any earlier run of the same job."""
        if self.options.convert:
            require_convertible(self.sides, self.cases[0], self.options.convert)
        self.report_progress("first check")
        self.folder.adopt(fingerprint(self))
        if has_own_judge(self.options):
            self.folder.forget_a_pass()
        self.notes += self.folder.notes
        self.scheduler.journal = journal = Journal(self.folder.journal)
        if self.judge.check is None:
            journal.forget_outdated(case.key for case in self.cases)
        # The other workers start while the first check runs.
        for side in self.sides.in_use:
            self.sides.workers.warm(side, self.scheduler.jobs)

    def about(self, case: Case, settings: Mapping[str, Any]) -> RunSession:
        """The same run for a changed model, as its one sample, on a target with these settings."""
        other = copy.copy(self)
        known = {name: value for name, value in settings.items() if name in DEFAULTS}
        other.options = replace(self.options, **known, fix=False, convert=None, freeze=())
        other.notes, other.saved, other.conversion = [], None, None
        if settings or case not in self.cases:
            target = self.sides.target.having(**settings)
            variant = repr(sorted(settings.items())) if settings else ""
            other.judge = self.judge.on(target, variant, protos.all_names(case.model))
            other.cases, other.nodes = [case], case.size.nodes
        return other

    def space(self, source: Source, whole: Case | None = None) -> OnnxSpace:
        """The models that the search may ask for. `whole` is one that awaits its first check."""

        def trial(case: Case) -> Trial:
            return self.judge.trial(Job(case, is_whole=case is whole))

        return OnnxSpace(trial, self.options.fp16, partial(self.probe.bears_rewrites, source))

    def report_progress(
        self, phase: str, failure: Failure | None = None, nodes: int | None = None
    ) -> None:
        if self.on_progress:
            checks, seconds = self.scheduler.journal.checks, self.scheduler.budget.elapsed
            state = Progress(phase, nodes or self.nodes, self.nodes, checks, seconds, failure)
            self.on_progress(replace(state, hint=self._hint() if failure else ""))

    def _hint(self) -> str:
        """A check of the user's runs one at a time, since it may not bear a second beside it."""
        jobs = min(system.cores(), _MOST_JOBS_TO_SUGGEST)
        if self.options.check is None or self.options.jobs or jobs == 1:
            return ""
        if reads_fixed_path(self.options):
            return f"faster with {{model}} in --check and --jobs {jobs}"
        return f"faster with --jobs {jobs}, if your checks can run side by side"

    def result_fields(self) -> dict[str, Any]:
        """What the results of `reduce` and `fix` both say of the run so far."""
        return {
            "model": self.name,
            "original_nodes": self.nodes,
            "environment": self.environment,
            "options": self.options.portable(),
            "checks": self.scheduler.journal.checks,
            "seconds": round(self.scheduler.budget.elapsed, 2),
            "notes": tuple(dict.fromkeys(self.notes)),
        }

    def result(self, directory: Path) -> Result:
        """The result of `reduce` as it stands with no repro."""
        journal = self.scheduler.journal
        return Result(
            **self.result_fields(),
            status="passes",
            directory=directory,
            resumed_checks=journal.resumed,
            work=round(journal.nodes_built / max(1, self.nodes), 3),
            conversion=self.conversion,
        )

    def publish(self, draft: Path, result: _Result) -> _Result:
        """Move the drafted files into the result's directory. Adds any note on the folder."""
        self.folder.publish(draft, result.directory, self.scheduler.budget.spent)
        return replace(result, notes=tuple(dict.fromkeys((*result.notes, *self.folder.notes))))
