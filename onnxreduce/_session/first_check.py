"""The check of the user's whole model on its samples, with which every command starts."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from onnxreduce._core.errors import BadModel, InputError, OutOfMemory, SetupError
from onnxreduce._core.failure import Failure
from onnxreduce._core.settings import TRT
from onnxreduce._core.thresholds import HARMLESS_ROUNDING
from onnxreduce._core.words import count, quoted
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._inputs.derived import Derived
from onnxreduce._judge.float_model import Loss
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.task import LOW_SCORE
from onnxreduce._judge.verdict import Job, Verdict
from onnxreduce._report import wording
from onnxreduce._run.validity import is_unsupported
from onnxreduce._session.session import Session
from onnxreduce._session.unsuitable_settings import require_suitable_settings

RANDOM_INPUTS = (
    "The inputs were random, and may lie outside the range that the model was converted for. Try "
    "real ones with --inputs before you change the model."
)


class FirstCheck(NamedTuple):
    verdict: Verdict
    """Of the first sample that fails, or else of the last one."""
    loss: Loss | None
    """Against any float model: that of a sample which the conversion harms, or the largest."""

    @property
    def harm(self) -> Loss | None:
        """The loss, if the conversion is to blame for more than is ordinary."""
        return self.loss if self.loss and self.loss.failures else None


def admit_checks(session: Session) -> None:
    """Raise if the user's own check or saved outputs would make every verdict worthless."""
    _ = session.environment
    session.probe.require_sound(session.cases[0])
    if session.saved and session.purpose in ("diagnose", "shrink"):
        session.saved.require_agreement(session.judge.examine)


def first_check(session: Session) -> FirstCheck:
    """Judge the model, and give the session its notes on what was tried."""
    judge, cursor = session.judge, session.cursor
    verdict = first_failure(session, session.cases, by_the_task=True)
    if judge.metric.task and verdict.score is not None and not session.options.fix:
        sentence = judge.metric.task.sentence(verdict.score)
        session.note(f"On {count(len(session.samples_only), 'sample')}, {sentence}.")
    if verdict.fails and session.purpose == "shrink":
        histories = (cursor.history(judge.trial(Job(case))) for case in session.cases)
        slowest = max(seen.seconds for history in histories for seen in history)
        session.sides.time_limit.pace(verdict.seen.failures[0], slowest)

    def judged(case: Case) -> Verdict:
        run = Verdict(case, cursor.observe(judge.trial(Job(case, is_whole=True))))
        return next(iter(judge.by_the_task([run])))

    if not session.options.fix:  # Its report is about the changed model.
        session.notes += session.further.tried(verdict, judged)
    if session.saved and session.purpose in ("diagnose", "shrink") and not verdict.fails:
        for case in session.samples_only:
            if failure := next(iter(judge.by_the_task([_reviewed(judge, case)]))).failure:
                raise InputError(
                    f"The target differs from --expected in {failure.output!r} "
                    f"({failure.message}), but it is within the tolerance of the reference, so "
                    "there is nothing to reduce."
                )
    cases = [e for e in session.samples_only if e is verdict.sample or not verdict.fails]
    first = FirstCheck(verdict, _worst_loss(session, cases, low := _low_score(verdict)))
    is_to_be_shrunk = session.purpose in ("diagnose", "shrink") and not session.options.fix
    if low and low is verdict.failure and is_to_be_shrunk and not first.harm:
        raise InputError(
            f"In {low.output!r}, {low.message}. But every value is within the tolerance, so there "
            "is nothing to reduce. Set a tighter one with --atol and --rtol."
        )
    return first


def first_failure(session: Session, cases: Sequence[Case], *, by_the_task: bool = False) -> Verdict:
    """The verdict on the first case that fails. Passes are repeated, as builds differ."""
    judge, cursor, builds = session.judge, session.cursor, itertools.count(1)
    is_reviewed = session.saved is not None and session.purpose in ("check", "replay")

    def run(attempt: int, case: Case) -> Verdict:
        ahead = judge.repeats - attempt if attempt and not judge.reuses_engine else 1
        trial = judge.trial(Job(case, is_whole=True, is_reviewed=is_reviewed))
        seen = cursor.observe_again(trial, ahead)
        return Verdict(case, seen, evidence=judge.kept_evidence(case), builds=next(builds))

    for attempt in range(judge.repeats):
        runs = map(partial(run, attempt), cases)
        for verdict in judge.by_the_task(runs) if by_the_task else runs:
            require_verdict(session, verdict)
            if session.purpose == "check" and verdict.evidence and verdict.evidence.remark:
                session.note(verdict.evidence.remark)
            if _low_score(verdict) or counts(session, verdict):
                if verdict.evidence:
                    # The search starts from the tactics that fail.
                    details, timings = verdict.evidence.details, session.sides.timings
                    timings.begin(details.get("timings", b""), is_pooled="is_pooled" in details)
                return verdict
    return replace(verdict, seen=replace(verdict.seen, failures=()))


