"""Why a converted model is far from its float model. That takes no experiment."""

from collections.abc import Iterator

from onnx import NodeProto

from onnxreduce._core.results import Diagnosis
from onnxreduce._core.thresholds import BROKEN_PLACE
from onnxreduce._core.words import quoted
from onnxreduce._graph import ops, protos
from onnxreduce._graph.hazards import FP16_MAX, all_finite
from onnxreduce._judge.conversion.ranking import Damage
from onnxreduce._judge.conversion.twins import Twins
from onnxreduce._judge.float_model import Loss
from onnxreduce._report import wording
from onnxreduce._session.first_check import RANDOM_INPUTS


def diagnosis_of_a_conversion(loss: Loss, inputs_generated: bool) -> Diagnosis:
    comparison = loss.comparison
    if not comparison.ranking:
        summary = "The accuracy loss could not be traced to any one part of the model."
        return Diagnosis(verdict="unknown", summary=summary)
    damage, effect = comparison.ranking[0]
    nodes = comparison.case.model.graph.node
    own = [nodes[each] for each in sorted(damage.place.nodes) if nodes[each].op_type != "Constant"]
    sentences = [
        f"The conversion loses most at {quoted([each.name for each in own])}.",
        *_what_happens(comparison.twins, damage, own),
        f"That alone gives the output {wording.error(effect)}.",
    ]
    if len(comparison.ranking) > 1 and comparison.ranking[1][1] > effect / 2:
        sentences.append("Other places add nearly as much.")
    if inputs_generated:
        return Diagnosis(verdict="unknown", summary=" ".join([*sentences, RANDOM_INPUTS]))
    is_quantised = any(each.op_type in ops.QDQ for each in protos.walk(own))
    advice = (
        "Recalibrate that part, or leave it in float."
        if is_quantised
        else "Keep that part in FP32."
    )
    is_broken = is_quantised and damage.error > BROKEN_PLACE
    summary = " ".join([*sentences, advice])
    return Diagnosis(verdict="model-problem" if is_broken else "precision-loss", summary=summary)


def _what_happens(twins: Twins, damage: Damage, nodes: list[NodeProto]) -> Iterator[str]:
    right, wrong = twins.value(damage.place.output), damage.result.astype(float)
    span = f"from {right.min():.4g} to {right.max():.4g}"
    meant = f"In the float model, the result there ranges {span}"
    if all_finite(wrong):
        comes = f"from {wrong.min():.4g} to {wrong.max():.4g}"
        yield f"{meant}, and it comes out {comes}, with {wording.error(damage.error)}."
    elif abs(right).max() > FP16_MAX:
        yield f"{meant}, past FP16's {FP16_MAX:,.0f}."
    else:
        yield f"{meant}, and it comes out with NaN or Inf."
    if any(each.op_type.startswith(("QLinear", "QGemm")) for each in nodes):
        yield (
            "Integer tensors have no counterpart in the float model, so this cannot be narrowed "
            "further. A model in Q/DQ form could be."
        )
        return
    for node in (each for each in nodes if each.op_type == "DequantizeLinear"):
        scale = twins.converted.value(node.input[1])
        verb = "is up to" if scale.size > 1 else "is"
        yield f"The scale of {node.name!r} {verb} {scale.max():.3g}."
