"""Building the ONNX model of some of a graph's nodes."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper
from onnx_graphsurgeon.ir.tensor import LazyValues

from onnxreduce._core.job import Tensors
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case, drop_unused_imports


class Carver:
    def __init__(self, case: Case) -> None:
        self._case = case
        graph = case.model.graph
        self._inputs = {each.name: each for each in graph.input}
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}

    def carve(
        self,
        nodes: Iterable[int],
        outputs: Sequence[ValueInfoProto],
        cut_inputs: Sequence[tuple[ValueInfoProto, np.ndarray]],
        cut_constants: Mapping[str, np.ndarray],
    ) -> Case:
        """The nodes as a case of their own. Each cut tensor is either an input or a constant."""
        source = self._case.model
        kept = [source.graph.node[index] for index in sorted(nodes)]
        read = [name for node in kept for name in protos.reads(node)]
        used = dict.fromkeys(read + [output.name for output in outputs])
        constants = {name: self._weights[name] for name in used if name in self._weights}
        constants |= {name: numpy_helper.from_array(v, name) for name, v in cut_constants.items()}
        model = _export(source, kept, constants)

        # Graph surgeon has no words for optionals, maps and sparse types, so these go in as given.
        graph = model.graph
        graph.input.extend(each for name, each in self._inputs.items() if name in used)
        graph.input.extend(declared for declared, _ in cut_inputs)
        graph.output.extend(outputs)
        graph.sparse_initializer.extend(self._sparse[name] for name in used if name in self._sparse)
        model.functions.extend(source.functions)
        drop_unused_imports(model)
        feeds: Tensors = {name: value for name, value in self._case.feeds.items() if name in used}
        feeds |= {declared.name: value for declared, value in cut_inputs}
        profile = {name: shapes for name, shapes in self._case.profile.items() if name in used}
        return Case(model, feeds, profile)


def _export(
    source: ModelProto, nodes: Sequence[NodeProto], constants: Mapping[str, TensorProto]
) -> ModelProto:
    tensors: dict[str, gs.Tensor] = {
        name: gs.Constant(name, LazyValues(tensor)) for name, tensor in constants.items()
    }

    def linked(names: Iterable[str]) -> list[gs.Tensor]:
        return [tensors.get(name) or tensors.setdefault(name, gs.Variable(name)) for name in names]

    graph = gs.Graph(
        [
            gs.Node(node.op_type, inputs=linked(protos.reads(node)), outputs=linked(node.output))
            for node in nodes
        ],
        name=source.graph.name,
        producer_name="onnxreduce",
    )
    model: ModelProto = gs.export_onnx(graph, opset_imports=source.opset_import)
    model.ir_version = source.ir_version
    # Its own attributes are lossy (empty lists, type attributes, bodies' declarations), and a
    # repro must hold the user's nodes exactly.
    for exported, node in zip(model.graph.node, nodes, strict=True):
        exported.CopyFrom(node)
    return model
