"""What matters about operators and types when a graph is cut or its errors are weighed."""

from collections.abc import Iterable, Mapping

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, numpy_helper

from onnxreduce._graph import protos


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


SHAPE_READERS = _names("Shape Size")
QUANTIZERS = _names("QuantizeLinear DynamicQuantizeLinear")
QDQ = QUANTIZERS | {"DequantizeLinear"}
TENSOR_CORE = _names(
    "Conv ConvTranspose DeformConv MatMul Gemm Einsum Attention MultiHeadAttention LSTM GRU RNN"
)
# A tiny change in an input can change these operators' outputs by a whole step.
DISCONTINUOUS = QUANTIZERS | _names(
    "ArgMax ArgMin TopK Hardmax NonMaxSuppression NonZero Unique Round Floor Ceil Sign Mod "
    "Equal Less LessOrEqual Greater GreaterOrEqual ThresholdedRelu Shrink"
)
# These move or select values and never round them.
EXACT = SHAPE_READERS | _names(
    "Identity Reshape Flatten Squeeze Unsqueeze Transpose Concat Split Slice Gather GatherND "
    "GatherElements Expand Tile Pad Where Relu Neg Abs Dropout DepthToSpace SpaceToDepth Constant "
    "ConstantOfShape Range IsNaN IsInf If Loop Scan"
)
_RANDOM = _names(
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial"
)

# The bits of a significand, the hidden one included.
SIGNIFICANT_BITS = {
    int(TensorProto.DOUBLE): 53,
    int(TensorProto.FLOAT): 24,
    int(TensorProto.FLOAT16): 11,
    int(TensorProto.BFLOAT16): 8,
}
HALF_TYPES = frozenset({int(TensorProto.FLOAT16), int(TensorProto.BFLOAT16)})
_LAST_PORTABLE_TYPE = TensorProto.BFLOAT16


def is_cuttable(kind: TypeProto | None) -> bool:
    """Sequences, optionals, FP8 and 4-bit values cannot be passed between the runtimes."""
    if kind is None or kind.WhichOneof("value") is None:
        return True
    return kind.HasField("tensor_type") and kind.tensor_type.elem_type <= _LAST_PORTABLE_TYPE


def is_discontinuous(node: NodeProto) -> bool:
    if node.op_type == "Cast":
        return protos.attribute(node, "to") not in SIGNIFICANT_BITS
    return node.op_type in DISCONTINUOUS or (node.op_type == "MaxPool" and len(node.output) > 1)


def random_tensors(model: ModelProto) -> set[str]:
    """The main graph's tensors that depend on a random operator."""
    random_ops = set(_RANDOM)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {
        node.output[0]: node.attribute[0].t
        for node in protos.all_nodes(model)
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t")
    }

    def is_random(node: NodeProto) -> bool:
        return any(
            each.op_type in random_ops or _may_drop_out(each, constants)
            for each in protos.walk([node])
        )

    while new := {f.name for f in model.functions if any(map(is_random, f.node))} - random_ops:
        random_ops |= new
    found: set[str] = set()
    for node in model.graph.node:
        if is_random(node) or (found and not found.isdisjoint(protos.reads(node))):
            found.update(node.output)
    return found


def fixed_tensors(graph: GraphProto, outer: Iterable[str] = ()) -> set[str]:
    """Tensors that follow from weights and shapes alone, whatever the inputs hold."""
    fixed = protos.constant_names(graph).union(outer)
    for node in graph.node:
        if node.op_type in SHAPE_READERS or (
            node.op_type not in _RANDOM and fixed.issuperset(protos.reads(node))
        ):
            fixed.update(node.output)
    return fixed


def _may_drop_out(node: NodeProto, constants: Mapping[str, TensorProto]) -> bool:
    if node.op_type != "Dropout" or len(node.input) < 3 or not node.input[2]:
        return False
    training = constants.get(node.input[2])
    return training is None or bool(numpy_helper.to_array(training).any())