def _low_score(verdict: Verdict) -> Failure | None:
    return next((each for each in verdict.seen.failures if each.signature == LOW_SCORE), None)


def counts(session: Session, verdict: Verdict) -> bool:
    """Whether it is a failure. Beside a float model, rounding is judged by what it costs."""
    is_rounding = verdict.fails and all(each.rounding for each in verdict.seen.failures)
    if is_rounding and session.float_model and verdict.sample in session.cases:
        return _reviewed(session.judge, verdict.sample).fails
    return verdict.fails


def require_verdict(session: Session, verdict: Verdict) -> None:
    """Raise if the check of a whole model says nothing of the target. Note what it excused."""
    seen, case, options = verdict.seen, verdict.sample, session.options
    if seen.unresolved:
        cause, _, detail = seen.unresolved.partition(": ")
        advice = " Free some memory, or use smaller inputs." if cause == "memory" else ""
        if advice and options.workspace is not None:
            advice += f" Or raise --workspace, which is {options.workspace} MiB."
        error = OutOfMemory if cause == "memory" else SetupError
        raise error(f"The model could not be checked: {detail}.{advice}")
    if rejection := seen.reference_error:
        on_tensorrt = seen.failures and options.target == TRT
        name = session.sides.baseline_details["runtime"]
        if not (on_tensorrt and (is_unsupported(rejection) or options.reference == TRT)):
            raise session.samples.refusal(
                f"The reference, {name}, cannot run this model on these inputs: "
                f"{rejection.strip()}\nFix the model or the inputs, or choose another --reference "
                "(tensorrt can load plugins). --build-only and --check need no reference.",
                InputError if is_unsupported(rejection) else BadModel,
            )
        refusal = f"The reference, {name}, cannot run this model"
        session.note(f"{refusal}, so the reduction relies on inferred shapes.")
    # A repro's right output may well be all NaN, or empty.
    if seen.void and isinstance(case, Derived) and case in session.cases:
        size = session.further.description(case)
        session.note(f"The result at {size} does not count, because {seen.void}.")
    elif seen.void and case in session.cases and session.purpose != "replay":
        session.void_cases.add(case)
        if len(session.void_cases) == len(session.samples_only):
            raise session.samples.refusal(
                f"Nothing can be compared, because {seen.void}. Give other inputs, mark a tensor "
                "that has values as an output, or use --build-only to see only whether it builds.",
                BadModel,
            )
        session.note(
            f"Sample {session.cases.index(case) + 1} was not compared, because {seen.void}."
        )
    if seen.stand_in:
        session.note(
            f"ONNX Runtime lacks a kernel for this model, so the reference is {seen.stand_in}."
        )
    if seen.pinned:
        session.note(
            f"The engine is valid only for the sample's value of {quoted(seen.pinned)}, which "
            "TensorRT needs to build it. If that varies, give samples that differ in it, or "
            "--min-values and --max-values."
        )
    if seen.forgiven:
        session.note(
            f"The error of {quoted(seen.forgiven)} is over the default limit, but it is below "
            f"{HARMLESS_ROUNDING:.0%} and rounding can explain it. To enforce a limit, use --atol "
            "and --rtol."
        )
    if seen.failures and case in session.cases:
        require_suitable_settings(session.judge, case, seen.failures[0])


def _reviewed(judge: Judge, sample: Case) -> Verdict:
    """The sample's latest run against the user's saved outputs or float model."""
    own = judge.evidence_of_whole(sample)
    evidence = judge.reference.review(Job(sample), own).seeing(scores=own.observation.scores)
    return Verdict(sample, evidence.observation, evidence=evidence)


def _worst_loss(session: Session, cases: Sequence[Case], low: Failure | None) -> Loss | None:
    if session.float_model is None or not cases:
        return None
    worst = None
    for case in cases:
        evidence = session.judge.evidence_of_whole(case)
        if evidence.observation.unresolved:
            require_verdict(session, Verdict(case, evidence.observation))
        loss = session.float_model.loss(case, evidence, low)
        if worst is None or loss.failures or (loss.figures.error or 0) > (worst.figures.error or 0):
            worst = loss
        if loss.failures:
            break
    assert worst is not None
    session.conversion = worst.figures
    session.notes += _notes_on(worst, session.samples.generated)
    return worst


def _notes_on(loss: Loss, inputs_generated: bool) -> Iterator[str]:
    comparison = loss.comparison
    yield wording.conversion(loss.figures)
    outputs = protos.names(comparison.case.model.graph.output)
    if unmatched := [name for name in outputs if name not in comparison.expected]:
        yield f"Not compared, because the float model has no such output: {quoted(unmatched)}."
    if not loss.failures:
        if names := [node.name for node in comparison.near_ties]:
            yield (
                f"Ordinary noise flips a near tie at {quoted(names)}. Differences that this "
                "causes do not count as failures."
            )
        return
    if inputs_generated:
        yield RANDOM_INPUTS
    if loss.is_targets_too:
        yield (
            "The target is also wrong on the converted model itself. To reduce that, leave "
            "--reference-model out."
        )
