"""Lowerings: operators that a target refuses or gets wrong, written in operators that it takes."""

from onnxreduce._fix.remedies import definitions, equivalents, windows
from onnxreduce._fix.remedies.lowerings import (
    attention,
    data_sizes,
    fused,
    integers,
    limits,
    loops,
    low_bit_weights,
    pooling,
    quantised_operators,
    resizing,
    sampling,
    sequences,
)
from onnxreduce._fix.remedies.lowerings.lowering import Lowering

LOWERINGS = (
    quantised_operators.OWN_QDQ,
    quantised_operators.INT8_PRODUCTS,
    quantised_operators.IN_FLOAT,
    *low_bit_weights.LOWERINGS,
    fused.UNFUSED,
    attention.ATTENTION,
    integers.BITS,
    integers.WIDER_TYPE,
    integers.INTEGER_ARITHMETIC,
    limits.TWO_DIMENSIONS,
    limits.TOP_K,
    limits.SQUEEZE,
    limits.ONE_HOT,
    limits.FOURIER,
    Lowering(windows.BY_HALVES, ("MaxPool", "AveragePool")),
    pooling.WINDOWS,
    sampling.GATHERS,
    Lowering(equivalents.ALL_AXES, ("Resize",)),
    resizing.RESIZE,
    sequences.SEQUENCES,
    *loops.LOWERINGS,
    data_sizes.COMPACTED,
    data_sizes.SIZE_ON_DEVICE,
    Lowering(definitions.DEFINITION, definitions.OPERATORS),
)
"""Where several are for one operator, the one that gives up least comes first."""
