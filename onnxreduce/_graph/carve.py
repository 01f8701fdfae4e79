"""Building the ONNX model of some of a graph's nodes."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from onnx import ModelProto, ValueInfoProto, numpy_helper

from onnxreduce._core.request import Tensors
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case, drop_unused_imports


class Carver:
    """Copies the chosen nodes, so a cut costs time by its own size and not by the model's."""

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
        model = ModelProto(ir_version=source.ir_version, opset_import=source.opset_import)
        model.producer_name, model.producer_version = "onnxreduce", ""
        graph = model.graph
        graph.name = source.graph.name
        graph.node.extend(kept)
        for name in used:
            if name in cut_constants:
                graph.initializer.append(numpy_helper.from_array(cut_constants[name], name))
            elif name in self._weights:
                graph.initializer.append(self._weights[name])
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
