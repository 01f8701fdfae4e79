"""Whether a changed model computes what the original does, by the reference alone."""

from functools import cached_property

from onnxreduce._core.request import Run, Tensors
from onnxreduce._core.settings import ORT
from onnxreduce._core.thresholds import FP32_BITS, TF32_BITS
from onnxreduce._graph.case import Case
from onnxreduce._graph.piecewise import changed_results, piecewise
from onnxreduce._graph.randomness import random_tensors, seeded
from onnxreduce._graph.rounding import Precision
from onnxreduce._judge.criterion import Criterion, compare
from onnxreduce._judge.reference import Reference


class SameFunction:
    """Each answer is None if it is unknown, and True if the reference cannot run the original."""

    def __init__(self, reference: Reference, changed: Case, sample: Case) -> None:
        self._sides = sides = reference.sides
        # With one seed, ONNX Runtime draws the same numbers for both.
        self._is_seeded = sides.baseline.runtime == ORT
        self._changed, self._sample = (
            seeded(e) if self._is_seeded else e for e in (changed, sample)
        )
        self._original = reference.run_sample(self._sample)

    def in_its_outputs(self, bits: int = TF32_BITS) -> bool | None:
        if self._original.problem:
            return None if self._original.is_unresolved else True
        return self._gives(self._run, self._original.outputs, bits)

    def change_by_change(self) -> bool | None:
        """For a model that makes much of a last bit, as one that quantises at each layer does."""
        if self._original.problem or self._run.problem:
            return self.in_its_outputs()
        cuts = changed_results(self._changed, self._sample)
        case, right = piecewise(self._changed, self._sides.source(self._sample), cuts)
        run = self._sides.run_baseline(case)
        return self._gives(run, {**self._original.outputs, **right}, FP32_BITS)

    @cached_property
    def _run(self) -> Run:
        return self._sides.run_baseline(self._changed)

    def _gives(self, run: Run, expected: Tensors, bits: int) -> bool | None:
        if run.problem:
            return None if run.is_unresolved else False
        usual = {e: Criterion.usual(Precision(bits).lowest(self._sample, e)) for e in expected}
        random = () if self._is_seeded else random_tensors(self._sides.source(self._sample))
        compared = (name for name in expected if name not in random)
        return not any(
            compare(name, expected[name], run.outputs.get(name), usual[name]) for name in compared
        )
