"""A fault that no remedy gets past, as a row of the table: where it is, and what to do."""

import re
from collections.abc import Iterable, Sequence, Set
from typing import Any

import onnx

from onnxreduce._core.failure import Failure
from onnxreduce._core.results import Blocker, Result
from onnxreduce._core.trial import Sought
from onnxreduce._core.words import quoted
from onnxreduce._explain.lab import Lab
from onnxreduce._fix import cures
from onnxreduce._fix.remedies.constants import FOLD, FREEZE
from onnxreduce._fix.remedies.remedy import Draft
from onnxreduce._graph.case import Case
from onnxreduce._graph.source import Source

_SMALL_INPUT = 64
_DYNAMIC = "Quantise the float model again, statically, to symmetric INT8 Q/DQ."
_PLUGIN = "Name its plugin's library with --plugins, or export the model without this operator."
_BY_OPERATOR = {
    "NonZero": "Indexing with a boolean mask exports as NonZero. Select with torch.where instead.",
    **dict.fromkeys(("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"), _DYNAMIC),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm", "QLinearAdd"), _DYNAMIC),
}
_BY_MESSAGE = {
    "is a shape tensor": "A size is computed from floating-point data. Split the model there, or "
    "pass the size in as an integer input.",
}
_BY_VERDICT = {
    "runtime-bug": "File the repro, and try a newer release.",
    "unsupported": "Export the model without this, write a plugin, or try a newer release.",
    "reference-bug": "The reference is wrong here, not the target. Choose another --reference.",
    "model-problem": "The mistake is the model's own, and no bug. Correct it, or its exporter.",
    "precision-loss": "This is rounding, and no bug. Loosen the tolerance, or judge by your task "
    "with --metric. If the model is in FP16, --convert its FP32 form.",
}


def blocker(
    failure: Failure, lab: Lab, host: Source, sites: Sequence[frozenset[int]], repro: Result
) -> Blocker:
    """`sites` are nodes of the `host`, the first of them the repro's own."""
    nodes = host.case.model.graph.node
    operators = list(dict.fromkeys(nodes[index].op_type for index in sorted(sites[0])))
    hints = [
        _freezing(failure, lab, host, sites[0]) if failure.kind == "error" else "",
        *(_BY_OPERATOR.get(each, "") for each in operators if failure.kind == "error"),
        *(_PLUGIN for each in operators if not onnx.defs.has(each)),
        *(hint for words, hint in _BY_MESSAGE.items() if words in failure.message),
        _BY_VERDICT.get(repro.diagnosis.verdict if repro.diagnosis else "", ""),
        "See the repro's report.",
    ]
    return Blocker(
        operator=" + ".join(operators),
        reason=reason(failure),
        count=len(sites),
        nodes=tuple(nodes[max(site)].name for site in sites),
        hint=next(filter(None, hints)),
        declined=tuple(cures.declined(lab.case, host.scratch.folder)),
        repro=repro.directory,
    )


def without_casts_of_ours(
    sites: Sequence[frozenset[int]], host: Source, users_names: Set[str]
) -> list[frozenset[int]]:
    """A conversion, or a node in FP32, adds Casts that the user would not find in the model."""
    nodes = host.case.model.graph.node
    ours = {at for at, e in enumerate(nodes) if e.op_type == "Cast" and e.name not in users_names}
    return [site - ours for site in sites if site - ours]


def unfinished(failure: Failure, repro: Case, result: Result) -> Blocker:
    """For a fault that was found when time ran out."""
    nodes = repro.model.graph.node
    return Blocker(
        operator=" + ".join(dict.fromkeys(node.op_type for node in nodes)),
        reason=reason(failure),
        count=1,
        nodes=(nodes[-1].name,),
        hint="It was stopped before it found a remedy. Run the same command again.",
        repro=result.directory,
    )


def unplaced(failure: Failure) -> Blocker:
    """For a failure of the whole, that no nodes were found to cause."""
    hint = _BY_VERDICT["precision-loss"] if failure.rounding else "Try onnxreduce diagnose."
    return Blocker(operator="", reason=reason(failure), count=1, nodes=(), hint=hint)


def reason(failure: Failure) -> str:
    if failure.output is None:
        return failure.message.strip()
    return f"{failure.signature} in {failure.output!r}: {failure.message}"


def _freezing(failure: Failure, lab: Lab, host: Source, site: frozenset[int]) -> str:
    """The advice to freeze small inputs, if the nodes get past their error with those constant."""
    topology, feeds = host.topology, host.case.feeds

    def before(tensors: Iterable[str]) -> set[int]:
        makers = (topology.producer[name] for name in tensors if name in topology.producer)
        return topology.ancestors(makers, host.whole.nodes)

    def inputs_of(tensor: str) -> tuple[str, ...]:
        read = {name for index in before([tensor]) for name in topology.nodes[index].inputs}
        return tuple(name for name in feeds if name == tensor or name in read)

    nodes = [topology.nodes[index] for index in sorted(site)]
    words = set(re.split(r"[\s'\"(),]+", failure.message))
    suspects: list[tuple[str, ...]] = [(name,) for name in feeds if name in words]
    suspects += [inputs_of(operand) for node in nodes for operand in node.inputs[1:]]
    upstream = before(node.outputs[0] for node in nodes)
    cut = host.whole.keeping(upstream, idle_support=True) or host.whole
    settings: dict[str, Any] = {"stop_after": "parse"} if failure.stage == "parse" else {}
    for inputs in dict.fromkeys(suspects):
        if 0 < len(inputs) < len(feeds) and all(feeds[e].size <= _SMALL_INPUT for e in inputs):
            draft, _ = FREEZE.apply(Draft(host.carve(cut), host.scratch.folder), inputs)
            case = FOLD.apply(draft, [node.name for node in nodes])[0].case
            if lab.session.judge.ask([lab.job(case, **settings)], 1, Sought(failure)).passes:
                return (
                    f"The input {quoted(inputs)} has to be a constant. If it never changes, give "
                    "its value with --inputs, and name it with --freeze."
                )
    return ""
