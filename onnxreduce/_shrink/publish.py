"""The end of one fault's reduction: diagnose its repro, anonymise it if asked, and report."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxreduce._core import files
from onnxreduce._core.candidate import Candidate
from onnxreduce._core.errors import OnnxReduceError
from onnxreduce._core.files import TIMING_CACHE
from onnxreduce._core.results import OtherFailure, Result
from onnxreduce._explain.appearance import appearance_in
from onnxreduce._explain.causes import explain
from onnxreduce._explain.lab import Workarounds
from onnxreduce._graph import weights
from onnxreduce._graph.space import case_of, source_of
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.verdict import Evidence, Job
from onnxreduce._report import wording, write
from onnxreduce._report.finding import Finding
from onnxreduce._search.search import Search
from onnxreduce._shrink import identity
from onnxreduce._shrink.anonymize import anonymize, why_not_to_share
from onnxreduce._shrink.fault import Fault, use_own_timings

_MOST_OTHER_FAILURES = 10


def publish(
    fault: Fault, workarounds: Workarounds | None, further: Sequence[Result] = ()
) -> Result:
    """Put the fault's files into its directory, and return its final result."""
    session, draft, judge = fault.session, fault.draft, fault.session.judge
    if (verified := fault.verified) is None:
        write.summary(draft := session.folder.new_draft(), fault.result)
        return session.publish(draft, fault.result)
    use_own_timings(session, fault.search)
    diagnose(fault, workarounds)
    result = replace(_up_to_date(fault), further=tuple(further))
    result = replace(result, timing_cache_is_editable=session.sides.edits_timings)
    result, case = replace(result, fault=identity.by_cause(result)), case_of(fault.search.best)
    if not session.options.anonymize:
        result = replace(result, other_failures=_save_other_models(fault.search, draft))
    elif reason := why_not_to_share(result):
        result = replace(result, notes=(*result.notes, reason))
        write.summary(draft, result, withheld=reason)
        return session.publish(draft, result)
    else:
        result, case, judge, verified = anonymize(fault, result)
    assert verified.evidence is not None
    finding = Finding(
        result=replace(result, seconds=round(session.scheduler.budget.elapsed, 2)),
        draft=draft,
        case=case,
        scratch=session.folder.scratch,
        original=None if session.options.anonymize else fault.source.case,
        evidence=verified.evidence,
        target_side=None if judge.check else judge.sides.target.having(**fault.needless),
        baseline=judge.sides.baseline,
        traits=judge.sides.traits,
    )
    return session.publish(draft, write.reports(finding))


def diagnose(fault: Fault, workarounds: Workarounds | None) -> None:
    """Add the diagnosis to the result of a verified fault, unless that has been tried."""
    session, result, cache = fault.session, fault.result, fault.draft / TIMING_CACHE
    is_tried = result.diagnosis or "diagnosis" in result.unfinished
    if is_tried or session.judge.check or not session.options.diagnose:
        return
    if not session.scheduler.budget.spent:
        fault.report_progress("diagnose")
        is_pinned = cache.exists()
        look = partial(_appearance_before_cropping, fault.search, session.judge)
        needs_no_look = result.appearance or session.options.anonymize
        appearance = None if needs_no_look else session.judge.ahead(look)
        diagnosis, fault.helpful_settings = explain(fault.lab(), fault.draft, workarounds)
        result = replace(result, diagnosis=diagnosis)
        if session.options.anonymize and not is_pinned:
            cache.unlink(missing_ok=True)
        if appearance:
            result = replace(result, appearance=appearance())
    unfinished = ("diagnosis",) if session.scheduler.budget.spent else ()
    fault.result = replace(result, unfinished=result.unfinished + unfinished)


def _up_to_date(fault: Fault) -> Result:
    session, result = fault.session, fault.result
    latest, stop_reason = session.result(fault.directory), session.scheduler.budget.spent
    return replace(
        result,
        needs_timing_cache=(fault.draft / TIMING_CACHE).exists(),
        checks=latest.checks,
        work=latest.work,
        notes=(*result.notes, *wording.unfinished(result.unfinished, stop_reason)),
    )


def _appearance_before_cropping(search: Search, judge: Judge) -> str:
    """A repro can have too few values to show a pattern. The same nodes had more, at one build."""
    uncropped = itertools.takewhile(lambda each: each.phase != "shapes", search.steps)
    step = next((each for each in uncropped if each.nodes == search.steps[-1].nodes), None)
    if search.failure.kind != "values" or step is None or step is search.steps[-1]:
        return ""

    def looks(evidence: Evidence) -> str:
        return appearance_in(evidence, search.sought.find(evidence.observation))

    with contextlib.suppress(OnnxReduceError):
        job = Job(case_of(step.candidate), is_experiment=True, read=looks)
        if text := judge.ask([job]).seen.reading:
            return f"At the model's own shapes and values, {text[0].lower()}{text[1:]}"
    return ""


def _save_other_models(search: Search, draft: Path) -> tuple[OtherFailure, ...]:
    """Save a nearby model that passes, and those of the other failures that were met."""

    def save(candidate: Candidate, stem: str) -> str | None:
        case, path = case_of(candidate), draft / f"{stem}.onnx"
        if write.is_large(case):
            return None
        path.parent.mkdir(exist_ok=True)
        files.write_npz(path.with_suffix(".npz"), case.feeds)
        weights.save(case.model, source_of(candidate).scratch.folder, path)
        return f"{stem}.onnx"

    if search.neighbour is not None:
        save(search.neighbour, "passing")
    return tuple(
        OtherFailure(failure, len(each.nodes), save(each, f"other/{number}"))
        for number, (failure, each) in enumerate(search.others[:_MOST_OTHER_FAILURES], 1)
    )
