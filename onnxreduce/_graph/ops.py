"""What matters about operators and types when a graph is cut or its errors are weighed."""

from collections.abc import Iterable

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto

from onnxreduce._graph import protos


def named(text: str) -> frozenset[str]:
    return frozenset(text.split())


SHAPE_READERS = named("Shape Size")
QUANTIZERS = named("QuantizeLinear DynamicQuantizeLinear")
QUANTISING = QUANTIZERS | {"DynamicQuantizeMatMul"}
QDQ = QUANTIZERS | {"DequantizeLinear"}
TENSOR_CORE = named(
    "Conv ConvTranspose DeformConv MatMul Gemm Einsum Attention MultiHeadAttention LSTM GRU RNN "
    "GroupQueryAttention QAttention MatMulNBits FusedConv FusedGemm FusedMatMul"
)
# A tiny change in an input can change these operators' outputs by a whole step.
DISCONTINUOUS = QUANTIZERS | named(
    "ArgMax ArgMin TopK Hardmax NonMaxSuppression NonZero Unique Round Floor Ceil Sign Mod "
    "Equal Less LessOrEqual Greater GreaterOrEqual ThresholdedRelu Shrink"
)
# These move or select values and never round them.
EXACT = SHAPE_READERS | named(
    "Identity Reshape Flatten Squeeze Unsqueeze Transpose Concat Split Slice Gather GatherND "
    "GatherElements Expand Tile Pad Where Relu Neg Abs Dropout DepthToSpace SpaceToDepth Constant "
    "ConstantOfShape Range IsNaN IsInf If Loop Scan"
)
# These compute, but their results are whole numbers or some of their operands.
NEVER_ROUNDING = (DISCONTINUOUS - QUANTIZERS - {"Mod", "Shrink"}) | named(
    "Min Max Clip ReduceMin ReduceMax MaxPool GlobalMaxPool Trilu Compress OneHot"
)
EXACT_ON_ROUND_NUMBERS = named(
    "Add Sub Mul Sum Cast CastLike CumSum ReduceSum ReduceProd MatMul Gemm Einsum Conv Mod "
    "ConvTranspose LeakyRelu PRelu Shrink DequantizeLinear ScatterND ScatterElements"
)
# Their approximations are off by a fixed amount, however small the result.
APPROXIMATED = named(
    "Sigmoid Tanh Erf Gelu Sin Cos Tan Log Softplus Elu Selu Celu Mish Acos Asinh Acosh Atanh Sinh"
)
# A tiny result is denormal in one runtime, and zero in another.
UNDERFLOWING = named("Exp Softmax")
NEVER_NEGATIVE = UNDERFLOWING | named("Sigmoid Softplus")
# Their error is a share of their largest result, even where the right result is zero.
TRANSFORMS = named("DFT STFT")
# The same of their largest operand, as a weight that should be zero is not quite.
INTERPOLATING = named("Resize GridSample")
RANDOM = named(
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
# Runtimes have no Neg for the other types.
NEGATABLE_TYPES = frozenset({*SIGNIFICANT_BITS, int(TensorProto.INT32), int(TensorProto.INT64)})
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


def has_steps(model: ModelProto) -> bool:
    return any(map(is_discontinuous, protos.all_nodes(model)))


def operator_of(node: NodeProto) -> str:
    """Its name, after its domain unless that is ONNX's own."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def is_onnx_runtimes(node: NodeProto) -> bool:
    """Whether ONNX Runtime defines the operator. ONNX infers no type for its results."""
    return node.domain.startswith("com.microsoft") or node.op_type == "SimplifiedLayerNormalization"


def has_qdq(model: ModelProto) -> bool:
    """TensorRT's own operators, such as TRT_FP8DequantizeLinear, count too."""
    operators = (node.op_type for node in protos.all_nodes(model))
    return any(each in QDQ or each.endswith("DequantizeLinear") for each in operators)


def kind_of(node: NodeProto) -> tuple[object, ...]:
    """The operator and its attributes, apart from tensors and bodies."""
    plain = (each for each in node.attribute if each.type not in (each.TENSOR, each.GRAPH))
    return node.op_type, *sorted(each.SerializeToString() for each in plain)


def fixed_tensors(graph: GraphProto | FunctionProto, outer: Iterable[str] = ()) -> set[str]:
    """Tensors that follow from weights and shapes alone, whatever the inputs hold."""
    fixed = protos.constant_names(graph).union(outer)
    for node in graph.node:
        has_fixed_operands = node.op_type not in RANDOM and fixed.issuperset(protos.reads(node))
        if has_fixed_operands or node.op_type in SHAPE_READERS:
            fixed.update(node.output)
    return fixed
