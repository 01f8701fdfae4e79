"""TF32, which GPUs since Ampere use for FP32 convolutions and matrix products by default."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from onnxreduce._core.thresholds import FP32_BITS
from onnxreduce._explain.lab import Answer, Lab, OtherCause, Setting
from onnxreduce._graph import ops, protos
from onnxreduce._judge.verdict import Evidence

QUESTION = OtherCause("tf32", "Is TF32 rounding the cause?")
_FLAG = Setting(
    "Turn TF32 off: clear BuilderFlag.TF32, trtexec --noTF32, or use_tf32=0 for ONNX Runtime.",
    {"tf32": False},
)
_OVERRIDE = Setting(
    "Turn TF32 off: set NVIDIA_TF32_OVERRIDE=0 in the environment, to build and to run.",
    {"tf32": False, "environment": (("NVIDIA_TF32_OVERRIDE", "0"),)},
)


def run(lab: Lab) -> Answer | None:
    if lab.failure.kind != "values" or not lab.sides.target_details["tf32"]:
        return None
    has_product = any(node.op_type in ops.TENSOR_CORE for node in protos.all_nodes(lab.case.model))
    if not has_product or TensorProto.FLOAT not in lab.case.element_types:
        return QUESTION.answer("ruled-out", "There is no FP32 convolution or matrix product.")
    steps, name, is_rounding = list[str](), lab.failure.output or "", lab.failure.rounding

    def unchanged_and_error(evidence: Evidence) -> tuple[bool, float | None]:
        unchanged = np.array_equal(evidence.actual.get(name, ()), lab.evidence.actual[name])
        return unchanged, lab.error_of(evidence.actual)

    for label, remedy in (("the TF32 flag cleared", _FLAG), ("NVIDIA_TF32_OVERRIDE=0", _OVERRIDE)):
        verdict, (unchanged, left) = lab.observe(unchanged_and_error, **remedy.settings)
        if verdict.passes and lab.is_flaky:
            verdict = lab.ask(**remedy.settings)
        outcome = "not one bit changed, which proves nothing" if unchanged else verdict.why
        steps.append(f"With {label}, {outcome}.")
        if verdict.passes and is_rounding:
            finding = f"TF32's rounding causes the error. This is not a bug. {remedy.description}"
            return QUESTION.found(finding, steps, "precision-loss", [remedy])
        if verdict.passes:
            finding = (
                "A TF32 kernel is at fault: the error is larger than TF32's rounding explains."
            )
            return QUESTION.found(finding, steps, "runtime-bug", [remedy])
        if is_rounding and left is not None and left < (lab.error_of(lab.evidence.actual) or 0) / 2:
            finding = (
                f"TF32's rounding causes most of the error, but {left:.2g} remains with TF32 off."
            )
            return QUESTION.found(finding, steps, "precision-loss")
        if verdict.fails and not unchanged:
            return QUESTION.answer("ruled-out", " ".join(steps))
    if lab.failure.rounding_untested:
        return QUESTION.answer(
            "untested", " ".join([*steps, "TF32's rounding could not be emulated."])
        )
    if not is_rounding:
        steps.append("TF32's rounding, emulated in the reference, does not explain the error.")
        return QUESTION.answer("ruled-out", " ".join(steps))
    if lab.is_rounding(replace(lab.sides.precision, tensor_core_bits=FP32_BITS)):
        steps.append("FP32's own rounding is enough to explain the error.")
        return QUESTION.answer("ruled-out", " ".join(steps))
    finding = "TF32's rounding, emulated in the reference, explains the error. This is not a bug."
    return QUESTION.found(finding, steps, "precision-loss")
