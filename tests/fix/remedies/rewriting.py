"""Applies a remedy everywhere in a small model, and holds the result against the original."""

from contextlib import nullcontext

import numpy as np
import onnx

from benchmarks.fix import interface
from onnxreduce._fix.remedies import remedies_for
from onnxreduce._fix.remedies.remedy import Draft
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.load import _name_nodes
from onnxreduce._runners.onnxruntime import run_onnxruntime


def case_of(net):
    model = protos.copy(net.model)
    _name_nodes(model)
    return Case(model, net.inputs)


def outputs(case, feeds=None):
    onnx.checker.check_model(case.model, full_check=True)
    settings = {"level": "ORT_DISABLE_ALL", "threads": 1}
    return run_onnxruntime(case.serialized, feeds or case.feeds, settings, nullcontext)


def operators(case):
    return [node.op_type for node in protos.all_nodes(case.model)]


def applied(remedy, case, folder):
    """The changed case, and the places at which the remedy, or the one of this name, applied."""
    if isinstance(remedy, str):
        (remedy,) = (each for each in remedies_for(case) if each.name == remedy)
    before = case.model.SerializeToString()
    names = [node.name for node in protos.all_nodes(case.model)]
    draft, done = remedy.apply(Draft(case, folder), names)
    assert case.model.SerializeToString() == before
    return draft.case, done


def assert_same_function(case, changed, tolerance=0.0, feeds=None):
    assert interface(changed.model) == interface(case.model)
    expected, actual = outputs(case, feeds), outputs(changed, feeds)
    for name, value in expected.items():
        if tolerance:
            np.testing.assert_allclose(actual[name], value, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual[name], value, strict=True)


def rewritten(remedy, net, folder, tolerance=0.0):
    case = case_of(net)
    changed, done = applied(remedy, case, folder)
    assert done
    assert_same_function(case, changed, tolerance)
    return changed
