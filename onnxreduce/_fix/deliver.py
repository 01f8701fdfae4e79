"""The end of `fix`: write the model, verify that file, time it, and report."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from onnxreduce._core import routes
from onnxreduce._core.errors import Stopped
from onnxreduce._core.files import FIXED, PARTLY_FIXED, WITH_EXTRA_OUTPUTS
from onnxreduce._core.results import AppliedChange, BuildRoute, FixResult, FixStatus, FurtherInput
from onnxreduce._fix import latency, metadata, report
from onnxreduce._fix.cost import Costs
from onnxreduce._fix.loop import FixLoop
from onnxreduce._fix.other_route import route_in_place_of
from onnxreduce._fix.plan import Build, Plan, PlanBuilder, description, groups, with_values_of
from onnxreduce._fix.quantised_work import quantised_products, quantised_share, work_by_product
from onnxreduce._fix.remedies.barriers import MARK_OUTPUTS
from onnxreduce._fix.remedies.lowerings import LOWERINGS
from onnxreduce._fix.remedies.precision import IN_FP32
from onnxreduce._fix.repairs import Repairs
from onnxreduce._fix.trtexec_flags import trtexec_flags, trtexec_line
from onnxreduce._graph import load, weights
from onnxreduce._graph.case import Case
from onnxreduce._graph.source import Uncarvable
from onnxreduce._graph.widen import fp32_nodes, nodes_around
from onnxreduce._judge.same_function import SameFunction
from onnxreduce._judge.verdict import Verdict
from onnxreduce._session.first_check import require_verdict
from onnxreduce._session.session import Model, Session

_STATUS_BY_FILE: dict[str, FixStatus] = {FIXED: "fixed", WITH_EXTRA_OUTPUTS: "extra-outputs"}


def deliver(repairs: Repairs, loop: FixLoop, unchanged: Verdict, given: Model) -> FixResult:
    """`unchanged` is the verdict on the model with no change, and `given` the user's own model."""
    session, builder, budget = repairs.session, repairs.builder, repairs.scheduler.budget
    session.scheduler.abandon()
    draft, sample, plan, verdict = session.folder.new_draft(), session.cases[0], loop.plan, None

    def save(plan: Plan, name: str = "") -> Path:
        name = name or _file_for(plan)
        original = given if isinstance(given, onnx.ModelProto) else load.parse(Path(given))
        finish = partial(metadata.restore, loaded=sample.model, given=original)
        weights.save(builder.build(plan).case.model, session.folder.scratch, draft / name, finish)
        return draft / name

    verdicts = {**loop.further}
    is_needless = loop.passing == [()] and not (unchanged.fails or builder.converts)
    if loop.passing and not is_needless:
        plan, verdict = _verified(repairs, loop, save, verdicts)
    for unverified in {FIXED, WITH_EXTRA_OUTPUTS} - {verdict and _file_for(plan)}:
        for path in draft.glob(f"{unverified}*"):
            path.unlink()
    name = _file_for(plan) if verdict else save(plan, PARTLY_FIXED).name if plan else None
    status: FixStatus = _STATUS_BY_FILE.get(name or "", "not-fixed")
    build, in_fp32 = builder.build(plan), _in_fp32(builder, plan)
    route, original_ms, fixed_ms, route_ms = "", None, None, None
    with contextlib.suppress(Stopped):
        passed = [case for case, e in verdicts.items() if e and e.passes]
        route = route_in_place_of(plan, repairs, passed) if verdict else ""
    if verdict and session.judge.compares_values:
        session.report_progress("latency")
        with contextlib.suppress(Stopped):
            builds = [Build(sample, {}), build._replace(case=with_values_of(sample, build.case))]
            builds += [Build(sample, {"build_route": route})] if route else []
            times = latency.milliseconds(builds, session.sides, session.scheduler)
            original_ms, fixed_ms, route_ms = times[0], times[1], times[2] if route else None
    elif verdict and not builder.converts:
        _note_amplified_rounding(session, builder.unconverted(plan, sample))
    how = routes.how_to_take(route, bool(session.sides.traits.get("switches")))
    is_the_last_plan = verdict is not None and plan == loop.plan
    session.report_progress("costs")
    inputs = [*session.cases, *loop.joined, *loop.further]
    changes = (*_kept_exact(builder, plan), *_changes(session, builder, plan, inputs))
    result = FixResult(
        **session.result_fields(),
        status="passes" if is_needless else status,
        directory=session.folder.path,
        file=session.folder.path / name if name else None,
        changes=changes,
        settings=build.settings,
        build_command=trtexec_line(session, build, _file_for(plan)) if verdict else "",
        minimal=is_the_last_plan and loop.is_minimal,
        failure=unchanged.failure or next((each.failure for each in loop.joined.values()), None),
        error_before=unchanged.error,
        error_after=verdict.error if verdict else None,
        score_before=unchanged.score,
        score_after=verdict.score if verdict else None,
        **_quantised_shares(session, build.case),
        samples=len(session.samples.feeds),
        held_back=loop.held_back if is_the_last_plan else None,
        further_inputs=tuple(_further(session, loop, verdicts) if verdict or is_needless else ()),
        original_ms=original_ms,
        fixed_ms=fixed_ms,
        build_route=BuildRoute(route, how, route_ms) if route else None,
        fp32_nodes=tuple(in_fp32),
        blockers=tuple(repairs.blockers.values()),
        complete=loop.is_complete,
        faults=tuple(each.result for each in repairs.faults.distinct.values()),
        is_cut_short=bool(budget.spent),
    )
    # Another converter knows nothing of rescaling, so it has to keep those nodes in FP32 too.
    large = nodes_around(sample, repairs.room.tensors) if repairs.room else []
    block_list = {*in_fp32, *large} if verdict else set()
    flags = trtexec_flags(session, build, block_list) if block_list else []
    report.write(draft, result, sample, block_list, flags)
    return session.publish(draft, result)


