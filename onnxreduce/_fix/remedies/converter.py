"""An FP32 model in FP16 or BF16, but for some nodes. Its inputs and outputs keep their types.

The existing converters will not do. ModelOpt's needs PyTorch, and ONNX Runtime's has no BF16, needs
all weights in memory, and clips each to 10,000.
"""

from collections.abc import Sequence, Set
from functools import lru_cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from onnxreduce._fix.remedies.exactness import Exactness, Fit, Known
from onnxreduce._graph import ops, protos, weights
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor, tidy
from onnxreduce._graph.scope import Scope
from onnxreduce._graph.widen import fp32_nodes
from onnxreduce._inputs.derived import is_whole

_TYPE_BY_NAME = {"fp16": int(TensorProto.FLOAT16), "bf16": int(TensorProto.BFLOAT16)}
_FLOAT = int(TensorProto.FLOAT)
_MOST_KEPT = 4


class Converter:
    """Converts a model, and any rewrite of it. Large weights are converted once, on disk."""

    def __init__(self, case: Case, kind: str, folder: Path, known: Known | None = None) -> None:
        self._kind, self._half, self._folder = kind, _TYPE_BY_NAME[kind], folder
        self._known, self._dtype = known or Known(), helper.tensor_dtype_to_np_dtype(self._half)
        self._limits = ml_dtypes.finfo(self._dtype)  # type: ignore[no-untyped-call]
        stored = {_place(each): each for each in _constants(case).values() if each.external_data}
        self._stored: dict[tuple[str, ...], TensorProto] = {}
        self._stored_fits: dict[tuple[str, ...], Fit] = {}
        for place, tensor in stored.items():
            value = weights.array(tensor, folder)
            self._stored[place] = weights.append(self._lowered(value), folder)
            self._stored_fits[place] = self._fit(value)
        self._exactness = lru_cache(_MOST_KEPT)(self._follow)

    def kept_exact(self, case: Case) -> dict[str, list[str]]:
        """By the reason, the nodes that stay in FP32 for one. Casts and shapes do not count."""
        reasons, kept = self._exactness(case).reasons, dict[str, list[str]]()
        for name in filter(reasons.__contains__, fp32_nodes(case)):
            kept.setdefault(reasons[name], []).append(name)
        return kept

    def __call__(self, case: Case, in_fp32: Set[str]) -> Case:
        editor, half, constants = Editor(case), self._half, _constants(case)
        graph, lowered_operands = editor.model.graph, self._lowered_operands(case, in_fp32)
        # These have to stay FP32 under their own names. Any other result changes its type.
        bodies = (body for node in graph.node for body in protos.bodies(node))
        kept = set(protos.names(graph.output)).union(*map(protos.captures, bodies))
        forms: dict[tuple[str, int], str] = {}

        def form(scope: Scope, name: str, element: int) -> str:
            """The tensor in this type. Each Cast and each converted weight is made once."""
            if element == _FLOAT and forms.get((name, half)) != name:
                return name
            if (name, element) not in forms and name in constants:
                weight = self._weight(constants[name])
                forms[name, half] = scope.constant(weight, f"{name}_{self._kind}")
            elif (name, element) not in forms:
                forms[name, element] = scope.add("Cast", name, to=element)
            return forms[name, element]

        def convert(scope: Scope, node: NodeProto) -> list[str] | None:
            lowered = lowered_operands.get(node.name)
            types = (half if at in (lowered or ()) else _FLOAT for at in range(len(node.input)))
            operands = [form(scope, *pair) for pair in zip(node.input, types, strict=True)]
            if lowered is None:
                return None if operands == list(node.input) else scope.again(*operands)
            results = scope.again(*operands, **({"to": half} if node.op_type == "Cast" else {}))
            for position, name in enumerate(node.output):
                if case.element_type(name) == _FLOAT:
                    forms[name, half] = results[position] if name in kept else name
                    if name in kept:
                        results[position] = scope.add("Cast", results[position], to=_FLOAT)
            return results

        editor.rewrite(convert, nested=False)
        for each in graph.value_info:
            if forms.get((each.name, half)) == each.name:
                each.type.tensor_type.elem_type = half
        tidy(graph)
        return editor.case()

    def _lowered_operands(self, case: Case, in_fp32: Set[str]) -> dict[str, set[int]]:
        """For each node that is converted, the positions of the inputs that are."""
        graph, opset = case.model.graph, protos.opset(case.model)
        exactness, lowered = self._exactness(case), {}
        exact = set(protos.names(graph.output))
        for node in reversed(graph.node):
            is_exact = exactness.cheap.issuperset(node.output) and not exact.isdisjoint(node.output)
            is_kept = is_exact or node.name in exactness.reasons or node.name in in_fp32
            positions = None if is_kept else self._positions(case, node, opset)
            if positions is not None:
                lowered[node.name] = positions
            if node.op_type not in ops.SHAPE_READERS:
                exact.update(n for at, n in enumerate(node.input) if at not in (positions or ()))
        return lowered

    def _follow(self, case: Case) -> Exactness:
        fits = {}
        for name, tensor in _constants(case).items():
            known = self._stored_fits.get(_place(tensor)) if tensor.external_data else None
            fits[name] = known or self._fit(weights.array(tensor, self._folder))
        for node in case.model.graph.node:
            for name in ("value_float", "value_floats") if node.op_type == "Constant" else ():
                if (value := protos.attribute(node, name)) is not None:
                    fits[node.output[0]] = self._fit(np.array(value, np.float32))
            if node.op_type == "ConstantOfShape" and (tensor := protos.attribute(node, "value")):
                fits[node.output[0]] = self._fit(weights.array(tensor, self._folder).astype("f4"))
        editor = Editor(case, self._folder)
        return Exactness(case, editor.scope(editor.graphs[0]), self._known, fits)

    def _fit(self, value: np.ndarray) -> Fit:
        finite = value[np.isfinite(value)]
        low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
        peak, largest_count = max(-low, high), 2 ** (self._limits.nmant + 1)
        is_lost = peak > float(self._limits.max)
        if not is_lost and peak > largest_count and is_whole(finite):
            is_lost = not np.array_equal(finite.astype(self._dtype).astype(np.float32), finite)
        return Fit(is_lost, 0 < peak < float(self._limits.smallest_normal), high <= largest_count)

    def _positions(self, case: Case, node: NodeProto, opset: int) -> set[int] | None:
        names = [name for name in (*node.input, *node.output) if name]
        is_plain = not (node.domain or node.op_type in ops.QDQ or any(protos.bodies(node)))
        if not (is_plain and all(map(case.element_type, names))):
            return None
        if not onnx.defs.has(node.op_type, opset):
            return None
        schema = onnx.defs.get_schema(node.op_type, opset)
        wanted = f"tensor({TensorProto.DataType.Name(self._half).lower()})"

        def floats(tensors: Sequence[str], formals: Sequence[Any]) -> dict[int, Any]:
            places = (at for at, name in enumerate(tensors) if case.element_type(name) == _FLOAT)
            return {at: formals[min(at, len(formals) - 1)] for at in places}

        results = floats(node.output, schema.outputs).values()
        given = floats(node.input, schema.inputs)
        given = {at: e for at, e in given.items() if wanted in e.types and e.name != "roi"}
        tied = {each.type_str for each in given.values()}
        follows = all(e.type_str in tied or node.op_type == "Cast" for e in results)
        is_possible = results and follows and all(wanted in each.types for each in results)
        return set(given) if is_possible else None

    def _weight(self, tensor: TensorProto) -> TensorProto | np.ndarray:
        stored = self._stored.get(_place(tensor)) if tensor.external_data else None
        return protos.copy(stored) if stored else self._lowered(weights.array(tensor, self._folder))

    def _lowered(self, value: np.ndarray) -> np.ndarray:
        """A mask of -3e38 stays finite, as in TensorRT's own conversion, and an epsilon above 0."""
        dtype, limits = self._dtype, self._limits
        least = float(limits.smallest_subnormal) if value.size == 1 else 0
        sizes = np.clip(np.abs(value), np.float32(least), np.float32(limits.max))
        is_kept = (value == 0) | ~np.isfinite(value)
        return np.asarray(np.where(is_kept, value, np.copysign(sizes, value)).astype(dtype))


def _constants(case: Case) -> dict[str, TensorProto]:
    graph = case.model.graph
    given = {each.name for each in graph.input}
    tensors = {each.name: each for each in graph.initializer if each.name not in given}
    for node in (each for each in graph.node if each.op_type == "Constant"):
        if tensor := protos.attribute(node, "value"):
            tensors[node.output[0]] = tensor
    return {name: each for name, each in tensors.items() if each.data_type == _FLOAT}


def _place(tensor: TensorProto) -> tuple[str, ...]:
    return tuple(each.value for each in tensor.external_data)
