"""Is the model invalid, is it refused, or is the runtime or a plugin broken?"""

from typing import Any

import onnx

from onnxreduce._core import reasons
from onnxreduce._core.settings import ORT
from onnxreduce._core.words import quoted
from onnxreduce._explain.lab import Answer, Lab, OtherCause
from onnxreduce._graph import ops, protos
from onnxreduce._judge.signature import signature
from onnxreduce._run.layer_settings import suited_to
from onnxreduce._run.validity import refusal, refused_corner

QUESTION = OtherCause(
    "support", "Does the runtime refuse, by design, something that the model uses?"
)
_PLAIN_IO: dict[str, Any] = {"input_formats": None, "output_formats": None, "direct_io": False}


def run(lab: Lab) -> Answer | None:
    failure, target = lab.failure, lab.target_name
    unknown = _unknown_operators(lab)
    if lab.is_mismatch and not (unknown and lab.sides.target.settings.plugins):
        return None
    if unknown:
        if failure.kind == "error" and failure.stage == "parse":
            return QUESTION.answer("confirmed", _how_to_get(unknown, lab), "unsupported")
        evidence = f"ONNX does not define {quoted(unknown)}, so the fault may be its plugin's."
        return QUESTION.answer("untested", evidence, "unknown" if lab.is_minimal else None)
    if complaint := _checker_complaint(lab):
        evidence = f"ONNX's own checker rejects the model ({complaint})."
        return QUESTION.answer("ruled-out", evidence, "model-problem")
    own = suited_to(lab.case, lab.sides.target).settings
    ranged = sorted({*(own.min_values or ()), *(own.max_values or ())})
    if ranged and lab.ask(min_values=None, max_values=None).passes:
        evidence = (
            f"{target} accepts the model for one value of {quoted(ranged)}, but not for a range. "
            "Make that a constant, or build an engine for each value."
        )
        return QUESTION.answer("confirmed", evidence, "unsupported")
    has_formats = own.input_formats or own.output_formats or own.direct_io
    if has_formats and failure.kind == "error" and lab.ask(**_PLAIN_IO).passes:
        evidence = f"{target} accepts the model, but not with these I/O formats. Choose others."
        return QUESTION.answer("confirmed", evidence, "unsupported")
    valid = "The model passes ONNX's checker"
    # The branches of an If and the steps of a Loop are refused in the same words.
    has_bodies = bool(lab.case.size.bodies)
    is_refusal = reasons.is_refusal(failure.message, failure.stage) or (
        has_bodies and reasons.has_a_wrong_shape(failure.message)
    )
    # TensorRT takes INT8 only between Q/DQ nodes, and calls any other use an internal error.
    is_refusal |= reasons.lacks_a_dequantizer(failure.message) and not ops.has_qdq(lab.case.model)
    reason = refusal(lab.sides, lab.case)
    if reason and (lab.source is lab.original or refusal(lab.sides, lab.original.case)):
        evidence = f"The reference refuses the model too ({_plain(reason, lab)})."
        return QUESTION.answer("ruled-out", evidence, "model-problem")
    if failure.kind == "error" and is_refusal:
        evidence = f"{valid}, and {target} rejects it as unsupported at the {failure.stage} stage."
        return QUESTION.answer("confirmed", evidence, "unsupported")
    if reason := reason or (refused_corner(lab.sides, lab.case) or ("", ""))[1]:
        evidence = f"The reference refuses the repro too, at some size ({_plain(reason, lab)})."
        return QUESTION.answer("untested", evidence, "unknown")
    if failure.kind != "error":
        evidence = (
            f"{valid}, and a {failure.kind} is not how a runtime rejects an unsupported model."
        )
        return QUESTION.answer("ruled-out", evidence, "runtime-bug")
    if failure.stage == "parse" and reasons.has_a_wrong_shape(failure.message):
        evidence = f"{valid}, and the reference runs it, so the parser got a shape wrong."
        return QUESTION.answer("ruled-out", evidence, "runtime-bug")
    if reasons.is_internal(failure.message):
        evidence = f"{valid}, and {target} reports an internal error, not an unsupported feature."
        return QUESTION.answer("ruled-out", evidence, "runtime-bug")
    return QUESTION.answer(
        "untested", f"{valid}. The message does not show whether the model or {target} is at fault."
    )


def _how_to_get(unknown: list[str], lab: Lab) -> str:
    """What to do about operators that the parser lacks."""
    target = lab.target_name
    nodes = (each for each in protos.all_nodes(lab.case.model) if each.op_type in unknown)
    if all(map(ops.is_onnx_runtimes, nodes)) and lab.sides.target.runtime != ORT:
        return (
            f"{target} lacks {quoted(unknown)}, which is ONNX Runtime's own and not ONNX's. "
            "onnxreduce fix rewrites many such operators in ONNX's. If you have a plugin for it, "
            "pass its library with --plugins."
        )
    return (
        f"ONNX does not define {quoted(unknown)}, so {target} needs a plugin for it, and no "
        "matching plugin is loaded. Pass the plugin's library with --plugins."
    )


def _plain(message: str, lab: Lab) -> str:
    """Without the user's names, which --anonymize could not find in another program's words."""
    return signature(reasons.reason(message), protos.all_names(lab.case.model))


def _checker_complaint(lab: Lab) -> str:
    if any(not e.domain and ops.is_onnx_runtimes(e) for e in protos.all_nodes(lab.case.model)):
        return ""  # It stops at an operator that ONNX Runtime has put into ONNX's own domain.
    with lab.sides.scratch.model_file(lab.case) as path:
        try:
            onnx.checker.check_model(path, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            return _plain(str(error), lab)
    return ""


def _unknown_operators(lab: Lab) -> list[str]:
    """Those that are neither ONNX's, nor ONNX Runtime's own, nor the model's functions."""
    model = lab.case.model
    local = {(each.domain, each.name) for each in model.functions}
    # A parser that has an importer for one of ONNX Runtime's objects to something else in it.
    lacks_it = reasons.lacks_the_operator(lab.failure.message)
    is_known_to_the_target = lab.sides.target.runtime == ORT or (
        lab.failure.stage == "parse" and not lacks_it
    )
    unknown = (
        node.op_type
        for node in protos.all_nodes(model)
        if (node.domain, node.op_type) not in local
        if not onnx.defs.has(node.op_type, "" if node.domain == "ai.onnx" else node.domain)
        if not (is_known_to_the_target and ops.is_onnx_runtimes(node))
    )
    return list(dict.fromkeys(unknown))
