"""Remedies that make a repro pass, and the places in the whole model that they are needed at."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnxreduce._diagnose.lab import Effect, Lab, Setting, fewest
from onnxreduce._fix.plan import Change, Plan, Workshop
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._remedies import precision, remedies_for
from onnxreduce._remedies.constants import FOLD, FREEZE
from onnxreduce._remedies.declarations import INLINE
from onnxreduce._remedies.outputs import MARK_OUTPUTS
from onnxreduce._remedies.remedy import WHOLE, Draft, Remedy, setting

_MOST_SINGLES = 12
_MOST_ALTERNATIVES = 2


class Cure(NamedTuple):
    """A remedy with which a repro passes, at some of its nodes."""

    remedy: Remedy
    places: Sequence[str]


def rewrites(lab: Lab) -> Iterator[Cure]:
    """Those that keep the model's interface. Each is looked for only when it is asked for."""
    # No other spelling of the nodes rounds less.
    remedies = [] if lab.failure.rounding else remedies_for(lab.case)
    has_low_precision = Workshop(lab.case, lab.sides).has_low_precision
    yield from _folding(lab) if remedies else ()
    yield from _cures(lab, [*remedies, *[precision.IN_FP32] * has_low_precision])


def _folding(lab: Lab) -> Iterator[Cure]:
    """What the original computes from constants may be an input of the repro."""
    computed = [name for name in lab.case.feeds if name in lab.original.fixed]
    draft, _ = FREEZE.apply(Draft(lab.case, lab.sides.scratch.folder), computed)
    if computed and lab.effect(draft.case) == "gone":
        nodes = lab.case.model.graph.node
        yield Cure(FOLD, [node.name for node in nodes if not set(computed).isdisjoint(node.input)])


def extra_outputs(lab: Lab) -> Iterator[Cure]:
    has_fusions = lab.sides.target.runtime != "onnx-reference" and not lab.failure.rounding
    return _cures(lab, [MARK_OUTPUTS] * has_fusions)


def settings(found: Iterable[Setting]) -> Iterator[Cure]:
    """The diagnosis has tried these on the repro."""
    return (Cure(setting(each.description, each.settings), [WHOLE]) for each in found)


def _cures(lab: Lab, remedies: Iterable[Remedy]) -> Iterator[Cure]:
    workshop = Workshop(lab.case, lab.sides)
    for remedy in remedies:
        for places in _enough(lab, workshop, remedy):
            yield Cure(remedy, places)


def _enough(lab: Lab, workshop: Workshop, remedy: Remedy) -> Iterator[list[str]]:
    def effect(places: Sequence[str]) -> Effect:
        build = workshop.build(tuple(Change(remedy, place) for place in places))
        return lab.effect(build.case, **build.settings)

    names = [node.name for node in protos.all_nodes(lab.case.model)]
    names = precision.float_nodes(lab.case) if remedy is precision.IN_FP32 else names
    places = [each.place for each in workshop.extended((), remedy, names)]
    if not places or (everywhere := effect(places)) == "same":
        return
    # One change may break what another fixes, as a barrier inside a Q/DQ group does.
    alone = [[place] for place in places] if 1 < len(places) <= _MOST_SINGLES else []
    enough = (each for each in alone if effect(each) == "gone")
    if (first := next(enough, None)) is not None:
        yield first
        yield from itertools.islice(enough, (_MOST_ALTERNATIVES - 1) * (remedy.acts_on == "result"))
    elif everywhere == "gone":
        is_whole = lab.failure.rounding
        yield places if is_whole else fewest(places, lambda some: effect(some) == "gone")


def spread(cure: Cure, repro: Case, workshop: Workshop, plan: Plan, why: str) -> Plan:
    """The plan with the cure at the repro's own nodes, and wherever their pattern recurs."""
    remedy = cure.remedy
    if remedy.acts_on == "model":
        return workshop.extended(plan, remedy, [WHOLE], why=why)
    own = _patterns(repro, remedy)
    wanted = set().union(*(own[place] for place in cure.places))
    inner = (node for each in workshop.draft(plan).case.model.functions for node in each.node)
    if any(node.op_type == pattern[0] for node in protos.walk(inner) for pattern in wanted):
        plan = workshop.extended(plan, INLINE, [WHOLE], why=why)
    found = _patterns(workshop.draft(plan).case, remedy)
    places = [name for name, patterns in found.items() if name in cure.places or patterns & wanted]
    added = workshop.extended(plan, remedy, places, why=why)[len(plan) :]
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
