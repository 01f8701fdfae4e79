"""A model with its local functions written out."""

import onnx.inliner

from onnxreduce._graph import protos
from onnxreduce._graph.case import Case


def without_functions(case: Case) -> Case:
    """Functions that cannot be inlined stay."""
    if not case.model.functions:
        return case
    model = protos.copy(case.model)
    # The inliner skips a function of another opset, though ONNX demands that its operators be the
    # same in both.
    versions = {each.domain: each.version for each in model.opset_import}
    for each in (each for function in model.functions for each in function.opset_import):
        each.version = versions.get(each.domain, each.version)
    try:
        return Case(onnx.inliner.inline_local_functions(model), case.feeds, case.profile)
    except (RuntimeError, onnx.checker.ValidationError):
        return case
