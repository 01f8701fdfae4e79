"""TF32, which GPUs since Ampere use for FP32 convolutions and matrix products by default."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from onnxreduce._core.results import Cause
from onnxreduce._core.thresholds import FP32_BITS, SAME_TF32_ERROR, TF32_STANDS_OUT
from onnxreduce._explain.lab import Answer, Lab, OtherCause, Setting
from onnxreduce._graph import ops, protos
from onnxreduce._graph.rounding import with_rounding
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

    explained, emulation = _emulate(lab)
    steps, name = list[str](), lab.failure.output or ""

    def unchanged_and_error(evidence: Evidence) -> tuple[bool, float | None]:
        unchanged = np.array_equal(evidence.actual.get(name, ()), lab.evidence.actual[name])
        return unchanged, lab.error_of(evidence.actual)

    for label, remedy in (("the TF32 flag cleared", _FLAG), ("NVIDIA_TF32_OVERRIDE=0", _OVERRIDE)):
        verdict, (unchanged, left) = lab.observe(unchanged_and_error, **remedy.settings)
        if verdict.passes and lab.is_flaky:
            verdict = lab.ask(**remedy.settings)
        if verdict.passes:
            conclusion = "This is no bug." if explained else "A TF32 kernel is at fault."
            evidence = " ".join([*steps, f"With {label}, {verdict.why}.", emulation, conclusion])
            cause: Cause = "precision-loss" if explained else "runtime-bug"
            return QUESTION.answer("confirmed", evidence, cause, [remedy])
        if not verdict.fails:
            steps.append(f"With {label}, {verdict.why}.")
        elif unchanged:
            steps.append(f"With {label}, not one bit changed, which proves nothing.")
        elif explained and left is not None:
            steps.append(f"With {label}, the error is {left:.2g}, still over the tolerance.")
        else:
            return QUESTION.answer("ruled-out", f"With {label}, it still fails. {emulation}")
    evidence_text = " ".join([*steps, emulation])
    if explained:
        advice = f"This is no bug. {_FLAG.description}"
        return QUESTION.answer("confirmed", f"{evidence_text} {advice}", "precision-loss")
    return QUESTION.answer("untested" if explained is None else "ruled-out", evidence_text)


def _emulate(lab: Lab) -> tuple[bool | None, str]:
    """Whether rounding to TF32, and not the model's other rounding, gives an error of this size."""
    sides = lab.sides
    precisions = (sides.precision, replace(sides.precision, tensor_core_bits=FP32_BITS))
    runs = (sides.run(with_rounding(lab.case, each), sides.baseline) for each in precisions)
    with_tf32, without = (lab.error_of(each.outputs) for each in runs)
    seen = lab.error_of(lab.evidence.actual)
    if with_tf32 is None or without is None or seen is None:
        return None, "TF32 could not be emulated in the reference."
    # Emulation rounds the same operands but not in the same way, so only sizes can be compared.
    explained = seen <= SAME_TF32_ERROR * with_tf32 and with_tf32 > TF32_STANDS_OUT * without
    return explained, (
        f"TF32 emulated in the reference gives a relative error of {with_tf32:.2g}, which "
        f"{'explains' if explained else 'does not explain'} the {seen:.2g} seen."
    )
