"""Putting other nodes in the place of one, in the main graph or in a body."""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from onnxreduce._graph import ops, protos, weights
from onnxreduce._graph.case import Case
from onnxreduce._graph.surgery import Surgery

_MOST_FOLDED_VALUES = 1 << 20

Operand = str | np.ndarray | np.generic
NodeRewrite = Callable[["Patch", NodeProto], str | Sequence[str] | None]
"""Returns the tensors that stand for the node's outputs, or None if it does not apply."""


class Patch:
    """What a rewrite may know of one graph, and the nodes that it has added for the current one."""

    def __init__(
        self,
        model: ModelProto,
        graph: GraphProto,
        types: dict[str, TypeProto],
        folder: Path,
        outer: Patch | None,
    ) -> None:
        self.model, self.opset = model, protos.opset(model)
        self.folder = folder
        self._taken: set[str] = outer._taken if outer else protos.all_names(model)
        given = {each.name for each in graph.input}
        makers: dict[str, NodeProto | TensorProto | None] = dict.fromkeys(given)
        makers |= {each.name: each for each in graph.initializer if each.name not in given}
        makers |= {name: node for node in graph.node for name in node.output}
        self._makers: ChainMap[str, Any] = ChainMap(makers, outer._makers if outer else {})
        self.types: ChainMap[str, TypeProto] = ChainMap(types, outer.types if outer else {})
        self._read = {name for node in graph.node for name in protos.reads(node)}
        self.fixed = ops.fixed_tensors(graph)
        """The tensors that follow from weights and shapes alone."""
        self._values: dict[str, np.ndarray | None] = {}
        self._node = NodeProto()
        self._added: list[NodeProto] = []
        self._constants: list[TensorProto] = []

    def add(self, op: str, *operands: Operand, **attributes: Any) -> str:
        name = self.new_name(op)
        inputs = list(map(self._named, operands))
        self._added.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def append(self, node: NodeProto) -> None:
        self._added.append(node)

    def again(self, *operands: Operand, **attributes: Any) -> list[str]:
        """The current node under its own name, with these inputs. An attribute of None goes."""
        node = protos.copy(self._node)
        node.input[:] = map(self._named, operands) if operands else self._node.input
        node.output[:] = [name and self.new_name("result") for name in self._node.output]
        protos.keep(node.attribute, lambda each: each.name not in attributes)
        given = (item for item in attributes.items() if item[1] is not None)
        node.attribute.extend(helper.make_attribute(*item) for item in given)
        self._added.append(node)
        return list(node.output)

    def new_name(self, what: str) -> str:
        return protos.unused_name(f"{self._node.name}/{what}", self._taken)

    def constant(self, value: np.ndarray) -> str:
        self._constants.append(numpy_helper.from_array(value, self.new_name("constant")))
        return str(self._constants[-1].name)

    def element(self, name: str) -> int:
        """0 where it is unknown."""
        return protos.element_type(self.types, name)

    def like(self, name: str, value: Any) -> np.ndarray:
        return np.asarray(value, helper.tensor_dtype_to_np_dtype(self.element(name)))

    def dims(self, name: str) -> list[int | str | None] | None:
        return protos.dims(self.types[name]) if name in self.types else None

    def is_read(self, name: str) -> bool:
        return name in self._read

    def producer(self, name: str) -> NodeProto | None:
        maker = self._makers.get(name)
        return maker if isinstance(maker, NodeProto) else None

    def value(self, name: str) -> np.ndarray | None:
        """Of a tensor that is the same for all inputs, at all sizes."""
        pending = [name]
        while name not in self._values:
            node = self.producer(pending[-1])
            reads_values = node is not None and node.op_type not in ops.SHAPE_READERS
            operands = protos.reads(node) if node and reads_values else ()
            unknown = [each for each in operands if each not in self._values]
            if unknown and all(self._values.get(each, 0) is not None for each in operands):
                pending.append(unknown[0])
            else:
                latest = pending.pop()
                self._values[latest] = None if unknown else self._computed(latest)
        return self._values[name]

    def _computed(self, name: str) -> np.ndarray | None:
        from onnx.reference import ReferenceEvaluator

        maker = self._makers.get(name)
        if isinstance(maker, NodeProto) and maker.op_type == "Constant":
            maker = protos.attribute(maker, "value", maker)
        if isinstance(maker, TensorProto):
            is_small = math.prod(maker.dims) <= _MOST_FOLDED_VALUES
            return weights.array(maker, self.folder) if is_small else None
        # Folding a Q/DQ pair would take the quantisation away from the runtime.
        if maker is None or maker.domain or maker.op_type in ops.RANDOM | ops.QDQ | {"Dropout"}:
            return None
        operands: dict[str, Any] = {each: self._values.get(each) for each in protos.reads(maker)}
        if maker.op_type in ops.SHAPE_READERS:
            dims: Any = self.dims(maker.input[0])
            is_static = dims is not None and all(isinstance(dim, int) for dim in dims)
            operands[maker.input[0]] = np.broadcast_to(False, dims) if is_static else None
        if all(each is not None for each in operands.values()):
            # The evaluator lacks some operators, and raises what NumPy does for others.
            with contextlib.suppress(Exception), np.errstate(all="ignore"):
                (value,) = ReferenceEvaluator(maker, {"": self.opset}).run([name], operands)
                if isinstance(value, np.ndarray | np.generic) and value.size <= _MOST_FOLDED_VALUES:
                    return np.asarray(value)
        return None

    def _named(self, operand: Operand) -> str:
        return operand if isinstance(operand, str) else self.constant(np.asarray(operand))

    def replacing(
        self, node: NodeProto, rewrite: NodeRewrite
    ) -> tuple[list[NodeProto], list[TensorProto]] | None:
        self._node, self._added, self._constants = node, [], []
        if (results := rewrite(self, node)) is None:
            return None
        results = [results] if isinstance(results, str) else results
        made = {name for each in self._added for name in each.output}
        names: dict[str, str] = {}
        for own, result in zip(node.output, results, strict=True):
            if own:
                is_new = result in made and result not in names
                names[result if is_new else self.add("Identity", result)] = own
        protos.redirect(self._added, names)
        for each in self._added:
            each.output[:] = [names.get(name, name) for name in each.output]
        return self._added, self._constants


