"""The first tensor too large for FP16, and whether FP32 there fixes the model."""

from typing import Any

from onnx import TensorProto

from onnxreduce._core.settings import WITHOUT_FP16
from onnxreduce._core.thresholds import HEADROOM
from onnxreduce._explain.lab import Answer, Lab, OtherCause, Setting
from onnxreduce._graph.hazards import FP16_MAX, beyond
from onnxreduce._graph.widen import nodes_around, widen_nodes
from onnxreduce._run.layer_settings import LAYER_SETTINGS, fp32_pins

QUESTION = OtherCause("fp16-overflow", "Does a tensor overflow FP16?")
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
    fact = f"{name!r} {extent}, past FP16's {FP16_MAX:,.0f}."
    data: dict[str, Any] = {"tensor": name, "range": [low, high]}
    if not by_flag:
        verdict = lab.ask(widen_nodes(lab.case, _around_the_large(lab)))
        return QUESTION.tested(f"{fact} With FP32 there,", verdict, "precision-loss", **data)
    change = "With FP16 off everywhere,"
    if lab.sides.is_tensorrt:
        pins = fp32_pins(lab.case, _around_the_large(lab), lab.sides.target.settings)
        if (verdict := lab.ask(**pins)).passes:
            data |= {name: list(pins[name] or ()) for name in LAYER_SETTINGS}
            change = f"{fact} With the layers there pinned to FP32,"
            return QUESTION.tested(change, verdict, "precision-loss", [_NO_FP16], **data)
        # Layers that the parser adds have no name to pin them by, so it may be the overflow still.
        change = f"With the layers there pinned to FP32, {verdict.why}. {change}"
    verdict = lab.ask(**_NO_FP16.settings)
    return QUESTION.tested(f"{fact} {change}", verdict, "precision-loss", [_NO_FP16], **data)


def _around_the_large(lab: Lab) -> set[str]:
    large = beyond(lab.source, FP16_MAX / HEADROOM, lab.sides.target.settings.fp16)
    return set(nodes_around(lab.case, [name for name, _, _ in large]))
