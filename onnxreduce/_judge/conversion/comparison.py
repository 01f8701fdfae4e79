"""One sample of a converted model, held against the float model."""

import math
from collections.abc import Sequence, Set
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from onnx import NodeProto

from onnxreduce._core.errors import InputError
from onnxreduce._core.failure import Difference, Failure
from onnxreduce._core.request import Run, Tensors
from onnxreduce._core.thresholds import (
    BROKEN_PLACE,
    BROKEN_PLACE_SHARE,
    LEAST_LOST_PART,
    LOST_PART,
    ORDINARY_FP16_LOSS,
    ORDINARY_QUANTISED_LOSS,
)
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import injected
from onnxreduce._graph.hazards import all_finite
from onnxreduce._graph.source import Uncarvable
from onnxreduce._judge.conversion.ranking import Damage, ranked, relative_error, with_errors
from onnxreduce._judge.conversion.twins import Place, Twins
from onnxreduce._judge.criterion import Criterion, compare, differences
from onnxreduce._judge.metric import Metric
from onnxreduce._judge.parts import parts
from onnxreduce._run.sides import Sides
from onnxreduce._runners.comparison import in_part

_QUANTISED = ("Quantize", "quantize", "QLinear", "Integer", "NBits", "QGemm")
# In their results one flip shifts all that follow, so the flips cannot be counted.
_LISTING = ("TopK", "NonMaxSuppression", "NonZero", "Unique")


