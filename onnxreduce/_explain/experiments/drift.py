"""Where an error that no single node causes builds up."""

import math
from itertools import pairwise

from onnxreduce._core.thresholds import SAME_DRIFT
from onnxreduce._explain.lab import Answer, Lab, Question
from onnxreduce._graph import ops
from onnxreduce._judge.verdict import Evidence

QUESTION = Question("drift", "Does rounding error add up along the model?")
_MOST_POINTS = 24


def run(lab: Lab) -> Answer | None:
    if not (lab.failure.rounding and lab.failure.kind == "values" and lab.failure.difference):
        return None
    source, output = lab.source, lab.failure.output or ""
    producer = source.topology.producer
    upstream = source.whole.sliced_to(output).nodes
    names = [name for name in source.inner_tensors() if producer[name] in upstream]
    names = [name for name in names if source.case.element_type(name) in ops.SIGNIFICANT_BITS]
    names = names[:: max(1, math.ceil(len(names) / _MOST_POINTS))]

    def errors_by_output(evidence: Evidence) -> dict[str, float | None]:
        return {n: lab.error_of(evidence.actual, evidence.expected, n) for n in evidence.expected}

    verdict, errors = lab.observe(errors_by_output, source.exposing(names))
    measured = (name for name in (*names, output) if errors.get(name) is not None)
    growth = [(name, producer.get(name, 0), errors[name]) for name in measured]
    if not growth:
        return QUESTION.answer("untested", "The model does not run with more outputs.")
    seen, now = lab.failure.difference.rel_l2, errors.get(output) or 0
    if not (verdict.fails and seen / SAME_DRIFT <= now <= seen * SAME_DRIFT):
        evidence = (
            "With inner tensors marked as outputs, the runtimes round in other places and the "
            "error is not the same, so its growth could not be followed."
        )
        return QUESTION.answer("untested", evidence)
    text = (
        "Rounding alone changes the reference's output as much, so no small part of the model is "
        "to blame."
    )
    if len(growth) > 1 and growth[0][2] >= growth[-1][2] / 2:
        text += f" The relative error is {growth[0][2]:.2g} as early as {growth[0][0]!r}."
    elif len(growth) > 1:
        least = 2.0**-23
        before, after = max(pairwise(growth), key=lambda pair: pair[1][2] / max(pair[0][2], least))
        text += (
            f" The relative error grows to {growth[-1][2]:.2g}, fastest from {before[0]!r} "
            f"({before[2]:.2g}) to {after[0]!r} ({after[2]:.2g})."
        )
    return QUESTION.answer("confirmed", text, "precision-loss", growth=list(map(list, growth)))
