"""The first tensor too large for FP16, and whether FP32 there fixes the model."""

from typing import Any

from onnx import TensorProto

from onnxreduce._core.settings import TRT, WITHOUT_FP16
from onnxreduce._diagnose.lab import Answer, Lab, Question, Setting
from onnxreduce._graph.hazards import FP16_MAX, HEADROOM, beyond
from onnxreduce._graph.widen import nodes_around, widen_nodes
from onnxreduce._oracle.layer_settings import LAYER_SETTINGS, fp32_pins

QUESTION = Question("fp16-overflow", "Does a tensor overflow FP16?")
_NO_FP16 = Setting("Build without FP16.", WITHOUT_FP16)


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
    data: dict[str, Any] = {"tensor": name, "range": [low, high]}
    if by_flag:
        return _in_a_weakly_typed_engine(lab, found, data)
    effect = lab.effect(widen_nodes(lab.case, _around_the_large(lab)))
    if effect == "gone":
        evidence = f"{found}. With FP32 there, the failure is gone."
        return QUESTION.answer("confirmed", evidence, "precision-loss", **data)
    if effect == "same":
        return QUESTION.answer("ruled-out", f"{found}, but FP32 there does not help.", **data)
    return QUESTION.answer("untested", f"{found}, but FP32 there fails otherwise.", **data)


def _in_a_weakly_typed_engine(lab: Lab, found: str, data: dict[str, Any]) -> Answer:
    can_pin = lab.sides.target.runtime == TRT
    pins = fp32_pins(lab.case, _around_the_large(lab), lab.sides.target.settings)
    if can_pin and lab.effect(**pins) == "gone":
        data |= {name: list(pins[name] or ()) for name in LAYER_SETTINGS}
        evidence = f"{found}. With the layers there pinned to FP32, the failure is gone."
        return QUESTION.answer("confirmed", evidence, "precision-loss", [_NO_FP16], **data)
    effect = lab.effect(**_NO_FP16.settings)
    if effect == "gone":
        # Layers that the parser adds have no name to pin them by, so it may be the overflow still.
        but = ", though not with only the layers there pinned to FP32" * can_pin
        evidence = f"{found}. With FP16 off everywhere, the failure is gone{but}."
        return QUESTION.answer("confirmed", evidence, "precision-loss", [_NO_FP16], **data)
    if effect == "same":
        return QUESTION.answer("ruled-out", f"{found}, but it fails without FP16 too.", **data)
    return QUESTION.answer("untested", f"{found}, but FP32 fails otherwise.", **data)


def _around_the_large(lab: Lab) -> set[str]:
    large = beyond(lab.source, FP16_MAX / HEADROOM, lab.sides.target.settings.fp16)
    return set(nodes_around(lab.case, [name for name, _, _ in large]))
