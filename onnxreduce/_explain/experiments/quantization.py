"""Tell a value that rounds the other way at a Quantize from a structural error."""

import math

import numpy as np

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.results import Cause
from onnxreduce._core.thresholds import MOST_TIES
from onnxreduce._explain.lab import Answer, Lab, Question
from onnxreduce._graph import ops
from onnxreduce._graph.source import Source
from onnxreduce._judge.verdict import Evidence

QUESTION = Question(
    "quantization", "Is the error only a one-step rounding difference at a Quantize?"
)
_MOST_PAIRS = 64


def run(lab: Lab) -> Answer | None:
    nodes, topology = lab.case.model.graph.node, lab.source.topology
    if lab.failure.kind != "values" or not any(node.op_type in ops.QDQ for node in nodes):
        return None
    # A Quantize that ends the model stands for its whole pair.
    pairs = [
        (index, reader)
        for index, node in enumerate(nodes)
        if node.op_type in ops.QUANTIZERS and node.output[0] not in lab.source.fixed
        for reader in topology.consumers.get(node.output[0], [index])[:1]
        if reader == index or nodes[reader].op_type == "DequantizeLinear"
    ]
    sample = pairs[:: max(1, math.ceil(len(pairs) / _MOST_PAIRS))]
    measured = list(filter(None, lab.session.scheduler.each(lambda e: _measure(lab, *e), sample)))
    scope = f"{len(measured)} of {len(pairs)} Q/DQ pairs were each run from the reference's values."
    if pairs and not measured:
        return QUESTION.answer("untested", "No Q/DQ pair could be run by itself.")
    if not any(steps for steps, _, _ in measured):
        agreeing = f"No value differs at a Quantize. {scope}"
        return QUESTION.answer("ruled-out", agreeing if pairs else "No activation is quantised.")
    steps, share, names = max(measured)
    data = {"pair": names, "steps": steps, "share": share}
    place = f"the pair {names[0]!r} and {names[1]!r}" if names[1:] else repr(names[0])
    fact = f"At {place}, {share:.2%} of the values are off"
    if steps == 1 and (share <= MOST_TIES or lab.failure.rounding):
        evidence = f"{fact} by one step, and no pair by more. {scope}"
        cause: Cause | None = "precision-loss" if lab.failure.rounding else None
        return QUESTION.answer("confirmed", evidence, cause, (), **data)
    evidence = f"{fact} by up to {steps} steps: a structural error, not rounding."
    if steps == 1:
        evidence = f"{fact} by one step only, but rounding ties do not explain that many."
    return QUESTION.answer("ruled-out", evidence, "runtime-bug", (), **data)


def _measure(lab: Lab, quantize: int, dequantize: int) -> tuple[int, float, list[str]] | None:
    """The pair's largest error in steps, the share of values that differ, and its nodes' names.

    Only the pair's result is an output, since more outputs can break a quantised build.
    """
    source, nodes = lab.source, lab.case.model.graph.node
    output = nodes[dequantize].output[0]
    segment = Candidate(source, frozenset(_segment(source, quantize) | {dequantize}), (output,))
    is_pair = dequantize != quantize
    scale = source.value(nodes[dequantize].input[1]).astype(np.float64) if is_pair else np.ones(1)

    @np.errstate(all="ignore")
    def steps_and_share(evidence: Evidence) -> tuple[int, float] | None:
        want, got = evidence.expected.get(output), evidence.actual.get(output)
        if want is None or got is None or want.shape != got.shape or not want.size:
            return None
        errors = np.abs(want.astype(np.float64) - got.astype(np.float64))
        steps = np.nan_to_num(errors / scale.max())
        return round(float(steps.max())), float((steps > 0.5).mean())

    _, reading = lab.observe(steps_and_share, source.carve(segment))
    names = [nodes[index].name for index in dict.fromkeys((quantize, dequantize))]
    return None if reading is None else (reading[0], reading[1], names)


def _segment(source: Source, quantize: int) -> set[int]:
    """The Quantize and all before it, back to and including the previous Quantize on each path."""
    topology, nodes = source.topology, source.case.model.graph.node
    others = {at for at, node in enumerate(nodes) if node.op_type not in ops.QUANTIZERS}
    between = topology.ancestors([quantize], others)
    return between.union(*map(topology.dag.predecessors, between))
