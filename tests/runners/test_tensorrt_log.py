"""The cause of a failed build, from logs in the form that TensorRT 8 to 10 write."""

from contextlib import nullcontext

import pytest

from onnxreduce._core import reasons
from onnxreduce._judge.signature import signature
from onnxreduce._runners.tensorrt import SEE_LOG
from onnxreduce._runners.tensorrt_worker_log import reason_in_log

NO_TACTIC = "[E] 10: Error Code 10: Internal Error (Could not find any implementation for node %s.)"
SKIPPED = "[E] 9: Skipping tactic 0x0000000000000000 due to exception %s"
SHORT = "[W] Skipping tactic 3 due to insufficient memory on requested size of 9 detected"
LAST = "[E] 2: Internal Error (Assertion engine != nullptr failed. )"
NAMES = {"a", "b", "conv", "other"}


def cause(*lines, room=0):
    log = "".join(f"[01/01/2026-00:00:00] [TRT] {line}\n" for line in lines)
    return reason_in_log("The builder gave no reason." + SEE_LOG, log, lambda: room)


@pytest.mark.parametrize(
    "harmless",
    [
        [SKIPPED % "Assertion vol == 1 failed."],
        ["[E] 2: Error Code 2: OutOfMemory (no further information)", SHORT],
        ["[E] 1: [myelinCache.h::deserializeFromBuffer::52] Error Code 1: Myelin (unknown graph)"],
        ["[E] 4: The timing cache will not be used!"],
    ],
)
def test_what_tensorrt_got_over_is_not_the_cause(harmless):
    assert cause(*harmless, "[E] 2: The real one.", LAST) == "2: The real one."


@pytest.mark.parametrize(
    "lines",
    [
        [SHORT, NO_TACTIC % "a"],
        [SHORT.replace("insufficient", "insuficient"), NO_TACTIC % "a", LAST],
        [NO_TACTIC % "a due to insufficient workspace"],
    ],
)
def test_no_tactic_for_want_of_memory_is_a_shortage(lines):
    with pytest.raises(MemoryError):
        cause(*lines)


@pytest.mark.parametrize(
    ("size", "room", "is_short"),
    [
        ("4194304", 8 << 30, False),
        ("4", 8 << 30, False),
        ("4194304", 8 << 20, True),
        ("9385", 8 << 30, True),
    ],
)
def test_a_request_that_would_have_fitted_is_no_shortage(size, room, is_short):
    lines = SHORT.replace("of 9", f"of {size}"), NO_TACTIC % "a"
    with pytest.raises(MemoryError) if is_short else nullcontext():
        assert reasons.is_internal(cause(*lines, room=room))


def test_of_the_two_lines_of_8_6_the_one_that_says_whose_error_it_is_counts():
    bare = "[E] 10: Could not find any implementation for node a."
    assert cause(bare, NO_TACTIC % "a") == cause(NO_TACTIC % "a")


def test_a_shortage_at_an_earlier_layer_hides_no_fault():
    assert cause(SHORT, SKIPPED % "No kernel", NO_TACTIC % "a").endswith("a.) No kernel")


def test_a_tactic_that_was_skipped_a_while_ago_was_another_layers():
    log = f"[01/01/2026-23:59:58] [TRT] {SHORT}\n[01/02/2026-00:00:09] [TRT] {NO_TACTIC % 'a'}"
    assert reason_in_log(SEE_LOG, log).endswith("for node a.)")


def foreign(nodes, reason):
    return cause(SKIPPED % reason, NO_TACTIC % f"{{ForeignNode[{nodes}]}}")


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        (foreign("a...b", "[shape.cpp:7] No rank"), foreign("b", "[shape.cpp:7] No rank"), True),
        (
            foreign("a...b", "[x.cpp:7] No rank [2]"),
            foreign("a...b", "[x.cpp:7] No type [2]"),
            False,
        ),
        ("Myelin (CUDA error 700 launching)", "Myelin (CUDA error 716 launching)", False),
        ("CUDA failure 700: at 0x7f", "CUDA failure 700: at 0x80", True),
        ("for conv + PWN(PWN(a), b).", "for conv + PWN(a).", True),
        ("for PWN(a, PWN(b, PWN(other))).", "for conv.", True),
        ("for ONNXTRT_Broadcast_7 + conv.", "for ONNXTRT_castHelper_output.", True),
        ("ONNXTRT_ShapeShuffle_3: bad volume", "ONNXTRT_ShapeShuffle: bad volume", True),
        ("Error Code 2: size 3 at a", "Error Code 2: size 64 at b", True),
    ],
)
def test_a_signature_keeps_what_tells_errors_apart(first, second, is_same):
    assert (signature(first, NAMES) == signature(second, NAMES)) == is_same
