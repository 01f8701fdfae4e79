"""A model that candidates are cut from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.request import Run, ShapeRange
from onnxreduce._core.topology import Node, Topology
from onnxreduce._graph import ops, protos, provenance
from onnxreduce._graph.carve import Carver
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import with_outputs
from onnxreduce._graph.recording import Recording
from onnxreduce._graph.scratch import Recorder, Scratch


class Uncarvable(Exception):
    """No value is known for a tensor at a cut."""


class Source:
    """A case with its topology and its recorded values, from which any candidate can be carved."""

    def __init__(
        self, case: Case, scratch: Scratch, record: Recorder, *, finite_cuts: bool = False
    ) -> None:
        """With `finite_cuts`, the input at a cut holds 0 in place of NaN and Inf."""
        self.case = case
        self.scratch = scratch
        self.record = record
        self._finite_cuts = finite_cuts

    def derived(self, case: Case) -> Source:
        return Source(case, self.scratch, self.record, finite_cuts=self._finite_cuts)

    @cached_property
    def whole(self) -> Candidate:
        graph = self.case.model.graph
        outputs = tuple(output.name for output in graph.output)
        return Candidate(self, frozenset(range(len(graph.node))), outputs)

    @cached_property
    def fixed(self) -> set[str]:
        return ops.fixed_tensors(self.case.model.graph)

    @cached_property
    def topology(self) -> Topology:
        nodes = [
            Node(
                node.name,
                provenance.origin_of(node),
                protos.reads(node),
                tuple(filter(None, node.output)),
                support=node.op_type in ops.QUANTIZERS or self.fixed.issuperset(node.output),
                reads_values=node.op_type not in ops.SHAPE_READERS,
                kind=ops.kind_of(node),
            )
            for node in self.case.model.graph.node
        ]
        produced = (name for node in nodes for name in node.outputs)
        types = self.case.types
        return Topology(nodes, {name for name in produced if not ops.is_cuttable(types.get(name))})

    @cached_property
    def recording(self) -> Recording:
        return Recording(self.case, self.topology, self.scratch, self.record)

    @cached_property
    def recorded_run(self) -> Run:
        return self.record(self.case)

    def carve(self, candidate: Candidate) -> Case:
        if replace(candidate, inferred_shapes=False) == self.whole:
            return self.case
        declare = self.declare_as_inferred if candidate.inferred_shapes else self.declare
        inputs, constants, profile = [], {}, {}
        for name in sorted(self.topology.cuts(candidate.nodes)):
            value = self.value(name)
            flipped = name in candidate.flipped and name not in self._quantization_parameters
            if (name in self.fixed) != flipped:
                constants[name] = value
                continue
            if self._finite_cuts and "float" in value.dtype.name and not np.isfinite(value).all():
                value = np.where(np.isfinite(value), value, np.zeros((), value.dtype))
            inputs.append((declare(name), value))
            if shapes := self.shape_range(name):
                profile[name] = shapes
        outputs = [declare(name) for name in candidate.outputs]
        case = self._carver.carve(candidate.nodes, outputs, inputs, constants)
        # A runtime may trust these, so they are part of what goes wrong.
        wrong = (e for e in self.misdeclared(candidate.nodes) if e.name not in candidate.outputs)
        case.model.graph.value_info.extend(wrong)
        if self.recording.has_stand_ins and not case.infers and self.case.infers:
            raise Uncarvable("a value that stands in for the reference's has the wrong shape")
        return Case(case.model, case.feeds, case.profile | profile)

    def inner_tensors(self) -> list[str]:
        """Those that pass between nodes, depend on the inputs, and could be made outputs."""
        topology = self.topology
        hidden = topology.uncuttable | set(self.whole.outputs)
        inner = [name for name in topology.producer if name in topology.consumers]
        return [n for n in inner if n not in hidden and not (self.case.feeds and n in self.fixed)]

    def exposing(self, names: Iterable[str]) -> Case:
        """The whole model with more outputs."""
        return with_outputs(self.case, map(self.declare_as_inferred, names))

    def value(self, name: str) -> np.ndarray:
        value = self.recording.value(name)
        if value is None:
            raise Uncarvable(f"no value is known for {name!r}")
        return value

    def declare(self, name: str) -> ValueInfoProto:
        """The tensor's type, dynamic where the model's own inputs make it so."""
        if name in self._declared:
            return self._declared[name]
        value = self.value(name)
        dims: list[Any] = list(value.shape)
        inferred = self.case.dims(name)
        for axis, dim in enumerate(inferred if inferred and len(inferred) == len(dims) else ()):
            if dim in self._input_symbols:
                dims[axis] = dim
        for axis, sizes in enumerate(zip(*self.shape_range(name) or (), strict=True)):
            if len(set(sizes)) > 1 and isinstance(dims[axis], int):
                dims[axis] = None
        return protos.declare(name, value, dims)

    def declare_as_inferred(self, name: str) -> ValueInfoProto:
        """The tensor's type with only those sizes that shape inference finds in the model."""
        declared = protos.copy(self.declare(name))
        inferred = self.case.dims(name)
        dims = () if name in self._declared else declared.type.tensor_type.shape.dim
        for axis, dim in enumerate(dims):
            if dim.HasField("dim_value") and (inferred or [])[axis : axis + 1] != [dim.dim_value]:
                dim.Clear()
        return declared

    def misdeclared(self, nodes: Iterable[int]) -> Iterator[ValueInfoProto]:
        """The declarations of these nodes' results that their real shapes contradict."""
        names = (name for index in sorted(nodes) for name in self.topology.nodes[index].outputs)
        for each in filter(None, map(self._value_info.get, names) if self._value_info else ()):
            dims, shape = protos.dims(each.type), self.recording.shape(each.name)
            if dims is None or shape is None:
                continue
            sizes = zip(dims, shape, strict=False)
            if len(dims) != len(shape) or any(isinstance(a, int) and a != b for a, b in sizes):
                yield each

    def shape_range(self, name: str) -> ShapeRange | None:
        """The shapes that a tensor takes at the corners of the user's profile, if they differ."""
        shapes = [corner.shape(name) for corner in self.corners]
        actual = self.recording.shape(name)
        if actual is None or all(shape == actual for shape in shapes):
            return None
        if any(shape is None or len(shape) != len(actual) for shape in shapes):
            return None
        sizes = np.array([*shapes, actual])
        low, high = (tuple(map(int, each)) for each in (sizes.min(axis=0), sizes.max(axis=0)))
        return ShapeRange(low, tuple(map(int, sizes[1])), high)

    @cached_property
    def _carver(self) -> Carver:
        return Carver(self.case)

    @cached_property
    def _value_info(self) -> dict[str, ValueInfoProto]:
        graph = self.case.model.graph
        return {each.name: each for each in (*graph.value_info, *graph.output)}

    @cached_property
    def _declared(self) -> dict[str, ValueInfoProto]:
        """The model's outputs keep their declarations, unless those lack the rank."""
        outputs = self.case.model.graph.output
        kept = (
            e for e in outputs if protos.dims(e.type) is not None or not ops.is_cuttable(e.type)
        )
        return {each.name: each for each in kept}

    @cached_property
    def _input_symbols(self) -> set[str]:
        dims = (dim for each in self.case.model.graph.input for dim in protos.dims(each.type) or ())
        return {dim for dim in dims if isinstance(dim, str)}

    @cached_property
    def _quantization_parameters(self) -> set[str]:
        nodes = (node for node in self.case.model.graph.node if node.op_type in ops.QDQ)
        return {name for node in nodes for name in node.input[1:]}

    @cached_property
    def corners(self) -> list[Recording]:
        """At the min, opt and max of the user's profile, if there is one."""
        cases = map(self.case.at_corner, range(3 if self.case.profile else 0))
        same = self.topology, self.scratch, self.record
        return [Recording(case, *same) if case else self.recording for case in cases]
