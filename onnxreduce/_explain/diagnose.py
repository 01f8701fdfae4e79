"""`diagnose`: the experiments on a whole model, with no reduction."""

from pathlib import Path

from onnxreduce._core.observation import Sought
from onnxreduce._core.results import Diagnosis
from onnxreduce._explain.causes import explain
from onnxreduce._explain.conversion import diagnosis_of_a_conversion
from onnxreduce._explain.lab import Lab, Workarounds
from onnxreduce._judge.verdict import Job
from onnxreduce._session.first_check import admit_checks, first_check
from onnxreduce._session.session import Session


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
        return Diagnosis(verdict="unknown", summary="It failed once, and then never again.")
    if directory is not None:
        directory.mkdir(parents=True, exist_ok=True)
    source = session.sides.source(case)
    lab = Lab(session, source, source, evidence, failure, session.nodes == 1, is_flaky)
    return explain(lab, directory, workarounds)[0]
