"""How a wrong output moved, as a vector that can be held against the move that a cause predicts."""

from typing import Any

import numpy as np

from onnxreduce._core.failure import Failure
from onnxreduce._core.request import Tensors
from onnxreduce._judge.criterion import compare
from onnxreduce._judge.rounding import arrays_in
from onnxreduce._judge.verdict import Evidence
from onnxreduce._runners.comparison import in_part

_MOST_AXES = 32


class RealError:
    """The error of one output of the user's model, whose size is the unit for other moves."""

    def __init__(self, failure: Failure, evidence: Evidence) -> None:
        self._name, self._kind = failure.output or "", failure.kind
        self._expected, self._actual = evidence.expected, evidence.actual
        criterion = evidence.criteria[self._name]
        self._chosen: Any = True if criterion.unpadded is None else criterion.unpadded
        self._part = failure.part
        self._criterion = criterion.within(failure.part) if failure.part else criterion
        difference = failure.difference if failure.kind == "values" else None
        self._unit = (difference and difference.max_abs) or 1
        error = self._move(self._actual, self._expected)
        self._size = 0.0 if error is None else size(error)
        self.vector = np.zeros(0) if error is None else error / (self._size or 1)

    def move(self, after: Tensors, before: Tensors | None = None) -> np.ndarray | None:
        """From the reference's output by default. None if the two cannot be compared."""
        move = self._move(after, self._expected if before is None else before)
        is_alike = move is not None and self._size and move.shape == self.vector.shape
        return move / self._size if move is not None and is_alike else None

    def drift(self, outputs: Tensors) -> np.ndarray | None:
        """How far another run of the target is from the one that showed the error."""
        return self.move(outputs, self._actual)

    def recurs_in(self, outputs: Tensors) -> bool:
        """Whether another run of the target gave the same wrong output, within the tolerance."""
        name = self._name
        return compare(name, self._actual.get(name), outputs.get(name), self._criterion) is None

    @np.errstate(all="ignore")
    def _move(self, after: Tensors, before: Tensors) -> np.ndarray | None:
        if np.ma.is_masked(after.get(self._name)):
            return None
        news, olds = (arrays_in(each.get(self._name)) for each in (after, before))
        if not news or len(news) != len(olds):
            return None
        if self._kind == "shape":
            return np.asarray(_shapes(news) - _shapes(olds))
        moves = []
        for new, old, right in zip(news, olds, arrays_in(self._expected[self._name]), strict=False):
            if not new.shape == old.shape == right.shape:
                return None
            if self._kind == "nonfinite":
                move = _specials(new, right) - _specials(old, right)
            elif new.dtype.kind in "OSUc":
                move = (new != old).astype(np.float32)
            else:
                move = np.subtract(new, old, dtype=np.result_type(np.float32, new.dtype))
            move = np.asarray(move)
            move /= self._unit
            counts = np.isfinite(move) & self._chosen
            if part := self._part:
                counts &= in_part(right, part.axis, part.below)
            np.copyto(move, 0, where=~counts)
            moves.append(move.reshape(-1))
        return moves[0] if len(moves) == 1 else np.concatenate(moves)


def size(vector: np.ndarray) -> float:
    return float(np.linalg.norm(vector))


def _shapes(arrays: list[np.ndarray]) -> np.ndarray:
    padded = [np.pad(np.add(each.shape, 1), (0, _MOST_AXES - each.ndim)) for each in arrays]
    return np.array(padded, float).reshape(-1)


def _specials(values: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Where a number is right, NaN and Inf count alike: a kernel's order of sums picks one."""
    sorts = np.isnan(values) + np.isinf(values) * np.where(values > 0, 2, -2)
    return np.asarray(np.where(np.isfinite(right), sorts != 0, sorts), np.float32)
