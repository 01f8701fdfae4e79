"""Which of the engine's layers still give right values, seen without changing the engine.

The engine's tensors have names and shapes of their own, so they are matched by their values.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from onnxreduce._core.words import count, quoted
from onnxreduce._explain.engine_layers import EngineLayer, engine_layers
from onnxreduce._explain.lab import Answer, Lab, Question
from onnxreduce._graph import protos
from onnxreduce._judge.verdict import Evidence

QUESTION = Question("inside", "In which layer of the engine do the values go wrong?")
_MOST_NODES = 200
_MOST_AXES = 5


def run(lab: Lab) -> Answer | None:
    if lab.failure.kind not in ("values", "nonfinite") or lab.failure.rounding:
        return None
    if not lab.sides.traits.get("has_debug_tensors") or not 1 < lab.case.size.nodes <= _MOST_NODES:
        return None

    def read(evidence: Evidence) -> dict[str, Any] | None:
        return _reading(lab, evidence)

    verdict, found = lab.observe(read, inspect=True, debug_tensors=True)
    if not verdict.fails:
        return QUESTION.answer(
            "untested", f"With the engine's unfused tensors marked for debugging, {verdict.why}."
        )
    if not found:
        return QUESTION.answer(
            "untested", "No tensor of the engine could be matched to the reference's."
        )
    nodes = f", for {quoted(found['nodes'])}" if found["nodes"] else ""
    suspect = f"the kernel {found['tactic'] or '(unnamed)'}{nodes}"
    if found["layers"] == 1:
        evidence = f"The engine has one layer that leads to the wrong output: {suspect}."
    else:
        evidence = (
            f"Of {count(found['layers'], 'layer')} that lead to the wrong output, "
            f"{found['right']} produce or feed a tensor that matches the reference, in some axis "
            f"order. The first layer that does not is {suspect}."
        )
    return QUESTION.answer("confirmed", evidence, **found)


def _reading(lab: Lab, evidence: Evidence) -> dict[str, Any] | None:
    layers = engine_layers(evidence.details.get("layers", ""))
    tensors, output = evidence.details.get("debug_tensors", {}), lab.failure.output
    # The engine may add to the name of an output.
    last = [n for n, each in enumerate(layers) if output in each.outputs] or range(len(layers))[-1:]
    leading = _with_their_feeders(layers, set(last))
    is_right = partial(_is_right, lab, tensors)
    right = _with_their_feeders(layers, {n for n in leading - {*last} if is_right(layers[n])})
    if not (leading and (right or len(leading) == 1)):
        return None
    suspect = layers[min(leading - right)]
    names = [node.name for node in protos.all_nodes(lab.case.model) if node.name in suspect.nodes]
    return {"layers": len(leading), "right": len(right), "tactic": suspect.tactic, "nodes": names}


def _with_their_feeders(layers: list[EngineLayer], numbers: set[int]) -> set[int]:
    found, needed = set(numbers), set[str]()
    for number in reversed(range(len(layers))):
        if number in found or not needed.isdisjoint(layers[number].outputs):
            found.add(number)
            needed.update(layers[number].inputs)
    return found


def _is_right(lab: Lab, tensors: dict[str, np.ndarray], layer: EngineLayer) -> bool:
    """Whether it gives the result of the last of its nodes. A part of it would prove too little."""
    nodes = [node for node in lab.case.model.graph.node if node.name in layer.nodes]
    expected = lab.source.recording.value(nodes[-1].output[0]) if nodes else None
    if expected is None or expected.dtype.kind != "f" or not np.ptp(expected) > 0:
        return False
    want = expected.astype(np.float64)
    limit = lab.criterion.rel_l2 * np.linalg.norm(want)
    seen = (tensors[e] for e in layer.outputs if e in tensors and tensors[e].size == want.size)
    pairs = (pair for each in seen for pair in _alignments(each, want))
    return any(np.linalg.norm(one - other) <= limit for one, other in pairs)


def _alignments(one: np.ndarray, other: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Both as flat arrays, with the axes of either in every order."""
    for moved, fixed in ((one.squeeze(), other.ravel()), (other.squeeze(), one.ravel())):
        orders = itertools.permutations(range(moved.ndim)) if moved.ndim <= _MOST_AXES else [None]
        yield from ((moved.transpose(order).ravel(), fixed) for order in orders)
