"""`check`: does the model fail, where, and by how much."""

from dataclasses import replace

from onnxreduce._core.results import CheckResult
from onnxreduce._core.words import ONLY_BUILT
from onnxreduce._explain.appearance import appearance_in
from onnxreduce._judge.criterion import differences
from onnxreduce._session.first_check import admit_checks, first_check
from onnxreduce._session.session import Session


def check_session(session: Session) -> CheckResult:
    admit_checks(session)
    verdict, loss = first_check(session)
    case, failures = verdict.sample, verdict.seen.failures
    evidence = verdict.evidence or session.judge.evidence_of_whole(case)
    if session.purpose == "replay" and session.saved:
        # They are a repro's expected.npz, and the run that wrote it has weighed rounding.
        failures = tuple(replace(each, rounding_untested=False) for each in failures)
    parts = {each.output: each.part for each in evidence.observation.failures}
    criteria = {name: each.within(parts.get(name)) for name, each in evidence.criteria.items()}
    measured = differences(evidence.expected, evidence.actual, criteria)
    if loss and (loss.failures or not failures):
        case, measured = loss.comparison.case, loss.differences
        failures = tuple(each for each, _ in loss.failures)
    elif failures and (looks := appearance_in(evidence, failures[0])):
        session.note(f"In {failures[0].output!r}, {looks[0].lower()}{looks[1:]}")
    if failures and (sample := session.sample_label(case)):
        session.note(f"{sample} fails.")
    if session.options.build_only and not failures:
        session.note(ONLY_BUILT)
    return CheckResult(
        failures=failures,
        differences=measured,
        attempts=verdict.builds,
        environment=session.environment,
        notes=tuple(session.notes),
        conversion=session.conversion,
        score=verdict.score,
    )
