"""Sequences, loops whose tensors grow, and sizes that depend on the data."""

import numpy as np
import onnx.parser
from onnx import TensorProto

from tests.fix.lowerings.examples import Fed, example, node


def readers(c, sequence, length, are_alike=True):
    positions = [np.int64(c.number(-length, length - 1)), *[Fed(np.int64(1))] * are_alike]
    joins = [{"axis": 1}, {"axis": 0}, {"axis": -1, "new_axis": 1}] if are_alike else [{"axis": 1}]
    return [
        *(node("SequenceAt", sequence, each) for each in positions),
        *(node("ConcatFromSequence", sequence, **each) for each in joins),
        node("SequenceLength", sequence),
    ]


@example("no-sequences", seeds=20, tolerance=0)
def splits(c):
    even = (None, 6), (np.int64(2), 3), (np.int64(1), 6)
    split, length = c.turn(*even, (np.int64(4), 2), (np.int64([1, 3, 2]), 3))
    keeps = c.pick(0, 1) if length == 6 else None
    sequence = node("SplitToSequence", Fed(c.floats(2, 6, 3)), split, axis=1, keepdims=keeps)
    return readers(c, sequence, length, are_alike=c.seed % 5 < len(even))


@example("no-sequences", opsets=(17, 21), tolerance=0)
def lists(c):
    a, b, d = (Fed(c.floats(2, 3)) for _ in range(3))
    sequence = c.turn(
        node("SequenceConstruct", a, b),
        node("SequenceInsert", node("SequenceInsert", node("SequenceEmpty"), a), b),
        node("SplitToSequence", Fed(c.floats(4, 3), (0,)), np.int64(2)),
    )
    sequence = node("SequenceInsert", sequence, d, c.maybe(np.int64(c.number(-2, 2))))
    sequence = node("SequenceErase", sequence, c.maybe(np.int64(c.number(-3, 2))))
    body = onnx.parser.parse_graph(
        "add (float[?,?] x, float[?,?] z) => (float[?,?] y) { y = Add(x, z) }"
    )
    return readers(c, c.pick(sequence, node("SequenceMap", sequence, a, body=body)), 2)


def loop(c, stops="Identity(going)", state="Tanh(state)"):
    """It has a state, something that grows, and a scan output."""
    first = Fed(c.floats(2, 3))
    is_a_list = c.seed % 3 == 2 and stops == "Identity(going)" and "seen" not in state
    kind, axis = "seq(float[?,?])" if is_a_list else "float[?,?]", c.pick(0, -1)
    grows = "SequenceInsert" if is_a_list else f"Concat<axis={axis}>"
    body = onnx.parser.parse_graph(f"""
        step (int64 i, bool going, float[?,?] state, {kind} seen)
        => (bool on, float[?,?] next, {kind} longer, float number) <int64 two = {{2}}> {{
            on = {stops}  mean = ReduceMean({"seen" if "seen" in state else "state"})
            next = {state.replace("seen", "mean")}  longer = {grows}(seen, next)
            number = Cast<to=1>(i)
        }}""")
    start = c.pick(node("SequenceEmpty"), node("SequenceConstruct", first)) if is_a_list else first
    result = node("Loop", np.int64(5), np.True_, first, start, body=body, count=3)
    grown = node("ConcatFromSequence", result[1], axis=axis) if is_a_list else result[1]
    return [result[0], grown, result[2]]


@example("scan-outputs", "unrolled")
def loops_that_append(c):
    return loop(c)


@example("unrolled")
def loops_that_read_what_grew_or_stop_early(c):
    return loop(c, c.pick("Identity(going)", "Less(i, two)"), "Add(state, seen)")


@example("compacted", seeds=24, tolerance=0)
def selections(c):
    shape = c.numbers(1, 4, c.number(1, 3))
    x, is_empty = c.floats(*shape).round(), c.seed % 8 == 0
    axis = c.maybe(-1)
    condition = Fed(c.floats(x.size if axis is None else shape[-1]) > 0)
    return c.turn(
        node("NonZero", Fed(c.pick(x, x > 0, np.int64(x)) * np.bool_(not is_empty))),
        node("Compress", Fed(x), condition, axis=axis),
        node("Unique", Fed(x), count=4, sorted=c.pick(0, 1)),
    )


@example("compacted", seeds=16, tolerance=0)
def suppression(c):
    is_centred = c.pick(0, 1)
    boxes = np.concatenate([c.between(0, 3, 2, 12, 2), c.between(1, 5, 2, 12, 2)], 2)
    limits = (
        np.int64([c.pick(3, 2**63 - 1)]),
        c.maybe(np.float32([0.3])),
        c.maybe(np.float32([0.5])),
    )
    operands = Fed(boxes), Fed(c.floats(2, 3, 12)), *limits
    return node("NonMaxSuppression", *operands, center_point_box=is_centred)


@example("size-on-device", opsets=(17,), seeds=14, tolerance=1e-6)
def sizes_from_floats(c):
    x, size = Fed(c.floats(1, 6)), node("Cast", Fed(np.float32([2.5, 3.5])), to=TensorProto.INT64)
    step = c.pick(2, -3)
    ends = c.pick(
        (np.float32(0.5), Fed(np.float32(3.3 * step)), np.float32(step)),
        (np.int64(1), node("Cast", Fed(np.float32(4 * step)), to=7), np.int64(step)),
    )
    return c.turn(
        node("Range", *ends),
        node("ConstantOfShape", size),
        node("Expand", Fed(c.floats(3)), size),
        node("Pad", Fed(c.floats(3)), size),
        node("Reshape", x, size),
        node("Slice", Fed(c.floats(4, 4)), np.int64([0, 1]), size, np.int64([0, 1])),
        node("Tile", x, size),
    )
