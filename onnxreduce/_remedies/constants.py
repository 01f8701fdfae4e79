"""Operands that follow from weights alone, as weights. Parsers take axes and pads only so."""

from collections.abc import Collection
from dataclasses import replace

from onnx import NodeProto, numpy_helper

from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._remedies.patch import Operand, Patch
from onnxreduce._remedies.remedy import Applied, Draft, Remedy, at_nodes


def remedies(case: Case) -> list[Remedy]:
    return [FOLD]


def _folded(patch: Patch, node: NodeProto) -> list[str] | None:
    operands: list[Operand] = []
    for name in node.input:
        maker = patch.producer(name)
        value = patch.value(name) if maker and maker.op_type != "Constant" else None
        operands.append(name if value is None else value)
    return None if all(isinstance(each, str) for each in operands) else patch.again(*operands)


def _frozen(draft: Draft, inputs: Collection[str]) -> Applied:
    case, model = draft.case, protos.copy(draft.case.model)
    taken = protos.all_names(model)
    names = {
        name: protos.unused_name(f"{name}_frozen", taken) for name in inputs if name in case.feeds
    }
    protos.redirect(model.graph.node, names)
    model.graph.initializer.extend(
        numpy_helper.from_array(case.feeds[old], new) for old, new in names.items()
    )
    return replace(draft, case=Case(model, case.feeds, case.profile)), list(names)


FOLD = at_nodes("fold-constants", "Fold the constant operands of {}.", _folded)
FREEZE = Remedy(
    "freeze", "Freeze the input {} at its given value. It is still there, and ignored.", _frozen
)
"""Only when asked. Its places are inputs."""
