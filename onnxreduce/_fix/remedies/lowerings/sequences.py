"""Sequences, as the tensors that are in them. A node that reads one follows it back to those."""

from collections.abc import Callable
from functools import partial

from onnx import GraphProto, NodeProto

from onnxreduce._fix.remedies.lowerings.lowering import Form, all_together, lowering
from onnxreduce._fix.remedies.writer import INT64, Value, Writer
from onnxreduce._graph import protos
from onnxreduce._graph.scope import Inapplicable

_EDITS = ("SequenceInsert", "SequenceErase", "Identity")

_Elements = list[Callable[[], Value]]
"""Each adds its nodes only if it is called."""


class _Split:
    """A SplitToSequence, whose pieces may be any number."""

    def __init__(self, w: Writer, node: NodeProto) -> None:
        self.whole, self._w = w.tensor(node.input[0]), w
        self.axis = protos.attribute(node, "axis", 0) % self.whole.rank
        self._sizes = w.tensor(node.input[1]).to(INT64) if any(node.input[1:]) else None
        # ONNX Runtime heeds keepdims for a size of 1 too, which is how PyTorch exports unbind.
        if self._sizes and not self._sizes.rank and self._sizes.known == 1:
            self._sizes = None
        self.keeps_the_axis = bool(self._sizes or protos.attribute(node, "keepdims", 1))

    def count(self) -> Value:
        length, sizes = self.whole.size(self.axis), self._sizes
        if sizes is None:
            return length
        return sizes.size(0) if sizes.rank else (length + sizes - 1) / sizes

    def at(self, position: Value) -> Value:
        w, sizes, position = self._w, self._sizes, position % self.count()
        if sizes is None or (position.known is None and self._is_even(sizes)):
            return self.stacked().take(position)
        if not sizes.rank:
            return self.whole.slice(self.axis, position * sizes, (position + 1) * sizes)
        start = w.Where(w.range(sizes.size(0)) < position, sizes, 0).sum(0)
        return self.whole.slice(self.axis, start, start + sizes.take(position))

    def stacked(self) -> Value:
        """The pieces along a new first axis. They have to be of one size."""
        whole, axis = self.whole, self.axis
        if self.keeps_the_axis:
            count = self.count()
            sizes = *whole.sizes(0, axis), count, whole.size(axis) / count, *whole.sizes(axis + 1)
            whole = whole.reshape(*sizes)
        return whole.moved(axis, 0)

    def _is_even(self, sizes: Value) -> bool:
        rest = self.whole.size(self.axis) % sizes
        return not sizes.rank and rest.known == 0


def _split(w: Writer, sequence: Value) -> _Split | None:
    node = w.scope.producer(sequence.name, "SplitToSequence")
    return _Split(w, node) if node else None


def _elements(w: Writer, name: str) -> _Elements:
    edits = []
    while edit := w.scope.producer(name, *_EDITS):
        edits.append(edit)
        name = edit.input[0]
    elements = _first_elements(w, name)
    for edit in reversed(edits):
        inserts = edit.op_type == "SequenceInsert"
        given = "".join(edit.input[1 + inserts :])
        position = int(w.tensor(given).constant("a position").item()) if given else None
        if inserts:
            at = len(elements) if position is None else position
            elements.insert(at, partial(w.tensor, edit.input[1]))
        elif edit.op_type == "SequenceErase":
            del elements[-1 if position is None else position]
    return elements


def _first_elements(w: Writer, name: str) -> _Elements:
    if node := w.scope.producer(name, "SequenceEmpty", "SequenceConstruct"):
        return [partial(w.tensor, each) for each in node.input]
    if not (node := w.scope.producer(name, "SplitToSequence")):
        raise Inapplicable("its sequence comes from an input, a Loop or an If")
    split = _Split(w, node)
    count = int(split.count().constant("the length of the sequence"))
    return [partial(split.at, w.constant(position)) for position in range(count)]


def tensors_in(w: Writer, sequence: Value) -> list[Value]:
    return [each() for each in _elements(w, sequence.name)]


def _at(w: Writer, sequence: Value, position: Value) -> Value:
    position = position.to(INT64).reshape()
    if split := _split(w, sequence):
        return split.at(position)
    if position.known is None:
        return _concat(w, sequence, axis=0, new_axis=1).take(position)
    elements, at = _elements(w, sequence.name), int(position.known)
    if not -len(elements) <= at < len(elements):
        raise Inapplicable("its position is outside the sequence")
    return elements[at]()


def _length(w: Writer, sequence: Value) -> Value:
    split = _split(w, sequence)
    return split.count() if split else w.constant(len(_elements(w, sequence.name))).to(INT64)


def _concat(w: Writer, sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    if not (split := _split(w, sequence)):
        return w.concat([e.unsqueeze(*[axis] * new_axis) for e in tensors_in(w, sequence)], axis)
    if split.keeps_the_axis and not new_axis and axis % split.whole.rank == split.axis:
        return split.whole
    stack = split.stacked()
    return stack.moved(0, axis) if new_axis else joined(stack, axis % (stack.rank - 1))


def joined(stack: Value, axis: int) -> Value:
    """The tensors along the first axis, end to end along an axis of their own."""
    count, *sizes = stack.sizes()
    sizes[axis] = sizes[axis] * count
    return stack.moved(0, axis).reshape(*sizes)


def _mapped(w: Writer, *operands: Value, body: GraphProto) -> list[Value]:
    is_sequence = [bool(each.kind and each.kind.HasField("sequence_type")) for each in operands]
    count = len(_elements(w, operands[0].name))
    pairs = zip(operands, is_sequence, strict=True)
    columns = [tensors_in(w, each) if has_many else [each] * count for each, has_many in pairs]
    results = [w.inline(body, row) for row in zip(*columns, strict=True)]
    return [w.SequenceConstruct(*each) for each in zip(*results, strict=True)]


_FORMS: dict[str, Form] = {
    "SequenceAt": _at,
    "SequenceLength": _length,
    "ConcatFromSequence": _concat,
    "SequenceMap": _mapped,
}
SEQUENCES = lowering(
    "no-sequences",
    "Have {} read the tensors themselves, with no sequence.",
    _FORMS,
    kind=all_together,
)
