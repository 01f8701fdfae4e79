"""The tensors that overflow FP16 on some sample, or would on inputs a few times as large."""

import math
from collections.abc import Callable, Iterator, Sequence, Set

import networkx as nx
import numpy as np
from onnx import GraphProto

from onnxreduce._core.thresholds import HEADROOM
from onnxreduce._fix.plan import Plan, PlanBuilder
from onnxreduce._fix.remedies import precision, scaling
from onnxreduce._graph import ops
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import injected
from onnxreduce._graph.hazards import FP16_MAX, beyond
from onnxreduce._graph.randomness import random_tensors
from onnxreduce._graph.source import Source
from onnxreduce._graph.widen import nodes_around, widen
from onnxreduce._judge.criterion import compare
from onnxreduce._judge.metric import Metric

_LIMIT = FP16_MAX / HEADROOM
# Larger inputs may be spread otherwise too, so a square has the headroom on top of its growth.
_LIMIT_OF_A_SQUARE = _LIMIT / HEADROOM**2
# A weight this large stands for infinity, as in a mask, and does so at FP16's largest value too.
_ENDLESS = 1e9
# Once it is rescaled, a tensor's median value must keep 6 bits, with the same headroom below.
_LEAST_MEDIAN = HEADROOM * 2.0**-18
_MOST_FOR_A_MEDIAN = 1 << 16


