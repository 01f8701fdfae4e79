"""Places that look like a fault's, and that no sample depends on. Passing proves nothing there."""

from collections.abc import Sequence
from dataclasses import replace

from onnx import NodeProto

from onnxreduce._fix.judge import Judge
from onnxreduce._fix.plan import Change, Plan
from onnxreduce._graph.case import Case
from onnxreduce._graph.rounding import FP32_BITS
from onnxreduce._graph.scope import Scope
from onnxreduce._remedies.barriers import opposite
from onnxreduce._remedies.remedy import at_nodes
from onnxreduce._search.scheduler import Scheduler

_WHY = "This looks like the place of a fault, and no sample would show if it were wrong too."


def kept_where_blind(
    plan: Plan, samples: Sequence[Case], judge: Judge, scheduler: Scheduler
) -> Plan:
    """Makes a precaution of each change at a node whose result can be negated to no effect.

    Such a node is in a branch that is not taken, or reads a cache of zeros. This takes no build.
    """

    def judged(change: Change) -> Change:
        if change.basis != "likeness":
            return change
        spoilt = tuple(Change(_SPOIL, each.place) if each is change else each for each in plan)
        is_blind = all(judge.keeps_the_function(spoilt, each, FP32_BITS) for each in samples)
        return replace(change, basis="precaution", why=_WHY) if is_blind else change

    return tuple(scheduler.each(judged, plan)) if judge.runs_the_target else plan


def _spoilt(scope: Scope, node: NodeProto) -> list[str]:
    pairs = (
        (opposite(scope, name), own) for name, own in zip(node.output, scope.again(), strict=True)
    )
    return [scope.add(op, result) if op else result for op, result in pairs]


_SPOIL = at_nodes("spoil", "Negate the result of {}.", _spoilt)
