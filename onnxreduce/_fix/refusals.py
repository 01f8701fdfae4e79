"""From the nodes that the target refuses to a plan that lowers them, with no repro in between."""

from collections.abc import Collection, Hashable, Iterable, Iterator

from onnx import NodeProto

from onnxreduce._core import reasons
from onnxreduce._core.failure import BUILD_STAGES
from onnxreduce._core.trial import Observation
from onnxreduce._fix.neighbourhood import Neighbourhood
from onnxreduce._fix.plan import Change, Plan, PlanBuilder
from onnxreduce._fix.remedies import opsets
from onnxreduce._fix.remedies.declarations import INLINE
from onnxreduce._fix.remedies.lowerings import LOWERINGS
from onnxreduce._fix.remedies.lowerings.lowering import Lowering, all_together, operator_of
from onnxreduce._fix.remedies.lowerings.quantised_operators import IN_FLOAT
from onnxreduce._fix.remedies.remedy import WHOLE
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.scope import Scope
from onnxreduce._graph.source import Uncarvable
from onnxreduce._judge.verdict import Job, Verdict
from onnxreduce._session.run import RunSession

_NEEDS_A_GPU = "building this model takes a GPU"
_NO_GPU = "This TensorRT builds quantised tensors only with a GPU. Run fix on one to keep them."


