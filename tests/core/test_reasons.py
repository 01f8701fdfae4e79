"""A shortened message keeps its reason. The messages are those of real runtimes."""

import pytest

from onnxreduce._core.reasons import reason


@pytest.mark.parametrize(
    ("message", "start"),
    [
        (
            f"DequantizeLinear node '{'/long/name' * 30}': INVALID_NODE in QuantDequantLinearHelper"
            ": Assertion failed: shiftIsAllZeros(zeroPoint): Non-zero zero point is not supported. "
            "Please set kENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLAto enable it.",
            "Non-zero zero point is not supported. Please set",
        ),
        (
            "Fail: [ONNXRuntimeError] : 1 : FAIL : Exception during initialization: /src/core/"
            "relu_clip_fusion.cc:83 virtual onnxruntime::common::Status onnxruntime::FuseReluClip::"
            "Apply(onnxruntime::Graph&, const onnxruntime::logging::Logger&) const Unexpected data "
            "type for Clip 'min' input of 11",
            "Exception during initialization: Unexpected data type for Clip 'min' input of 11",
        ),
        (
            "10: [optimizer.cpp::computeCosts::3728] Error Code 10: Internal Error (Could not find "
            "any implementation for node {ForeignNode[a...b]}.) The type is wrong",
            "Internal Error (Could not find any implementation for node",
        ),
        (
            "UNSUPPORTED_NODE_ATTR in importScatterElements: Unsupported reduction type",
            "Unsupported reduction type",
        ),
        ("Unsupported type: it must be a float", "Unsupported type: it must be a float"),
        ("Assertion failed: a == b", "Assertion failed: a == b"),
        ("x" * 1000, "x" * 400),
    ],
)
def test_the_reason_comes_first_and_whole(message, start):
    assert reason(message).startswith(start)


@pytest.mark.parametrize(
    ("message", "whole"),
    [
        (
            "IBuilder::buildSerializedNetwork: Error Code 1: Myelin ([myelin_graph.h:1250: attach"
            "ExceptionMsgToGraph] MyelinCheckException: cudnn_impl.cpp:1269: CHECK(dtype == myelin"
            "TypeFloat) failed.  In compileGraph at /_src/codeGenerator.cpp:1783)",
            "CHECK(dtype == myelinTypeFloat) failed.",
        ),
        (
            "Error Code 4: API Usage Error (Profile is not self-consistent. In check at /a.cpp:7)",
            "API Usage Error (Profile is not self-consistent.)",
        ),
    ],
)
def test_nothing_is_left_of_the_place_at_the_end(message, whole):
    assert reason(message) == whole
