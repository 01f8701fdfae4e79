"""A model with the values to run it on."""

import hashlib
import math
import pickle
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TypeProto

from onnxreduce._core.request import ShapeRange, Tensors
from onnxreduce._core.trial import Size
from onnxreduce._graph import ops, protos, provenance


@dataclass(frozen=True, eq=False)
class Case:
    """What a trial runs: a model, its feeds and its profile. Treat it as immutable.

    Its nodes carry `provenance` marks, and its large weights point into the scratch folder, so
    the model leaves only through `serialized` or `weights`.
    """

    model: ModelProto
    feeds: Tensors
    profile: dict[str, ShapeRange] = field(default_factory=dict)

    @cached_property
    def serialized(self) -> bytes:
        return bytes(provenance.unmarked(self.model).SerializeToString(deterministic=True))

    @cached_property
    def key(self) -> str:
        """Equal for equal models and values, given the same file of weights."""
        digest = hashlib.sha256(self.serialized)
        digest.update(repr(sorted(self.profile.items())).encode())
        for name, value in sorted(self.feeds.items()):
            digest.update(repr((name, getattr(value, "shape", None))).encode())
            if isinstance(value, np.ndarray) and value.dtype != object:
                digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            else:
                digest.update(pickle.dumps(value, protocol=5))
        return digest.hexdigest()[:32]

    @cached_property
    def size(self) -> Size:
        model, graph, graphs = self.model, self.model.graph, protos.all_graphs(self.model)
        dims = (dim for each in graph.input for dim in protos.dims(each.type) or ())
        # INT64 constants are shapes, of which a rewrite may need one more.
        weights = (each for each in graph.initializer if each.data_type != onnx.TensorProto.INT64)
        return Size(
            functions=len(model.functions),
            bodies=len(graphs) - 1,
            nodes=sum(len(each.node) for each in graphs)
            + sum(len(f.node) for f in model.functions),
            outputs=len(graph.output),
            dynamic_dims=sum(not isinstance(dim, int) for dim in dims),
            values=sum(math.prod(each.dims) for each in weights)
            + sum(getattr(each, "size", 0) for each in self.feeds.values()),
        )

    @property
    def leaves(self) -> list[str]:
        """The names of its feeds and of the main graph's weights."""
        return [*self.feeds, *protos.names(self.model.graph.initializer)]

    @cached_property
    def types(self) -> dict[str, TypeProto]:
        """The declared or inferred types of the main graph's tensors."""
        return self.types_by_graph[0]

    @cached_property
    def types_by_graph(self) -> list[dict[str, TypeProto]]:
        """The same for each graph, in the order of `protos.all_graphs`."""
        try:
            model = onnx.shape_inference.infer_shapes(self.serialized)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            model = self.model
        return [_declared_types(graph) for graph in protos.all_graphs(model)]

    @cached_property
    def proven_types(self) -> list[dict[str, TypeProto]]:
        """The same, with only the sizes that follow from the inputs', where those can vary."""
        return self.without_assumed_sizes().types_by_graph

    def without_assumed_sizes(self) -> "Case":
        """An exporter may have declared the sizes of its example as fixed."""
        if not self.size.dynamic_dims:
            return self
        bare = protos.copy(self.model)
        for number, graph in enumerate(protos.all_graphs(bare)):
            for each in (*graph.value_info, *graph.output, *(graph.input if number else ())):
                for dim in each.type.tensor_type.shape.dim:
                    dim.ClearField("dim_value")
        return Case(bare, self.feeds)

    @cached_property
    def infers(self) -> bool:
        """Whether its types and shapes agree with each other."""
        try:
            onnx.shape_inference.infer_shapes(self.serialized, check_type=True, strict_mode=True)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return False
        return True

    def dims(self, name: str) -> list[int | str | None] | None:
        """The tensor's dimensions; None if even its rank is unknown."""
        return protos.dims(self.types[name]) if name in self.types else None

    def at_corner(self, corner: int) -> "Case | None":
        """With its feeds resized to the profile's min, opt or max; None if they are that size."""
        shapes = {name: each[corner] for name, each in self.profile.items()}
        if all(self.feeds[name].shape == shape for name, shape in shapes.items()):
            return None
        resized = {name: np.resize(self.feeds[name], shape) for name, shape in shapes.items()}
        return Case(self.model, self.feeds | resized)

    def element_type(self, name: str) -> int:
        """The tensor's element type, or 0 where it is unknown."""
        return protos.element_type(self.types, name)

    @property
    def has_halves(self) -> bool:
        """Whether it has FP16 or BF16 anywhere."""
        return not self.element_types.isdisjoint(ops.HALF_TYPES)

    @cached_property
    def element_types(self) -> frozenset[int]:
        """Every element type that the model declares or asks for, in its bodies too."""
        elements = {tensor.data_type for tensor in protos.all_tensors(self.model)}
        for graph in protos.all_graphs(self.model):
            elements |= {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)}
        for node in protos.all_nodes(self.model):
            elements |= {each.i for each in node.attribute if each.name in TYPE_ATTRIBUTES}
        return frozenset(elements)

    def halves_behind(self, output: str) -> frozenset[int]:
        """Of FP16 and BF16, those that the output depends on. For any other name, all it has."""
        halves = self.element_types.intersection(ops.HALF_TYPES)
        if not halves or len(self.model.graph.output) == 1:
            return halves
        return self._halves_by_output.get(output, halves)

    @cached_property
    def _halves_by_output(self) -> dict[str, frozenset[int]]:
        graph, halves = self.model.graph, frozenset(ops.HALF_TYPES)
        declared = {e.name: e.type.tensor_type.elem_type for e in (*graph.input, *graph.output)}
        stored = (*graph.initializer, *(each.values for each in graph.sparse_initializer))
        declared |= {each.name: each.data_type for each in stored}
        behind = {name: halves & {element} for name, element in declared.items()}
        functions = {(e.domain, e.name, e.overload): e for e in self.model.functions}

        def inside(node: NodeProto) -> set[int]:
            found = {each.i for each in node.attribute if each.name in TYPE_ATTRIBUTES}
            found |= {t.data_type for each in node.attribute for t in (each.t, *each.tensors)}
            for body in protos.bodies(node):
                found |= {e.type.tensor_type.elem_type for e in (*body.input, *body.output)}
                found |= {each.data_type for each in body.initializer}
                found.update(*map(inside, body.node))
            called = functions.get((node.domain, node.op_type, node.overload))
            return found.union(*map(inside, called.node if called else ()))

        for node in graph.node:
            read = (behind.get(name, ()) for name in protos.reads(node))
            found = halves.intersection(inside(node)).union(*read)
            behind |= {name: found.union(behind.get(name, ())) for name in node.output}
        return {each.name: behind[each.name] for each in graph.output}


Edit = Callable[[], Case | None]
Edits = Iterator[tuple[Hashable, Edit]]
"""What a rewrite yields: edits with their labels."""
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def _declared_types(graph: GraphProto) -> dict[str, TypeProto]:
    types = {each.name: each.type for each in (*graph.value_info, *graph.output, *graph.input)}
    for tensor in graph.initializer:
        types[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return types


def drop_unused_imports(model: ModelProto) -> None:
    """Remove the local functions and operator sets that no node calls on."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    called: set[tuple[str, str, str]] = set()
    pending = list(protos.walk(model.graph.node))
    while pending:
        node = pending.pop()
        identity = (node.domain, node.op_type, node.overload)
        if identity not in called and identity in functions:
            pending += protos.walk(functions[identity].node)
        called.add(identity)
    protos.keep(model.functions, lambda each: (each.domain, each.name, each.overload) in called)
    domains = {"", "ai.onnx"} | {domain for domain, _, _ in called}
    protos.keep(model.opset_import, lambda each: each.domain in domains)
