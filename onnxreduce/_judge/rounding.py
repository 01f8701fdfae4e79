"""Whether rounding explains a wrong output: the baseline runs again, with noise put in."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxreduce._core.failure import Failure
from onnxreduce._core.request import Run, Tensors
from onnxreduce._core.settings import ORT
from onnxreduce._core.side import Side
from onnxreduce._core.threads import both
from onnxreduce._core.thresholds import FAR_BEYOND_NOISE, FP32_BITS, HARMLESS_ROUNDING
from onnxreduce._graph import ops
from onnxreduce._graph.case import Case
from onnxreduce._graph.hazards import FP16_MAX
from onnxreduce._graph.rounding import (
    Noise,
    Precision,
    has_weight_only_products,
    with_mirrored_noise,
    with_noise,
)
from onnxreduce._graph.stretches import in_stretches
from onnxreduce._graph.widen import widen
from onnxreduce._judge import reach
from onnxreduce._judge.criterion import Criterion, compare, measure
from onnxreduce._run.sides import Sides

# Pairs of probes, for a model with few nodes and values, and for another.
_MOST_PAIRS, _MOST_LARGE_PAIRS = 4, 3
_FEW_NODES, _FEW_VALUES = 300, 1 << 18
# From these on, a second probe beside the first is worth starting a worker for.
_MANY_NODES, _MANY_VALUES = 2000, 1 << 25
_HUGE_VALUES = 1 << 27


class Suspect:
    """A mismatch in an output or a part of it, and what the probes have given for that output."""

    def __init__(self, failure: Failure, expected: Any, actual: Any, criterion: Criterion) -> None:
        self.failure = failure
        self.is_explained = False
        self.is_within_sight = False
        """A probe has moved the output nearly far enough, so more of them may explain it."""
        self._expected, self._actual, self._criterion = expected, actual, criterion
        self._pairs: list[tuple[Any, Any]] = []
        self._is_residue = False
        lost = _lost_to_overflow(expected, actual) if failure.kind == "nonfinite" else None
        if lost is not None:
            self._actual = np.where(lost, expected, actual)
            self.is_explained = self.is_right_in({self._name: self._actual})

    @property
    def can_be_rounding(self) -> bool:
        is_tensor = isinstance(self._expected, np.ndarray) and isinstance(self._actual, np.ndarray)
        return self.failure.difference is not None or (self.failure.kind == "shape" and is_tensor)

    @property
    def size(self) -> int:
        return sum(each.size for each in arrays_in(self._expected))

    def is_right_in(self, outputs: Tensors) -> bool:
        return compare(self._name, self._expected, outputs.get(self._name), self._criterion) is None

    def learn(self, first: Tensors, second: Tensors, bits: int) -> None:
        """From the outputs of two probes with mirrored noise."""
        if self._name not in first or self._name not in second:
            return
        self._pairs.append((first[self._name], second[self._name]))
        self.is_within_sight |= any(map(self._comes_close, self._pairs[-1]))
        if self.failure.kind == "shape":
            self.is_explained = self._has_a_shape_within_reach()
        else:
            tensors = range(len(arrays_in(self._expected)))
            self.is_explained = all(self._is_reached(each, 2.0 ** (2 - bits)) for each in tensors)

    def learn_if_residue(self, outputs: Tensors) -> None:
        """From a run with FP32's noise: a part that this swamps is what is left of zeros."""
        pairs = zip(arrays_in(self._expected), arrays_in(outputs.get(self._name)), strict=False)
        alike = (pair for pair in pairs if pair[0].shape == pair[1].shape)
        self._is_residue = any(measure(*pair, self._criterion).rel_l2 >= 1 for pair in alike)

    def weighed(self) -> Failure | None:
        """The failure with what is known of rounding; None if that makes it harmless."""
        failure, own = self.failure, self.failure.difference
        if failure.kind == "values" and own is None:
            return replace(failure, rounding_untested=True)  # Strings may spell out numbers.
        if not self.is_explained:
            return replace(failure, rounding_untested=self.can_be_rounding and not self._pairs)
        if failure.kind == "values" and own and self._criterion.is_default:
            is_small = (own.wrong_share if self._is_exact else own.rel_l2) < HARMLESS_ROUNDING
            if is_small or self._is_residue or (failure.part and not failure.part.is_apart):
                return None
        return replace(failure, rounding=True)

    @property
    def _name(self) -> str:
        return self.failure.output or ""

    @property
    def _is_exact(self) -> bool:
        return all(each.dtype.kind in "iub" for each in arrays_in(self._expected))

    def _comes_close(self, probed: Any) -> bool:
        own = self.failure.difference
        moved = compare(self._name, self._expected, probed, Criterion(0, 0, part=self.failure.part))
        if moved is None or moved.kind != "values" or not (moved.difference and own):
            return moved is not None and moved.kind != "values"
        is_close = FAR_BEYOND_NOISE * moved.difference.rel_l2 >= own.rel_l2
        return self.failure.kind == "values" and is_close

    def _is_reached(self, number: int, ulp: float) -> bool:
        """For one of the output's tensors."""
        expected, actual = (arrays_in(each)[number] for each in (self._expected, self._actual))
        if expected.dtype.kind in "OSUc" or expected.shape != actual.shape:
            return np.array_equal(expected, actual)
        probes = [arrays_in(each)[number : number + 1] for pair in self._pairs for each in pair]
        is_alike = [bool(each) and each[0].shape == expected.shape for each in probes]
        if self._is_exact and not all(is_alike):
            return True  # A list of indices has other members, which shifts the rest.
        alike = [each[0] if ok else expected for each, ok in zip(probes, is_alike, strict=True)]
        pairs = list(zip(alike[::2], alike[1::2], strict=True))
        return reach.explains(expected, actual, pairs, self._criterion, ulp)

    def _has_a_shape_within_reach(self) -> bool:
        seen = (self._expected, *(each for pair in self._pairs for each in pair))
        own = self._actual.shape
        shapes = np.array([each.shape for each in seen if np.ndim(each) == len(own)])
        is_within = len(shapes) and np.all((shapes.min(0) <= own) & (own <= shapes.max(0)))
        return bool(is_within) and len(own) == self._expected.ndim


