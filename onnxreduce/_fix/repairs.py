"""All that the loop of `fix` needs of the model: its faults, plans for them, and their verdicts."""

import itertools
import math
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from onnx import NodeProto

from onnxreduce._core.results import Blocker
from onnxreduce._core.thresholds import (
    FP32_BITS,
    GAIN_IN_ACCURACY,
    LEAST_SPEED_GAIN,
    PRICE_OF_ACCURACY,
    TF32_BITS,
)
from onnxreduce._explain.causes import explain
from onnxreduce._fix import blockers, cures, latency
from onnxreduce._fix.headroom import Headroom
from onnxreduce._fix.higher_precision import HigherPrecision
from onnxreduce._fix.plan import Change, Plan, PlanBuilder, with_values_of
from onnxreduce._fix.refusals import Refusals
from onnxreduce._fix.remedies.barriers import opposite
from onnxreduce._fix.remedies.precision import FP32_SUMS
from onnxreduce._fix.remedies.remedy import WHOLE, Remedy, at_nodes
from onnxreduce._graph import ops, protos, provenance
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.piecewise import piecewise, quantised_activations
from onnxreduce._graph.scope import Scope
from onnxreduce._graph.source import Source
from onnxreduce._inputs.derived import Derived
from onnxreduce._judge.verdict import Job, Verdict
from onnxreduce._session.first_check import require_verdict
from onnxreduce._session.run import RunSession
from onnxreduce._shrink.fault import Fault
from onnxreduce._shrink.faults import Faults

# Each costs a build of the whole model, and another if it is timed.
_FEWEST_FINALISTS, _MOST_FINALISTS = 3, 6
_SUMS = "That makes the error smaller, and costs little or no time."
_QUANTISERS = (
    "The error is over the default limit, because this model's quantisers amplify tiny rounding "
    "differences. Rounding changes the reference's output as much. From each quantiser to the "
    "next, the values are right. To enforce a limit, measure task accuracy with --metric."
)
_PRECAUTION = (
    "As a precaution: these nodes resemble a faulty place, and no sample would show if they were "
    "also wrong."
)


