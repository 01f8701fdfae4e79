"""The end of `fix`: write the model, verify that file, time it, and report."""

import contextlib
from functools import partial
from pathlib import Path

import onnx

from onnxreduce._api.fix.loop import FixLoop
from onnxreduce._api.run import OpenRun
from onnxreduce._api.session import Model
from onnxreduce._core.errors import Stopped
from onnxreduce._core.file_names import FIXED, PARTLY_FIXED
from onnxreduce._core.results import AppliedChange, FixResult
from onnxreduce._fix import latency, metadata
from onnxreduce._fix.judge import Grade
from onnxreduce._fix.plan import Build, Plan, description, groups
from onnxreduce._graph import load, weights
from onnxreduce._graph.widen import nodes_around
from onnxreduce._remedies.lowering import fp32_nodes
from onnxreduce._report import fix as report


def ship(run: OpenRun, loop: FixLoop, given: Model) -> FixResult:
    session, scheduler = run.session, run.cursor.scheduler
    scheduler.abandon()
    is_cut_short = bool(scheduler.budget.spent)
    draft = session.folder.new_draft()
    is_needless = loop.passing == [()] and not (loop.failure or loop.workshop.converts)
    plan, grade = ((), None) if is_needless else _verified(run, loop, given, draft)
    if grade is None:
        draft = session.folder.new_draft()
    if grade is None and plan:
        _save(run, loop, plan, given, draft / PARTLY_FIXED)
    build = loop.workshop.build(plan)
    times = _timed(run, loop, build) if grade else [None, None]
    in_fp32 = _in_fp32(loop, plan)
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
        minimal=bool(grade) and loop.is_minimal and plan == loop.plan,
        failure=loop.failure,
        error_before=loop.error_before,
        error_after=grade.error if grade else None,
        samples=len(session.cases),
        held_back=loop.held_back if grade and plan == loop.plan else None,
        original_ms=times[0],
        fixed_ms=times[1],
        fp32_nodes=tuple(in_fp32),
        blockers=tuple(loop.faults.blockers),
        complete=loop.faults.is_complete,
        faults=loop.faults.results,
        checks=scheduler.journal.checks,
        seconds=round(scheduler.budget.elapsed, 2),
        notes=tuple(dict.fromkeys(session.notes)),
        is_cut_short=is_cut_short or bool(scheduler.budget.spent),
    )
    # Another converter knows nothing of rescaling, so it has to keep those nodes in FP32 too.
    large = nodes_around(session.cases[0], loop.room.tensors) if loop.room else []
    report.write(draft, result, session.cases[0], {*in_fp32, *large} if grade else set())
    return session.publish(draft, result)


def _verified(run: OpenRun, loop: FixLoop, given: Model, folder: Path) -> tuple[Plan, Grade | None]:
    """The smallest plan whose written file passes on every sample, or else the latest one."""
    session = run.session
    is_one_engine = session.trials.reuses_engine
    builds = 1 if is_one_engine else session.repeats * (2 if loop.is_flaky else 1)
    for plan in dict.fromkeys(loop.passing[-1:] + loop.passing[:1]):
        loop.report_progress("verify")
        _save(run, loop, plan, given, folder / FIXED)
        grade = loop.judge.verified(plan, session.cases, builds, folder / FIXED)
        if grade.passes:
            if grade.seen.forgiven:
                session.require_verdict(grade.sample, grade.seen)
            return plan, grade
    if loop.passing:
        session.note("A changed model passed, but not again in a fresh process, on every sample.")
        loop.faults.is_complete = False
        if grade.failure:
            loop.faults.give_up(grade.failure)
    return loop.plan, None


def _save(run: OpenRun, loop: FixLoop, plan: Plan, given: Model, path: Path) -> None:
    original = given if isinstance(given, onnx.ModelProto) else load.parse(Path(given))
    finish = partial(metadata.restore, loaded=run.session.cases[0].model, given=original)
    model = loop.workshop.build(plan).case.model
    weights.save(model, run.session.sides.scratch.folder, path, finish)


def _timed(run: OpenRun, loop: FixLoop, build: Build) -> list[float | None]:
    session, sample = run.session, run.session.cases[0]
    if loop.judge.runs_the_target:
        loop.report_progress("latency")
        with contextlib.suppress(Stopped):
            builds = [Build(sample, {}), build._replace(case=build.on(sample))]
            return latency.milliseconds(builds, session.sides, run.cursor.scheduler)
    return [None, None]


def _in_fp32(loop: FixLoop, plan: Plan) -> list[str]:
    workshop = loop.workshop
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
