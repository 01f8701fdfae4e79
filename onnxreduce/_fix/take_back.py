"""Removing from a plan that passes every change that it passes without."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from onnxreduce._fix.higher_precision import cost_by_node
from onnxreduce._fix.judge import Grade
from onnxreduce._fix.plan import Change, Plan, Workshop
from onnxreduce._oracle.sides import Sides
from onnxreduce._search.scheduler import Scheduler

_FEW = 4
# Each is a build of the whole model, which classic TensorRT takes far longer over.
_MOST_TRIES, _MOST_TIMED_TRIES = 96, 24
# A place with the fault is needed even if the error that it leaves is within the tolerance.
_MOST_GROWTH, _NEGLIGIBLE = 1.5, 1e-6

_Chunk = list[Change]


class Pruner:
    """Tries a plan without whole chunks of its changes, and then without ever smaller parts."""

    def __init__(
        self, workshop: Workshop, grade: Callable[[Plan], Grade], sides: Sides, scheduler: Scheduler
    ) -> None:
        self._workshop, self._grade, self._scheduler = workshop, grade, scheduler
        self._tries = _MOST_TIMED_TRIES if sides.times_tactics else _MOST_TRIES
        self.is_minimal = True

    def smaller(self, plan: Plan) -> Iterator[Plan]:
        """Ever smaller plans that pass."""
        full = self._grade(plan)
        limit = None if full.error is None else _MOST_GROWTH * full.error + _NEGLIGIBLE

        def is_as_right(found: Grade) -> bool:
            return found.passes and (limit is None or (found.error or 0) <= limit)

        def is_right_enough(found: Grade) -> bool:
            return found.has_margin if full.has_margin else found.passes

        optional = [each for each in plan if not each.is_firm]
        for chunks, suffices in (
            (_by_remedy(each for each in optional if not each.remedy.costs_speed), is_as_right),
            (self._by_cost(plan, [e for e in optional if e.remedy.costs_speed]), is_right_enough),
        ):
            for plan in self._without(plan, deque(chunks), suffices):  # noqa: B020
                yield plan

    def _without(
        self, plan: Plan, queue: deque[_Chunk], suffices: Callable[[Grade], bool]
    ) -> Iterator[Plan]:
        def is_enough(each: Plan) -> bool:
            # With no change at all, it is the original, which is known to fail.
            return bool(each or self._workshop.converts) and suffices(self._grade(each))

        while queue and self._tries:
            width = min(self._scheduler.jobs, self._tries, len(queue))
            batch, self._tries = [queue.popleft() for _ in range(width)], self._tries - width
            plans = [tuple(e for e in plan if e not in gone) for gone in map(set, batch)]
            answers = self._scheduler.each(is_enough, plans)
            needless = [chunk for chunk, answer in zip(batch, answers, strict=True) if answer]
            queue.extend(part for chunk in batch if chunk not in needless for part in _parts(chunk))
            if needless:
                # Each of the others was needless only while the first was still there.
                if others := [change for chunk in needless[1:] for change in chunk]:
                    queue.appendleft(others)
                plan = plans[answers.index(True)]
                yield plan
        self.is_minimal &= not queue

    def _by_cost(self, plan: Plan, changes: _Chunk) -> list[_Chunk]:
        """A chunk for each operator, the dearest first."""
        cost, chunks = cost_by_node(self._workshop.draft(plan).case), dict[str, _Chunk]()
        for change in sorted(changes, key=lambda each: -cost(each.place)[1]):
            chunks.setdefault(cost(change.place)[0], []).append(change)
        return sorted(chunks.values(), key=lambda chunk: -sum(cost(e.place)[1] for e in chunk))


def _by_remedy(changes: Iterable[Change]) -> list[_Chunk]:
    """Last resorts come first, and then the places that only look like the repro's."""
    chunks: dict[object, _Chunk] = {}
    for change in sorted(changes, key=lambda e: (not e.remedy.is_last_resort, e.basis == "repro")):
        chunks.setdefault((change.remedy, change.basis), []).append(change)
    return list(chunks.values())


def _parts(chunk: _Chunk) -> Iterator[_Chunk]:
    size = 1 if len(chunk) <= _FEW else (len(chunk) + 1) // 2
    return (chunk[at : at + size] for at in range(0, len(chunk), size) if len(chunk) > 1)
