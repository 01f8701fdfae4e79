"""The one way to change a model: its main graph, its functions, and the bodies of If and Loop.

A node keeps its origin wherever it goes, and a new one gets that of the node that it is added for.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs
from onnx import (
    FunctionProto,
    GraphProto,
    NodeProto,
    TypeProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from onnxreduce._graph import protos
from onnxreduce._graph.case import Case, drop_unused_imports
from onnxreduce._graph.scope import Inapplicable, Rule, Scope, Seen

Place = tuple[tuple[int, int], ...]
"""The way to a body: which node and which of its bodies, from the main graph inwards."""


class Editor:
    """Works on a copy of a case. `case` or `trimmed` gives the result."""

    def __init__(
        self,
        case: Case,
        folder: Path = Path(),
        typed_like: Case | None = None,
        seen: Seen = lambda name: (),
    ) -> None:
        """Rules see the declared types of `typed_like`, or else what the case's inputs prove."""
        self.model, self.feeds, self.profile = protos.copy(case.model), {**case.feeds}, case.profile
        self.graphs = protos.all_graphs(self.model)
        self.declined: dict[str, str] = {}
        """By node, why a rule that is meant for it did not apply."""
        self._original, self._folder, self._typed_like = case, folder, typed_like
        self._seen = seen

    def rewrite(
        self, rule: Rule, places: Collection[str] | None = None, *, nested: bool = True
    ) -> list[str]:
        """Apply the rule to the nodes with these names, or to all. Returns those that it changed.

        With `places`, what the change leaves unused is removed. `nested` takes in bodies and
        functions. An editor makes one such pass.
        """
        wanted, changed = None if places is None else set(places), list[str]()

        def visit(scope: Scope) -> None:
            nodes, before = [], len(changed)
            for node in scope.graph.node:
                for body in protos.bodies(node) if nested else ():
                    visit(self.scope(body, scope))
                replacement = None
                if wanted is None or node.name in wanted:
                    try:
                        replacement = scope.replacement(node, rule)
                    except Inapplicable as reason:
                        self.declined[node.name] = str(reason)
                if replacement:
                    changed.append(node.name)
                nodes += replacement or [node]
            if len(changed) > before:
                protos.assign(scope.graph.node, nodes)
                if wanted is not None:
                    tidy(scope.graph)

        for top in (self.graphs[0], *(self.model.functions if nested else ())):
            visit(self.scope(top))
        return list(dict.fromkeys(changed))

    def scope(self, graph: GraphProto | FunctionProto, outer: Scope | None = None) -> Scope:
        types, opset = partial(self._types_in, graph), protos.opset(self.model)
        return Scope(graph, outer, types, self._taken, opset, self._folder, self._seen)

    def graph_at(self, place: Place) -> GraphProto:
        graph: GraphProto = self.graphs[0]
        for index, number in place:
            graph = list(protos.bodies(graph.node[index]))[number]
        return graph

    def bypass(self, place: Place, name: str, earlier: str) -> None:
        """Let `earlier` take the place of `name`. An output has to be the graph's own tensor."""
        graph = self.graph_at(place)
        protos.redirect(graph.node, {name: earlier})
        for output in graph.output if earlier in protos.defined_names(graph) else ():
            output.name = earlier if output.name == name else output.name
        self._trim_bodies(place)

    def pin(self, place: Place, values: Mapping[str, np.ndarray]) -> None:
        """Replace the node that makes these tensors by their values."""
        graph = self.graph_at(place)
        protos.keep(graph.node, lambda node: values.keys().isdisjoint(node.output))
        graph.initializer.extend(numpy_helper.from_array(values[name], name) for name in values)
        self._trim_bodies(place)

    def add_input(self, name: str, value: np.ndarray) -> str:
        """Add an input with about this name, and feed it the value."""
        name = protos.unused_name(name, self._taken)
        self.model.graph.input.append(protos.declare(name, value))
        self.feeds[name] = value
        return name

    def set_values(self, values: Mapping[str, np.ndarray]) -> None:
        """Give some of the main graph's inputs and weights other values."""
        self.feeds = {name: values.get(name, value) for name, value in self.feeds.items()}
        for tensor in (each for each in self.model.graph.initializer if each.name in values):
            tensor.CopyFrom(numpy_helper.from_array(values[tensor.name], tensor.name))

    def case(self) -> Case:
        return Case(self.model, self.feeds, self.profile)

    def trimmed(self) -> Case:
        """The case without the nodes, weights, inputs and declarations that no output needs."""
        graph = self.model.graph
        needed = _remove_unused(graph)
        protos.keep(graph.input, lambda each: each.name in needed)
        drop_unused_imports(self.model)
        inputs = set(protos.names(graph.input))
        feeds = {name: value for name, value in self.feeds.items() if name in inputs}
        profile = {name: shapes for name, shapes in self.profile.items() if name in inputs}
        return Case(self.model, feeds, profile)

    @cached_property
    def _taken(self) -> set[str]:
        return protos.all_names(self.model)

    def _trim_bodies(self, place: Place) -> None:
        for depth in range(len(place), 0, -1):
            _remove_unused(self.graph_at(place[:depth]))

    def _types_in(self, graph: GraphProto | FunctionProto) -> dict[str, TypeProto]:
        like = self._typed_like
        types = like.types_by_graph if like else self._original.proven_types
        if isinstance(graph, GraphProto):
            return types[next(n for n, each in enumerate(self.graphs) if each is graph)]
        # A function's types are known if only the main graph calls it, and always alike.
        model, callee = self._original.model, (graph.domain, graph.name)
        calls = [node for node in protos.all_nodes(model) if (node.domain, node.op_type) == callee]
        given = [[types[0].get(name) for name in call.input] for call in calls]
        if not calls or any(call not in model.graph.node for call in calls):
            return {}
        pairs = zip(graph.input, given[0], strict=False) if given[1:] == given[:-1] else ()
        inputs = [helper.make_value_info(name, kind) for name, kind in pairs if kind]
        alone = helper.make_graph(graph.node, graph.name, inputs, [])
        return Case(helper.make_model(alone, opset_imports=graph.opset_import), {}).types


