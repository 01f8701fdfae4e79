"""How much error each place adds at the output: its own error is put into the float model."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.hazards import FP16_MAX
from onnxreduce._graph.scope import Scope
from onnxreduce._judge.conversion.twins import Place, Twins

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
    worst: list[tuple[Damage, float]] = []
    group = sorted(damages, key=lambda each: -each.error)
    others = [(-effect(group), next(numbers), group)] if group else []
    while others and len(worst) < _MOST_RANKED:
        size, _, group = heapq.heappop(others)
        if not -size > _NEGLIGIBLE_SHARE * min(1, max((each for _, each in worst), default=0)):
            break
        while len(group) > 1:
            halves = group[: len(group) // 2], group[len(group) // 2 :]
            best, other = sorted((-effect(each), next(numbers), each) for each in halves)
            heapq.heappush(others, other)
            size, _, group = best
        worst.append((group[0], -size))
    return sorted(worst, key=lambda each: (-each[1], min(each[0].place.nodes)))


def with_errors(twins: Twins, damages: Sequence[Damage], only: Set[str] | None = None) -> Case:
    """The float model, in which each tensor has its places' errors for the nodes that they feed.

    With `only`, no other nodes read what a Q/DQ pair or a Cast gives.
    """
    editor = Editor(twins.original.case)
    by_twin: dict[str, list[Damage]] = {}
    for each in damages:
        by_twin.setdefault(twins.of[each.place.output], []).append(each)
    readers = {each: twins.readers(each.place) for each in damages}
    readers |= {each: only for each in damages if only and each.place.only_converts}
    made: dict[tuple[str, Damage], str] = {}

    def damaged(scope: Scope, name: str, damage: Damage) -> str:
        value = twins.value(damage.place.output)
        # Beside a mask of -3e38, or an Inf, a sum would lose the result.
        is_lost = np.asarray(~(np.abs(value) <= FP16_MAX))
        error = np.where(is_lost, damage.result, damage.result - np.where(is_lost, 0, value))
        offset = editor.add_input(f"{name}_error", error.astype(value.dtype))
        total = scope.add("Add", name, offset)
        if not is_lost.any():
            return total
        return scope.add("Where", editor.add_input(f"{name}_is_lost", is_lost), offset, total)

    def seen_by(reader: str | None, scope: Scope, name: str) -> str:
        for each in by_twin[name]:
            if (some := readers[each]) is None or reader in some:
                if (name, each) not in made:
                    made[name, each] = damaged(scope, name, each)
                name = made[name, each]
        return name

    def read_errors(scope: Scope, node: NodeProto) -> list[str] | None:
        names = {n: seen_by(node.name, scope, n) for n in protos.reads(node) if n in by_twin}
        return scope.again_reading(names) if names else None

    editor.rewrite(read_errors, nested=False)
    graph = editor.model.graph
    with (scope := editor.scope(graph)).inserting(len(graph.node)):
        for output in (each for each in graph.output if each.name in by_twin):
            output.name = scope.add("Identity", seen_by(None, scope, output.name))
    return editor.case()


def relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Infinite if a shape, a NaN or an Inf differs."""
    if expected.shape != actual.shape or (np.isfinite(expected) != np.isfinite(actual)).any():
        return math.inf
    want, got = (each[np.isfinite(expected)].astype(np.float64) for each in (expected, actual))
    distance = float(np.linalg.norm(got - want))
    return distance and distance / (float(np.linalg.norm(want)) or distance)
