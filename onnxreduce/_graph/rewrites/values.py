"""Replace weights and inputs by numbers that a person can read."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from onnxreduce._graph import ops
from onnxreduce._graph.case import Case, Edit, Edits
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.source import Source

_Simplifier = Callable[[np.ndarray], np.ndarray]
_NEARLY = 16


def edits(source: Source) -> Edits:
    case = source.case
    # Round numbers make ties, and runtimes may break ties as they please.
    if ops.has_steps(case.model):
        return
    # A Resize's scales and a DequantizeLinear's are settings, not data.
    nodes = (each for each in case.model.graph.node if each.op_type in ops.QDQ | {"Resize"})
    settings = {name for node in nodes for name in node.input[1:]}
    floats = {name for name in case.types if case.element_type(name) in ops.SIGNIFICANT_BITS}
    data = floats - settings
    tensors = case.model.graph.initializer
    weights = [each.name for each in tensors if each.dims and each.name in data]
    inputs = [name for name in case.feeds if name in data]
    plan: list[tuple[list[str], _Simplifier]] = [
        (weights, np.ones_like),
        (weights + inputs, np.rint),
        (weights + inputs, _two_digits),
    ]
    for names, simplify in plan:
        for group in dict.fromkeys([tuple(names), *((name,) for name in names)]):
            yield (group, simplify), partial(_simplified, source, group, simplify)


def between(source: Source, names: Sequence[str], simplify: _Simplifier) -> Iterator[Edit]:
    """Values just short of the round ones, which a runtime may have a path of its own for."""

    @np.errstate(invalid="ignore")
    def nearly(old: np.ndarray) -> np.ndarray:
        new = simplify(old)
        return np.asarray(new + np.nan_to_num(old - new, posinf=0, neginf=0) / _NEARLY)

    yield partial(_simplified, source, names, nearly)


def _two_digits(value: np.ndarray) -> np.ndarray:
    peak = float(np.abs(value[np.isfinite(value)]).max(initial=0))
    if not peak or np.array_equal(value, np.rint(value), equal_nan=True):
        return value
    return np.round(value, 1 - math.floor(math.log10(peak)))


def _simplified(source: Source, names: Sequence[str], simplify: _Simplifier) -> Case | None:
    changed = {}
    for name in names:
        old = source.value(name)
        # Adding zero turns -0 into 0.
        new = np.asarray(simplify(old.astype(np.float64)) + 0.0).astype(old.dtype)
        if new.any() and not ((new == old) | np.isnan(old)).all():
            changed[name] = new
    if not changed:
        return None
    editor = Editor(source.case)
    editor.set_values(changed)
    return editor.trimmed()
