"""Whether rounding explains a wrong output: the baseline runs again, with rounding put in."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxreduce._core.failure import Failure
from onnxreduce._core.request import Tensors
from onnxreduce._core.side import Side
from onnxreduce._core.thresholds import (
    HARMLESS_ROUNDING,
    PART_ROUNDING_MARGIN,
    ROUNDING_MARGIN,
    SAME_FLIP,
)
from onnxreduce._graph.case import Case
from onnxreduce._graph.edges import edge_nodes, pushed_both_ways
from onnxreduce._graph.hazards import FP16_MAX
from onnxreduce._graph.rounding import Precision, with_rounding
from onnxreduce._graph.widen import widen
from onnxreduce._judge.criterion import Criterion, compare, measure
from onnxreduce._run.sides import Sides

# Rounding is emulated up to two bits coarser than the target's. Few values make one probe
# unreliable, so parts, and models of this size, get three.
_FEW_NODES = 40
_PIECE = 1 << 16


class Suspect:
    """A mismatch in an output or a part of it, and how much of it rounding has explained so far."""

    def __init__(self, failure: Failure, expected: Any, actual: Any, criterion: Criterion) -> None:
        self.failure = failure
        self._expected, self._actual, self._criterion = expected, actual, criterion
        self._rest: Failure | None = failure
        """The mismatch without the values that a probe gave too."""
        self._is_copied = False
        self._is_probed = False
        self._is_residue = False
        self._shapes = [np.shape(each) for each in arrays_in(expected)[:1]]
        self._noise = np.zeros(2)
        lost = _lost_to_overflow(expected, actual) if failure.kind == "nonfinite" else None
        if lost is not None:
            self._actual, self._is_copied = np.where(lost, expected, actual), True
            self._rest = compare(failure.output or "", expected, self._actual, criterion)

    @property
    def can_be_rounding(self) -> bool:
        is_tensor = isinstance(self._expected, np.ndarray) and isinstance(self._actual, np.ndarray)
        return self.failure.difference is not None or (self.failure.kind == "shape" and is_tensor)

    @property
    def is_explained(self) -> bool:
        rest = self._rest
        if rest is None or rest.kind != "values" or rest.difference is None:
            return rest is None
        own = np.array([rest.difference.rel_l2, rest.difference.rel_max])
        noise = self._noise * (PART_ROUNDING_MARGIN if rest.part else ROUNDING_MARGIN)
        # A part that rounding moves by its own size says nothing.
        return bool((own <= noise).all() or (rest.part and noise[0] >= 1))

    def is_right_in(self, outputs: Tensors) -> bool:
        name = self.failure.output or ""
        return compare(name, self._expected, outputs.get(name), self._criterion) is None

    def learn_noise(self, probed: Any, bits: int) -> None:
        """From this output of a run with random rounding."""
        self._is_probed = True
        for values, noisy in zip(arrays_in(self._expected), arrays_in(probed), strict=False):
            if noisy.shape != values.shape:
                self._noise = np.maximum(self._noise, np.inf if self._is_exact else 0)
            elif values.dtype != object:
                moved = measure(values, noisy, self._criterion)
                # The last node rounds too.
                floor = 0 if self._is_exact else 2.0 ** (2 - bits)
                noise = np.maximum([moved.rel_l2, moved.rel_max], floor)
                self._noise = np.maximum(self._noise, noise)
        if self.failure.kind != "values":
            self.excuse(probed)

    def learn_if_residue(self, probed: Any) -> None:
        """From a run with FP32's rounding: a part that this swamps is what is left of zeros."""
        pairs = zip(arrays_in(self._expected), arrays_in(probed), strict=False)
        alike = (pair for pair in pairs if pair[0].shape == pair[1].shape)
        self._is_residue = any(measure(*pair, self._criterion).rel_l2 >= 1 for pair in alike)

    def excuse(self, probed: Any) -> None:
        """Drop what this output of a probe shows too: the same shape, NaN or flipped value."""
        expected, actual = self._expected, self._actual
        if not all(isinstance(each, np.ndarray) for each in (expected, actual, probed)):
            return
        if self.failure.kind == "shape":
            if probed.ndim == expected.ndim:
                self._shapes.append(probed.shape)
            low, high = np.min(self._shapes, axis=0), np.max(self._shapes, axis=0)
            has_its_rank = actual.ndim == expected.ndim
            if has_its_rank and np.all((low <= actual.shape) & (actual.shape <= high)):
                self._rest = None
        elif probed.shape == expected.shape:
            if not self._is_copied:
                self._actual, self._is_copied = np.array(actual, order="C"), True
            _settle(self._actual.reshape(-1), expected.reshape(-1), probed.reshape(-1))
            self._rest = compare(self.failure.output or "", expected, self._actual, self._criterion)

    def weighed(self) -> Failure | None:
        """The failure with what is known of rounding; None if that makes it harmless."""
        failure, own = self.failure, self.failure.difference
        if failure.kind == "values" and own is None:
            return replace(failure, rounding_untested=True)  # Strings may spell out numbers.
        if not (self.can_be_rounding and self.is_explained):
            return replace(failure, rounding_untested=self.can_be_rounding and not self._is_probed)
        if failure.kind == "values" and own and self._criterion.is_default:
            is_small = (own.wrong_share if self._is_exact else own.rel_l2) < HARMLESS_ROUNDING
            if is_small or self._is_residue or (failure.part and not failure.part.is_apart):
                return None
        return replace(failure, rounding=True)

    @property
    def _is_exact(self) -> bool:
        return all(each.dtype.kind in "iub" for each in arrays_in(self._expected))


