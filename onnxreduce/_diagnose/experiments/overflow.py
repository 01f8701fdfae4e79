"""The first tensor too large for FP16, and whether FP32 there mends the model."""

from typing import Any

from onnx import TensorProto

from onnxreduce._diagnose.lab import Answer, Lab, Question, Remedy
from onnxreduce._graph.case import Case
from onnxreduce._graph.hazards import FP16_MAX, beyond
from onnxreduce._graph.source import Source
from onnxreduce._graph.widen import widen_nodes

QUESTION = Question("fp16-overflow", "Does a tensor overflow FP16?")
# Other inputs will give other values, so the workaround also covers tensors that come close.
_HEADROOM = 4


def run(lab: Lab) -> Answer | None:
    by_flag = lab.sides.target.settings.fp16
    if not lab.is_mismatch or not (by_flag or TensorProto.FLOAT16 in lab.case.element_types):
        return None
    first = next(beyond(lab.source, FP16_MAX, by_flag), None)
    if first is None:
        return QUESTION.answer("ruled-out", f"Every FP16 tensor stays within {FP16_MAX:,.0f}.")
    name, low, high = first
    extent = f"is {low:,.6g}" if low == high else f"ranges from {low:,.6g} to {high:,.6g}"
    found = f"{name!r} {extent}, past FP16's {FP16_MAX:,.0f}"
    if by_flag:
        remedy = Remedy(
            f"Build without FP16, or pin the layers at {name!r} to FP32.", {"fp16": False}
        )
    else:
        remedy = Remedy(
            f"Compute the nodes around {name!r}, and any like it, in FP32.", rewrite=_mended
        )
    effect = lab.effect(None if by_flag else _mended(lab.source), **remedy.settings)
    data: dict[str, Any] = {"tensor": name, "range": [low, high]}
    if effect == "gone":
        evidence = f"{found}. With FP32 there, the failure is gone."
        return QUESTION.answer("confirmed", evidence, "precision-loss", [remedy], **data)
    if effect == "same":
        return QUESTION.answer("ruled-out", f"{found}, but FP32 there does not help.", **data)
    return QUESTION.answer("untested", f"{found}, but FP32 there fails otherwise.", **data)


def _mended(*samples: Source) -> Case:
    topology = samples[0].topology
    nodes: set[int] = set()
    for name in {name for each in samples for name, _, _ in beyond(each, FP16_MAX / _HEADROOM)}:
        nodes.update(topology.consumers.get(name, ()))
        nodes.update([topology.producer[name]] if name in topology.producer else ())
    return widen_nodes(samples[0].case, nodes)
