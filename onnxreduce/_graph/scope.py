"""One graph, body or function under edit: what is known of its tensors, and the nodes to add."""

from __future__ import annotations

import contextlib
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from onnxreduce._core.topology import ELSEWHERE
from onnxreduce._graph import ops, protos, provenance, weights

_MOST_FOLDED_VALUES = 1 << 20

Operand = str | np.ndarray | np.generic
Rule = Callable[["Scope", NodeProto], str | Sequence[str] | None]
"""Adds the nodes that replace one, and returns the tensors that stand for its outputs. It returns
None for a node that is not its concern, and raises `Inapplicable` for one that it cannot do."""


Seen = Callable[[str], Sequence[np.ndarray]]
"""A tensor's values on the sample, and then at the corners of any profile. Empty if unknown."""


class Inapplicable(Exception):
    """A rule is meant for this operator, but not for this node. The message says why."""


@dataclass(eq=False)
class Scope:
    """What a rule works with. Its tensors are described as they were before the edit."""

    graph: GraphProto | FunctionProto
    outer: Scope | None
    own_types: Callable[[], dict[str, TypeProto]]
    taken: set[str]
    """Every name in the model."""
    opset: int
    folder: Path
    """Where the model's large weights lie."""
    seen: Seen = field(default=lambda name: ())
    _node: NodeProto = field(default_factory=NodeProto)
    _added: list[NodeProto] = field(default_factory=list)
    _constants: list[TensorProto] = field(default_factory=list)
    _values: dict[str, np.ndarray | None] = field(default_factory=dict)

    def add(self, op: str, *operands: Operand, **attributes: Any) -> str:
        """Add a node with one output, and return that. An array becomes a constant."""
        name = self.new_name(op)
        self.append(helper.make_node(op, [*map(self._named, operands)], [name], name, **attributes))
        return name

    def add_along(self, op: str, tensor: str, axes: Sequence[int], **attributes: Any) -> str:
        """Add a reduction, a Squeeze or an Unsqueeze, with its axes as this opset takes them."""
        if self.opset >= (13 if op in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self.add(op, tensor, np.array(axes, np.int64), **attributes)
        return self.add(op, tensor, axes=list(axes), **attributes)

    def require_opset(self, least: int) -> None:
        if self.opset < least:
            raise Inapplicable(f"it needs opset {least}")

    def append(self, node: NodeProto) -> None:
        """Add a finished node. Its origin is that of the node that it is added for."""
        provenance.mark(node, (*provenance.origin_of(self._node), ELSEWHERE, len(self._added)))
        self._added.append(node)

    def again(self, *operands: Operand, **attributes: Any) -> list[str]:
        """Add the current node itself, with these inputs. An attribute of None is removed."""
        node = protos.copy(self._node)
        node.input[:] = map(self._named, operands) if operands else self._node.input
        node.output[:] = [name and self.new_name("result") for name in self._node.output]
        protos.keep(node.attribute, lambda each: each.name not in attributes)
        given = (item for item in attributes.items() if item[1] is not None)
        node.attribute.extend(helper.make_attribute(*item) for item in given)
        self._added.append(node)
        return list(node.output)

    def again_reading(self, new_names: Mapping[str, str]) -> list[str]:
        """Add the current node itself, reading other tensors, in its bodies too."""
        results = self.again()
        protos.redirect(self._added[-1:], new_names)
        return results

    def constant(self, value: np.ndarray | TensorProto, name: str = "") -> str:
        tensor = value if isinstance(value, TensorProto) else numpy_helper.from_array(value)
        tensor.name = protos.unused_name(name, self.taken) if name else self.new_name("constant")
        if isinstance(self.graph, FunctionProto):  # A function has no initializers.
            self.append(helper.make_node("Constant", [], [tensor.name], tensor.name, value=tensor))
        else:
            self._constants.append(tensor)
        return str(tensor.name)

    def stored(self, value: np.ndarray) -> str:
        """A constant that goes into the file of weights if it is large."""
        is_inline = isinstance(self.graph, FunctionProto) or not weights.is_worth_storing(value)
        return self.constant(value if is_inline else weights.append(value, self.folder))

    def new_name(self, what: str) -> str:
        return protos.unused_name(f"{self._node.name}/{what}", self.taken)

    @cached_property
    def types(self) -> ChainMap[str, TypeProto]:
        return ChainMap(self.own_types(), self.outer.types if self.outer else {})

    @cached_property
    def fixed(self) -> set[str]:
        """The tensors that follow from weights and shapes alone."""
        return ops.fixed_tensors(self.graph, self.outer.fixed if self.outer else ())

    @cached_property
    def read(self) -> set[str]:
        """The tensors that a node of this scope reads."""
        return {name for node in self.graph.node for name in protos.reads(node)}

    def element(self, name: str) -> int:
        """The tensor's element type, or 0 where it is unknown."""
        return protos.element_type(self.types, name)

    def like(self, name: str, value: Any) -> np.ndarray:
        """The value as an array of this tensor's element type."""
        if not (element := self.element(name)):
            raise Inapplicable("the type of an operand is unknown")
        return np.asarray(value, helper.tensor_dtype_to_np_dtype(element))

    def dims(self, name: str) -> list[int | str | None] | None:
        return protos.dims(self.types[name]) if name in self.types else None

    def producer(self, name: str, *operators: str) -> NodeProto | None:
        """The node that makes the tensor. If operators are given, it has to be one of them."""
        maker = self._makers.get(name)
        is_wanted = isinstance(maker, NodeProto) and (not operators or maker.op_type in operators)
        return maker if is_wanted else None

    def value(self, name: str, *, any_size: bool = False) -> np.ndarray | None:
        """The tensor's value, if it is small and the same for all inputs at all sizes."""
        values, most = ({}, math.inf) if any_size else (self._values, _MOST_FOLDED_VALUES)
        pending = [name]
        while name not in values:
            node = self.producer(pending[-1])
            reads_values = node is not None and node.op_type not in ops.SHAPE_READERS
            operands = protos.reads(node) if node and reads_values else ()
            unknown = [each for each in operands if each not in values]
            if unknown and all(values.get(each, 0) is not None for each in operands):
                pending.append(unknown[0])
            else:
                latest = pending.pop()
                values[latest] = None if unknown else self._computed(latest, values, most)
        return values[name]

    def array(self, tensor: TensorProto) -> np.ndarray:
        return weights.array(tensor, self.folder)

    def replacement(self, node: NodeProto, rule: Rule) -> list[NodeProto] | None:
        """The nodes that the rule puts in this one's place. They keep its outputs' names."""
        self._node, self._added, self._constants = node, [], []
        if _depends_on_the_call(node):
            raise Inapplicable("its attributes come from the function's call")
        if (results := rule(self, node)) is None:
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
        self._keep_constants()
        return self._added

    @contextlib.contextmanager
    def inserting(self, position: int) -> Iterator[None]:
        """Put the nodes that are added within this block at a position among the others."""
        nodes = self.graph.node
        self._node, self._added, self._constants = nodes[min(position, len(nodes) - 1)], [], []
        yield
        self._keep_constants()
        for offset, node in enumerate(self._added):
            nodes.insert(position + offset, node)

    def _keep_constants(self) -> None:
        if isinstance(self.graph, GraphProto):
            self.graph.initializer.extend(self._constants)

    def _named(self, operand: Operand) -> str:
        return operand if isinstance(operand, str) else self.constant(np.asarray(operand))

    @cached_property
    def _makers(self) -> ChainMap[str, Any]:
        """By tensor, the node or the weight that it comes from, or None for an input."""
        makers: dict[str, Any] = {each.name: each for each in protos.weights_of(self.graph)}
        makers |= dict.fromkeys(protos.names(self.graph.input))
        makers |= {name: node for node in self.graph.node for name in node.output}
        return ChainMap(makers, self.outer._makers if self.outer else {})

    def _computed(
        self, name: str, values: Mapping[str, np.ndarray | None], most: float
    ) -> np.ndarray | None:
        maker = self._makers.get(name)
        if isinstance(maker, NodeProto) and _depends_on_the_call(maker):
            return None
        if isinstance(maker, NodeProto) and maker.op_type == "Constant":
            maker = protos.attribute(maker, "value", maker)
        if isinstance(maker, TensorProto):
            return self.array(maker) if math.prod(maker.dims) <= most else None
        if maker is None:
            return None
        operands: dict[str, Any] = {each: values.get(each) for each in protos.reads(maker)}
        if maker.op_type in ops.SHAPE_READERS:
            dims: Any = self.dims(maker.input[0])
            is_static = dims is not None and all(isinstance(dim, int) for dim in dims)
            operands[maker.input[0]] = np.broadcast_to(False, dims) if is_static else None
        results = evaluated(maker, operands, self.opset, [name])
        return results[0] if results and results[0].size <= most else None


def evaluated(
    node: NodeProto, operands: Mapping[str, Any], opset: int, names: list[str] | None = None
) -> list[np.ndarray] | None:
    """The node's results, or those of these names, if constants may take their place."""
    from onnx.reference import ReferenceEvaluator

    # Folding a Q/DQ pair would take the quantisation away from the runtime.
    if node.domain or node.op_type in ops.RANDOM | ops.QDQ | {"Dropout"}:
        return None
    if all(each is not None for each in operands.values()):
        # The evaluator lacks some operators, and raises what NumPy does for others.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            results = ReferenceEvaluator(node, {"": opset}).run(names, dict(operands))
            if all(isinstance(each, np.ndarray | np.generic) for each in results):
                return list(map(np.asarray, results))
    return None


def _depends_on_the_call(node: NodeProto) -> bool:
    return any(each.ref_attr_name for each in node.attribute)