def probe(
    case: Case,
    suspects: Sequence[Suspect],
    sides: Sides,
    precision: Precision | None = None,
    pairs: int = 0,
) -> None:
    """Run probes until all is explained, or more are of no use. `pairs` insists on so many."""

    def open_suspects() -> list[Suspect]:
        return [each for each in suspects if each.can_be_rounding and not each.is_explained]

    if not open_suspects():
        return
    precision = _as_the_target_runs(case, precision or sides.precision, sides)
    side = _quickest_like_baseline(case, suspects, sides)
    values = max(case.size.values, *(each.size for each in suspects))
    is_small = case.size.nodes <= _FEW_NODES and values <= _FEW_VALUES
    most = pairs or (_MOST_PAIRS if is_small else _MOST_LARGE_PAIRS)
    # A single tie gives no sign of itself until it flips. Among many values, some always do.
    insists = bool(pairs) or (is_small and ops.has_steps(case.model))
    for first, second in _probes(case, precision, sides, side, most):
        for each in open_suspects():
            each.learn(first, second, precision.lowest(case, each.failure.output or ""))
        if not any(insists or each.is_within_sight for each in open_suspects()):
            break
    parts = [each for each in suspects if each.failure.part and each.is_explained]
    if any(each.weighed() for each in parts):
        outputs = sides.run_anyhow(with_noise(widen(case), Precision(), Noise()), side).outputs
        for each in parts:
            each.learn_if_residue(outputs)


def _as_the_target_runs(case: Case, precision: Precision, sides: Sides) -> Precision:
    """Without the noise of 8-bit activations, if ONNX Runtime is seen not to quantise any."""
    may_quantize = precision.weight_only_bits < FP32_BITS and not sides.target.uses_gpu
    if not (may_quantize and has_weight_only_products(case)):
        return precision
    usual, exact = (sides.run(case, sides.target.having(fp32_activations=e)) for e in (False, True))
    changes = (
        compare(n, e, exact.outputs.get(n), Criterion(0, 0)) for n, e in usual.outputs.items()
    )
    if usual.problem or any(changes):
        return precision
    return replace(precision, weight_only_bits=FP32_BITS)


def _probes(
    case: Case, precision: Precision, sides: Sides, side: Side, pairs: int
) -> Iterator[tuple[Tensors, Tensors]]:
    """The outputs of ever more pairs of runs with mirrored noise."""
    noise = Noise()
    while noise.seed < pairs:
        key = case.key, sides.scratch.folder, repr(precision), noise, side.runtime, side.python
        first, second = sides.probes.get(key, partial(_pair, case, precision, noise, sides, side))
        if first.stand_in and precision.has_fp64:
            precision = replace(precision, has_fp64=False)
        elif not (first.problem or second.problem):
            yield first.outputs, second.outputs
            noise = replace(noise, seed=noise.seed + 1)
        elif noise.is_gentle:
            return
        else:
            noise = replace(noise, is_gentle=True)


def _pair(
    case: Case, precision: Precision, noise: Noise, sides: Sides, side: Side
) -> tuple[Run, Run]:
    twins = with_mirrored_noise(case, precision, noise)
    run = partial(sides.run_anyhow, side=side)
    run_whole = partial(in_stretches, run=run) if side.runtime == ORT else run
    first, second = (partial(run_whole, each) for each in twins)
    # The noise is drawn on one core, however many the runtime has.
    has_room = case.size.values < _HUGE_VALUES and not side.uses_gpu
    is_slow = case.size.nodes > _MANY_NODES or case.size.values > _MANY_VALUES
    if has_room and (is_slow or sides.workers.idle(side) > 1):
        return both(first, second)
    return first(), second()


def _quickest_like_baseline(case: Case, suspects: Sequence[Suspect], sides: Sides) -> Side:
    """A probe has several times the nodes, so the recorder runs it if it gives the same results."""
    if sides.baseline != sides.recorder:
        outputs = sides.run_or_widen(case, sides.recorder).outputs
        if all(each.is_right_in(outputs) for each in suspects):
            return sides.recorder
    return sides.baseline


def _lost_to_overflow(expected: Any, actual: Any) -> np.ndarray | None:
    """Where only one side has a number, if the FP16 reference overflows in as many places or more.

    Rounding and the order of a sum then decide which values are lost. A mask of Inf is no overflow.
    """
    if not isinstance(expected, np.ndarray) or expected.dtype != np.float16:
        return None
    sizes = np.abs(expected)
    lost = (expected != actual) & ~(np.isfinite(expected) & np.isfinite(actual))
    is_near_the_limit = ((sizes > 2**15) & (sizes < FP16_MAX)).any()
    return lost if is_near_the_limit and lost.sum() <= np.isinf(sizes).sum() else None


def arrays_in(value: Any) -> list[np.ndarray]:
    """The tensors in an output, which may be a sequence, a map or an empty optional."""
    if isinstance(value, list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [array for part in parts for array in arrays_in(part)]
    return [] if value is None else [np.asarray(value)]
