"""Gives onnx.reference three faults, two of which only simpler data sets off."""

import numpy as np
from onnx.reference.ops.op_mul import Mul
from onnx.reference.ops.op_softmax import Softmax


def softmax(self, x, axis=None):
    """A row of one is copied, and of a long row only 32 values are summed."""
    powers = np.exp(x - x.max(-1, keepdims=True))
    return (x if x.shape[-1] == 1 else powers / powers[..., :32].sum(-1, keepdims=True),)


def mul(self, a, b):
    """A factor of all ones is added, and so is one with a value over 9."""
    return (a + b if (b == 1).all() or b.max() > 9 else a * b,)


Softmax._run, Mul._run = softmax, mul
