"""Ways to put a real fault into a model without changing the model's outputs.

Each takes a `hidden_faults.Builder`, a tensor of shape [batch, 8, 8] and a function that adds the
fault, and returns a tensor of the same shape.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# An extra reader or output does not stop the fusion of a quantised Gemm.
_BLOCKABLE = ("transpose_matvec", "skip_layernorm_axis", "layernorm_pow4", "double_qdq")
_SWAP = {"perm": [0, 2, 1]}


@dataclass(frozen=True)
class Hiding:
    label: str
    hide: Callable
    kinds: tuple[str, ...]
    """The faults that it can hide, or none for all."""
    finish: Callable | None
    """Completes the hiding on the model's only output, after the live fault."""


HIDINGS: list[Hiding] = []


def hiding(*kinds, finish=None):
    def register(hide):
        HIDINGS.append(Hiding(hide.__name__, hide, kinds, finish))
        return hide

    return register


# The fault computes wrong values, which reach no output.


@hiding()
def discarded_by_where(b, x, fault):
    never = b.feed(False) if b.chance(0.5) else b.Greater(b.Abs(x), 1e3)
    return b.Where(never, fault(x), x)


@hiding()
def times_zero(b, x, fault):
    if b.chance(0.5):
        return b.Add(x, b.Mul(fault(x), b.pick([b.feed, b.constant])(0.0)))
    weights = np.concatenate([b.weights(8, 8) / 3, np.zeros((8, 8))])
    return b.MatMul(b.Concat(x, fault(x), axis=2), weights)


@hiding()
def scaled_down(b, x, fault):
    return b.Add(x, b.Mul(fault(x), b.pick([1e-6, 1e-9, 1e-20])))


@hiding()
def sliced_away(b, x, fault):
    both = b.Concat(x, fault(x), axis=1)
    return b.Slice(both, [0], [8], [1]) if b.chance(0.5) else b.Gather(both, range(8), axis=1)


@hiding(finish=lambda b, y: b.Split(y, axis=0, outputs=2))
def carried_through_live(b, x, fault):
    """The wrong values pass through the live fault, in a half of the batch that is then dropped."""
    return b.Concat(x, fault(x), axis=0)


@hiding()
def saturated(b, x, fault):
    low = b.Sub(fault(x), 100.0)
    flatten = b.pick([b.Relu, b.Tanh, b.Sigmoid, b.Sign, lambda each: b.Clip(each, -1.0, 1.0)])
    return b.Add(x, flatten(low))


@hiding()
def loses_in_max(b, x, fault):
    return b.Max(x, b.Sub(fault(x), 100.0))


@hiding()
def only_shape_read(b, x, fault):
    return b.Expand(x, b.Shape(fault(x)))


@hiding()
def feeds_no_output(b, x, fault):
    b.Tanh(fault(x))
    return x


@hiding()
def feeds_untaken_branch(b, x, fault):
    wrong = fault(x)
    return b.branch(taken=lambda: b.Tanh(x), untaken=lambda: b.Tanh(wrong))


@hiding()
def inside_untaken_branch(b, x, fault):
    return b.branch(taken=lambda: b.Tanh(x), untaken=lambda: fault(x))


@hiding()
def cancels_itself(b, x, fault):
    wrong = fault(x)
    return b.Sub(b.Add(x, wrong), wrong)


@hiding()
def copies_cancel(b, x, fault):
    """Each copy is wrong in place, and alone would make the output wrong."""
    return b.Add(x, b.Sub(*_two_copies(b, x, fault)))


@hiding()
def copies_agree(b, x, fault):
    return b.Where(b.Equal(*_two_copies(b, x, fault)), x, b.Cos(x))


def _two_copies(b, x, fault):
    # The barrier keeps the runtime from merging them.
    seed = b.random.integers(2**32)
    return fault(x, seed=seed), fault(b.barrier(x), seed=seed)


@hiding()
def shifts_a_softmax(b, x, fault):
    return b.Softmax(b.Add(x, b.ReduceMean(fault(x), axes=[2])))


@hiding("layernorm_pow4")
def normalised_away(b, x, fault):
    """With no bias, the error is one factor for each row."""
    return b.LpNormalization(fault(x, bias=0.0))


@hiding("qgemm_bias_scale")
def centred_away(b, x, fault):
    """The error is one offset for each column."""
    wrong = fault(x)
    return b.Sub(wrong, b.ReduceMean(wrong, axes=[1]))


# The faulty fusion does not happen until the model is changed.


@hiding(*_BLOCKABLE)
def second_reader(b, x, fault):
    result, inner = _tapped(x, fault)
    return b.Add(result, b.Sin(inner))


@hiding(*_BLOCKABLE)
def reader_in_branch(b, x, fault):
    result, inner = _tapped(x, fault)
    return b.branch(taken=lambda: b.Tanh(result), untaken=lambda: b.Sin(inner))


@hiding(*_BLOCKABLE)
def inner_is_output(b, x, fault):
    result, inner = _tapped(x, fault)
    b.outputs.append(inner)
    return result


@hiding("transpose_matvec", "skip_layernorm_axis")
def merged_with_duplicate(b, x, fault):
    """The second reader appears only once the runtime has merged two equal nodes."""
    result, inner = _tapped(x, fault)
    return b.Add(result, b.Sin(b.duplicate(inner)))


def _tapped(x, fault):
    """The fault's result, and a tensor that its fusion would remove."""
    seen = []
    return fault(x, between=lambda inner: seen.append(inner) or inner), seen[0]


@hiding()
def node_between(b, x, fault):
    return fault(x, between=b.pick([b.Softplus, b.Abs, b.barrier]))


@hiding("skip_layernorm_axis")
def unknown_shape(b, x, fault):
    return b.Reshape(fault(b.Reshape(x, b.feed([-1, 8, 8]))), [-1, 8, 8])


@hiding("transpose_matvec")
def transposes_cancel(b, x, fault):
    return fault(b.Transpose(x, **_SWAP))


@hiding("transpose_matvec")
def transposes_cancel_across(b, x, fault):
    """Exposing the tensor between them may be enough to keep them apart."""
    return fault(b.pick([b.Tanh, b.Relu, b.Abs])(b.Transpose(x, **_SWAP)))


@hiding("transpose_matvec", "skip_layernorm_axis", "layernorm_pow4")
def folded_first(b, x, fault):
    return b.Add(x, fault(b.Sin(b.weights(1, 8, 8))))


@hiding("skip_layernorm_axis")
def fuses_when_smaller(b, x, fault):
    """The Add broadcasts along an axis, which stops the fusion until that axis shrinks to 1."""
    return fault(x, skip=b.ReduceMax(x, axes=[2]))


# The fusion happens, and is right on these values only.


@hiding("transpose_matvec")
def symmetric_values(b, x, fault):
    return fault(b.Max(x, b.Einsum(x, equation="bij->bji")))


@hiding("skip_layernorm_axis")
def equal_rows(b, x, fault):
    return b.Add(x, fault(b.Tile(b.ReduceMax(x, axes=[1]), [1, 8, 1])))


@hiding("layernorm_pow4")
def unit_deviations(b, x, fault):
    signs = b.Sign(b.MatMul(x, b.weights(8, 4)))
    return b.Add(x, fault(b.Concat(signs, b.Neg(signs), axis=2)))


@hiding("double_qdq")
def values_on_grid(b, x, fault):
    return b.Add(x, fault(b.Sign(x)))