def _verified(
    repairs: Repairs,
    loop: FixLoop,
    save: Callable[[Plan], Path],
    verdicts: dict[Case, Verdict | None],
) -> tuple[Plan, Verdict | None]:
    """The smallest plan whose written file passes on every input, or else the latest one.

    `verdicts` gets the one for each input.
    """
    session, judge = repairs.session, repairs.session.judge
    builds = 1 if judge.reuses_engine else max(judge.repeats, judge.tries(repairs.is_flaky))
    # An input that gave no evidence would give none again.
    further = [case for case, e in loop.further.items() if not e or (e.passes and not e.seen.void)]

    def is_final(verdict: Verdict) -> bool:
        verdicts[verdict.sample] = replace(verdict, evidence=None)
        return not verdict.passes

    for plan in dict.fromkeys([loop.passing[-1], loop.passing[0]]):
        session.report_progress("verify")
        jobs = repairs.builder.jobs(plan, [*session.cases, *loop.joined, *further], save(plan))
        verdict = judge.verify(jobs, builds, until=is_final)
        if verdict.passes:
            for own in filter(None, map(verdicts.get, session.samples_only)):
                if own.seen.forgiven:
                    require_verdict(session, own)
            return plan, verdict
    session.note(
        "A changed model passed during the search, but not on every input when rerun in a new "
        "process."
    )
    loop.is_complete = False
    if verdict.fails:
        repairs.give_up(verdict)
    return loop.plan, None


def _note_amplified_rounding(session: Session, changed: Case) -> None:
    with session.scheduler.budget.overtime():
        if (
            SameFunction(session.judge.reference, changed, session.cases[0]).in_its_outputs()
            is False
        ):
            session.note(
                "On the reference, each changed node gives the original's values, but the "
                "outputs differ, because this model amplifies tiny rounding differences. Measure "
                "task accuracy with --metric."
            )


def _quantised_shares(session: Session, changed: Case) -> dict[str, Any]:
    sample = session.cases[0]
    if quantised_products(sample.model):
        with contextlib.suppress(Uncarvable), session.scheduler.budget.overtime():
            work = work_by_product(session.sides.source(sample))
            before, after = (quantised_share(each.model, work) for each in (sample, changed))
            return {"quantised_before": before, "quantised_after": after}
    return {}


def _file_for(plan: Plan) -> str:
    return WITH_EXTRA_OUTPUTS if any(each.remedy == MARK_OUTPUTS for each in plan) else FIXED


def _further(
    session: Session, loop: FixLoop, verdicts: dict[Case, Verdict | None]
) -> Iterator[FurtherInput]:
    for case in (*session.further.sizes, *loop.joined, *loop.further):
        description, verdict = session.further.description(case), verdicts.get(case)
        if verdict and not verdict.passes:
            yield FurtherInput(description, "not-tried", verdict.why)
        elif verdict and verdict.seen.void:
            yield FurtherInput(description, "set-aside", verdict.seen.void)
        else:
            yield FurtherInput(description, "mended" if case in loop.joined else "passes")
    for description, reason in session.further.left_out.items():
        yield FurtherInput(description, "not-tried", reason)


def _kept_exact(builder: PlanBuilder, plan: Plan) -> Iterator[AppliedChange]:
    for why, nodes in builder.kept_exact(plan).items():
        text = description(IN_FP32, nodes)
        yield AppliedChange(
            remedy=IN_FP32.name, description=text, why=why, nodes=tuple(nodes), is_last_resort=False
        )


def _in_fp32(builder: PlanBuilder, plan: Plan) -> list[str]:
    draft = builder.draft(plan)
    if builder.converts:
        only_summed = draft.summed_in_fp32 - draft.in_fp32
        return [name for name in fp32_nodes(builder.build(plan).case) if name not in only_summed]
    return [node.name for node in draft.case.model.graph.node if node.name in draft.in_fp32]


def _changes(
    session: Session, builder: PlanBuilder, plan: Plan, inputs: Sequence[Case]
) -> Iterator[AppliedChange]:
    lowerings, costs = {each.remedy for each in LOWERINGS}, None
    if any(each.remedy in lowerings for each in plan):
        sample, typed = max(inputs, key=lambda case: case.size.values), builder.typed
        cases = builder.unconverted((), sample), builder.unconverted(plan, sample)
        with session.scheduler.budget.overtime():
            costs = Costs(*cases, (typed(()), typed(plan)), session.sides)
    for change, places in groups(plan):
        yield AppliedChange(
            remedy=change.remedy.name.split()[0],
            description=description(change.remedy, places),
            why=change.why,
            nodes=tuple(filter(None, places)),
            is_last_resort=change.remedy.is_last_resort,
            cost=costs.at(places) if costs and change.remedy in lowerings else None,
        )
