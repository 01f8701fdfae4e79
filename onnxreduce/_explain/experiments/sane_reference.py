"""Where the reference itself computes NaN or Inf, a runtime that differs need not be wrong."""

from dataclasses import replace

import numpy as np
from onnx import NodeProto

from onnxreduce._core.results import Cause
from onnxreduce._explain.lab import Answer, Lab, OtherCause
from onnxreduce._graph import hazards, ops
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.scope import Scope
from onnxreduce._graph.source import Source
from onnxreduce._judge.verdict import Evidence

QUESTION = OtherCause("reference-values", "Does the model make NaN or Inf in the reference too?")


def run(lab: Lab) -> Answer | None:
    if lab.failure.kind not in ("values", "nonfinite") or lab.failure.rounding:
        return None
    source, output = lab.source, lab.failure.output
    upstream = source.whole.sliced_to(output).nodes
    index = hazards.first_to_lose_a_number(source, upstream)
    if index is None and lab.is_minimal and _leaves_with_nan(source):
        # NaN in a repro's inputs come from the user's own, or from the nodes before it.
        source, origins = lab.original, {origin[:1] for origin in lab.source.whole.origins}
        inside = [i for i, node in enumerate(source.topology.nodes) if node.origin in origins]
        before = source.topology.ancestors(inside, source.whole.nodes)
        index = hazards.first_to_lose_a_number(source, before)
    if index is None:
        return QUESTION.answer("ruled-out", "No node makes NaN or Inf out of finite values.")
    evidence = _description(source, index)
    if source is lab.source and _is_wrong_before(lab, index):
        return QUESTION.answer("ruled-out", f"{evidence} But that node's input is already wrong.")
    expected = lab.evidence.expected.get(output or "")
    if not hazards.all_finite(expected) or any(hazards.undefined(lab.source, upstream)):
        evidence += (
            " Until that is fixed, comparing with the reference says nothing about "
            f"{lab.target_name}."
        )
        cause: Cause = "model-problem" if lab.is_minimal else "unknown"
        return QUESTION.answer("confirmed", evidence, cause)
    # In a repro that makes the NaN itself, that node may be a part of a faulty fusion.
    if source is lab.source and lab.is_minimal:
        evidence += (
            " Runtimes treat such values differently, so see whether the model fails without them."
        )
        return QUESTION.answer("confirmed", evidence, "unknown")
    verdict = lab.ask(_with_numbers(lab.source, index if source is lab.source else None))
    change = (
        f"{evidence} Runtimes treat such values differently. With finite numbers in their place,"
    )
    answer = QUESTION.tested(change, verdict, "model-problem")
    return replace(answer, cause="unknown") if verdict.answer is None else answer


def _leaves_with_nan(source: Source) -> list[str]:
    """Inputs, and the constants that a cut has left."""
    case = source.case
    floats = (name for name in case.leaves if case.element_type(name) in ops.SIGNIFICANT_BITS)
    return [name for name in floats if np.isnan(source.value(name)).any()]


def _with_numbers(source: Source, maker: int | None) -> Case:
    """With numbers for the NaN and Inf that this node makes, or else that the model is given."""

    def mended(name: str) -> np.ndarray:
        value = source.value(name)
        numbers = np.random.default_rng(0).uniform(0.25, 0.75, value.shape)
        return np.asarray(np.where(np.isfinite(value), value, numbers), value.dtype)

    def replace_them(scope: Scope, node: NodeProto) -> list[str]:
        # The node stays, since it may be wrong in its other values too.
        return [
            own
            if not name or hazards.all_finite(value := source.value(name))
            else scope.add("Where", np.asarray(np.isfinite(value)), own, mended(name))
            for name, own in zip(node.output, scope.again(), strict=True)
        ]

    editor = Editor(source.case)
    if maker is not None:
        editor.rewrite(replace_them, [source.topology.nodes[maker].name], nested=False)
        return editor.case()
    editor.set_values({name: mended(name) for name in _leaves_with_nan(source)})
    return editor.case()


def _is_wrong_before(lab: Lab, index: int) -> bool:
    source = lab.source
    computed = (name for name in source.topology.nodes[index].inputs if name not in source.fixed)
    cuts = (source.whole.sliced_to(name) for name in computed if name in source.topology.producer)

    def is_wrong(evidence: Evidence) -> bool:
        return any(each.output and not each.rounding for each in evidence.observation.failures)

    return any(lab.observe(is_wrong, source.carve(cut))[1] for cut in cuts)


def _description(source: Source, index: int) -> str:
    node = source.case.model.graph.node[index]
    scaled = node.op_type in ops.QDQ and len(node.input) > 1
    scale = f", with a scale of {np.max(source.value(node.input[1])):.2g}," if scaled else ""
    subject = f"{node.op_type} {node.name!r}{scale}"
    return f"In the reference too, {subject} makes NaN or Inf from finite values."