class Comparison:
    """Says how far outputs lie from the float model's, and which places are to blame."""

    def __init__(self, metric: Metric, case: Case, beside: Sides, original: Case, run: Run) -> None:
        """`beside` are the same sides, in the folder that has the `original`'s weights.

        `run` is the original's.
        """
        self.case = case
        self._sides, self._beside, self._original = metric.sides, beside, original
        if run.problem:
            raise InputError(f"The reference cannot run --reference-model: {run.message}")
        own = {each.name for each in case.model.graph.output}
        self.expected = {name: value for name, value in run.outputs.items() if name in own}
        self._criteria = metric.criteria(case, self.expected)
        if not self._criteria:
            raise InputError(
                f"The model and --reference-model share no output to compare: one has "
                f"{sorted(own)}, and the other {sorted(run.outputs)}."
            )
        self._scored = metric.task.covered(self.expected, self._criteria) if metric.task else []
        operators = {node.op_type for node in protos.all_nodes(case.model)}
        is_quantised = any(word in each for each in operators for word in _QUANTISED)
        self._ordinary = ORDINARY_QUANTISED_LOSS if is_quantised else ORDINARY_FP16_LOSS

    @cached_property
    def twins(self) -> Twins:
        return Twins(self._sides.source(self.case), self._beside.source(self._original))

    @cached_property
    def as_defined(self) -> Tensors | None:
        """The converted model's outputs with no runtime's doing in them."""
        run = self._sides.run_as_defined(self.case)
        return None if run.problem else run.outputs

    def error(self, outputs: Tensors, against: Tensors | None = None) -> float:
        """That of the worst output: relative L2, or for integers the share that differ."""
        expected = self.expected if against is None else against
        judged = self._judged.items()
        return max(_error(expected[name], outputs.get(name), each) for name, each in judged)

    def failures(
        self, outputs: Tensors, low_score: Failure | None = None
    ) -> list[tuple[Failure, Criterion]]:
        """The outputs that have lost more than is ordinary, or than the score allows."""
        if low_score and (name := low_score.output):
            error = _error(self.expected[name], outputs.get(name), self._criteria[name])
            return [(low_score, Criterion(min(error, 1) / 2, math.inf))]
        lost = self._beyond(outputs, self._ordinary)
        if lost and self.near_ties:
            # What follows from those choices is excused, and no more.
            left = {e.output for e, _ in self._beyond(outputs, self._ordinary, self._with_its_ties)}
            lost = [each for each in lost if each[0].output in left or not each[1].is_default]
        if not lost and (lost := self._beyond(outputs, ORDINARY_FP16_LOSS)):
            return lost if self.broken_place(outputs) else []
        return lost

    def broken_place(self, outputs: Tensors) -> Place | None:
        """One that is far off by itself, as with a bad scale, and makes most of this loss."""
        broken = [each for each in self._damages if each.error > BROKEN_PLACE]
        worst = self._explaining(ranked(broken, self._effect))[:1]
        is_telling = worst and worst[0][1] > BROKEN_PLACE_SHARE * self.error(outputs)
        return worst[0][0].place if is_telling else None

    @cached_property
    def near_ties(self) -> list[NodeProto]:
        """The nodes at which ordinary noise flips a few choices, as at an ArgMax."""
        twins, nodes = self.twins, self.case.model.graph.node
        choosing = (e for e in nodes if ops.is_discontinuous(e) and e.op_type not in ops.QUANTIZERS)
        return [each for each in choosing if twins.chooses_otherwise(each) and self._is_near(each)]

    def _is_near(self, node: NodeProto) -> bool:
        twins, converted = self.twins, self.twins.converted
        inputs = [name for name in node.input if name in twins.of]
        errors = (relative_error(twins.value(name), converted.value(name)) for name in inputs)
        if not inputs or max(errors) > self._ordinary:
            return False
        if node.op_type in _LISTING:
            return True
        own, right = converted.value(node.output[0]), twins.original.value(node.output[0])
        return own.shape == right.shape and np.sum(own != right) <= 1 + self._ordinary * own.size

    @cached_property
    def _with_its_ties(self) -> Tensors:
        """The float model's outputs, if it chooses at each near tie as the converted one does."""
        twins = self.twins
        names = (name for node in self.near_ties for name in node.output)
        chosen = {n: twins.converted.value(n) for n in names if twins.is_a_choice(n)}
        run = self._beside.record(injected(self._original, chosen, {}))
        return self.expected if run.problem else run.outputs

    def differences(self, outputs: Tensors) -> dict[str, Difference]:
        return differences(self.expected, outputs, self._judged)

    @cached_property
    def ranking(self) -> list[tuple[Damage, float]]:
        """The worst places, each with the error that it alone gives the output."""
        return self._explaining(ranked(self._damages, self._effect))

    def effect_of_operands(self, readers: Set[str]) -> float:
        """The error that the output gets if only these nodes read converted values."""
        nodes = [each for each in self.case.model.graph.node if each.name in readers]
        operands = {name for node in nodes for name in node.input}
        results = {name for node in nodes for name in node.output}
        # A weight's error shows in its reader's own result.
        own = [
            e
            for e in self._damages
            if e.place.output in (operands if e.place.only_converts else results)
        ]
        return self._effect(own, readers)

    def error_without(self, damage: Damage) -> float | None:
        """The converted model's, once the error of one place is taken out of its result."""
        name, right = damage.place.output, self.twins.value(damage.place.output)
        dtype = self.twins.converted.value(name).dtype
        with np.errstate(over="ignore"):
            correction = (right - damage.result).astype(dtype)
        if not all_finite(correction):
            return None
        run = self._sides.run_as_defined(injected(self.case, {}, {name: correction}))
        return None if run.problem else self.error(run.outputs)

    def _explaining(self, ranking: list[tuple[Damage, float]]) -> list[tuple[Damage, float]]:
        """Without places at the top that differ by design, as where a scale was moved on."""
        error = self.error(self.as_defined) if self.as_defined else math.inf
        while ranking and (self.error_without(ranking[0][0]) or 0) > 2 * error:
            ranking = ranking[1:]
        return ranking

    @cached_property
    def _judged(self) -> dict[str, Criterion]:
        """By output: the whole of it, unless the conversion has kept that and lost a part."""
        criteria = dict(self._criteria)
        unscored = [each for each in criteria.items() if each[0] not in self._scored]
        for name, whole in unscored if unscored and self.as_defined else ():
            expected, actual = self.expected[name], (self.as_defined or {}).get(name)
            if whole.is_default and _error(expected, actual, whole) <= self._ordinary:
                criteria[name] = _lost_part(expected, actual, whole) or whole
        return criteria

    def _beyond(
        self, outputs: Tensors, limit: float, right: Tensors | None = None
    ) -> list[tuple[Failure, Criterion]]:
        exceeding = []
        for name, criterion in self._judged.items():
            expected, actual = (right or self.expected)[name], outputs.get(name)
            error = _error(expected, actual, criterion)
            if name in self._scored and error < math.inf:
                continue
            whole = replace(criterion, rel_l2=limit, rel_max=math.inf)
            wide = criterion if criterion.part else whole
            is_suspect = error > limit or not criterion.is_default
            if is_suspect and (failure := compare(name, expected, actual, wide)):
                exceeding.append((-error, name, failure, wide))
        return [each[2:] for each in sorted(exceeding)]

    @cached_property
    def _damages(self) -> list[Damage]:
        return [each for each in map(self._damage, self.twins.places()) if each and each.error]

    def _damage(self, place: Place) -> Damage | None:
        try:
            cut = self.twins.cut(place)
        except Uncarvable:
            return None
        result = cut and self._sides.run_as_defined(cut).outputs.get(place.output)
        expected = self.twins.value(place.output)
        if not isinstance(result, np.ndarray) or result.shape != expected.shape:
            return None
        return Damage(place, result, relative_error(expected, result))

    def _effect(self, damages: Sequence[Damage], readers: Set[str] | None = None) -> float:
        run = self._beside.record(case := with_errors(self.twins, damages, readers))
        if run.problem:
            return math.inf  # A NaN has become an index, say.
        pairs = zip(self._original.model.graph.output, case.model.graph.output, strict=True)
        return self.error({own.name: run.outputs[new.name] for own, new in pairs})


def _lost_part(expected: Any, actual: Any, whole: Criterion) -> Criterion | None:
    """For values that larger ones hide, and that have all but gone: scores beside boxes, say."""
    if not isinstance(expected, np.ndarray) or getattr(actual, "shape", None) != expected.shape:
        return None
    for part in parts(expected, whole):
        own = replace(whole, rel_l2=LOST_PART, rel_max=math.inf, part=part)
        is_large = in_part(expected, part.axis, part.below).mean() >= LEAST_LOST_PART
        is_distinct = part.is_apart or part.axis is not None
        if is_distinct and is_large and compare("", expected, actual, own):
            return own
    return None


def _error(expected: Any, actual: Any, criterion: Criterion) -> float:
    exact = Criterion(0, 0, part=criterion.part, unpadded=criterion.unpadded)
    failure = compare("", expected, actual, exact)
    if failure is None or failure.kind != "values" or failure.difference is None:
        return math.inf if failure else 0
    is_whole_number = isinstance(expected, np.ndarray) and expected.dtype.kind in "iub"
    return failure.difference.wrong_share if is_whole_number else failure.difference.rel_l2
