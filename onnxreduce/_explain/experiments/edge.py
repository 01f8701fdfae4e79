"""A result that is ill-conditioned: at a tie, a threshold, a pole, or the edge of a domain."""

import math
from dataclasses import replace

import numpy as np

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.request import Tensors
from onnxreduce._core.thresholds import AMPLIFICATION
from onnxreduce._explain.lab import Answer, Lab, OtherCause
from onnxreduce._graph import ops
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.rounding import Noise, with_mirrored_noise
from onnxreduce._graph.source import Source
from onnxreduce._judge.criterion import Criterion, compare
from onnxreduce._judge.rounding import Suspect, probe
from onnxreduce._judge.verdict import Evidence

QUESTION = OtherCause("edge", "Is the result ill-conditioned, so that rounding decides it?")
# A check affords a few probes, which can miss a tie. A repro is small, and a false report dear.
_PAIRS_FOR_A_REPRO = 16
_SEEDS_TO_FOLLOW = 4
_MOST_NODES = 32
_EXACT = Criterion(0, 0)


def run(lab: Lab) -> Answer | None:
    failure = lab.failure
    if failure.kind not in ("values", "nonfinite", "shape") or failure.rounding_untested:
        return None
    if not failure.rounding and not (lab.is_minimal and _is_rounding_after_all(lab)):
        evidence = (
            f"Simulating {lab.target_name}'s rounding in the reference does not reproduce this "
            "result."
        )
        return QUESTION.answer("ruled-out", evidence)
    found = next(filter(None, (_amplifier(lab, seed) for seed in range(_SEEDS_TO_FOLLOW))), None)
    if found is None and failure.rounding:
        return None  # The error adds up, which is another experiment's to show.
    evidence, data = found or (
        "The nodes amplify their own rounding error. No node is wrong by itself.",
        {},
    )
    answer = QUESTION.answer("confirmed", evidence, "precision-loss", (), **data)
    return replace(answer, is_decisive=not failure.rounding)


def _is_rounding_after_all(lab: Lab) -> bool:
    return lab.is_rounding(pairs=_PAIRS_FOR_A_REPRO) or _has_no_wrong_node(lab)


def _has_no_wrong_node(lab: Lab) -> bool:
    """Whether it fails just the same while each node is right on the target's own inputs to it.

    That takes no luck with the noise, but it needs a failure that survives more outputs.
    """
    source, output = lab.source, lab.failure.output or ""
    inner = source.inner_tensors()
    if not inner or len(source.whole.nodes) > _MOST_NODES or source.topology.uncuttable:
        return False

    def is_right(index: int, seen: Tensors) -> bool:
        results = tuple(name for name in source.topology.nodes[index].outputs if name in seen)
        if not results:
            return True
        alone = Editor(source.carve(Candidate(source, frozenset([index]), results)))
        operands = (name for name in source.topology.nodes[index].inputs if name in seen)
        alone.set_values({n: np.asarray(seen[n], source.value(n).dtype) for n in operands})
        case = Case(alone.model, alone.feeds)
        right = lab.sides.run_baseline(case)
        # With no tolerance, which a small fault could hide in: only rounding may differ.
        suspects = [
            Suspect(failure, value, seen[name], _EXACT)
            for name, value in right.outputs.items()
            if (failure := compare(name, value, seen[name], _EXACT))
        ]
        probe(case, suspects, lab.sides)
        return not right.problem and all(each.is_explained for each in suspects)

    def has_no_wrong_node(evidence: Evidence) -> bool:
        seen = evidence.actual
        is_same = not compare(output, lab.evidence.actual[output], seen.get(output), lab.criterion)
        return is_same and all(is_right(index, seen) for index in source.whole.nodes)

    return bool(lab.observe(has_no_wrong_node, source.exposing(inner))[1])


def _amplifier(lab: Lab, seed: int) -> tuple[str, dict[str, str]] | None:
    """Follow a probe back from the output, to the node at which its move grows by far."""
    source, topology = lab.source, lab.source.topology
    own_error = lab.failure.difference.rel_max if lab.failure.difference else 0
    twins = with_mirrored_noise(source.case, lab.sides.precision, Noise(seed))
    for noisy in map(source.derived, twins):
        name = lab.failure.output or ""
        after = _move(source, noisy, name)
        while after > min(own_error, 1) / AMPLIFICATION and name in topology.producer:
            index, result = topology.producer[name], name
            moves = ((_move(source, noisy, each), each) for each in topology.nodes[index].inputs)
            before, name = max(moves, default=(0, ""))
            if min(after, 1) > AMPLIFICATION * max(before, lab.criterion.rel_l2 / AMPLIFICATION):
                return _description(source, index, result, after)
            after = before
    return None


@np.errstate(all="ignore")
def _move(source: Source, noisy: Source, name: str) -> float:
    """The largest change as a share of the largest value; infinite for a new NaN or shape."""
    right, moved = source.recording.unrounded(name), noisy.recording.unrounded(name)
    if (
        not (isinstance(right, np.ndarray) and isinstance(moved, np.ndarray))
        or right.dtype == object
    ):
        return 0
    if right.shape != moved.shape:
        return math.inf
    right, moved = right.real.astype(np.float64), moved.real.astype(np.float64)
    if (np.isfinite(right) != np.isfinite(moved)).any():
        return math.inf
    change, peak = (np.abs(e[np.isfinite(right)]).max(initial=0) for e in (moved - right, right))
    return float(change / max(peak, change)) if change else 0


def _description(
    source: Source, index: int, result: str, move: float
) -> tuple[str, dict[str, str]]:
    node = source.case.model.graph.node[index]
    subject = f"{node.op_type} {node.name!r}"
    if ops.is_discontinuous(node):
        place, effect = f"An input of {subject} lies on a threshold or a tie", "flips the result"
    elif math.isinf(move) and source.case.element_type(result) in ops.SIGNIFICANT_BITS:
        place = f"An input of {subject} lies on the edge of its domain"
        effect = "decides between NaN or Inf and a number"
    else:
        place = f"{subject} is ill-conditioned on these values"
        effect = f"changes its result by {min(move, 1):.0%}"
    return f"{place}. In the reference too, rounding {effect}.", {"node": node.name}
