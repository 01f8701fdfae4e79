"""The end of `fix`: write the model, verify that file, time it, and report."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import onnx

from onnxreduce._core.errors import Stopped
from onnxreduce._core.files import FIXED, PARTLY_FIXED
from onnxreduce._core.results import AppliedChange, FixResult
from onnxreduce._fix import latency, metadata, report
from onnxreduce._fix.loop import FixLoop
from onnxreduce._fix.plan import Build, Plan, PlanBuilder, description, groups, with_values_of
from onnxreduce._fix.repairs import Repairs
from onnxreduce._graph import load, weights
from onnxreduce._graph.widen import fp32_nodes, nodes_around
from onnxreduce._judge.verdict import Verdict
from onnxreduce._session.first_check import require_verdict
from onnxreduce._session.session import Model


def deliver(repairs: Repairs, loop: FixLoop, unchanged: Verdict, given: Model) -> FixResult:
    """`unchanged` is the verdict on the model with no change, and `given` the user's own model."""
    session, builder, budget = repairs.session, repairs.builder, repairs.scheduler.budget
    session.scheduler.abandon()
    draft, sample, plan, verdict = session.folder.new_draft(), session.cases[0], loop.plan, None

    def save(plan: Plan, name: str) -> Path:
        original = given if isinstance(given, onnx.ModelProto) else load.parse(Path(given))
        finish = partial(metadata.restore, loaded=sample.model, given=original)
        weights.save(builder.build(plan).case.model, session.folder.scratch, draft / name, finish)
        return draft / name

    is_needless = loop.passing == [()] and not (unchanged.fails or builder.converts)
    if loop.passing and not is_needless:
        plan, verdict = _verified(repairs, loop, partial(save, name=FIXED))
    if verdict is None:
        draft = session.folder.new_draft()  # Without any model that failed its verification.
    name = FIXED if verdict else save(plan, PARTLY_FIXED).name if plan else None
    build, in_fp32 = builder.build(plan), _in_fp32(builder, plan)
    original_ms = fixed_ms = None
    if verdict and session.judge.compares_values:
        session.report_progress("latency")
        with contextlib.suppress(Stopped):
            builds = [Build(sample, {}), build._replace(case=with_values_of(sample, build.case))]
            original_ms, fixed_ms = latency.milliseconds(builds, session.sides, session.scheduler)
    is_the_last_plan = verdict is not None and plan == loop.plan
    result = FixResult(
        **session.result_fields(),
        status="passes" if is_needless else "fixed" if verdict else "not-fixed",
        directory=session.folder.path,
        file=session.folder.path / name if name else None,
        changes=tuple(_changes(plan)),
        settings=build.settings,
        minimal=is_the_last_plan and loop.is_minimal,
        failure=unchanged.failure,
        error_before=unchanged.error,
        error_after=verdict.error if verdict else None,
        samples=len(session.cases),
        held_back=loop.held_back if is_the_last_plan else None,
        original_ms=original_ms,
        fixed_ms=fixed_ms,
        fp32_nodes=tuple(in_fp32),
        blockers=tuple(repairs.blockers.values()),
        complete=loop.is_complete,
        faults=tuple(each.result for each in repairs.faults.distinct.values()),
        is_cut_short=bool(budget.spent),
    )
    # Another converter knows nothing of rescaling, so it has to keep those nodes in FP32 too.
    large = nodes_around(sample, repairs.room.tensors) if repairs.room else []
    report.write(draft, result, sample, {*in_fp32, *large} if verdict else set())
    return session.publish(draft, result)


def _verified(
    repairs: Repairs, loop: FixLoop, save: Callable[[Plan], Path]
) -> tuple[Plan, Verdict | None]:
    """The smallest plan whose written file passes on every sample, or else the latest one."""
    session, judge = repairs.session, repairs.session.judge
    builds = 1 if judge.reuses_engine else max(judge.repeats, judge.tries(repairs.is_flaky))
    for plan in dict.fromkeys([loop.passing[-1], loop.passing[0]]):
        session.report_progress("verify")
        verdict = judge.verify(repairs.builder.jobs(plan, session.cases, save(plan)), builds)
        if verdict.passes:
            if verdict.seen.forgiven:
                require_verdict(session, verdict)
            return plan, verdict
    session.note("A changed model passed, but not again in a fresh process, on every sample.")
    loop.is_complete = False
    if verdict.fails:
        repairs.give_up(verdict)
    return loop.plan, None


def _in_fp32(builder: PlanBuilder, plan: Plan) -> list[str]:
    if builder.converts:
        return fp32_nodes(builder.build(plan).case)
    draft = builder.draft(plan)
    return [node.name for node in draft.case.model.graph.node if node.name in draft.in_fp32]


def _changes(plan: Plan) -> Iterator[AppliedChange]:
    for change, places in groups(plan):
        yield AppliedChange(
            remedy=change.remedy.name.split()[0],
            description=description(change.remedy, places),
            why=change.why,
            nodes=tuple(filter(None, places)),
            is_last_resort=change.remedy.is_last_resort,
        )
