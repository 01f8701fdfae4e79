"""The nodes that a conversion leaves in FP32, since no sample can show that less would do."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.scope import Scope
from onnxreduce._inputs.derived import is_binary, is_whole

WHOLE_NUMBERS = "These nodes work on ids, indices or counts, which the lower precision would round."
CONSTANT = "These nodes work with a constant that the lower precision cannot hold."
GROWING = "These nodes sum along a dynamic axis, or use that sum, which grows with the size."
SQUARES = (
    "These nodes compute squares or powers internally, which could overflow without showing in "
    "any tensor."
)
RANDOM = "These nodes feed only random outputs, so they could not be checked."
UNTOUCHED = "These nodes' values are sizes or positions, or come straight from an input."


_MOVING = ops.named(
    "Identity Reshape Flatten Squeeze Unsqueeze Transpose Concat Split Slice Gather GatherND Pad "
    "GatherElements Expand Tile Where Dropout DepthToSpace SpaceToDepth Compress Trilu Cast "
    "CastLike ScatterND ScatterElements ReverseSequence"
)
_SELECTING = ops.named("Min Max Clip ReduceMin ReduceMax MaxPool GlobalMaxPool TopK Relu Abs Neg")
_ARITHMETIC = ops.named("Add Sub Mul Sum Mean Mod Floor Ceil Round Reciprocal")
_SUMS = ops.named("ReduceSum CumSum ReduceL1 ReduceSumSquare ReduceProd ReduceLogSum")
_WITH_SQUARES = ops.named(
    "MeanVarianceNormalization InstanceNormalization LpNormalization LRN LpPool GlobalLpPool "
    "ReduceL2 ReduceLogSumExp"
)
# From opset 21 on, or always, these say what they compute in.
_STASHING = {"GroupNormalization": 21, "LayerNormalization": 0, "RMSNormalization": 0}
_SOFTMAXES = ops.named("Softmax LogSoftmax")
_NARROW = (TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8)


class Fit(NamedTuple):
    """What the lower precision would do to a constant."""

    is_lost: bool
    """It is too large, or holds whole numbers that would be rounded."""
    is_tiny: bool
    """That does no harm to an epsilon, but to a factor it does."""
    is_masking: bool
    """All of its large values are negative."""


@dataclass(frozen=True)
class Known:
    """What the samples tell of a model, by the names of its inputs and outputs."""

    whole_numbers: Set[str] = frozenset()
    masks: Set[str] = frozenset()
    random: Set[str] = frozenset()

    @classmethod
    def of(cls, samples: Sequence[Case], are_generated: bool, random: Set[str]) -> Known:
        def always(test: Callable[[np.ndarray], bool]) -> set[str]:
            def holds(value: object) -> bool:
                return isinstance(value, np.ndarray) and value.dtype != object and test(value)

            return {n for n in samples[0].feeds if all(holds(e.feeds.get(n)) for e in samples)}

        binary = always(is_binary)
        # One number that happens to be 1 is no mask, and neither is an integer that we made up.
        shaped = set() if are_generated else always(lambda value: value.ndim > 1 and value.size > 8)
        masks = {name for name in binary if name in shaped or "mask" in name.lower()}
        return cls(always(is_whole) - binary, masks, random)


class Exactness:
    """Follows such values through the main graph of an FP32 model."""

    def __init__(self, case: Case, scope: Scope, known: Known, fits: dict[str, Fit]) -> None:
        self._case, self._scope, self._known, self._fits = case, scope, known, fits
        self._nodes, self._fixed = list(case.model.graph.node), scope.fixed
        self._outputs = protos.names(case.model.graph.output)
        self._masks = self._computed_from_masks()
        self._scores = self._only_read_by_softmax()
        self.reasons: dict[str, str] = {}
        """By node, why it stays in FP32."""
        self._follow_wide_values()
        self.reasons |= dict.fromkeys(self._unchecked(), RANDOM)
        self.cheap = self._fixed | self._counted() | self._copied()
        """Keeping these exact costs next to no time, so they are wherever FP32 reads them."""

    def _follow_wide_values(self) -> None:
        """Whatever reads a tensor that the lower precision may not hold stays in FP32."""
        wide = {name: WHOLE_NUMBERS for name in self._known.whole_numbers if self._is_float(name)}
        for node in self._nodes:
            if node.op_type in ops.SHAPE_READERS or node.op_type == "Constant":
                continue
            read = next((wide[name] for name in node.input if name in wide), "")
            read = read or (CONSTANT if self._needs_its_constant(node) else "")
            made = self._starts(node)
            if reason := made or read or (SQUARES if self._has_squares(node) else ""):
                self.reasons[node.name] = reason
            if made or (read and self._passes_on(node, wide.keys())):
                wide |= dict.fromkeys(filter(self._is_float, node.output), reason)

    def _starts(self, node: NodeProto) -> str:
        if not any(map(self._is_float, node.output)):
            return ""
        if node.op_type == "Range" or self._casts_a_count(node):
            return WHOLE_NUMBERS
        return GROWING if self._sums_a_dynamic_axis(node) else ""

    def _casts_a_count(self, node: NodeProto) -> bool:
        if node.op_type not in ("Cast", "CastLike") or node.input[0] in self._masks:
            return False
        element = self._case.element_type(node.input[0])
        return element not in ops.SIGNIFICANT_BITS and element not in _NARROW

    def _passes_on(self, node: NodeProto, wide: Set[str]) -> bool:
        if node.op_type == "Div":  # Dividing by a count brings a sum back into range.
            above, below = node.input
            return below not in wide or (above in self._fixed and above not in wide)
        return node.op_type in _MOVING | _SELECTING | _ARITHMETIC | _SUMS | {"ConstantOfShape"}

    def _needs_its_constant(self, node: NodeProto) -> bool:
        names = node.output if node.op_type == "ConstantOfShape" else node.input
        for fit in filter(None, map(self._fits.get, names)):
            # As a bound or a mask, the largest value of the lower precision does the same.
            is_a_bound = node.op_type in ("Min", "Max", "Clip")
            is_a_mask = fit.is_masking and self._scores.issuperset(node.output)
            is_a_factor = node.op_type in ("Mul", "Div", *ops.TENSOR_CORE)
            if (fit.is_lost and not (is_a_bound or is_a_mask)) or (fit.is_tiny and is_a_factor):
                return True
        return False

    def _has_squares(self, node: NodeProto) -> bool:
        if node.op_type not in _STASHING:
            return node.op_type in _WITH_SQUARES
        stash = protos.attribute(node, "stash_type", TensorProto.FLOAT)
        return self._scope.opset < _STASHING[node.op_type] or stash != TensorProto.FLOAT

    def _sums_a_dynamic_axis(self, node: NodeProto) -> bool:
        if not self._case.size.dynamic_dims or node.op_type not in (*_SUMS, "MatMul"):
            return False
        dims = self._scope.dims(node.input[0])
        if node.op_type == "MatMul":
            inputs = (protos.dims(each.type) or () for each in self._case.model.graph.input)
            symbols = {dim for each in inputs for dim in each if isinstance(dim, str)}
            return bool(dims and dims[-1] in symbols) and not self._is_a_share(node.input[0])
        axes = self._scope.value(node.input[1]) if any(node.input[1:]) else None
        axes = protos.attribute(node, "axes") if axes is None else np.ravel(axes).tolist()
        return dims is None or not all(isinstance(dims[e], int) for e in axes or range(len(dims)))

    def _is_a_share(self, name: str) -> bool:
        """Whether it comes from a Softmax, so that a sum which it weighs does not grow."""
        node = self._scope.producer(name)
        while node and node.op_type in _MOVING:
            node = self._scope.producer(node.input[-1 if node.op_type == "Where" else 0])
        return node is not None and node.op_type == "Softmax"

    def _computed_from_masks(self) -> set[str]:
        masks = set(self._known.masks)
        for node in self._nodes:
            varying = [name for name in node.input if name and name not in self._fixed]
            is_kept = node.op_type in _MOVING | {"Sub", "Mul"} and masks.issuperset(varying)
            is_boolean = TensorProto.BOOL in map(self._case.element_type, node.output)
            if is_boolean or (varying and is_kept):
                masks.update(node.output)
        return masks

    def _only_read_by_softmax(self) -> set[str]:
        """Scores, and the masks that are added to them."""
        other_uses, scores = set(self._outputs), set[str]()
        for node in reversed(self._nodes):
            is_masking = node.op_type == "Mul" and not self._masks.isdisjoint(node.input)
            passes = node.op_type in _MOVING | {"Add", "Sum", "Min", "Max", "ConstantOfShape"}
            is_score = (passes or is_masking) and other_uses.isdisjoint(node.output)
            scores.update(node.output if is_score else ())
            if not (is_score or node.op_type in _SOFTMAXES | ops.SHAPE_READERS):
                other_uses.update(protos.reads(node))
        return scores

    def _unchecked(self) -> Iterator[str]:
        compared = set(self._outputs) - self._known.random
        for node in reversed(self._nodes) if self._known.random else ():
            if compared.isdisjoint(node.output):
                yield node.name
            elif node.op_type not in ops.SHAPE_READERS:
                compared.update(protos.reads(node))

    def _counted(self) -> set[str]:
        """The tensors that are computed from counts and constants alone, such as rotary angles."""
        counted = set(filter(self._is_float, self._known.whole_numbers))
        for node in self._nodes:
            floats = set(filter(self._is_float, node.input))
            follows = floats & counted and floats - counted <= self._fixed
            if node.op_type == "Range" or self._casts_a_count(node):
                counted.update(node.output)
            elif follows and not self._is_a_layer(node):
                counted.update(node.output)
                if node.op_type in ("Sin", "Cos"):  # The angle grows with the position.
                    self.reasons.setdefault(node.name, UNTOUCHED)
        return counted

    def _is_a_layer(self, node: NodeProto) -> bool:
        """A product with a matrix of weights, and not with a list of frequencies."""
        weights = (self._case.dims(name) or () for name in node.input if name in self._fixed)
        sizes = ([dim for dim in dims if isinstance(dim, int)] for dims in weights)
        has_a_matrix = any(math.prod(each) > max(each, default=1) for each in sizes)
        return node.op_type in ops.TENSOR_CORE and has_a_matrix

    def _copied(self) -> set[str]:
        """The tensors that hold some of an input's own values."""
        copied = set(filter(self._is_float, self._case.feeds))
        for node in self._nodes:
            if node.op_type in _MOVING and not copied.isdisjoint(node.input):
                copied.update(filter(self._is_float, node.output))
        return copied

    def _is_float(self, name: str) -> bool:
        return self._case.element_type(name) == TensorProto.FLOAT