class Refusals:
    """Lowers what the target's errors name. Where there is a choice, a cut of the node decides."""

    def __init__(self, session: RunSession, builder: PlanBuilder, *, chooses: bool = True) -> None:
        """Unless it `chooses`, it takes the first lowering that applies."""
        self._session, self._builder, self._chooses = session, builder, chooses
        self.dead_ends: dict[str, dict[str, str]] = {}
        """By node and lowering, why that was of no use."""
        self._setbacks: dict[tuple[Lowering, str], str] = {}
        """By lowering and operator, why its cut did not pass. Empty if it did."""
        self._whys: dict[tuple[Lowering, str], str] = {}

    def lowered(self, plan: Plan, verdict: Verdict, withdrawn: Collection[Change] = ()) -> Plan:
        """The plan with a lowering for each refused node that has one, and for its like."""
        if _NEEDS_A_GPU in verdict.seen.unresolved:
            return self._all_in_float(plan)
        around = self._around(plan)
        for name, message in self._refused(around, verdict):
            for node in around.with_stand_ins(name):
                if longer := self._at(plan, node, message, verdict.sample, withdrawn):
                    plan, around = longer, self._around(longer)
                    break
        return plan

    def _around(self, plan: Plan) -> Neighbourhood:
        return Neighbourhood(self._session.sides.source(self._builder.draft(plan).case))

    def _refused(self, around: Neighbourhood, verdict: Verdict) -> Iterator[tuple[str, str]]:
        """Nodes with their errors. A bug is left out, as it deserves a repro."""
        failure = verdict.failure
        if not (failure and failure.kind == "error" and failure.stage in BUILD_STAGES):
            return
        if verdict.seen.refused:
            errors = ((name, message) for name, message in verdict.seen.refused)
            yield from (each for each in errors if reasons.is_refusal(each[1], "parse"))
        elif reasons.is_refusal(failure.message, failure.stage):
            # A word of the message may be a name by chance, so the node has to fail by itself.
            nodes = around.mentioned_in(failure.message)
            names = (node.name for node in nodes if _lowerings_for(node))
            yield from ((e, failure.message) for e in names if self._fails_alone(around, e))

    def _fails_alone(self, around: Neighbourhood, name: str) -> bool:
        try:
            return self._session.judge.ask([Job(around.cut(name))]).fails
        except Uncarvable:
            return False

    def _at(
        self, plan: Plan, node: NodeProto, message: str, sample: Case, withdrawn: Collection[Change]
    ) -> Plan | None:
        operator, lowerings = operator_of(node), _lowerings_for(node)
        why = f"{self._session.sides.target_details['runtime']} refuses it: {message.strip()}"
        if lowerings and self._around(plan).is_in_a_function(node.name):
            inlined = self._builder.extended(plan, INLINE, [WHOLE], why=why, basis="refusal")
            return inlined if inlined != plan else None
        takes_all, fallback, setback = False, None, ""
        for lowering in lowerings:
            whys = self._whys.setdefault((lowering, operator), f"{why}{setback}")
            start = self._in_its_opset(plan, lowering)
            places = self._alike(start, lowering, None if takes_all else node.name)
            longer = self._builder.extended(
                start, lowering.remedy, places, why=whys, basis="refusal"
            )
            if not (added := longer[len(start) :]):
                continue
            if not set(added).isdisjoint(withdrawn):
                self._note(added, "the model that it gives fails too")
            elif lowering is not lowerings[-1] and (
                reason := self._setback(plan, lowering, operator, added[0].place)
            ):
                self._note(added, reason)
                fallback, setback = longer, f" {lowering.remedy.name} is no way out: {reason}"
                takes_all = lowering.kind is all_together
            elif self._keeps_the_function(longer, added, sample):
                return longer
        # What its cut still fails on may be mended in another way.
        return fallback if fallback and self._keeps_the_function(fallback, (), sample) else None

    def _keeps_the_function(self, plan: Plan, added: Plan, sample: Case) -> bool:
        changed = self._builder.unconverted(plan, sample)
        if not self._chooses or self._session.judge.keeps_the_function(changed, sample):
            return True
        self._note(added, "the reference does not give the original's results for it")
        return False

    def _note(self, changes: Iterable[Change], reason: str) -> None:
        for each in changes:
            self.dead_ends.setdefault(each.place, {})[each.remedy.name] = reason

    def _in_its_opset(self, plan: Plan, lowering: Lowering) -> Plan:
        if protos.opset(self._builder.draft(plan).case.model) >= lowering.opset:
            return plan
        why = f"{lowering.remedy.name} needs that opset."
        conversion = opsets.conversion(lowering.opset)
        return self._builder.extended(plan, conversion, [WHOLE], why=why, basis="refusal")

    def _alike(self, plan: Plan, lowering: Lowering, name: str | None) -> list[str]:
        """The lowering's nodes of the same kind as this one, which comes first; or all of them."""
        kinds: dict[str, Hashable] = {}

        def note_kind(scope: Scope, node: NodeProto) -> None:
            if operator_of(node) in lowering.operators:
                kinds[node.name] = lowering.kind(scope, node)

        self._builder.draft(plan).informed_editor().rewrite(note_kind)
        alike = (each for each, kind in kinds.items() if not name or kind == kinds.get(name, kinds))
        return sorted(alike, key=lambda each: each != name)

    def _setback(self, plan: Plan, lowering: Lowering, operator: str, place: str) -> str:
        """Why the target does not pass a cut around the place, once that is lowered in this way."""
        if self._chooses and (lowering, operator) not in self._setbacks:
            self._session.report_progress("lowerings")
            try:
                seen = self._tried(self._around(plan).cut(place), lowering)
            except Uncarvable:
                seen = Observation()
            faults = (each.message.strip() for each in seen.failures if not each.rounding)
            unresolved = _NO_GPU if _NEEDS_A_GPU in seen.unresolved else seen.unresolved
            self._setbacks[lowering, operator] = next(faults, unresolved)
        return self._setbacks.get((lowering, operator), "")

    def _tried(self, cut: Case, lowering: Lowering) -> Observation:
        session = self._session.about(cut, {})
        builder = PlanBuilder(cut, session.judge)
        others = Refusals(session, builder, chooses=False)
        start = others._in_its_opset((), lowering)
        names = others._alike(start, lowering, None)
        plan = builder.extended(start, lowering.remedy, names, basis="refusal")
        while True:
            verdict = session.judge.ask(builder.jobs(plan, [cut]))
            if not verdict.fails or (longer := others.lowered(plan, verdict)) == plan:
                return verdict.seen
            plan = longer

    def _all_in_float(self, plan: Plan) -> Plan:
        """Only a model that has had to give up some of its quantisation gives up the rest."""
        if all(each.remedy != IN_FLOAT.remedy for each in plan):
            return plan
        places = self._alike(plan, IN_FLOAT, None)
        return self._builder.extended(plan, IN_FLOAT.remedy, places, why=_NO_GPU, basis="refusal")


def _lowerings_for(node: NodeProto) -> list[Lowering]:
    return [each for each in LOWERINGS if operator_of(node) in each.operators]
