"""Ask ONNX's own evaluator which side is wrong."""

from dataclasses import replace

from onnx import TensorProto

from onnxreduce._core.request import Run, Tensors
from onnxreduce._core.settings import ORT
from onnxreduce._core.side import EVALUATOR, ON_THE_EVALUATOR
from onnxreduce._explain.lab import Answer, Lab, Question
from onnxreduce._graph import ops
from onnxreduce._graph.case import Case
from onnxreduce._graph.widen import widen, widen_nodes
from onnxreduce._judge.criterion import Criterion, compare

QUESTION = Question("third-opinion", "Is the runtime under test wrong, rather than the reference?")
# The evaluator is plain NumPy, and far too slow for some whole models.
_SECONDS = 60
# These targets share a name with the reference or the evaluator.
_ALIASES = {"onnxruntime": "optimised ONNX Runtime", "onnx-reference": "the target"}


def run(lab: Lab) -> Answer | None:
    if not lab.is_mismatch or lab.failure.kind == "unwritten":
        return None
    if lab.evidence.observation.stand_in == ON_THE_EVALUATOR:
        evidence = "Only onnx.reference can run the model, so there is no third opinion."
        return QUESTION.answer("untested", evidence)
    name, case = lab.failure.output or "", lab.case
    who, run = _opinion(lab)
    if run.problem:
        return QUESTION.answer("untested", f"{who} cannot run the model ({run.problem}).")
    usual = Criterion(lab.criterion.rel_l2, lab.criterion.rel_max)

    def agree(first: Tensors, second: Tensors) -> bool:
        return not compare(name, first.get(name), second.get(name), usual)

    with_reference = agree(run.outputs, lab.evidence.expected)
    with_target = agree(run.outputs, lab.evidence.actual)
    target = _ALIASES.get(lab.sides.target.runtime, lab.target_name)
    if with_reference and not with_target:
        evidence = f"{who} agrees with the reference, and not with {target}."
        answer = QUESTION.answer("confirmed", evidence, "runtime-bug")
        if not case.has_halves:
            return answer
        # The reference computes FP16 in FP32. The evaluator rounds at every node, as ONNX says.
        if lab.sides.target.runtime != "onnx-reference":
            rounded = lab.sides.run(_with_quick_products(case), EVALUATOR, timeout=_SECONDS).outputs
            if not agree(rounded, lab.evidence.actual):
                return answer
        evidence += " Rounding every node to the model's own types gives the target's result."
        return QUESTION.answer("confirmed", evidence, "precision-loss")
    if with_target and not with_reference:
        if lab.sides.target.runtime == "onnx-reference" != lab.sides.baseline.runtime:
            evidence = "onnx.reference is the target here, so it cannot vouch for itself."
            return QUESTION.answer("untested", evidence)
        if lab.failure.rounding or lab.evidence.observation.stand_in:
            evidence = f"The reference is the less exact side: {who} agrees with {target}."
            answer = QUESTION.answer("ruled-out", evidence, "precision-loss")
            return replace(answer, is_decisive=not lab.failure.rounding)
        if lab.sides.baseline.runtime != ORT or lab.sides.baseline.python:
            evidence = (
                f"{who} agrees with {target}, and not with the reference that you chose. To find "
                "what is wrong with that reference, run it as the --target."
            )
            return replace(QUESTION.answer("ruled-out", evidence, "unknown"), is_decisive=True)
        evidence = (
            f"{who} agrees with {target}. The reference (unoptimised ONNX Runtime) is wrong, so "
            "report this to ONNX Runtime."
        )
        return replace(QUESTION.answer("ruled-out", evidence, "reference-bug"), is_decisive=True)
    sides = "within the default tolerance of both" if with_reference else "different from both"
    return QUESTION.answer("untested", f"{who} gives a result {sides}.")


def _opinion(lab: Lab) -> tuple[str, Run]:
    """Who gave it, and the run."""
    sides, case = lab.sides, lab.case
    if sides.baseline.runtime == EVALUATOR.runtime:
        return "Unoptimised ONNX Runtime", sides.run_or_widen(case, sides.recorder)
    wide = widen(case, {*ops.HALF_TYPES, TensorProto.FLOAT}, TensorProto.DOUBLE)
    run = sides.run(wide, EVALUATOR, timeout=_SECONDS)
    if run.problem == "error":
        return "onnx.reference", sides.run(case, EVALUATOR, timeout=_SECONDS)
    return "onnx.reference" if run.problem else "onnx.reference in float64", run


def _with_quick_products(case: Case) -> Case:
    """NumPy sums an FP16 product in FP32 anyway, but with no BLAS, and so 20 times as slowly."""
    products = {n.name for n in case.model.graph.node if n.op_type in ("Conv", "MatMul", "Gemm")}
    return widen_nodes(case, products, rounds_each=True)
