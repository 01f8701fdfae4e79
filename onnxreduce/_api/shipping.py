"""The end of `fix`: write the model, verify that file, time it, and report."""

import contextlib
import os
from functools import partial
from pathlib import Path

import onnx

from onnxreduce._api import folder as run_folder
from onnxreduce._api.fixing import Fixing
from onnxreduce._api.folder import FIXED, PARTLY_FIXED
from onnxreduce._api.run import Run
from onnxreduce._api.session import Model
from onnxreduce._core.errors import Stopped
from onnxreduce._core.results import AppliedChange, FixResult
from onnxreduce._fix import latency, metadata
from onnxreduce._fix.judge import Grade
from onnxreduce._fix.plan import Build, Plan, description, groups
from onnxreduce._graph import load, weights
from onnxreduce._remedies import precision
from onnxreduce._remedies.lowering import fp32_nodes
from onnxreduce._report import fix as report


def ship(run: Run, fixing: Fixing, given: Model) -> FixResult:
    session, scheduler = run.session, run.cursor.scheduler
    scheduler.abandon()
    is_cut_short = bool(scheduler.budget.spent)
    # The folder is this run's, so a model in it was verified for just these inputs and options.
    if is_cut_short and not fixing.passing and (earlier := run.directory / FIXED).exists():
        raise Stopped(f"Stopped before the end. {earlier} and its report are the last run's.")
    run_folder.remove_results(run.directory, keep=["faults"])
    is_needless = fixing.passing == [()] and not (fixing.failure or fixing.workshop.converts)
    plan, grade = ((), None) if is_needless else _verified(run, fixing, given)
    if grade is None and plan:
        _save(run, fixing, plan, given, run.directory / PARTLY_FIXED)
    build = fixing.workshop.build(plan)
    times = _timed(run, fixing, build) if grade else [None, None]
    in_fp32 = _in_fp32(fixing, plan)
    result = FixResult(
        status="passes" if is_needless else "fixed" if grade else "not-fixed",
        directory=run.directory,
        model=session.name,
        original_nodes=session.nodes,
        environment=session.environment,
        options=session.options.portable(),
        file=run.directory / FIXED if grade else run.directory / PARTLY_FIXED if plan else None,
        changes=tuple(_changes(plan)),
        settings=build.settings,
        minimal=bool(grade) and fixing.is_minimal and plan == fixing.plan,
        failure=fixing.failure,
        error_before=fixing.error_before,
        error_after=grade.error if grade else None,
        samples=len(session.cases),
        held_back=fixing.held_back if grade and plan == fixing.plan else None,
        original_ms=times[0],
        fixed_ms=times[1],
        fp32_nodes=tuple(in_fp32),
        blockers=tuple(fixing.faults.blockers),
        complete=fixing.faults.is_complete,
        faults=fixing.faults.results,
        checks=scheduler.journal.checks,
        seconds=round(scheduler.budget.elapsed, 2),
        notes=tuple(dict.fromkeys(session.notes)),
        is_cut_short=is_cut_short or bool(scheduler.budget.spent),
    )
    # Another converter knows nothing of rescaling, so it has to keep those nodes in FP32 too.
    large = precision.around(session.cases[0], fixing.room.tensors) if fixing.room else []
    return report.publish(result, session.cases[0], {*in_fp32, *large} if grade else set())


def _verified(run: Run, fixing: Fixing, given: Model) -> tuple[Plan, Grade | None]:
    """The smallest plan whose written file passes on every sample, or else the latest one."""
    session = run.session
    is_one_engine = session.trials.reuses_engine
    builds = 1 if is_one_engine else session.repeats * (2 if fixing.is_flaky else 1)
    # Until it is verified, no file has this name where the user would look for it.
    folder = session.sides.scratch.folder / "unverified"
    for plan in dict.fromkeys(fixing.passing[-1:] + fixing.passing[:1]):
        fixing.report_progress("verify")
        folder.mkdir(exist_ok=True)
        _save(run, fixing, plan, given, folder / FIXED)
        grade = fixing.judge.verified(plan, session.cases, builds, folder / FIXED)
        if grade.passes:
            for path in sorted(folder.iterdir(), reverse=True):
                os.replace(path, run.directory / path.name)
            if grade.seen.forgiven:
                session.require_verdict(grade.sample, grade.seen)
            return plan, grade
    if fixing.passing:
        session.note("A changed model passed, but not again in a fresh process, on every sample.")
        fixing.faults.is_complete = False
        if grade.failure:
            fixing.faults.give_up(grade.failure)
    return fixing.plan, None


def _save(run: Run, fixing: Fixing, plan: Plan, given: Model, path: Path) -> None:
    original = given if isinstance(given, onnx.ModelProto) else load.parse(Path(given))
    finish = partial(metadata.restore, loaded=run.session.cases[0].model, given=original)
    model = fixing.workshop.build(plan).case.model
    weights.save(model, run.session.sides.scratch.folder, path, finish)


def _timed(run: Run, fixing: Fixing, build: Build) -> list[float | None]:
    session, sample = run.session, run.session.cases[0]
    if fixing.judge.runs_the_target:
        fixing.report_progress("latency")
        with contextlib.suppress(Stopped):
            builds = [Build(sample, {}), build._replace(case=build.on(sample))]
            return latency.milliseconds(builds, session.sides, run.cursor.scheduler)
    return [None, None]


def _in_fp32(fixing: Fixing, plan: Plan) -> list[str]:
    workshop = fixing.workshop
    if workshop.converts:
        return fp32_nodes(workshop.build(plan).case)
    draft = workshop.draft(plan)
    return [node.name for node in draft.case.model.graph.node if node.name in draft.in_fp32]


def _changes(plan: Plan) -> list[AppliedChange]:
    return [
        AppliedChange(
            remedy=change.remedy.name.split()[0],
            description=description(change.remedy, places),
            why=change.why,
            nodes=tuple(filter(None, places)),
            is_last_resort=change.remedy.is_last_resort,
        )
        for change, places in groups(plan)
    ]
