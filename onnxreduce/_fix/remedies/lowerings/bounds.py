"""The most that a size can be, for a lowering that writes a fixed number of steps."""

import math

from onnx import NodeProto

from onnxreduce._fix.remedies.writer import Value
from onnxreduce._graph import ops, protos
from onnxreduce._graph.scope import Inapplicable, Scope

_KEEPING_VALUES = ops.named("Cast Identity Reshape Squeeze Unsqueeze")
_SIZED_BY_DATA = ops.named("NonZero Compress Unique NonMaxSuppression If Loop")
# By operator, the first of the operands that give its result's size.
_SIZED_BY_OPERANDS = {
    **dict.fromkeys(("Range", "ConstantOfShape"), 0),
    **dict.fromkeys(ops.named("Expand Pad Reshape Resize Slice Split Tile TopK OneHot"), 1),
}


def bound(*sizes: Value) -> int:
    """One that holds for the least of these, by constants or else by the profile."""
    least = min(_bound(e.w.scope, e.name) if e.known is None else e.known.max() for e in sizes)
    if least == math.inf:
        raise Inapplicable("it needs a bound on a size: a constant, or a profile that limits it")
    return int(least)


def _bound(scope: Scope, name: str) -> float:
    if (value := scope.value(name)) is not None:
        return float(value.max())
    # What the sample gives bounds nothing, so the size has to follow from the inputs' shapes.
    if len(seen := scope.seen(name)) > 1 and follows_from_shapes(scope, name):
        return max(float(each.max()) for each in seen)
    if node := scope.producer(name, *_KEEPING_VALUES):
        return _bound(scope, node.input[0])
    if (node := scope.producer(name, "ReduceMin")) and len(scope.dims(node.input[0]) or ()) == 1:
        node = scope.producer(node.input[0], "Concat")
    else:
        node = scope.producer(name, "Min")
    return min(_bound(scope, each) for each in node.input) if node else math.inf


def follows_from_shapes(scope: Scope, name: str) -> bool:
    """Whether the inputs' shapes decide it. A Shape of what NonZero found is no such tensor."""
    if name not in scope.fixed:
        return False
    pending, ancestors = [name], dict[str, NodeProto]()
    while pending:
        if (node := scope.producer(pending.pop())) and node.name not in ancestors:
            ancestors[node.name] = node
            pending += protos.reads(node)

    def is_sized_by_data(node: NodeProto) -> bool:
        first = _SIZED_BY_OPERANDS.get(node.op_type, len(node.input))
        sizes = filter(None, node.input[first:])
        return node.op_type in _SIZED_BY_DATA or not scope.fixed.issuperset(sizes)

    return not any(map(is_sized_by_data, ancestors.values()))
