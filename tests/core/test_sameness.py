"""The one definition of the same failure."""

from dataclasses import replace

import pytest

from onnxreduce import Difference, Failure
from onnxreduce._core.failure import Match
from onnxreduce._core.trial import Observation, Sought


def wrong(error, output="y", **fields):
    difference = Difference(error, error, error, error, 0.9, 1)
    return Failure("values", "wrong values", "", output=output, difference=difference, **fields)


ERROR = Failure("error", "build error: no tactic", "no tactic", "build")
SHAPE = Failure("shape", "wrong shape", "", output="y")


@pytest.mark.parametrize(
    ("seen", "match"),
    [
        (Observation((wrong(0.06, "z"),)), Match.SAME),
        (Observation((SHAPE, wrong(9))), Match.SAME),
        (Observation((wrong(0.04),)), Match.FAINT),
        (Observation((wrong(0.5, rounding=True),)), Match.ROUNDING),
        (Observation((SHAPE,)), Match.DIFFERENT),
        (Observation(), Match.ABSENT),
        (Observation((ERROR,)), Match.UNKNOWN),
        (Observation(unresolved="memory: killed"), Match.UNKNOWN),
        (Observation(reference_error="invalid"), Match.UNKNOWN),
    ],
)
def test_how_near_an_observation_comes(seen, match):
    sought = Sought(wrong(0.5))
    assert sought.match(seen) is match
    assert (sought.find(seen) is not None) == (match is Match.SAME)
    assert any(each.repeats(sought.failure) for each in seen.failures) == (match is Match.SAME)


def test_other_outputs_can_be_left_out():
    assert Sought(wrong(0.5)).match(Observation((wrong(0.5, "z"),)), ["y"]) is Match.ABSENT


def test_the_reference_may_refuse_a_part_only_if_it_refused_the_whole():
    refused = Observation((ERROR,), reference_error="no such operator")
    assert Sought.leading(refused).find(refused) == ERROR
    assert Sought(ERROR).find(refused) is None
    assert Sought.leading(refused).match(replace(refused, failures=())) is Match.UNKNOWN


PARSER = "Pad node 'p': UNSUPPORTED_NODE in {}: Assertion failed: mode == edge"
BUILDER = "Error Code 2: Internal Error (Assertion {} failed. In {} at /src/{}.cpp:12)"
ORT = "FAIL : /src/a.cc:{} onnxruntime::{}::Apply(Graph&, bool) Unexpected data type for Clip"


@pytest.mark.parametrize(
    ("before", "after", "is_same"),
    [
        (PARSER.format("importPad"), PARSER.format("checkPadMode"), True),
        (BUILDER.format("n > 0", "lower", "a"), BUILDER.format("n > 0", "lowerAll", "b"), True),
        ("[a.cpp::run::12] Error Code 2: no", "[b.cpp::runAll::3] Error Code 2: no", True),
        (ORT.format(1, "FuseReluClip"), ORT.format(9, "ReluClipFusion"), True),
        ("no kernel\nbuilt in 3 s", "no kernel\nSee the log for more.", True),
        (BUILDER.format("n > 0", "lower", "a"), BUILDER.format("isValid(x)", "lower", "a"), False),
        (ORT.format(1, "A"), ORT.format(2, "{anonymous}::B").replace(" onnx", " void onnx"), True),
        ("Assertion std::isfinite(x) failed", "Assertion utils::isDense(x) failed", False),
        ("Assertion rank == 4", "Assertion rank > 0", False),
        ("It failed:\nno kernel", "It failed:\nno memory", False),
    ],
)
def test_an_error_is_known_again_after_an_upgrade(before, after, is_same):
    first, second = (Failure("error", text, text, "build") for text in (before, after))
    assert second.repeats(first) == is_same
