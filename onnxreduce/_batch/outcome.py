"""From the result of `reduce` or `fix` to a job's record."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from onnxreduce._batch.record import Record, Repro
from onnxreduce._batch.task import Task
from onnxreduce._core.results import FixResult, Result
from onnxreduce._core.trial import Observation
from onnxreduce._fix import report as fix
from onnxreduce._graph import protos
from onnxreduce._judge.verdict import Job
from onnxreduce._report import wording
from onnxreduce._session.run import RunSession


def environment_of(details: Mapping[str, Any]) -> dict[str, str]:
    """A run's environment, as far as a change in it could change a result."""
    target = details["target"]
    found = {
        "target": wording.runtime_name(target),
        "reference": wording.runtime_name(details["reference"]),
        **{name: target.get(name) for name in ("gpu", "cuda", "switches")},
        **{name: details[name] for name in ("driver", "os", "python", "onnx", "onnxreduce")},
    }
    return {name: str(value) for name, value in found.items() if value}


def whole_checks(session: RunSession) -> list[Observation]:
    trials = (session.judge.trial(Job(case)) for case in session.cases)
    return [seen for trial in trials for seen in session.cursor.history(trial)]


def traits_of_the_failure(session: RunSession) -> dict[str, Any]:
    """The fields of a record that say, after the first check, what its failure may be like."""
    failures = (failure for seen in whole_checks(session) for failure in seen.failures)
    wrong = {each.output for each in failures if each.output and not each.rounding}
    operators = {each.op_type for each in protos.all_nodes(session.cases[0].model)}
    return {"operators": tuple(sorted(operators)), "wrong_outputs": len(wrong)}


def record_of(task: Task, result: Result) -> Record:
    notes = [*result.notes, *_warnings([result, *result.further])]
    record = replace(task.record, original_nodes=result.original_nodes, notes=notes, repros=[])
    record = replace(record, failure=result.original_failure)
    if result.status in ("passes", "flaky", "no-local-culprit"):
        return replace(record, state=result.status)
    if task.job.options.anonymize and result.anonymization is None:
        return replace(record, state="fails")
    repros = [_repro(task, each) for each in (result, *result.further)]
    state = "reduced" if result.status == "reduced" else "partial"
    return replace(record, state=state, repros=repros)


def record_of_a_fix(task: Task, result: FixResult) -> Record:
    is_private = task.job.options.anonymize
    reduced = (each for each in result.faults if each.status != "no-local-culprit")
    shown = [each for each in reduced if each.anonymization or not is_private]
    summary = [f"{fix.headline(result)}."] if result.needs_settings else []
    summary += [] if result.status == "passes" else fix.summary(result)
    return replace(
        task.record,
        state="needs-settings" if result.needs_settings else result.status,
        failure=result.failure,
        original_nodes=result.original_nodes,
        notes=[*summary, *result.notes, *_warnings(shown)],
        repros=[_repro(task, each) for each in shown],
    )


def _warnings(results: Iterable[Result]) -> list[str]:
    return list(filter(None, ((each.anonymization or {}).get("warning") for each in results)))


def _repro(task: Task, result: Result) -> Repro:
    assert result.failure
    diagnosis = result.diagnosis
    return Repro(
        job=task.job.name,
        fault=result.fault,
        directory=result.directory.relative_to(task.batch).as_posix(),
        failure=result.failure,
        operators=list(dict.fromkeys(node.op_type for node in result.nodes)),
        nodes=len(result.nodes),
        bytes=result.repro_bytes,
        minimal=result.minimal,
        runtime=wording.runtime(result),
        verdict=diagnosis.verdict if diagnosis else "",
        headline=diagnosis.headline if diagnosis else "",
        switches=diagnosis.switches if diagnosis else (),
        has_bundle=(result.directory / "bundle.zip").exists(),
    )
