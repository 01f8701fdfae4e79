"""From the nodes that the target refuses to a plan that lowers them, with no repro in between."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace

from onnx import NodeProto

from onnxreduce._core import reasons
from onnxreduce._core.failure import BUILD_STAGES, Failure
from onnxreduce._core.trial import Observation
from onnxreduce._fix.neighbourhood import Neighbourhood
from onnxreduce._fix.plan import Change, Plan, PlanBuilder
from onnxreduce._fix.remedies import opsets
from onnxreduce._fix.remedies.declarations import INLINE
from onnxreduce._fix.remedies.lowerings import LOWERINGS
from onnxreduce._fix.remedies.lowerings.integers import NARROW_INTEGERS, WIDER_TYPE
from onnxreduce._fix.remedies.lowerings.lowering import Lowering, all_together
from onnxreduce._fix.remedies.lowerings.quantised_operators import IN_FLOAT
from onnxreduce._fix.remedies.remedy import WHOLE
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.ops import operator_of
from onnxreduce._graph.scope import Scope
from onnxreduce._graph.source import Uncarvable
from onnxreduce._judge.verdict import Job, Verdict
from onnxreduce._session.run import RunSession

_NEEDS_A_GPU = "building this model takes a GPU"
# One error stands for every node of its kind.
_REFUSES = "refuses nodes of this kind. Its first error:"
_MOST_NESTED, _MOST_CUTS = 3, 6
_NO_GPU = "This TensorRT builds quantised tensors only with a GPU. Run fix on one to keep them."


class Refusals:
    """Lowers what the target's errors name. Where there is a choice, a cut of the node decides."""

    def __init__(self, session: RunSession, builder: PlanBuilder, *, chooses: bool = True) -> None:
        """Unless it `chooses`, it takes the first lowering that applies."""
        self._session, self._builder, self._chooses = session, builder, chooses
        self.dead_ends: dict[str, dict[str, str]] = {}
        """By node and lowering, why that was of no use."""
        self._setbacks: dict[tuple[Lowering, Hashable], str] = {}
        """By lowering and use of an operator, why its cut did not pass. Empty if it did."""
        self._whys: dict[tuple[Lowering, str], str] = {}

    def lowered(self, plan: Plan, verdict: Verdict, withdrawn: Collection[Change] = ()) -> Plan:
        """The plan with a lowering for each refused node that has one, and for its like."""
        if _NEEDS_A_GPU in verdict.seen.unresolved:
            return self._without_int8(plan, [IN_FLOAT, WIDER_TYPE], _NO_GPU)
        failure = verdict.failure
        if failure and failure.output and any(each.basis == "refusal" for each in plan):
            return self._at_wrong_imports(plan, verdict.sample, withdrawn)
        if not (failure and failure.kind == "error" and failure.stage in BUILD_STAGES):
            return plan
        if reasons.lacks_a_dequantizer(failure.message):
            return self._without_int8(plan, [WIDER_TYPE], failure.message)
        if errors := verdict.seen.refused:
            return self._at_errors(plan, errors, failure.stage, verdict.sample, withdrawn)
        around, sample = self._around(plan), verdict.sample
        errors = [(name, failure.message) for name in around.being_parsed(failure.message)]
        if (longer := self._at_errors(plan, errors, failure.stage, sample, withdrawn)) != plan:
            return longer
        suspects = around.mentioned_in(failure.message)
        return self.at_suspects(plan, suspects, failure, sample, withdrawn)

    def at_suspects(
        self,
        plan: Plan,
        suspects: Iterable[NodeProto],
        failure: Failure,
        sample: Case,
        withdrawn: Collection[Change] = (),
    ) -> Plan:
        """The same for nodes that may be the refused ones. Each has to fail by itself."""
        around = self._around(plan)

        can_be = reasons.is_refusal(failure.message, failure.stage)
        nodes = (each for each in suspects if can_be and _lowerings_for(each))
        names = [each.name for each in nodes if self._failure_alone(around, each)]
        errors = [(name, failure.message) for name in names]
        return self._at_errors(plan, errors, failure.stage, sample, withdrawn)

    def _at_wrong_imports(self, plan: Plan, sample: Case, withdrawn: Collection[Change]) -> Plan:
        """A parser may take one of ONNX Runtime's operators, and mean something else by it.

        A cut of each shows that in far less time than shrinking the model would.
        """
        around, longer = self._around(plan), plan
        for node in around.foreign_uses():
            failure = self._failure_alone(around, node) if _lowerings_for(node) else None
            if failure and not failure.rounding:
                why = f"gets even one of these wrong ({failure.message}). reduce makes a repro"
                longer = self._at(longer, node, why, sample, withdrawn) or longer
        return longer

    def _failure_alone(self, around: Neighbourhood, node: NodeProto) -> Failure | None:
        try:
            return self._session.judge.ask([Job(around.cut(node.name))]).failure
        except Uncarvable:
            return None

    def has_another_way(self, changes: Sequence[Change]) -> bool:
        """Whether these are of a lowering that has a successor for the very same operators."""
        remedies = [each.remedy for each in LOWERINGS]
        if not changes or changes[0].remedy not in remedies:
            return False
        own, *later = LOWERINGS[remedies.index(changes[0].remedy) :]
        return any(set(each.operators) == set(own.operators) for each in later)

    def _at_errors(
        self,
        plan: Plan,
        errors: Iterable[Sequence[str]],
        stage: str,
        sample: Case,
        withdrawn: Collection[Change],
    ) -> Plan:
        """A bug is left out, as it deserves a repro."""
        around, hopeless = self._around(plan), set[Hashable]()
        for name, message in (each for each in errors if reasons.is_refusal(each[1], stage)):
            if (use := around.use_of(name)) in hopeless:
                continue
            tries = (
                self._at(plan, e, f"{_REFUSES} {message}", sample, withdrawn)
                for e in around.with_stand_ins(name)
            )
            if longer := next(filter(None, tries), None):
                plan, around = longer, self._around(longer)
            else:
                hopeless.add(use)
        return plan

    def _around(self, plan: Plan) -> Neighbourhood:
        return Neighbourhood(self._session.sides.source(self._builder.draft(plan).case))

    def _at(
        self,
        plan: Plan,
        node: NodeProto,
        complaint: str,
        sample: Case,
        withdrawn: Collection[Change],
    ) -> Plan | None:
        operator, lowerings = operator_of(node), _lowerings_for(node)
        target = self._session.sides.target_details["runtime"]
        why = f"{target} {complaint.strip().rstrip('.!')}."
        if lowerings and self._around(plan).is_in_a_function(node.name):
            inlined = self._builder.extended(plan, INLINE, [WHOLE], why=why)
            return inlined if inlined != plan else None
        takes_all, fallback, setback = False, None, ""
        for lowering in (each for each in lowerings if not _goes_in_circles(plan, each, node)):
            whys = self._whys.setdefault((lowering, operator), f"{why}{setback}")
            start = self._in_its_opset(plan, lowering)
            kinds = self._kinds(start, lowering)
            places = [name for name in kinds if takes_all or kinds[name] == kinds.get(node.name)]
            longer = self._builder.extended(
                start, lowering.remedy, places, why=whys, basis="refusal"
            )
            added = longer[len(start) :]
            if not added or not set(added).isdisjoint(withdrawn):
                continue
            if lowering is not lowerings[-1] and (reason := self._setback(plan, lowering, added)):
                self.note(added, reason)
                fallback = longer
                setback = f" Another rewrite, {lowering.remedy.name}, did not work: {reason}"
                takes_all = lowering.kind is all_together
            elif self._keeps_the_function(longer, added, sample):
                return longer
        # What its cut still fails on may be mended in another way.
        return fallback if fallback and self._keeps_the_function(fallback, (), sample) else None

    def _keeps_the_function(self, plan: Plan, added: Plan, sample: Case) -> bool:
        changed = self._builder.unconverted(plan, sample)
        if not self._chooses or self._session.judge.keeps_the_function(changed, sample):
            return True
        self.note(added, "the reference does not give the original's results for it")
        return False

    def note(self, changes: Iterable[Change], reason: str) -> None:
        """For the table of what is left."""
        for each in changes:
            self.dead_ends.setdefault(each.place, {})[each.remedy.name] = reason

    def _in_its_opset(self, plan: Plan, lowering: Lowering) -> Plan:
        if protos.opset(self._builder.draft(plan).case.model) >= lowering.opset:
            return plan
        why = f"{lowering.remedy.name} needs that opset."
        conversion = opsets.conversion(lowering.opset)
        return self._builder.extended(plan, conversion, [WHOLE], why=why)

    def _kinds(self, plan: Plan, lowering: Lowering) -> dict[str, Hashable]:
        """Of each node whose operator the lowering is for."""
        kinds = {}

        def note_kind(scope: Scope, node: NodeProto) -> None:
            if operator_of(node) in lowering.operators:
                kinds[node.name] = lowering.kind(scope, node)

        self._builder.draft(plan).informed_editor().rewrite(note_kind)
        return kinds

    def _setback(self, plan: Plan, lowering: Lowering, changes: Plan) -> str:
        """Why the target does not pass a cut around one of the places, lowered in this way."""
        around, by_use = self._around(plan), dict[Hashable, str]()
        for each in changes if self._chooses else ():
            by_use.setdefault(around.use_of(each.place), each.place)

        def setback(use: Hashable) -> str:
            if (lowering, use) not in self._setbacks:
                self._session.report_progress("lowerings")
                try:
                    seen = self._tried(around.cut(by_use[use]), lowering)
                except Uncarvable:
                    seen = Observation()
                faults = (each.message.strip() for each in seen.failures if not each.rounding)
                unresolved = _NO_GPU if _NEEDS_A_GPU in seen.unresolved else seen.unresolved
                self._setbacks[lowering, use] = next(faults, unresolved)
            return self._setbacks[lowering, use]

        return next(filter(None, map(setback, list(by_use)[:_MOST_CUTS])), "")

    def _tried(self, cut: Case, lowering: Lowering) -> Observation:
        session = self._session.about(cut, {})
        builder = PlanBuilder(cut, session.judge)
        others = Refusals(session, builder, chooses=False)
        start = others._in_its_opset((), lowering)
        names = others._kinds(start, lowering)
        plan = builder.extended(start, lowering.remedy, names, basis="refusal")
        nodes = (node for node in protos.all_nodes(cut.model) if node.name in names)
        again = tuple(f"{node.name}/{op}" for node in nodes for op in (node.op_type, *ops.QDQ))

        # A kernel may exist for some sizes only.
        corners = filter(None, map(cut.at_corner, (0, 2) if cut.profile else ()))
        samples = [cut, *(replace(cut, feeds=each.feeds) for each in corners)]

        def undoes_it(change: Change) -> bool:
            """Another lowering has to take over the same operator, or the Q/DQ that it became."""
            return change.remedy != lowering.remedy and change.place.startswith(again)

        while (verdict := session.judge.ask(builder.jobs(plan, samples))).fails:
            longer = others.lowered(plan, verdict)
            if longer == plan or any(map(undoes_it, longer)):
                break
            plan = longer
        return verdict.seen

    def _without_int8(self, plan: Plan, lowerings: Iterable[Lowering], why: str) -> Plan:
        """For INT8 tensors that are left over. These errors do not say which.

        Only a model that has had to give up some of its quantisation gives up more.
        """
        for each in lowerings if any(e.remedy == IN_FLOAT.remedy for e in plan) else ():
            kinds = self._kinds(plan, each)
            places = [name for name in kinds if each is IN_FLOAT or kinds[name] == NARROW_INTEGERS]
            plan = self._builder.extended(plan, each.remedy, places, why=why, basis="refusal")
        return plan


def _lowerings_for(node: NodeProto) -> list[Lowering]:
    return [each for each in LOWERINGS if operator_of(node) in each.operators]


def _goes_in_circles(plan: Plan, lowering: Lowering, node: NodeProto) -> bool:
    """Whether the node came of this very lowering, time and again."""
    makers = (
        e for e in plan if e.remedy == lowering.remedy and node.name.startswith(f"{e.place}/")
    )
    return len(list(makers)) >= _MOST_NESTED
