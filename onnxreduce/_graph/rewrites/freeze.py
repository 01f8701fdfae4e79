"""Fix dynamic dimensions, and make plain constants of weights that are listed as inputs."""

from collections.abc import Set
from functools import partial

from onnxreduce._core.request import ShapeRange
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case, Edits
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.source import Source


def edits(source: Source) -> Edits:
    case = source.case
    dynamic = [
        (each.name, axis)
        for each in case.model.graph.input
        if each.name in case.feeds
        for axis, dim in enumerate(protos.dims(each.type) or ())
        if not isinstance(dim, int)
    ]
    if dynamic:
        yield "all", partial(_freeze, case, set(dynamic))
    for position in sorted({axis for _, axis in dynamic}):
        yield position, partial(_freeze, case, {each for each in dynamic if each[1] == position})
    if any(each.name not in case.feeds for each in case.model.graph.input):
        yield "weights", partial(_unlist_weights, case)


def _freeze(case: Case, axes: Set[tuple[str, int]]) -> Case:
    editor = Editor(case)
    for each in editor.model.graph.input:
        for axis, dim in enumerate(each.type.tensor_type.shape.dim):
            if (each.name, axis) in axes:
                dim.dim_value = case.feeds[each.name].shape[axis]
    editor.profile = {}
    for name, shapes in case.profile.items():
        actual = case.feeds[name].shape
        low, best, high = (
            tuple(actual[axis] if (name, axis) in axes else size for axis, size in enumerate(shape))
            for shape in shapes
        )
        if low != high:
            editor.profile[name] = ShapeRange(low, best, high)
    return editor.trimmed()


def _unlist_weights(case: Case) -> Case:
    editor = Editor(case)
    protos.keep(editor.model.graph.input, lambda each: each.name in case.feeds)
    return editor.trimmed()