def probe(case: Case, suspects: Sequence[Suspect], sides: Sides) -> None:
    """Run probes, one at a time for their memory, until all is explained or none is left."""

    def open_suspects() -> Iterator[Suspect]:
        return (each for each in suspects if each.can_be_rounding and not each.is_explained)

    if not suspects:
        return
    bits, side = sides.precision.lowest(case), _quickest_like_baseline(case, suspects, sides)
    for coarser in (2, 1, 0):
        is_worth_it = coarser == 2 or case.size.nodes <= _FEW_NODES
        if not any(is_worth_it or each.failure.part for each in open_suspects()):
            break
        outputs = sides.run(with_rounding(case, sides.precision, coarser), side).outputs
        for each in suspects:
            if each.can_be_rounding and (name := each.failure.output) in outputs:
                each.learn_noise(outputs[name], bits)
        del outputs
    parts = [each for each in suspects if each.failure.part and each.is_explained]
    if any(each.weighed() for each in parts):
        outputs = sides.run(with_rounding(widen(case), Precision(), 2), side).outputs
        for each in parts:
            each.learn_if_residue(outputs.get(each.failure.output or ""))
        del outputs
    kinds = {each.failure.kind for each in open_suspects()}
    names = edge_nodes(case, domains=kinds != {"values"}) if kinds else {}
    for pushed in pushed_both_ways(case, sides.precision, names):
        outputs = sides.run(pushed, side).outputs
        for each in suspects:
            if each.can_be_rounding and not each.is_explained:
                each.excuse(outputs.get(each.failure.output or ""))
        del outputs
        if not any(open_suspects()):
            break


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


@np.errstate(all="ignore")
def _settle(actual: np.ndarray, expected: np.ndarray, probed: np.ndarray) -> None:
    """Put the expected value wherever the actual one is much nearer to the probe's."""
    for start in range(0, actual.size, _PIECE):
        piece = slice(start, start + _PIECE)
        got, want, seen = (e[piece].real.astype(np.float64) for e in (actual, expected, probed))
        is_near = np.abs(got - seen) <= SAME_FLIP * np.abs(got - want)
        is_near = np.where(np.isfinite(want), is_near, np.isfinite(seen))
        is_alike = (got == seen) | (np.isnan(got) & np.isnan(seen))
        is_settled = np.where(np.isfinite(got), is_near, is_alike)
        np.copyto(actual[piece], expected[piece], "unsafe", is_settled)


def arrays_in(value: Any) -> list[np.ndarray]:
    """The tensors in an output, which may be a sequence, a map or an empty optional."""
    if isinstance(value, list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [array for part in parts for array in arrays_in(part)]
    return [] if value is None else [np.asarray(value)]
