"""A node that only moves or compares values, in a wider type that holds them all."""

from onnx import NodeProto, TensorProto

from onnxreduce._fix.remedies.remedy import at_nodes
from onnxreduce._graph import ops
from onnxreduce._graph.scope import Inapplicable, Scope

_NARROW = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)
# Their first input holds the data, and booleans there are not conditions.
_MOVING = frozenset(
    """Reshape Flatten Squeeze Unsqueeze Transpose Concat Split Slice Gather GatherND Trilu Tile
    GatherElements Expand Pad ScatterND ScatterElements Equal NonZero""".split()  # noqa: SIM905
)
_COMPARING = frozenset(
    """Where Min Max Clip ReduceMin ReduceMax ArgMin ArgMax TopK MaxPool Less LessOrEqual Greater
    GreaterOrEqual""".split()  # noqa: SIM905
)


def _widened(scope: Scope, node: NodeProto) -> list[str] | None:
    if node.op_type not in _MOVING | _COMPARING or node.domain:
        return None
    first = int(node.op_type == "Where")
    own = scope.element(node.input[first])
    if own not in (*_NARROW, TensorProto.BOOL):
        return None
    if any(each.name == "reduction" for each in node.attribute):
        raise Inapplicable("a reduction would not wrap around in a wider type")
    # FP32 holds them all too, and these few have no kernels for integers.
    is_float = node.op_type in ops.DISCONTINUOUS - {"Equal"} or node.op_type == "MaxPool"
    wide = TensorProto.FLOAT if is_float else TensorProto.INT32
    operands = [
        scope.add("Cast", name, to=wide) if at >= first and scope.element(name) == own else name
        for at, name in enumerate(node.input)
    ]
    return [
        scope.add("Cast", result, to=own) if scope.element(name) == own else result
        for name, result in zip(node.output, scope.again(*operands), strict=True)
    ]


WIDER_TYPE = at_nodes("wider-type", "Compute {} in a wider type, between Casts.", _widened)