class Repairs:
    """Proposes plans for one model, and keeps the table of what no plan gets past."""

    def __init__(self, session: RunSession, builder: PlanBuilder) -> None:
        self.session, self.builder, self.scheduler = session, builder, session.scheduler
        self.converts, self.applicable = builder.converts, builder.applicable
        higher = HigherPrecision(builder, session)
        self.higher_precisions, self.costs = higher.guesses, higher.costs
        self.builds_are_slow = session.sides.times_tactics
        self._phase, self._reporting = "first check", threading.Lock()
        self._refusals = Refusals(session, builder)
        self.lowered = self._refusals.lowered
        self.faults = Faults()
        self.blockers: dict[str, Blocker] = {}
        """By the operators and the failure."""
        self.is_flaky = False
        self.room: Headroom | None = None
        self._room_for: Sequence[Case] = []
        # Only the latest is kept, as it holds the values of all tensors.
        self._changed = lru_cache(1)(self._as_the_users_model)

    def report_progress(self, phase: str = "") -> None:
        """With no phase, that the same one goes on."""
        with self._reporting:
            self._phase = phase or self._phase
            self.session.report_progress(self._phase)

    def ask(self, plan: Plan, samples: Sequence[Case]) -> Verdict:
        judge = self.session.judge
        self.report_progress()
        return judge.ask(self.builder.jobs(plan, samples), judge.tries(self.is_flaky))

    def require_verdict(self, verdict: Verdict) -> None:
        """What rounding excuses is noted only for the model that ships."""
        require_verdict(self.session, replace(verdict, seen=replace(verdict.seen, forgiven=())))

    def keeps_the_function(self, plan: Plan, sample: Case, bits: int = TF32_BITS) -> bool | None:
        changed = self.builder.unconverted(plan, sample)
        return self.session.judge.keeps_the_function(changed, sample, bits)

    def fastest(self, plans: list[Plan]) -> Plan:
        """Of plans that are about as fast, the earliest, which is the plainest."""
        if len(plans) == 1 or not self.session.judge.compares_values:
            return plans[0]
        return self._first_within(LEAST_SPEED_GAIN, plans)

    def with_free_accuracy(self, plan: Plan, samples: Sequence[Case]) -> Plan:
        """Have matrix products sum in FP32, where that lowers the error and costs little time."""
        session, builder = self.session, self.builder
        if not (session.sides.is_tensorrt and session.judge.compares_values):
            return plan
        graph = builder.draft(plan).case.model.graph
        # Casts inside an attention may stop its fusion, so it is tried without them too.
        fixed = ops.fixed_tensors(graph)
        choices = graph.node, [node for node in graph.node if not fixed.isdisjoint(node.input[:2])]
        extended = partial(builder.extended, plan, FP32_SUMS, why=_SUMS, basis="precaution")
        plans = [*dict.fromkeys([plan, *(extended(e.name for e in each) for each in choices)])]
        verdicts = self.scheduler.each(lambda each: self.ask(each, samples), plans)
        errors = {p: e.error or 0 for p, e in zip(plans, verdicts, strict=True) if e.passes}
        better = [each for each in errors if errors[each] < (1 - GAIN_IN_ACCURACY) * errors[plan]]
        ranked = [*sorted(better, key=errors.__getitem__), plan]
        return self._first_within(PRICE_OF_ACCURACY, ranked) if better else plan

    def _first_within(self, share: float, plans: list[Plan]) -> Plan:
        """The first plan that takes at most this share longer than the fastest."""
        builds = list(map(self.builder.build, plans))
        measured = latency.milliseconds(builds, self.session.sides, self.scheduler)
        times = [each or math.inf for each in measured]
        limit = (1 + share) * min(times)
        return next(plan for plan, own in zip(plans, times, strict=True) if own <= limit)

    def with_headroom(self, plan: Plan, samples: Sequence[Case]) -> list[Plan]:
        """Plans for every tensor that FP16 is too small for, once for each set of samples."""
        builder, options, derived = self.builder, self.session.options, self.session.further.by_kind
        larger, mirrored = derived.get("larger"), derived.get("mirrored")
        samples = [e for e in dict.fromkeys([*samples, mirrored]) if e and e is not larger]
        if not builder.has_low_precision or self._room_for == samples or options.check is not None:
            return []
        self.report_progress("ranges")
        self._room_for = samples
        plan = self.applicable(tuple(each for each in plan if each.basis != "headroom"))
        changed = [builder.unconverted(plan, each) for each in samples]
        fp32_as_fp16 = options.convert == "fp16" or options.fp16
        in_fp32 = {name for names in builder.kept_exact(plan).values() for name in names}
        metric = self.session.judge.metric
        room = Headroom(changed, metric, fp32_as_fp16, in_fp32, self.report_progress, bool(larger))
        if not (room.overflows or (room.tensors and (self.converts or self.room))):
            return []
        self.room = room
        return [room.rescaled(builder, plan), room.in_fp32(builder, plan)]

    def with_precautions(self, plan: Plan, samples: Sequence[Case]) -> Plan:
        """Make firm each change at a node whose result can be negated to no effect.

        Such a node is in a branch that is not taken, or reads a cache of zeros. Nothing is built.
        """

        def judged(change: Change) -> Change:
            if change.basis != "likeness":
                return change
            spoilt = tuple(replace(e, remedy=_SPOIL) if e is change else e for e in plan)
            is_seen = any(self.keeps_the_function(spoilt, e, FP32_BITS) is False for e in samples)
            return change if is_seen else replace(change, basis="precaution", why=_PRECAUTION)

        can_tell = self.session.judge.compares_values
        return tuple(self.scheduler.each(judged, plan)) if can_tell else plan

    def forgive_quantisers(self, plan: Plan, failing: Verdict) -> bool:
        """Let rounding pass from now on, if the model is right from each quantiser to the next.

        A last bit tips one level, which tips many in the next layer, so no runtime can match
        another. The user never had a better engine, as the target refused the model.
        """
        session, sample, judge = self.session, failing.sample, self.session.judge
        if self.builder.forgives_rounding or self.converts or session.options.metric:
            return False
        is_refused = any(each.basis == "refusal" for each in plan)
        is_rounding = all(each.rounding for each in failing.seen.failures)
        if not (is_refused and is_rounding and (cuts := quantised_activations(sample))):
            return False
        limits = judge.metric.criteria(sample, judge.reference.run_sample(sample).outputs)
        if not all(each.is_default for each in limits.values()):
            return False
        built, settings = self.builder.build(plan)
        pieces, _ = piecewise(with_values_of(sample, built), session.sides.source(sample), cuts)
        if not judge.ask([Job(pieces, settings)]).passes:
            return False
        self.builder.forgives_rounding = True
        session.note(_QUANTISERS)
        return True

    def beside_blockers(self, plan: Plan, sample: Case) -> Verdict | None:
        """The verdict if the rest of the model fails, against its own outputs on the reference."""
        left = self.faults.failure_left(*self._changed(plan, sample))
        return left and replace(left[0], sample=sample)

    def next_fault(self, plan: Plan, sample: Case) -> Fault | None:
        """None if the model agrees with its own outputs on the reference, or fails too rarely."""
        if isinstance(sample, Derived) and not self.session.judge.compares_values:
            return None  # The target never sees it.
        fault = next(self.faults.each(*self._changed(plan, sample)), None)
        if fault is None or not fault.result.verified:
            self.scheduler.budget.enforce()
            return None
        self.is_flaky |= fault.result.failed_builds < fault.result.builds
        self.faults.keep(fault)
        self.report_progress("remedies")
        return fault

    def to_blame(self, fault: Fault, plan: Plan) -> list[Change]:
        """The latest remedy that added one of the repro's nodes, at all of its places."""
        nodes = protos.all_nodes(fault.lab().case.model) if fault.has_a_culprit else ()
        added = {node.name for node in nodes} - self.session.judge.names
        places = {name.rpartition("/")[0] for name in added} - {WHOLE}
        makers = [each for each in plan if each.place in places]
        blamed = [e for e in plan if makers and e.step == makers[-1].step and not e.is_firm]
        self._refusals.note(blamed, f"its nodes fail too ({blockers.reason(fault.failure)})")
        return blamed

    def spoiling(self, plan: Plan, sample: Case) -> list[Change]:
        """The first changes with which the model no longer computes what the original does."""
        made: Plan = ()
        for _, together in itertools.groupby(plan, lambda each: each.step):
            changes = list(together)
            made = (*made, *changes)
            if self.keeps_the_function(made, sample) is False:
                where = self.session.further.description(sample) or "the sample"
                self._refusals.note(changes, f"it changes the results for {where}")
                return [e for e in changes if not (e.is_firm or e.remedy.costs_speed)]
        return []

    def note_unfinished(self, fault: Fault, plan: Plan) -> None:
        """Put a fault into the table for which time ran out before a remedy was found."""
        if fault.has_a_culprit and not self.to_blame(fault, plan):
            first = self.faults.distinct[fault.likeness].result
            row = blockers.unfinished(fault.failure, fault.lab().case, first)
            self.blockers["unfinished"] = row

    def cures(self, fault: Fault, plan: Plan) -> Iterator[list[Plan]]:
        """Plans with what makes the repro pass: rewrites, then settings, then extra outputs."""
        self.scheduler.budget.enforce()
        lab, first = fault.lab(), self.faults.distinct[fault.likeness]
        diagnosis, why = first.result.diagnosis, blockers.reason(fault.failure)
        if diagnosis and diagnosis.verdict != "unknown" and lab.is_mismatch:
            why = f"A repro of these nodes fails ({lab.failure.signature}). {diagnosis.summary}"

        def finalists(cured: Iterable[cures.Cure]) -> list[Plan]:
            """One for each remedy comes before a second for any."""
            turns, ranked = Counter[Remedy](), []
            for cure in cured:
                longer = cures.spread(cure, lab.case, self.builder, plan, why)
                if any(each.remedy == cure.remedy for each in longer[len(plan) :]):
                    ranked.append((turns[cure.remedy], longer))
                    turns[cure.remedy] += 1
            most = min(max(self.scheduler.jobs, _FEWEST_FINALISTS), _MOST_FINALISTS)
            return list(dict.fromkeys(e for _, e in sorted(ranked, key=lambda e: e[0])))[:most]

        if self._refusals.has_another_way(self.to_blame(fault, plan)):
            return
        yield finalists(cures.rewrites(lab) if fault.has_a_culprit else ())
        if fault.has_a_culprit and fault.failure.kind == "error":
            # The error named no node, and shrinking may have taken what a lowering needs.
            nodes, sample = lab.case.model.graph.node, self.session.cases[0]
            yield [self._refusals.at_suspects(plan, nodes, fault.failure, sample)]
        if self.to_blame(fault, plan):
            return  # No last resort is spent on a node of our own.
        if first.helpful_settings is None and not self.session.judge.check:
            first.helpful_settings = explain(lab, None, None)[1]
        yield finalists(cures.settings(first.helpful_settings or ()))
        yield finalists(cures.extra_outputs(lab) if fault.has_a_culprit else ())

    def block(self, fault: Fault) -> bool:
        """Put it into the table, and cut out all of its sites. False if it has none."""
        if not fault.has_a_culprit:
            return False
        lab, first = fault.lab(), self.faults.distinct[fault.likeness].result
        sites = self.faults.cut_out(fault, everywhere=True)
        sites = blockers.without_casts_of_ours(sites, fault.source, self.session.judge.names)
        if not sites:
            return False
        row = blockers.blocker(
            fault.failure, lab, fault.source, sites, first, self._refusals.dead_ends
        )
        known = self.blockers.setdefault(key := f"{row.operator} {lab.failure.signature}", row)
        if known is not row:
            nodes = (*known.nodes, *row.nodes)
            self.blockers[key] = replace(known, count=len(nodes), nodes=nodes)
        return True

    def complete_the_table(self, plan: Plan, sample: Case) -> bool:
        """Add the parser's other errors. False if a node is neither in the table nor in the rest.

        What reads a sequence, for one, goes when the node that makes it is cut out.
        """
        source = self._changed(plan, sample)[1]
        listed = {name for each in self.blockers.values() for name in each.nodes}
        errors = [each for each in self.ask(plan, [sample]).seen.refused if each[0] not in listed]
        for row in blockers.of_the_parser(errors, source, self._refusals.dead_ends):
            self.blockers[row.operator] = row
        return self.faults.taken_along(source).issubset(name for name, _ in errors)

    def give_up(self, failing: Verdict) -> None:
        """Put a failure into the table that no nodes were found to cause."""
        failure, model = failing.seen.failures[0], failing.sample.model
        is_lacking = self.lacks_a_type_of_the_interface(failing)
        self.blockers[""] = (
            blockers.of_the_interface(failure, model) if is_lacking else blockers.unplaced(failure)
        )

    def lacks_a_type_of_the_interface(self, failing: Verdict) -> bool:
        """Then no change to the nodes can help."""
        is_refused = self.session.sides.is_tensorrt and failing.seen.failures[0].stage == "parse"
        return is_refused and bool(blockers.lacking_types(failing.sample.model))

    def _as_the_users_model(self, plan: Plan, sample: Case) -> tuple[RunSession, Source]:
        """The plan's model, for a search to take as the original."""
        built, settings = self.builder.build(plan)
        case = with_values_of(sample, built)
        if case is not sample:
            editor = Editor(case)
            provenance.mark_all(editor.model)
            case = editor.case()
        session = self.session.about(case, settings)
        return session, session.sides.source(case)


def _negated(scope: Scope, node: NodeProto) -> list[str]:
    pairs = zip((opposite(scope, name) for name in node.output), scope.again(), strict=True)
    return [scope.add(op, result) if op else result for op, result in pairs]


_SPOIL = at_nodes("spoil", "Negate the result of {}.", _negated)
