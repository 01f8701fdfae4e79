"""Calling `fix`, and checking its model as the user's application would."""

from contextlib import nullcontext

import numpy as np
import onnx

import onnxreduce
from benchmarks.fix import interface
from onnxreduce._runners.onnxruntime import run_onnxruntime

ORT = {"target": "onnxruntime"}
# It computes FP16 in FP16, which ONNX Runtime's CPU provider mostly does not.
TRUE_FP16 = {"target": "onnx-reference"}


def fix(net, folder, inputs=None, **options):
    inputs = net.inputs if inputs is None else inputs
    return onnxreduce.fix(net.model, inputs, output_dir=folder / "out", **options)


def remedies(result):
    return [each.remedy for each in result.changes]


def shipped(result, net):
    """The fixed model, which must be valid and have the original's interface."""
    assert (result.status, result.file.name) == ("fixed", "fixed.onnx")
    onnx.checker.check_model(result.file, full_check=True)
    model = onnx.load(result.file)
    assert interface(model) == interface(net.model)
    return model


def run(model, feeds, optimized):
    settings = {"level": "ORT_ENABLE_ALL" if optimized else "ORT_DISABLE_ALL"}
    return run_onnxruntime(model.SerializeToString(), feeds, settings, nullcontext).values()


def assert_right_when_optimized(model, net, feeds=None):
    feeds = feeds or net.inputs
    for actual, expected in zip(run(model, feeds, True), run(net.model, feeds, False), strict=True):
        assert actual.shape == expected.shape
        assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected)
