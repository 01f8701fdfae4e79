"""Results that ONNX leaves to the runtime, so that a difference is no bug."""

from onnxreduce._explain.lab import Answer, Lab, OtherCause
from onnxreduce._graph import hazards

QUESTION = OtherCause("undefined", "Does the model rely on something that ONNX leaves undefined?")


def run(lab: Lab) -> Answer | None:
    if lab.failure.kind not in ("values", "nonfinite"):
        return None
    upstream = lab.source.whole.sliced_to(lab.failure.output).nodes
    for node, what in hazards.undefined(lab.source, upstream):
        evidence = f"{node.op_type} {node.name!r} {what}. ONNX leaves that result undefined."
        # In a whole model this may have nothing to do with the failure.
        return QUESTION.answer("confirmed", evidence, "model-problem" if lab.is_minimal else None)
    return QUESTION.answer(
        "ruled-out",
        "No cast or Quantize is out of range, no integer overflows or is divided by zero, no "
        "scatter writes twice to one place, and no TopK is unsorted.",
    )
