"""A fault that no remedy gets past, as a row of the table: where it is, and what to do."""

import itertools
from collections.abc import Sequence

from onnxreduce._core.observation import Failure
from onnxreduce._core.results import Blocker, Diagnosis
from onnxreduce._core.sameness import Match, Sought
from onnxreduce._diagnose.lab import Lab, quoted
from onnxreduce._graph.source import Source
from onnxreduce._remedies.constants import FOLD, FREEZE
from onnxreduce._remedies.remedy import Draft

_SMALL_INPUT = 64
_MOST_INPUTS = 3
_DYNAMIC = "Quantise the float model again, statically, to symmetric INT8 Q/DQ."
_BY_OPERATOR = {
    "NonZero": "Indexing with a boolean mask exports as NonZero. Select with torch.where instead.",
    **dict.fromkeys(("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"), _DYNAMIC),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm", "QLinearAdd"), _DYNAMIC),
}
_BY_MESSAGE = {
    "is a shape tensor": "A size is computed from floating-point data. Split the model there, or "
    "pass the size in as an integer input.",
    "lugin": "Name the plugin's library with --plugins, or export the model without this operator.",
}
_BY_VERDICT = {
    "runtime-bug": "File the repro, and try a newer release.",
    "unsupported": "Export the model without this, write a plugin, or try a newer release.",
    "model-problem": "Correct the model, or its exporter.",
    "precision-loss": "Loosen the tolerance, or start from the FP32 model with --convert.",
}


def blocker(
    lab: Lab, host: Source, sites: Sequence[frozenset[int]], diagnosis: Diagnosis | None
) -> Blocker:
    """`sites` are nodes of the `host`, the first of them the repro's own."""
    nodes, failure = host.case.model.graph.node, lab.failure
    operators = list(dict.fromkeys(nodes[index].op_type for index in sorted(sites[0])))
    hints = [
        _freezing(lab, host, sites[0]) if failure.kind == "error" else "",
        *(_BY_OPERATOR.get(each, "") for each in operators if failure.kind == "error"),
        *(hint for words, hint in _BY_MESSAGE.items() if words in failure.message),
        _BY_VERDICT.get(diagnosis.verdict if diagnosis else "", ""),
        "See the repro's report.",
    ]
    return Blocker(
        operator=" + ".join(operators),
        reason=reason(failure),
        count=len(sites),
        nodes=tuple(nodes[max(site)].name for site in sites),
        hint=next(filter(None, hints)),
    )


def unplaced(failure: Failure) -> Blocker:
    """For a failure of the whole, that no nodes were found to cause."""
    hint = _BY_VERDICT["precision-loss"] if failure.rounding else "Try onnxreduce diagnose."
    return Blocker(operator="", reason=reason(failure), count=1, nodes=(), hint=hint)


def reason(failure: Failure) -> str:
    if failure.output is None:
        return failure.message.strip()
    return f"{failure.signature} in {failure.output!r}: {failure.message}"


def _freezing(lab: Lab, host: Source, site: frozenset[int]) -> str:
    """The advice to freeze small inputs, if the nodes get past their error with those constant."""
    topology, feeds = host.topology, host.case.feeds
    upstream = set().union(*(topology.ancestors(index, host.whole.nodes) for index in site))
    read = {name for index in upstream for name in topology.nodes[index].inputs}
    inputs = [name for name in feeds if name in read]
    small = [name for name in inputs if feeds[name].size <= _SMALL_INPUT][-_MOST_INPUTS:]
    names = [topology.nodes[index].name for index in site]
    cut = host.whole.keeping(upstream, idle_support=True) or host.whole
    for count in range(1, min(len(small) + 1, len(inputs))):
        for frozen in itertools.combinations(small, count):
            draft, _ = FREEZE.apply(Draft(host.carve(cut), host.scratch.folder), frozen)
            trial = lab.trials.experiment(FOLD.apply(draft, names)[0].case, {}, None)
            if Sought(lab.failure).match(lab.scheduler.result(trial, 0)) is Match.ABSENT:
                return (
                    f"The input {quoted(frozen)} has to be a constant. If it never changes, give "
                    "its value with --inputs, and name it with --freeze."
                )
    return ""