def patched(
    case: Case, folder: Path, rewrite: NodeRewrite, places: Collection[str]
) -> tuple[Case, list[str]]:
    """The case with the rewrite made at the nodes of these names, and where it applied."""
    model, wanted = protos.copy(case.model), set(places)
    graphs = protos.all_graphs(model)
    types = {id(graph): each for graph, each in zip(graphs, case.proven_types, strict=True)}
    done: list[str] = []

    def visit(graph: GraphProto, outer: Patch | None) -> None:
        patch = Patch(model, graph, types[id(graph)], folder, outer)
        nodes, before = [], len(done)
        for node in graph.node:
            for body in protos.bodies(node):
                visit(body, patch)
            found = patch.replacing(node, rewrite) if node.name in wanted else None
            done.extend([node.name] * bool(found))
            nodes += found[0] if found else [node]
            graph.initializer.extend(found[1] if found else ())
        if len(done) > before:
            protos.assign(graph.node, nodes)
            tidy(graph)

    visit(graphs[0], None)
    return (Case(model, case.feeds, case.profile) if done else case), list(dict.fromkeys(done))


def tidy(graph: GraphProto) -> None:
    """Drop what no output needs any more. The inputs and the rest's declarations stay."""
    declared = [protos.copy(each) for each in graph.value_info]
    used = Surgery(graph).close(keeps_defaults=True)
    graph.value_info.extend(each for each in declared if each.name in used)
