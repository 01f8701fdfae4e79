"""Whether the failure needs FP16 or BF16."""

from onnxreduce._core.settings import WITHOUT_FP16
from onnxreduce._explain.lab import Answer, Lab, Question, Setting
from onnxreduce._graph.widen import widen

QUESTION = Question("half-precision", "Does the failure happen only in FP16 or BF16?")


def run(lab: Lab) -> Answer | None:
    target = lab.sides.target.settings
    in_model = lab.case.has_halves
    if not (in_model or target.fp16 or target.bf16):
        return None
    remedy = Setting("Build without the FP16 and BF16 flags.", {**WITHOUT_FP16, "bf16": False})
    verdict, remedies = lab.ask(widen(lab.case), **remedy.settings), [] if in_model else [remedy]
    if verdict.passes and lab.failure.rounding:
        evidence = (
            "Without FP16 and BF16 the failure is gone. Their rounding explains the size of the "
            "error."
        )
        return QUESTION.answer("confirmed", evidence, "precision-loss", remedies)
    return QUESTION.tested("Without FP16 and BF16", verdict, None, remedies)
