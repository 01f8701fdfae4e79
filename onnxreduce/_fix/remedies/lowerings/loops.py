"""Loops whose tensors grow. In TensorRT, what a Loop carries has to keep its shape."""

from collections import Counter

import numpy as np
from onnx import GraphProto, NodeProto, helper

from onnxreduce._fix.remedies.lowerings.bounds import bound
from onnxreduce._fix.remedies.lowerings.data_sizes import on_the_device
from onnxreduce._fix.remedies.lowerings.lowering import lowering
from onnxreduce._fix.remedies.lowerings.sequences import joined, tensors_in
from onnxreduce._fix.remedies.writer import BOOL, INT64, Value, Writer
from onnxreduce._graph import protos
from onnxreduce._graph.editor import tidy
from onnxreduce._graph.scope import Inapplicable

_MOST_UNROLLED_NODES = 20_000


def _maker(body: GraphProto, name: str) -> tuple[str, NodeProto | None]:
    """The tensor's first name, before any Identity, and the node that makes it."""
    makers = {each: node for node in body.node for each in node.output}
    while name in makers and makers[name].op_type == "Identity":
        name = makers[name].input[0]
    return name, makers.get(name)


def _never_stops_early(w: Writer, going: Value | None, body: GraphProto) -> bool:
    name, maker = _maker(body, body.output[0].name)
    stored = [each for each in body.initializer if each.name == name]
    stored += [protos.attribute(maker, "value")] if maker and maker.op_type == "Constant" else []
    value = w.scope.array(stored[0]) if stored and stored[0] else w.scope.value(name)
    stays = name == body.input[1].name or (value is not None and bool(value))
    return stays and (going is None or bool(going.known))


def _appending(body: GraphProto, position: int) -> NodeProto | None:
    """The node that adds to the end of a carried tensor or sequence, if that is how it changes."""
    node = _maker(body, body.output[1 + position].name)[1]
    if node is None or len(node.input) != 2 or node.input[0] != body.input[2 + position].name:
        return None
    return node if node.op_type in ("Concat", "SequenceInsert") else None


def _with_scan_outputs(
    w: Writer, trips: Value | None, going: Value | None = None, *states: Value, body: GraphProto
) -> list[Value] | None:
    """What is only added to, and never read, can be collected and joined after the loop."""
    reads = Counter(name for node in body.node for name in protos.reads(node))
    reads.update(protos.names(body.output))
    found = ((at, _appending(body, at)) for at in range(len(states)))
    growing = {at: e for at, e in found if e and reads[e.input[0]] == reads[e.output[0]] == 1}
    if not growing:
        return None
    if trips is None or not _never_stops_early(w, going, body):
        raise Inapplicable("it may stop early")
    node, kept = protos.copy(w.node), [at for at in range(len(states)) if at not in growing]
    (inner,) = protos.bodies(node)
    pieces = [helper.make_empty_tensor_value_info(w.scope.new_name("piece")) for _ in growing]
    for piece, (at, append) in zip(pieces, growing.items(), strict=True):
        name = w.scope.new_name("Identity")
        inner.node.append(helper.make_node("Identity", append.input[1:], [piece.name], name))
        kind = body.input[2 + at].type
        kind = kind.sequence_type.elem_type if kind.HasField("sequence_type") else kind
        piece.type.tensor_type.elem_type = kind.tensor_type.elem_type
    scanned = body.output[1 + len(states) :]
    protos.assign(inner.input, [*body.input[:2], *(body.input[2 + at] for at in kept)])
    carried = [body.output[1 + at] for at in kept]
    protos.assign(inner.output, [body.output[0], *carried, *scanned, *pieces])
    tidy(inner)
    node.output[:] = ["result"] * (len(inner.output) - 1)
    results = w.emit(node, [trips, going or w.constant(True), *(states[at] for at in kept)])
    finals = dict(zip(kept, results, strict=False))
    for (at, append), stack in zip(growing.items(), results[-len(growing) :], strict=True):
        finals[at] = _collected(w, states[at], stack, append)
    return [*(finals[at] for at in range(len(states))), *results[len(kept) : -len(growing)]]


