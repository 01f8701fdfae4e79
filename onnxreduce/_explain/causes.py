"""Run the experiments, on a repro or on a whole model, and settle on a verdict."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from onnxreduce._core import files, routes
from onnxreduce._core.errors import OnnxReduceError
from onnxreduce._core.files import TIMING_CACHE
from onnxreduce._core.results import Cause, Diagnosis
from onnxreduce._core.threads import both
from onnxreduce._core.trial import Sought
from onnxreduce._explain.conversion import diagnosis_of_a_conversion
from onnxreduce._explain.lab import Answer, Lab, OtherCause, Question, Setting, Workarounds
from onnxreduce._graph.source import Uncarvable
from onnxreduce._judge.verdict import Job
from onnxreduce._session.first_check import admit_checks, first_check
from onnxreduce._session.session import Session

# Modules of `experiments`. Where several point to a cause, the earliest leads.
_EXPERIMENTS = (
    "unwritten declared_shapes sane_reference undefined overflow calibration saturation "
    "double_precision edge tf32 support optimizer quantization compiler_pass fusion inside "
    "half_precision third_opinion regression levels drift core random_inputs"
)
# Those that can find a setting with which the failure is gone, in the same order.
_OF_SETTINGS = "overflow calibration saturation tf32 optimizer compiler_pass half_precision levels"
# Where tactics are timed these run alone, because other work on the GPU changes which win.
_OF_TACTICS = ("rebuilds", "tactic")


def diagnose_session(
    session: Session, directory: Path | None, workarounds: Workarounds
) -> Diagnosis:
    admit_checks(session)
    first, judge = first_check(session), session.judge
    session.scheduler.abandon()
    if first.harm:
        return diagnosis_of_a_conversion(first.harm, session.samples.generated)
    if not first.verdict.fails:
        return Diagnosis(verdict="passes", summary=" ".join(session.notes))
    case, sought = first.verdict.sample, Sought.leading(first.verdict.seen)
    is_flaky, job = first.verdict.builds > len(session.cases), Job(case, {"verbose": True})
    if not (evidence := judge.failing_evidence(job, sought, 1)):
        is_flaky, evidence = True, judge.failing_evidence(job, sought, 4 * judge.repeats - 1)
    if not (evidence and (failure := sought.find(evidence.observation))):
        return Diagnosis(
            verdict="unknown", summary="The model failed once, and not again when it was rerun."
        )
    if directory is not None:
        directory.mkdir(parents=True, exist_ok=True)
    source = session.sides.source(case)
    lab = Lab(session, source, source, evidence, failure, session.nodes == 1, is_flaky)
    return explain(lab, directory, workarounds)[0]


def explain(
    lab: Lab, directory: Path | None, workarounds: Workarounds | None
) -> tuple[Diagnosis, list[Setting]]:
    """The diagnosis, and the settings that helped. `directory` gets any files that come of it."""
    alone = _OF_TACTICS if lab.sides.times_tactics or lab.is_flaky else ()
    together = [name for name in (*_EXPERIMENTS.split(), *_OF_TACTICS) if name not in alone]
    results = lab.session.scheduler.each(lambda name: _attempt(name, lab), together)
    results += [_attempt(name, lab) for name in alone]
    answers = [each for each in results if each is not None]
    for answer in answers:
        if answer.timing_cache and directory and not (directory / TIMING_CACHE).exists():
            files.write_bytes(directory / TIMING_CACHE, answer.timing_cache)
    verdict, summary = _conclude(lab, answers)
    helpful = [each for answer in answers for each in answer.remedies]
    diagnosis = Diagnosis(
        verdict=verdict,
        summary=summary,
        experiments=tuple(answer.experiment for answer in answers),
        fusions=tuple(group for answer in answers for group in answer.fusions),
        workarounds=workarounds(lab, helpful, directory) if workarounds else (),
    )
    return diagnosis, helpful


def try_workarounds(lab: Lab, workarounds: Workarounds) -> None:
    """Only the experiments and the builds that the diagnosis needs for its workarounds."""

    def with_settings() -> None:
        answers = lab.session.scheduler.each(lambda e: _attempt(e, lab), _OF_SETTINGS.split())
        workarounds(lab, [e for answer in filter(None, answers) for e in answer.remedies], None)

    # A change to the model can be looked for before the helpful settings are known.
    both(with_settings, lambda: workarounds(lab, (), None))


def _attempt(name: str, lab: Lab) -> Answer | None:
    experiment = import_module(f"onnxreduce._explain.experiments.{name}")
    question: Question = experiment.QUESTION
    run: Callable[[Lab], Answer | None] = experiment.run
    try:
        return run(lab)
    except (OnnxReduceError, Uncarvable) as error:
        reason = lab.session.scheduler.budget.spent or type(error).__name__
        answer = question.answer("untested", f"The experiment could not finish ({reason}).")
        return replace(answer, is_finished=False)


def _conclude(lab: Lab, answers: Sequence[Answer]) -> tuple[Cause, str]:
    causes = [each for each in answers if each.cause is not None]
    if any(each.is_decisive for each in causes):
        # Where the model leaves a result undefined, neither side is wrong.
        kept: set[Cause | None] = {"model-problem"}
        # An overflow says more of a loss of precision than that no node is wrong.
        kept |= {each.cause for each in causes if each.is_decisive} & {"precision-loss"}
        causes = [each for each in causes if each.is_decisive or each.cause in kept]
    if lab.failure.rounding:
        # An error that rounding explains is no bug, whichever setting happens to hide it.
        causes = [each for each in causes if each.cause != "runtime-bug"]
    if causes and causes[0].cause is not None:
        verdict = causes[0].cause
        findings = [e.finding or e.experiment.evidence for e in causes if e.cause == verdict]
        summary = " ".join(findings[:2])
        if verdict == "runtime-bug" and (doubt := _not_ruled_out(lab, answers)):
            return "unknown", f"{summary} But {doubt}, so this may not be a bug."
        if verdict == "runtime-bug":
            summary = " ".join([summary, *_of_the_switches(answers, summary)])
        return verdict, summary
    if lab.failure.rounding:
        return "precision-loss", "Rounding at the precisions in use explains an error of this size."
    if lab.is_mismatch and not lab.failure.rounding_untested:
        summary = "The error is larger than rounding explains, but no experiment found its cause."
        return "unknown", summary
    return "unknown", "No experiment found the cause."


def _of_the_switches(answers: Sequence[Answer], summary: str) -> list[str]:
    """A triager asks for the pass, so a bug's summary always says what the switches did."""
    tried = (each.experiment for each in answers if each.question.name == routes.EXPERIMENT)
    return [e.evidence for e in tried if e.outcome != "untested" and e.evidence not in summary]


def _not_ruled_out(lab: Lab, answers: Sequence[Answer]) -> str:
    """What else could be to blame and was not tested; empty if nothing."""
    if lab.failure.rounding_untested:
        return "rounding could not be tested"
    unfinished = (each.question for each in answers if not each.is_finished)
    names = [each.name for each in unfinished if isinstance(each, OtherCause)]
    return f"the experiment {names[0]} did not finish" if names else ""
