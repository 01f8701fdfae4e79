"""Remedies that make a repro pass, and the places in the whole model that they are needed at."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnxreduce._core.minimise import minimise
from onnxreduce._explain.lab import Lab, Setting
from onnxreduce._fix.plan import Change, Plan, PlanBuilder
from onnxreduce._fix.remedies import precision, remedies_for
from onnxreduce._fix.remedies.barriers import MARK_OUTPUTS, OWN_OUTPUT
from onnxreduce._fix.remedies.constants import FOLD, FREEZE
from onnxreduce._fix.remedies.declarations import INLINE
from onnxreduce._fix.remedies.remedy import WHOLE, Draft, Remedy, setting
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._judge.verdict import Verdict

_MOST_SINGLES = 12
_MOST_ALTERNATIVES = 2


class Cure(NamedTuple):
    """A remedy with which a repro passes, at some of its nodes."""

    remedy: Remedy
    places: Sequence[str]


def rewrites(lab: Lab) -> Iterator[Cure]:
    """The cures that keep the model's interface. Each is looked for only when it is asked for."""
    # No other spelling of the nodes rounds less.
    remedies = [] if lab.failure.rounding else remedies_for(lab.case)
    own, originals = (protos.names(e.model.graph.output) for e in (lab.case, lab.original.case))
    if set(own).isdisjoint(originals):
        # It changes only a network output, and in the original these tensors are none.
        remedies.sort(key=lambda each: each is OWN_OUTPUT)
    yield from _folding(lab) if remedies else ()
    if PlanBuilder(lab.case, lab.session.judge).has_low_precision:
        remedies.append(precision.IN_FP32)
    yield from _cures(lab, remedies)


def _folding(lab: Lab) -> Iterator[Cure]:
    """What the original computes from constants may be an input of the repro."""
    computed = [name for name in lab.case.feeds if name in lab.original.fixed]
    draft, _ = FREEZE.apply(Draft(lab.case, lab.sides.scratch.folder), computed)
    if computed and lab.ask(draft.case).passes:
        nodes = lab.case.model.graph.node
        yield Cure(FOLD, [node.name for node in nodes if not set(computed).isdisjoint(node.input)])


def extra_outputs(lab: Lab) -> Iterator[Cure]:
    has_fusions = lab.sides.target.runtime != "onnx-reference" and not lab.failure.rounding
    return _cures(lab, [MARK_OUTPUTS] if has_fusions else [])


def settings(helpful: Iterable[Setting]) -> Iterator[Cure]:
    """The diagnosis has tried these on the repro."""
    return (Cure(setting(each.description, each.settings), [WHOLE]) for each in helpful)


def _cures(lab: Lab, remedies: Iterable[Remedy]) -> Iterator[Cure]:
    builder = PlanBuilder(lab.case, lab.session.judge)
    for remedy in remedies:
        for places in _enough(lab, builder, remedy):
            yield Cure(remedy, places)


def _enough(lab: Lab, builder: PlanBuilder, remedy: Remedy) -> Iterator[list[str]]:
    """The sets of places, each as small as can be, with which the remedy cures the repro."""

    def ask(places: Sequence[str]) -> Verdict:
        build = builder.build(tuple(Change(remedy, place) for place in places))
        return lab.ask(build.case, **build.settings)

    names = [node.name for node in protos.all_nodes(lab.case.model)]
    names = precision.float_nodes(lab.case) if remedy is precision.IN_FP32 else names
    places = [each.place for each in builder.extended((), remedy, names)]
    if not places or (everywhere := ask(places)).fails:
        return
    # One change may break what another fixes, as a barrier inside a Q/DQ group does.
    alone = [[place] for place in places] if 1 < len(places) <= _MOST_SINGLES else []
    enough = (each for each in alone if ask(each).passes)
    if (first := next(enough, None)) is not None:
        yield first
        if remedy.acts_on == "result":
            yield from itertools.islice(enough, _MOST_ALTERNATIVES - 1)
    elif everywhere.passes:
        yield places if lab.failure.rounding else minimise(places, lambda e: ask(e).answer).items


def spread(cure: Cure, repro: Case, builder: PlanBuilder, plan: Plan, why: str) -> Plan:
    """The plan with the cure at the repro's own nodes, and wherever their pattern recurs."""
    remedy = cure.remedy
    if remedy.acts_on == "model":
        return builder.extended(plan, remedy, [WHOLE], why=why)
    own = _patterns(repro, remedy)
    wanted = set().union(*(own[place] for place in cure.places))
    inner = (node for each in builder.draft(plan).case.model.functions for node in each.node)
    if any(node.op_type == pattern[0] for node in protos.walk(inner) for pattern in wanted):
        plan = builder.extended(plan, INLINE, [WHOLE], why=why)
    by_node = _patterns(builder.draft(plan).case, remedy)
    places = [name for name, own in by_node.items() if name in cure.places or own & wanted]
    added = builder.extended(plan, remedy, places, why=why)[len(plan) :]
    return (*plan, *(e if e.place in cure.places else replace(e, basis="likeness") for e in added))


def _patterns(case: Case, remedy: Remedy) -> dict[str, set[tuple[str, ...]]]:
    """By node: its operator, and for a remedy on its result, each reader's with it."""
    nodes = list(protos.all_nodes(case.model))
    if remedy.acts_on == "node":
        return {node.name: {(node.op_type,)} for node in nodes}
    readers: dict[str, set[str]] = {}
    for node in nodes:
        for name in node.input:
            readers.setdefault(name, set()).add(node.op_type)
    return {
        node.name: {(node.op_type, op) for name in node.output for op in readers.get(name, ())}
        for node in nodes
    }
