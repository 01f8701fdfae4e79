"""How much error each place adds at the output: its own error is put into the float model."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, helper

from onnxreduce._conversion.twins import Place, Twins
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.hazards import FP16_MAX

_MOST_RANKED = 8
_NEGLIGIBLE_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class Damage:
    """What a place makes of the float model's values."""

    place: Place
    result: np.ndarray
    error: float
    """Relative to the float model's tensor."""


def ranked(
    damages: Sequence[Damage], effect: Callable[[Sequence[Damage]], float]
) -> list[tuple[Damage, float]]:
    """The worst few, with their effects. Each takes two runs for every halving of the places.

    A group's effect is about that of its members together, so one that stands out is not missed.
    """
    numbers = itertools.count()
    found: list[tuple[Damage, float]] = []
    group = sorted(damages, key=lambda each: -each.error)
    others = [(-effect(group), next(numbers), group)] if group else []
    while others and len(found) < _MOST_RANKED:
        size, _, group = heapq.heappop(others)
        if not -size > _NEGLIGIBLE_SHARE * min(1, max((each for _, each in found), default=0)):
            break
        while len(group) > 1:
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            best, other = sorted((-effect(each), next(numbers), each) for each in halves)
            heapq.heappush(others, other)
            size, _, group = best
        found.append((group[0], -size))
    return sorted(found, key=lambda each: (-each[1], min(each[0].place.nodes)))


def with_errors(twins: Twins, damages: Sequence[Damage]) -> Case:
    """The float model, in which each tensor has its places' errors for the nodes that they feed."""
    case = twins.original.case
    model, feeds = protos.copy(case.model), dict(case.feeds)
    taken = protos.all_names(model)
    nodes: list[NodeProto] = []
    by_twin: dict[str, list[Damage]] = {}
    for each in damages:
        by_twin.setdefault(twins.of[each.place.output], []).append(each)
    readers = {each: twins.readers(each.place) for each in damages}
    made: dict[tuple[str, Damage], str] = {}

    def add(op: str, *inputs: str | np.ndarray) -> str:
        names = [
            e if isinstance(e, str) else protos.unused_name(f"error_{len(feeds)}", taken)
            for e in inputs
        ]
        for name, value in zip(names, inputs, strict=True):
            if isinstance(value, np.ndarray):
                feeds[name] = value
                model.graph.input.append(protos.declare(name, value))
        result = protos.unused_name(f"with_error_{len(nodes)}", taken)
        nodes.append(helper.make_node(op, names, [result], result))
        return result

    def seen_by(reader: str | None, name: str) -> str:
        for each in by_twin[name]:
            if (some := readers[each]) is None or reader in some:
                if (name, each) not in made:
                    value = twins.value(each.place.output)
                    # Beside a mask of -3e38, or an Inf, a sum would lose the result.
                    is_lost = np.asarray(~(np.abs(value) <= FP16_MAX))
                    offset = np.where(
                        is_lost, each.result, each.result - np.where(is_lost, 0, value)
                    )
                    made[name, each] = add("Add", name, offset := offset.astype(value.dtype))
                    if is_lost.any():
                        made[name, each] = add("Where", is_lost, offset, made[name, each])
                name = made[name, each]
        return name

    for node in model.graph.node:
        read = (name for name in protos.reads(node) if name in by_twin)
        protos.redirect([node], {name: seen_by(node.name, name) for name in read})
        nodes.append(node)
    for output in model.graph.output:
        if output.name in by_twin:
            output.name = add("Identity", seen_by(None, output.name))
    protos.assign(model.graph.node, nodes)
    return Case(model, feeds)


def relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Infinite if a shape, a NaN or an Inf differs."""
    if expected.shape != actual.shape or (np.isfinite(expected) != np.isfinite(actual)).any():
        return math.inf
    want, got = (each[np.isfinite(expected)].astype(np.float64) for each in (expected, actual))
    distance = float(np.linalg.norm(got - want))
    return distance and distance / (float(np.linalg.norm(want)) or distance)
