"""One sample of a converted model, held against the float model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from onnxreduce._conversion.ranking import Damage, ranked, relative_error, with_errors
from onnxreduce._conversion.twins import Place, Twins
from onnxreduce._core.errors import InputError
from onnxreduce._core.observation import Failure
from onnxreduce._core.request import Run, Tensors
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.functions import without_functions
from onnxreduce._graph.hazards import all_finite
from onnxreduce._graph.inject import injected
from onnxreduce._graph.source import Uncarvable
from onnxreduce._graph.widen import widen_nodes
from onnxreduce._oracle.compare import Criterion, compare, measure
from onnxreduce._oracle.differential import DifferentialOracle
from onnxreduce._oracle.parts import parts
from onnxreduce._oracle.sides import Sides

# Relative errors at the output that a sound conversion stays below.
ORDINARY_FP16 = 0.05
_ORDINARY_QUANTISED = 0.25
# Below that, an error still counts if most of it comes from a place that is this wrong itself.
BROKEN_PLACE = 0.3
_MOST = 0.7
# Small values are always noisier than the large ones beside them, so they must be all but lost.
_LOST_PART = 0.7
_QUANTISED = ("Quantize", "quantize", "QLinear", "Integer", "NBits", "QGemm")


class Comparison:
    """Says how far outputs lie from the float model's, and which places are to blame."""

    def __init__(
        self, oracle: DifferentialOracle, sides: Sides, case: Case, beside: Sides, original: Case
    ) -> None:
        """`beside` are the same sides, in the folder that has the `original`'s weights."""
        self.case = case
        self._sides, self._beside, self._original = sides, beside, original
        run = beside.record(original)
        if run.problem:
            raise InputError(f"The reference cannot run --reference-model: {run.message}")
        own = {each.name for each in case.model.graph.output}
        self.expected = {name: value for name, value in run.outputs.items() if name in own}
        self._criteria = oracle.criteria(case, self.expected)
        if not self._criteria:
            raise InputError(
                f"The model and --reference-model share no output to compare: one has "
                f"{sorted(own)}, and the other {sorted(run.outputs)}."
            )
        operators = {node.op_type for node in protos.all_nodes(case.model)}
        self.is_quantised = any(word in each for each in operators for word in _QUANTISED)

    @cached_property
    def twins(self) -> Twins:
        return Twins(self._sides.source(self.case), self._beside.source(self._original))

    @cached_property
    def as_defined(self) -> Tensors | None:
        """The converted model's outputs with no runtime's doing in them."""
        run = self._run_as_defined(self.case)
        return None if run.problem else run.outputs

    def error(self, outputs: Tensors, against: Tensors | None = None) -> float:
        """That of the worst output: relative L2, or for integers the share that differ."""
        expected = self.expected if against is None else against
        return max(
            _error(name, expected[name], outputs.get(name), criterion)
            for name, criterion in self._criteria.items()
        )

    def failures(self, outputs: Tensors) -> list[tuple[Failure, Criterion]]:
        """The outputs that have lost more than is ordinary, the worst first."""
        limit = _ORDINARY_QUANTISED if self.is_quantised else ORDINARY_FP16
        found = self._beyond(outputs, limit)
        if not found and self.is_quantised and (found := self._beyond(outputs, ORDINARY_FP16)):
            broken = [each for each in self._damages if each.error > BROKEN_PLACE]
            worst = self._explaining(ranked(broken, self._effect))[:1]
            return found if worst and worst[0][1] > _MOST * self.error(outputs) else []
        return found

    @cached_property
    def ranking(self) -> list[tuple[Damage, float]]:
        """The worst places, each with the error that it alone gives the output."""
        return self._explaining(ranked(self._damages, self._effect))

    def error_without(self, damage: Damage) -> float | None:
        """The converted model's, once the error of one place is taken out of its result."""
        name, right = damage.place.output, self.twins.value(damage.place.output)
        dtype = self.twins.converted.value(name).dtype
        with np.errstate(over="ignore"):
            correction = (right - damage.result).astype(dtype)
        if not all_finite(correction):
            return None
        run = self._run_as_defined(injected(self.case, {}, {name: correction}))
        return None if run.problem else self.error(run.outputs)

    def _explaining(self, ranking: list[tuple[Damage, float]]) -> list[tuple[Damage, float]]:
        """Without places at the top that differ by design, as where a scale was moved on."""
        error = self.error(self.as_defined) if self.as_defined else math.inf
        while ranking and (self.error_without(ranking[0][0]) or 0) > 2 * error:
            ranking = ranking[1:]
        return ranking

    def _beyond(self, outputs: Tensors, limit: float) -> list[tuple[Failure, Criterion]]:
        found, errors = [], {}
        for name, criterion in self._criteria.items():
            expected, actual = self.expected[name], outputs.get(name)
            errors[name] = _error(name, expected, actual, criterion)
            if criterion.is_default and errors[name] <= limit:
                continue
            wide = replace(criterion, rel_l2=limit, rel_max=math.inf)
            for each in (wide, *_parts(expected, criterion)) if criterion.is_default else [wide]:
                if failure := compare(name, expected, actual, each):
                    found.append((failure, each))
                    break
        return sorted(found, key=lambda each: -errors[each[0].output or ""])

    @cached_property
    def _damages(self) -> list[Damage]:
        return [each for each in map(self._damage, self.twins.places()) if each and each.error]

    def _damage(self, place: Place) -> Damage | None:
        try:
            cut = self.twins.cut(place)
        except Uncarvable:
            return None
        result = cut and self._run_as_defined(cut).outputs.get(place.output)
        expected = self.twins.value(place.output)
        if not isinstance(result, np.ndarray) or result.shape != expected.shape:
            return None
        return Damage(place, result, relative_error(expected, result))

    def _effect(self, damages: Sequence[Damage]) -> float:
        run = self._beside.record(case := with_errors(self.twins, damages))
        if run.problem:
            return math.inf  # A NaN has become an index, say.
        pairs = zip(self._original.model.graph.output, case.model.graph.output, strict=True)
        return self.error({own.name: run.outputs[new.name] for own, new in pairs})

    def _run_as_defined(self, case: Case) -> Run:
        """Left to itself, ONNX Runtime keeps FP16 in FP32 between nodes, and hides an overflow."""
        sides, case = self._sides, without_functions(Case(case.model, case.feeds))
        if not case.element_types.isdisjoint(ops.HALF_TYPES):
            case = widen_nodes(case, set(range(len(case.model.graph.node))), rounds_each=True)
        run = sides.run(case, sides.recorder)
        is_refused = run.problem == "error" and sides.baseline != sides.recorder
        return sides.run(case, sides.baseline) if is_refused else run


def _parts(expected: np.ndarray, whole: Criterion) -> list[Criterion]:
    found = parts(expected, whole) if isinstance(expected, np.ndarray) else ()
    own = (each for each in found if each.is_apart or each.axis is not None)
    return [replace(whole, rel_l2=_LOST_PART, rel_max=math.inf, part=each) for each in own]


def _error(name: str, expected: np.ndarray, actual: np.ndarray | None, whole: Criterion) -> float:
    failure = compare(name, expected, actual, Criterion(0, 0, unpadded=whole.unpadded))
    if failure is None or failure.kind != "values" or failure.difference is None:
        return math.inf if failure else 0
    if not isinstance(actual, np.ndarray):
        return failure.difference.rel_l2
    if expected.dtype.kind in "iub":
        return failure.difference.wrong_share
    lost = (measure(expected, actual, each).rel_l2 for each in _parts(expected, whole))
    return max([failure.difference.rel_l2, *(each for each in lost if each > _LOST_PART)])
