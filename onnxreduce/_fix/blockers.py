"""A fault that no remedy gets past, as a row of the table: where it is, and what to do."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import onnx
from onnx import ModelProto, NodeProto, TensorProto, TypeProto

from onnxreduce._core import reasons
from onnxreduce._core.failure import Failure
from onnxreduce._core.results import Blocker, Result
from onnxreduce._core.trial import Sought
from onnxreduce._core.words import quoted
from onnxreduce._explain.lab import Lab
from onnxreduce._fix.remedies import remedies_for
from onnxreduce._fix.remedies.constants import FOLD, FREEZE
from onnxreduce._fix.remedies.remedy import Draft
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.observed import Observed
from onnxreduce._graph.source import Source

DeadEnds = Mapping[str, Mapping[str, str]]
"""By node and lowering, why that was of no use."""

_SMALL_INPUT = 64
_LACKING_TYPES = ops.named(
    "INT16 UINT16 UINT32 UINT64 STRING COMPLEX64 COMPLEX128 UNDEFINED sequence optional map"
)
_PLUGIN = "Name its plugin's library with --plugins, or export the model without this operator."
_BY_MESSAGE = {
    "is a shape tensor": "A size is computed from floating-point data. Split the model there, or "
    "pass the size in as an integer input.",
}
_BY_VERDICT = {
    "runtime-bug": "File the repro, and try a newer release.",
    "unsupported": "Export the model without this, write a plugin, or try a newer release.",
    "reference-bug": "The reference is wrong here, not the target. Choose another --reference.",
    "model-problem": "This is a mistake in the model, not a runtime bug. Correct the model or "
    "its exporter.",
    "precision-loss": "This is rounding, not a bug. Loosen the tolerance, or measure task "
    "accuracy with --metric. If the model is in FP16, use --convert on its FP32 version.",
}


def blocker(
    failure: Failure,
    lab: Lab,
    host: Source,
    sites: Sequence[frozenset[int]],
    repro: Result,
    dead_ends: DeadEnds,
) -> Blocker:
    """`sites` are nodes of the `host`, the first of them the repro's own."""
    nodes = host.case.model.graph.node
    operators = list(dict.fromkeys(nodes[index].op_type for index in sorted(sites[0])))
    hints = [
        _freezing(failure, lab, host, sites[0]) if failure.kind == "error" else "",
        _by_message(operators, failure.message),
        _BY_VERDICT.get(repro.diagnosis.verdict if repro.diagnosis else "", ""),
        "See the repro's report.",
    ]
    return Blocker(
        operator=" + ".join(operators),
        reason=reason(failure),
        count=len(sites),
        nodes=tuple(nodes[max(site)].name for site in sites),
        hint=next(filter(None, hints)),
        declined=_declined(host, [nodes[index] for index in sites[0]], dead_ends),
        repro=repro.directory,
    )


def of_the_parser(
    errors: Iterable[Sequence[str]], host: Source, dead_ends: DeadEnds
) -> Iterator[Blocker]:
    """A row for each operator among the nodes that the parser has an error for."""
    nodes = {node.name: node for node in protos.all_nodes(host.case.model)}
    by_operator: dict[str, dict[str, str]] = {}
    for name, message in (each for each in errors if each[0] in nodes):
        by_operator.setdefault(nodes[name].op_type, {}).setdefault(name, message)
    for operator, messages in by_operator.items():
        name, message = next(iter(messages.items()))
        yield Blocker(
            operator=operator,
            reason=message.strip(),
            count=len(messages),
            nodes=tuple(messages),
            hint=_by_message([operator], message) or _BY_VERDICT["unsupported"],
            declined=_declined(host, [nodes[name]], dead_ends),
        )


def _by_message(operators: Iterable[str], message: str) -> str:
    if reasons.lacks_the_operator(message) and not all(map(onnx.defs.has, operators)):
        return _PLUGIN
    return next((hint for words, hint in _BY_MESSAGE.items() if words in message), "")


def _declined(host: Source, site: Iterable[NodeProto], dead_ends: DeadEnds) -> tuple[str, ...]:
    """Why each remedy that is meant for one of these nodes does not apply, or does not help."""
    names = [node.name for node in protos.walk(site)]
    draft, found = Draft(host.case, host.scratch.folder, Observed(host)), {}
    for remedy in (each for each in remedies_for(host.case) if each.acts_on != "model"):
        found[remedy.name] = next(iter(remedy.apply(draft, names)[0].declined.values()), "")
    for name in names:
        found |= dead_ends.get(name, {})
    return tuple(f"{remedy}: {why.rstrip('.')}" for remedy, why in found.items() if why)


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
        hint="The run stopped before it found a fix. Run the same command to resume.",
        repro=result.directory,
    )


def unplaced(failure: Failure) -> Blocker:
    """For a failure of the whole, that no nodes were found to cause."""
    hint = _BY_VERDICT["precision-loss"] if failure.rounding else "Try onnxreduce diagnose."
    return Blocker(operator="", reason=reason(failure), count=1, nodes=(), hint=hint)


def lacking_types(model: ModelProto) -> dict[str, str]:
    """By input or output, its type, where no release of TensorRT has that."""

    def in_words(kind: TypeProto) -> str:
        if kind.HasField("tensor_type"):
            return str(TensorProto.DataType.Name(kind.tensor_type.elem_type))
        return str(kind.WhichOneof("value") or "UNDEFINED").removesuffix("_type")

    types = {each.name: in_words(each.type) for each in (*model.graph.input, *model.graph.output)}
    return {name: each for name, each in types.items() if each in _LACKING_TYPES}


def of_the_interface(failure: Failure, model: ModelProto) -> Blocker:
    types = lacking_types(model)
    kinds = " or ".join(dict.fromkeys(types.values()))
    return Blocker(
        operator="input or output",
        reason=reason(failure),
        count=len(types),
        nodes=tuple(types),
        hint=f"TensorRT cannot take the type {kinds} there, and fix does not change a model's "
        "inputs or outputs. Export the model with tensors of another type.",
    )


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
