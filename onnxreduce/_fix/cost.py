"""What a lowering costs: its nodes, its weights and its largest tensor, at the largest shapes."""

import math
from collections.abc import Collection, Iterable

from onnx import NodeProto, TensorProto, helper

from onnxreduce._core.results import Cost
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._run.sides import Sides

_FOUR_BITS = (TensorProto.INT4, TensorProto.UINT4, TensorProto.FLOAT4E2M1)


class _Footprints:
    """The bytes of one model's tensors."""

    def __init__(self, case: Case, typed: Case, sides: Sides) -> None:
        self._case, self._typed, self._sides = case, typed, sides
        self._fixed = ops.fixed_tensors(case.model.graph)
        self._weights = {each.name: each for each in protos.all_tensors(case.model)}
        self._makers = {name: node for node in case.model.graph.node for name in node.output}
        self._computed = self._measured()

    def weights(self, nodes: Iterable[NodeProto]) -> int:
        """Of those that the nodes read, directly or through other constants."""
        pending, found = [name for node in nodes for name in protos.reads(node)], set()
        while pending:
            if (name := pending.pop()) in self._fixed and name not in found:
                found.add(name)
                pending += self._makers[name].input if name in self._makers else ()
        stored = filter(None, map(self._weights.get, found))
        return sum(_bytes(math.prod(each.dims), each.data_type) for each in stored)

    def largest(self, nodes: Iterable[NodeProto]) -> int | None:
        names = (name for node in nodes for name in (*node.input, *node.output))
        return max((self._computed[name] for name in names if name in self._computed), default=None)

    def _measured(self) -> dict[str, int]:
        """From a run that gives each tensor's size, and keeps none of them."""
        editor, element = Editor(self._case), self._typed.element_type
        graph = editor.model.graph
        made = (name for name in self._makers if name not in self._fixed)
        names = [n for n in (*self._case.feeds, *made) if 0 < element(n) <= TensorProto.BFLOAT16]
        with (scope := editor.scope(graph)).inserting(len(graph.node)):
            sizes = {name: scope.add("Size", name) for name in names}
        counts = (helper.make_tensor_value_info(e, TensorProto.INT64, []) for e in sizes.values())
        protos.assign(graph.output, counts)
        found = self._sides.record(editor.case()).outputs if sizes else {}
        return {
            name: _bytes(int(found[e]), element(name)) for name, e in sizes.items() if e in found
        }


class Costs:
    def __init__(self, before: Case, after: Case, typed: tuple[Case, Case], sides: Sides) -> None:
        """Both cases have the largest sample's feeds. `typed` has the types of their tensors."""
        self._sides = _Footprints(before, typed[0], sides), _Footprints(after, typed[1], sides)
        self._users = {node.name: node for node in protos.all_nodes(before.model)}
        self._written: dict[str, list[NodeProto]] = {}
        for node in protos.all_nodes(after.model):
            self._written.setdefault(self._owner(node.name), []).append(node)

    def at(self, places: Collection[str]) -> Cost | None:
        """Of all that stands in place of the user's nodes there."""
        owners = [each for each in dict.fromkeys(map(self._owner, places)) if each]
        old = [self._users[each] for each in owners]
        new = [node for each in owners for node in self._written.get(each, ())]
        if not old:
            return None
        before, after = self._sides
        return Cost(
            nodes_before=len(old),
            nodes_after=len(new),
            weight_bytes_before=before.weights(old),
            weight_bytes_after=after.weights(new),
            tensor_bytes_before=before.largest(old),
            tensor_bytes_after=after.largest(new),
        )

    def _owner(self, name: str) -> str:
        """The user's node that this one is, or was added for."""
        while name and name not in self._users:
            name = name.rpartition("/")[0]
        return name


def _bytes(count: int, element: int) -> int:
    if element in _FOUR_BITS:
        return (count + 1) // 2
    return count * helper.tensor_dtype_to_np_dtype(element).itemsize
