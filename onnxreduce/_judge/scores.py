"""--metric: how well the outputs of one sample do the user's task."""

import math
import numbers
import os
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnxreduce._core.errors import InputError
from onnxreduce._core.options import ScoreFunction, choices_of, metric_script
from onnxreduce._core.request import Tensors
from onnxreduce._core.trial import Score
from onnxreduce._inputs.script import users_function
from onnxreduce._judge.criterion import Criterion

_Rows = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From the right values and the target's, a score for each row along the last axis."""


@dataclass(frozen=True)
class Scorer:
    title: str
    covered: Callable[[Tensors], list[str]]
    """Of the right outputs, those that it judges. The others keep their tolerance."""
    scores: Callable[[Tensors, Tensors, Mapping[str, Criterion]], list[Score]]
    """From the right values of those, the target's, and their criteria."""
    takes_the_worst: bool = False
    """Several samples have the score of the worst, and not their mean."""


def scorer(metric: str | os.PathLike[str] | ScoreFunction) -> Scorer:
    if callable(metric):
        return Scorer("the score", list, partial(_by_function, metric))
    if script := metric_script(metric):
        with users_function(*script, "--metric script") as function:
            return Scorer("the score", list, partial(_by_function, function))
    if metric == "cosine":
        return Scorer(
            "the least cosine of a row", _floats, partial(_by_row, _cosines, np.min), True
        )
    if metric == "tokens":
        return Scorer("agreement of tokens", _tokens, partial(_by_row, _top(1), np.mean))
    choices = choices_of(str(metric))
    return Scorer(f"top-{choices} agreement", _classes, partial(_by_row, _top(choices), np.mean))


def _is_whole(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "iub"


def _floats(outputs: Tensors) -> list[str]:
    """Those with rows: a single value has no direction, and nothing to choose from."""
    arrays = ((name, each) for name, each in outputs.items() if isinstance(each, np.ndarray))
    return [n for n, e in arrays if "float" in e.dtype.name and e.ndim and e.shape[-1] > 1]


def _classes(outputs: Tensors) -> list[str]:
    return _floats(outputs) + [name for name, each in outputs.items() if _is_whole(each)]


def _tokens(outputs: Tensors) -> list[str]:
    """Token ids, and the logits: a vocabulary is wider than a cache or a hidden state."""
    floats = _floats(outputs)
    widest = max((outputs[name].shape[-1] for name in floats), default=0)
    return [n for n in _classes(outputs) if n not in floats or outputs[n].shape[-1] == widest]


def _top(choices: int) -> _Rows:
    def agrees(right: np.ndarray, own: np.ndarray) -> np.ndarray:
        if choices >= right.shape[-1]:
            raise InputError(
                f"--metric top{choices} would pass any model, as an output has only "
                f"{right.shape[-1]} classes. Choose a smaller number."
            )
        best = np.argpartition(-own, choices - 1) if choices > 1 else own.argmax(-1)[..., None]
        picked = np.take_along_axis(right, best[..., :choices], -1)
        # By value, so that either side of a tie in the reference is right.
        return np.asarray(picked.max(-1) >= right.max(-1))

    return agrees


def _cosines(right: np.ndarray, own: np.ndarray) -> np.ndarray:
    right, own = (np.where(np.isfinite(each), each, 0) for each in (right, own))
    lengths = np.linalg.norm(right, axis=-1) * np.linalg.norm(own, axis=-1)
    cosines = (right * own).sum(-1) / np.where(lengths > 0, lengths, 1)
    return np.where((right == own).all(-1), 1, cosines)


def _by_row(
    rows: _Rows,
    together: Callable[[np.ndarray], Any],
    right: Tensors,
    actual: Tensors,
    criteria: Mapping[str, Criterion],
) -> list[Score]:
    scores = []
    for name, value in right.items():
        if _is_whole(value):
            each = np.asarray(value == actual[name])
        else:
            each = rows(value.astype(np.float64), actual[name].astype(np.float64))[..., None]
        if (unpadded := criteria[name].unpadded) is not None:
            each, counted = np.broadcast_arrays(each, unpadded)
            each = each[counted]
        if each.size:
            scores.append(Score(name, float(together(each)), each.size))
    return scores


def _by_function(
    function: ScoreFunction, right: Tensors, actual: Tensors, _: Mapping[str, Criterion]
) -> list[Score]:
    # Copies, as the right outputs serve every later check too.
    given = ({name: outputs[name].copy() for name in right} for outputs in (right, actual))
    try:
        value = function(*given)
    except Exception as error:
        line = traceback.extract_tb(error.__traceback__)[1:2]
        where = f" at line {line[0].lineno}" if line else ""
        raise InputError(f"--metric failed{where}: {type(error).__name__}: {error}") from error
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(value, numbers.Real):
        raise InputError(f"--metric has to return a number, not a {type(value).__name__}.")
    return [Score(name, -math.inf if math.isnan(value) else float(value), 1) for name in right]