def with_outputs(case: Case, outputs: Iterable[ValueInfoProto]) -> Case:
    """The case with more outputs, after its own."""
    editor = Editor(case)
    editor.model.graph.output.extend(outputs)
    return editor.case()


def tidy(graph: GraphProto | FunctionProto) -> None:
    """Remove what no output needs. The inputs, their defaults and the rest's declarations stay."""
    used = _remove_unused_nodes(graph)
    protos.keep(graph.value_info, lambda each: each.name in used)
    if isinstance(graph, GraphProto):
        _keep_weights(graph, used.union(protos.names(graph.input)))


def _remove_unused(graph: GraphProto) -> set[str]:
    """Remove what no output needs, and all declarations. Returns the tensors still in use."""
    _keep_weights(graph, used := _remove_unused_nodes(graph))
    del graph.value_info[:]
    return used


def _keep_weights(graph: GraphProto, names: set[str]) -> None:
    protos.keep(graph.initializer, lambda tensor: tensor.name in names)
    protos.keep(graph.sparse_initializer, lambda tensor: tensor.values.name in names)


class _Node(gs.Node):
    # graphsurgeon compares nodes in depth each time that it unlinks one, which is quadratic.
    __eq__, __hash__ = object.__eq__, object.__hash__


def _remove_unused_nodes(graph: GraphProto | FunctionProto) -> set[str]:
    """graphsurgeon gets the wiring alone, as its own import changes nodes, and a repro must not."""
    known: dict[str, gs.Variable] = {}

    def tensors(names: Iterable[str]) -> list[gs.Variable]:
        return [known.get(n) or known.setdefault(n, gs.Variable(n)) for n in names if n]

    messages = {
        _Node(node.op_type, inputs=tensors(protos.reads(node)), outputs=tensors(node.output)): node
        for node in graph.node
    }
    wiring = gs.Graph(list(messages), outputs=tensors(protos.names(graph.output))).cleanup()
    if len(wiring.nodes) < len(messages):
        protos.assign(graph.node, map(messages.__getitem__, wiring.nodes))
    return set(wiring.tensors())


def injected(
    case: Case, values: Mapping[str, np.ndarray], errors: Mapping[str, np.ndarray]
) -> Case:
    """The model with `values` in place of some tensors, and `errors` added to others."""
    editor, given = Editor(case), {**errors, **values}

    def stand_in(scope: Scope, name: str, own: str) -> str:
        if name not in given:
            return own
        fed = editor.add_input(f"{name}_given", given[name])
        return fed if name in values else scope.add("Add", own, fed)

    def inject(scope: Scope, node: NodeProto) -> list[str] | None:
        if given.keys().isdisjoint(node.output):
            return None
        return [stand_in(scope, *pair) for pair in zip(node.output, scope.again(), strict=True)]

    editor.rewrite(inject, nested=False)
    # A wrong value may have a wrong shape.
    for output in editor.model.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    return editor.trimmed()
