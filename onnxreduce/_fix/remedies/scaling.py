"""Tensors that are too large for FP16, carried divided by a power of two. That rounds nothing."""

import math
from collections.abc import Collection, Mapping

import numpy as np
from onnx import NodeProto

from onnxreduce._fix.remedies.barriers import negated_twice
from onnxreduce._fix.remedies.remedy import Remedy
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.scope import Operand, Scope

_ALIKE = ("Add", "Sub", "Sum", "Mean", "Max", "Min", "Concat")
# Halving their first input halves their result.
_PROPORTIONAL = frozenset(
    """Identity Reshape Flatten Squeeze Unsqueeze Transpose Slice Gather Expand Tile Neg Abs Relu
    LeakyRelu ReduceMean ReduceSum ReduceMax ReduceMin AveragePool GlobalAveragePool
    MaxPool""".split()  # noqa: SIM905
)
LINEAR = frozenset({*_ALIKE, *_PROPORTIONAL})
_WITH_BIAS = ("Conv", "ConvTranspose", "Gemm")
_OTHERS = ("Mul", "MatMul", "Div", "Pow", "Sqrt", "Reciprocal")
# FP16 holds 2 to this power, and to its negative.
_LARGEST_STEP = 14


def can_carry(case: Case, tensors: Collection[str], powers: Mapping[str, float]) -> bool:
    """Whether every node at these tensors has a rule. `powers` are the constant exponents."""
    graph = case.model.graph
    made = {name for node in graph.node for name in node.output}
    if not made.issuperset(tensors) or any(each.name in tensors for each in graph.output):
        return False
    nodes = (n for n in graph.node if any(e in tensors for e in (*protos.reads(n), *n.output)))
    return all(
        node.op_type in (*LINEAR, *_WITH_BIAS, *_OTHERS)
        and (node.op_type != "Pow" or powers.get(node.input[1]) in (2, 3))
        and (node.op_type not in ("Sqrt", "Reciprocal") or node.input[0] in tensors)
        and not (node.domain or node.output[1:])
        for node in nodes
    )


def rescaling(exponents: Mapping[str, int]) -> Remedy:
    """Each of the tensors is divided by 2 to its exponent. Its places are the nodes around them."""
    action = "Compute {} on values that are divided by a power of two, and multiplied back after."
    name = f"rescale {sorted(exponents.items())}"
    return Remedy(name, action, lambda draft, at: draft.rewritten(_Carrier(exponents).rewrite, at))


class _Carrier:
    """Rewrites nodes in order, and remembers the divided form of each result."""

    def __init__(self, exponents: Mapping[str, int]) -> None:
        self._wanted = exponents
        self._divided: dict[str, str] = {}

    def rewrite(self, scope: Scope, node: NodeProto) -> str | None:
        output = node.output[0]
        wanted = self._wanted.get(output, 0)
        exponents, result_exponent = self._exponents(scope, node, wanted)
        pairs = zip(node.input, exponents, strict=False)
        operands = [name and self._at(scope, name, exponent) for name, exponent in pairs]
        operands += node.input[len(operands) :]
        result = _times(scope, scope.again(*operands)[0], output, result_exponent - wanted)
        if wanted:
            self._divided[output] = result
        # Nothing reads this unless `wanted` is 0.
        return _times(scope, result, output, wanted)

    def _exponents(self, scope: Scope, node: NodeProto, wanted: int) -> tuple[list[int], int]:
        """Those that the first inputs are to have, and the one that the result then has."""
        op, own = node.op_type, [self._wanted.get(name, 0) for name in node.input]
        if op in _ALIKE:
            return [max(wanted, *own)] * len(own), max(wanted, *own)
        if op in _PROPORTIONAL:
            return [max(wanted, own[0])], max(wanted, own[0])
        if op == "Pow":
            power = int(np.ravel(scope.value(node.input[1]))[0])  # type: ignore[arg-type]
            base = max(own[0], math.ceil(wanted / power))
            return [base], base * power
        if op == "Sqrt":
            return [own[0] + own[0] % 2], math.ceil(own[0] / 2)
        if op == "Reciprocal":
            return own, -own[0]
        result = own[0] - own[1] if op == "Div" else own[0] + own[1]
        missing = max(0, wanted - result)
        # A weight is small already. Two activations share what is missing.
        varies = [name not in scope.fixed for name in node.input[:2]]
        second = 0 if op == "Div" or not varies[1] else missing // 2 if varies[0] else missing
        exponents = [own[0] + missing - second, own[1] + second]
        bias = [result + missing] if op in _WITH_BIAS else []
        return exponents + bias, result + missing

    def _at(self, scope: Scope, name: str, exponent: int) -> Operand:
        shift = self._wanted.get(name, 0) - exponent
        value = scope.value(name) if shift and name not in self._divided else None
        if value is None:
            return _times(scope, self._divided.get(name, name), name, shift)
        divided = (value.astype(np.float64) * 2.0**shift).astype(value.dtype)
        # An epsilon has to stay above 0.
        least = np.nextafter(np.zeros_like(value), value)
        return np.where(divided == 0, least, divided)


def _times(scope: Scope, tensor: str, like: str, exponent: int) -> str:
    """With a barrier on the small side. TensorRT would move the factor past the next operator."""
    while exponent:
        step = max(-_LARGEST_STEP, min(_LARGEST_STEP, exponent))
        tensor = negated_twice(scope, tensor) if step > 0 else tensor
        tensor = scope.add("Mul", tensor, scope.like(like, 2.0**step))
        tensor = negated_twice(scope, tensor) if step < 0 else tensor
        exponent -= step
    return tensor
