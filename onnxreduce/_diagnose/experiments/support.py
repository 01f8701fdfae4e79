"""For errors, crashes and hangs: is the model invalid, refused, or is the runtime broken?"""

import re

import onnx

from onnxreduce._diagnose.lab import Answer, Lab, Question
from onnxreduce._graph import protos
from onnxreduce._oracle.signature import signature

QUESTION = Question("support", "Does the runtime refuse, by design, something that the model uses?")
_INTERNAL = re.compile(r"internal.error|MyelinCheckException|asks for an input", re.I)
_REFUSAL = re.compile(
    r"unsupported|not.?implemented|not (be )?supported|does not support|plugin not found"
    r"|has no runners|only supports?|must be an? (initializer|constant)",
    re.I,
)


def run(lab: Lab) -> Answer | None:
    failure, target = lab.failure, lab.target_name
    if lab.is_mismatch:
        return None
    if fault := _checker_complaint(lab):
        evidence = f"ONNX's own checker rejects the model ({fault})."
        return QUESTION.answer("ruled-out", evidence, "model-problem")
    valid = "The model passes ONNX's checker"
    if failure.kind != "error":
        evidence = f"{valid}, and a {failure.kind} is no refusal."
        return QUESTION.answer("ruled-out", evidence, "runtime-bug")
    is_internal = _INTERNAL.search(failure.message)
    if _REFUSAL.search(failure.message) or (failure.stage == "parse" and not is_internal):
        evidence = f"{valid}, and {target} declines it at the {failure.stage} stage."
        return QUESTION.answer("confirmed", evidence, "unsupported")
    if is_internal:
        evidence = f"{valid}, and what {target} reports is an error of its own, not a refusal."
        return QUESTION.answer("ruled-out", evidence, "runtime-bug")
    return QUESTION.answer("untested", f"{valid}. The message does not say whose fault it is.")


def _checker_complaint(lab: Lab) -> str:
    with lab.sides.scratch.model_file(lab.case) as path:
        try:
            onnx.checker.check_model(path, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            # TensorRT takes plugins in the default domain, which the checker does not know.
            if "No Op registered" not in str(error):
                return signature(str(error), protos.all_names(lab.case.model))
    return ""
