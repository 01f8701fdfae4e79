"""TensorRT has no FP64, and computes such tensors in FP32."""

from onnx import TensorProto

from onnxreduce._explain.lab import Answer, Lab, OtherCause
from onnxreduce._graph.widen import widen
from onnxreduce._judge.criterion import compare

QUESTION = OtherCause("double-precision", "Does the model need FP64, which the runtime lacks?")


def run(lab: Lab) -> Answer | None:
    is_narrowed = TensorProto.DOUBLE in lab.case.element_types and not lab.sides.precision.has_fp64
    if not is_narrowed or lab.failure.kind not in ("values", "nonfinite", "shape"):
        return None
    name = lab.failure.output or ""
    in_fp32 = lab.sides.run_baseline(widen(lab.case, {TensorProto.DOUBLE}, TensorProto.FLOAT))
    if in_fp32.problem:
        return QUESTION.answer("untested", "The reference cannot run the model in FP32.")
    if compare(name, in_fp32.outputs[name], lab.evidence.actual.get(name), lab.criterion):
        return QUESTION.answer("ruled-out", "In FP32, the reference still gives another result.")
    evidence = (
        f"{lab.target_name} computes FP64 in FP32. In FP32, the reference gives the same result."
    )
    return QUESTION.answer("confirmed", evidence, "precision-loss")
