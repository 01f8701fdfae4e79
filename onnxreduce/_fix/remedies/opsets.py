"""The whole model in the opset before or after a change to one of the repro's operators."""

from functools import partial

import onnx
from onnx import ModelProto

from onnxreduce._fix.remedies.remedy import Remedy, of_the_model
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case

_MOST_OPSETS = 2
_OLDEST = 11
# ONNX's converter cannot take GridSample back to before 20, which renamed its modes.
_GRID_SAMPLE_RENAMED = 20
_OLD_MODES = {b"linear": b"bilinear", b"cubic": b"bicubic"}
_HIDDEN = "onnxreduce.hidden"


def conversions(case: Case) -> list[Remedy]:
    current = protos.opset(case.model)
    operators = {node.op_type for node in protos.all_nodes(case.model) if not node.domain}
    schemas = (each for each in onnx.defs.get_all_schemas_with_history() if not each.domain)
    changes = {each.since_version for each in schemas if each.name in operators}
    others = {each - 1 if each <= current else each for each in changes}
    usable = (each for each in others if each >= _OLDEST)
    nearest = sorted(usable, key=lambda each: (each > current, abs(each - current)))
    return [
        of_the_model(f"opset-{each}", f"Convert the model to opset {each}.", partial(_at, each))
        for each in nearest[:_MOST_OPSETS]
    ]


def _at(opset: int, case: Case) -> Case | None:
    model = protos.copy(case.model)
    if model.functions or protos.opset(model) == opset:
        return None
    if opset < _GRID_SAMPLE_RENAMED <= protos.opset(model):
        _hide_grid_samples(model)
    try:
        converted = onnx.version_converter.convert_version(model, opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return None
    # All else stays as the user has it: the converter adds shapes, and drops what it does not know.
    for field in ("node", "initializer"):
        protos.assign(getattr(model.graph, field), getattr(converted.graph, field))
    protos.assign(model.opset_import, (e for e in converted.opset_import if e.domain != _HIDDEN))
    taken = protos.all_names(model)
    for node in protos.all_nodes(model):
        node.name = node.name or protos.unused_name(f"opset_{opset}/{node.op_type}", taken)
        node.domain = "" if node.domain == _HIDDEN else node.domain
    result = Case(model, case.feeds, case.profile)
    return result if result.infers or not case.infers else None


def _hide_grid_samples(model: ModelProto) -> None:
    model.opset_import.add(domain=_HIDDEN, version=1)
    for node in (each for each in protos.all_nodes(model) if each.op_type == "GridSample"):
        node.domain = _HIDDEN
        for each in (each for each in node.attribute if each.name == "mode"):
            each.s = _OLD_MODES.get(each.s, each.s)
