"""Whether the failure needs FP16 or BF16."""

from onnxreduce._core.settings import WITHOUT_FP16
from onnxreduce._diagnose.lab import OUTCOMES, Answer, Lab, Question, Setting
from onnxreduce._graph.widen import widen

QUESTION = Question("half-precision", "Does it happen only in FP16 or BF16?")
_EVIDENCE = {
    "gone": "Without FP16 and BF16 the failure is gone.",
    "same": "It fails without FP16 and BF16 too.",
    "other": "Without FP16 and BF16 it fails in another way.",
}


def run(lab: Lab) -> Answer | None:
    target = lab.sides.target.settings
    in_model = lab.case.has_halves
    if not (in_model or target.fp16 or target.bf16):
        return None
    remedy = Setting("Build without the FP16 and BF16 flags.", {**WITHOUT_FP16, "bf16": False})
    effect = lab.effect(widen(lab.case), **remedy.settings)
    is_rounding = effect == "gone" and lab.failure.rounding
    return QUESTION.answer(
        OUTCOMES[effect],
        _EVIDENCE[effect] + (" Rounding to them explains the error's size." if is_rounding else ""),
        "precision-loss" if is_rounding else None,
        [remedy] if effect == "gone" and not in_model else [],
    )
