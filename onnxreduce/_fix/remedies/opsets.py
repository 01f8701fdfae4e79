"""The whole model in the opset before or after a change to one of the repro's operators."""

from functools import partial

import onnx
from onnx import ModelProto, NodeProto

from onnxreduce._fix.remedies.remedy import Remedy, of_the_model
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.scope import Inapplicable, Scope

_MOST_OPSETS = 2
_OLDEST = 11
# ONNX's converter cannot take GridSample back to before 20, which renamed its modes.
_GRID_SAMPLE_RENAMED = 20
_OLD_MODES = {b"linear": b"bilinear", b"cubic": b"bicubic"}
_HIDDEN = "onnxreduce.hidden"
# These changed their meaning at that opset, and the converter does not always make up for it.
_REDEFINED = {"Resize": 11, "Upsample": 11, "RoiAlign": 16, "DFT": 20, "GroupNormalization": 21}
# Before this opset they work on all axes from `axis` on, and by default from the second.
_SOFTMAXES, _ALONG_ONE_AXIS = ("Softmax", "LogSoftmax", "Hardmax"), 13


def conversions(case: Case) -> list[Remedy]:
    current = protos.opset(case.model)
    operators = {node.op_type for node in protos.all_nodes(case.model) if not node.domain}
    schemas = (each for each in onnx.defs.get_all_schemas_with_history() if not each.domain)
    changes = {each.since_version for each in schemas if each.name in operators}
    others = {each - 1 if each <= current else each for each in changes}
    usable = (each for each in others if each >= _OLDEST)
    nearest = sorted(usable, key=lambda each: (each > current, abs(each - current)))
    return list(map(conversion, nearest[:_MOST_OPSETS]))


def conversion(opset: int) -> Remedy:
    return of_the_model(
        f"opset-{opset}", f"Convert the model to opset {opset}.", partial(_at, opset)
    )


def _at(opset: int, case: Case) -> Case | None:
    low, high = sorted((protos.opset(case.model), opset))
    changes = (_REDEFINED.get(node.op_type, 0) for node in protos.all_nodes(case.model))
    if case.model.functions or low == high or any(low < each <= high for each in changes):
        return None
    editor = Editor(case)
    if low < _ALONG_ONE_AXIS <= high:
        editor.rewrite(_along_the_last_axis)
    if editor.declined:
        return None
    model = editor.model
    _hide(model, with_grid_samples=opset < _GRID_SAMPLE_RENAMED <= protos.opset(model))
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


def _along_the_last_axis(scope: Scope, node: NodeProto) -> list[str] | None:
    """Only there do the two meanings of a Softmax agree."""
    if node.op_type not in _SOFTMAXES:
        return None
    axis = protos.attribute(node, "axis", 1 if scope.opset < _ALONG_ONE_AXIS else -1)
    if axis not in (-1, len(scope.dims(node.input[0]) or ()) - 1):
        raise Inapplicable("its meaning would change")
    return scope.again(axis=axis)


def _hide(model: ModelProto, *, with_grid_samples: bool) -> None:
    """The converter passes over other domains, but stops at an operator that ONNX's own lacks."""
    model.opset_import.add(domain=_HIDDEN, version=1)
    for node in (each for each in protos.all_nodes(model) if not each.domain):
        if with_grid_samples and node.op_type == "GridSample":
            node.domain = _HIDDEN
            for each in (each for each in node.attribute if each.name == "mode"):
                each.s = _OLD_MODES.get(each.s, each.s)
        elif not onnx.defs.has(node.op_type):
            node.domain = _HIDDEN