class Headroom:
    """What the recorder's values say about FP16's range. It takes no build."""

    def __init__(
        self,
        samples: Sequence[Case],
        metric: Metric,
        fp32_as_fp16: bool,
        in_fp32: Set[str] = frozenset(),
        report_progress: Callable[[], None] = lambda: None,
        inputs_may_grow: bool = False,
    ) -> None:
        """The nodes `in_fp32` stay so anyway, and what passes between them needs no room.

        Floats may grow, unlike token ids and masks.
        """
        self._in_fp32_anyway = in_fp32
        self._metric, self._report_progress = metric, report_progress
        self._peaks: dict[str, float] = {}
        self._medians: dict[str, float] = {}
        self._powers: dict[str, float] = {}
        self._squares = _squares(samples[0].model.graph) if inputs_may_grow else set()
        harmful: set[str] = set()
        for source in map(metric.sides.source, samples):
            report_progress()
            groups = list(_groups(source, self._large(source, fp32_as_fp16)))
            harmful.update(*self._harmful(source, [e for e in groups if harmful.isdisjoint(e)]))
        self._groups = [each for each in _groups(source, self._peaks) if each & harmful]
        self.tensors = [name for name in self._peaks if any(name in e for e in self._groups)]
        """Those whose overflow would change an output."""

    @property
    def overflows(self) -> bool:
        return any(self._peaks[name] > FP16_MAX for name in self.tensors)

    def in_fp32(self, builder: PlanBuilder, plan: Plan) -> Plan:
        return self._in_fp32(builder, plan, self.tensors)

    def rescaled(self, builder: PlanBuilder, plan: Plan) -> Plan:
        """With FP32 only where the operators, or the span of the values, allow nothing else."""
        case = builder.draft(plan).case
        excess = {name: self._peaks[name] / self._limit(name) for name in self.tensors}
        exponents = {name: math.ceil(math.log2(each)) for name, each in excess.items()}
        fitting = {
            name
            for group in self._groups
            if scaling.can_carry(case, group, self._powers)
            if all(self._medians[each] / 2.0 ** exponents[each] >= _LEAST_MEDIAN for each in group)
            for name in group
        }
        if fitting:
            remedy = scaling.rescaling({n: e for n, e in exponents.items() if n in fitting})
            places, why = nodes_around(case, fitting), self._why(sorted(fitting))
            plan = builder.extended(plan, remedy, places, why=why, basis="headroom")
        return self._in_fp32(builder, plan, [e for e in self.tensors if e not in fitting])

    def _limit(self, name: str) -> float:
        return _LIMIT_OF_A_SQUARE if name in self._squares else _LIMIT

    def _in_fp32(self, builder: PlanBuilder, plan: Plan, tensors: list[str]) -> Plan:
        places = nodes_around(builder.draft(plan).case, tensors)
        why = self._why(tensors) if tensors else ""
        return builder.extended(plan, precision.IN_FP32, places, why=why, basis="headroom")

    def _why(self, tensors: list[str]) -> str:
        name = max(tensors, key=self._peaks.__getitem__)
        return (
            f"Values there exceed FP16's {FP16_MAX:,.0f}, or would on inputs {HEADROOM} times as "
            f"large. {name!r} reaches {self._peaks[name]:.3g}."
        )

    def _large(self, source: Source, fp32_as_fp16: bool) -> dict[str, float]:
        graph, large = source.case.model.graph, {}
        constants = {each.name for each in graph.initializer}
        constants |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
        # An input that is FP16 already has not overflowed.
        safe = {name for name, each in source.case.feeds.items() if each.dtype == np.float16}
        nodes = (node for node in graph.node if node.op_type not in ops.SHAPE_READERS)
        lowered = (node for node in nodes if node.name not in self._in_fp32_anyway)
        at_risk = {name for node in lowered for name in (*node.input, *node.output)} - safe
        for name, low, high in beyond(source, _LIMIT_OF_A_SQUARE, fp32_as_fp16):
            peak = max(-low, high)
            is_large = name in at_risk and peak > self._limit(name)
            if is_large and (name not in constants or FP16_MAX < peak < _ENDLESS):
                large[name], self._peaks[name] = peak, max(peak, self._peaks.get(name, 0))
        for name in self._peaks:
            self._medians[name] = min(_median(source, name), self._medians.get(name, math.inf))
        for name in {n.input[1] for n in graph.node if n.op_type == "Pow"} & constants:
            if (value := source.value(name)).size == 1:
                self._powers[name] = float(value.item())
        return large

    def _harmful(self, source: Source, groups: list[set[str]]) -> list[set[str]]:
        """The groups whose overflow may change an output.

        Each test runs the whole model, so groups that are made in the same way share one.
        """
        alike: dict[frozenset[str], list[set[str]]] = {}
        nodes = source.case.model.graph.node
        for group in groups:
            around = (source.topology.producer.get(name) for name in group)
            readers = (at for name in group for at in source.topology.consumers.get(name, ()))
            kind = frozenset("" if at is None else nodes[at].op_type for at in (*around, *readers))
            alike.setdefault(kind, []).append(group)
        harmful = (e for e in alike.values() if self._does_harm(source, set().union(*e)))
        return [group for each in harmful for group in each]

    def _does_harm(self, source: Source, group: set[str]) -> bool:
        """Whether an output changes once the large values are infinite. For a mask, none does."""
        self._report_progress()
        # What leads to a random output cannot be seen to be harmless.
        if not group <= source.topology.producer.keys() or random_tensors(source):
            return True
        errors = {}
        for name in group:
            value = np.asarray(source.recording.unrounded(name), np.float32)
            errors[name] = np.where(
                np.abs(value) > self._limit(name), np.copysign(np.inf, value), 0
            )
        expected = source.recorded_run.outputs
        actual = self._metric.sides.record(injected(widen(source.case), {}, errors)).outputs
        criteria = self._metric.criteria(source.case, expected).items()
        return any(compare(name, expected[name], actual.get(name), each) for name, each in criteria)


def _squares(graph: GraphProto) -> set[str]:
    """Powers, products of two activations, and the sums and means of those."""
    fixed, squares = ops.fixed_tensors(graph), set[str]()
    for node in graph.node:
        is_a_product = node.op_type in ("Mul", "MatMul") and fixed.isdisjoint(node.input)
        is_handed_on = node.op_type in scaling.LINEAR and not squares.isdisjoint(node.input)
        if is_a_product or is_handed_on or node.op_type in ("Pow", "ReduceSumSquare"):
            squares.add(node.output[0])
    return squares - fixed


def _median(source: Source, name: str) -> float:
    value = source.recording.unrounded(name)
    values = np.ravel(source.value(name) if value is None else value)
    # An odd step, so that it does not meet the same channel every time.
    sizes = np.abs(values[:: values.size // _MOST_FOR_A_MEDIAN | 1].astype(np.float64))
    return float(np.median(sizes[sizes > 0])) if (sizes > 0).any() else math.inf


def _groups(source: Source, tensors: dict[str, float]) -> Iterator[set[str]]:
    """Those that one node makes or reads belong together."""
    graph = nx.empty_graph(tensors)
    for node in source.topology.nodes:
        nx.add_path(graph, (name for name in (*node.inputs, *node.outputs) if name in tensors))
    yield from nx.connected_components(graph)