def _collected(w: Writer, first: Value, stack: Value, append: NodeProto) -> Value:
    if append.op_type == "SequenceInsert":
        earlier = [each.unsqueeze(0) for each in tensors_in(w, first)]
        return w.SplitToSequence(w.concat([*earlier, stack], 0), axis=0, keepdims=0)
    axis = protos.attribute(append, "axis") % first.rank
    stack.kind = helper.make_tensor_type_proto(first.element, [None] * (first.rank + 1))
    return w.concat([first, joined(stack, axis)], axis)


def _unrolled(
    w: Writer, trips: Value | None, going: Value | None = None, *states: Value, body: GraphProto
) -> list[Value]:
    if trips is None:
        raise Inapplicable("it has no trip count")
    steps = bound(trips)
    if not 0 < steps * len(body.node) <= _MOST_UNROLLED_NODES:
        raise Inapplicable(f"{steps:,} steps are not from 1 to {_MOST_UNROLLED_NODES:,} nodes")
    if trips.known is None or not _never_stops_early(w, going, body):
        return _unrolled_with_a_mask(w, trips.reshape(), going, list(states), body, steps)
    rows, carried = [], list(states)
    for step in range(steps):
        results = w.inline(body, [w.constant(np.int64(step)), w.constant(True), *carried])[1:]
        carried, row = results[: len(states)], results[len(states) :]
        rows.append(row)
    return [*carried, *_stacks(w, rows)]


def _unrolled_with_a_mask(
    w: Writer, trips: Value, going: Value | None, states: list[Value], body: GraphProto, steps: int
) -> list[Value]:
    """Every step runs. Past the loop's end the states stand still, and what grew is cut off."""
    if any(each.type.HasField("sequence_type") for each in body.input):
        raise Inapplicable("it carries a sequence, and its number of steps varies")
    appends = ((at, _appending(body, at)) for at in range(len(states)))
    axes = {at: protos.attribute(each, "axis") for at, each in appends if each}
    lengths = {at: states[at].size(axis) for at, axis in axes.items()}
    yes, rows = w.constant(True), []
    is_on, count = going.reshape() if going else yes, w.constant(np.int64(0))
    for step in range(steps):
        is_on = is_on & (trips > step)
        goes_on, *results = w.inline(body, [(trips - 1).at_most(step), yes, *states])
        for at, (old, new) in enumerate(zip(states, results, strict=False)):
            if at in axes:
                lengths[at] = w.Where(is_on, new.size(axes[at]), lengths[at])
            states[at] = new if at in axes else _either(is_on, new, old)
        rows.append(results[len(states) :])
        count, is_on = count + is_on.to(INT64), is_on & goes_on.reshape()
    sized = (lambda e: e) if _never_stops_early(w, going, body) else on_the_device
    for at, axis in axes.items():
        states[at] = states[at].slice(axis, 0, sized(lengths[at]))
    return [*states, *(each.slice(0, 0, sized(count)) for each in _stacks(w, rows))]


def _either(condition: Value, new: Value, old: Value) -> Value:
    if old.element == BOOL:  # ONNX Runtime has no Where for booleans.
        return (condition & new) | (~condition & old)
    return condition.w.Where(condition, new, old)


def _stacks(w: Writer, rows: list[list[Value]]) -> list[Value]:
    return [w.concat([e.unsqueeze(0) for e in column], 0) for column in zip(*rows, strict=True)]


LOWERINGS = (
    lowering(
        "scan-outputs",
        "Collect what {} adds at each step, and join it after the loop.",
        {"Loop": _with_scan_outputs},
    ),
    lowering(
        "unrolled",
        "Write out each step of {}, up to the most that its trip count or the profile allows.",
        {"Loop": _unrolled},
    ),
)
