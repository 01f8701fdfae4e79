"""Rewiring a graph with onnx-graphsurgeon, while each of the user's nodes stays as it was.

graphsurgeon's own import changes nodes (empty lists, type attributes, the declarations in bodies),
and a repro must not. So it is given the wiring alone, and that is written back into the messages.
"""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import GraphProto, NodeProto, numpy_helper

from onnxreduce._graph import protos


class _Node(gs.Node):
    # graphsurgeon compares nodes in depth each time that it unlinks one, which is quadratic.
    __eq__, __hash__ = object.__eq__, object.__hash__


class Surgery:
    """One graph or body under edit. `close` cleans it up, and writes the edits into it."""

    def __init__(self, proto: GraphProto) -> None:
        self._proto = proto
        self._tensors: dict[str, gs.Variable] = {}
        self._messages: dict[gs.Node, tuple[float, NodeProto]] = {}
        self._graph = gs.Graph(outputs=[self.tensor(each.name) for each in proto.output])
        self.nodes = [self._link(node, index) for index, node in enumerate(proto.node)]
        """The nodes that it had at first. What a body captures counts among their inputs."""

    def tensor(self, name: str) -> gs.Variable:
        return self._tensors.get(name) or self._tensors.setdefault(name, gs.Variable(name))

    def insert(self, node: NodeProto, beside: gs.Node, *, after: bool = False) -> None:
        self._link(node, self._messages[beside][0] + (0.25 if after else -0.25))

    def bypass(self, name: str, earlier: str) -> None:
        """Let `earlier` take the place of `name`. An output has to be the graph's own tensor."""
        old, new = self.tensor(name), self.tensor(earlier)
        for reader in list(old.outputs):
            reader.inputs[reader.inputs.index(old)] = new
        if new.inputs or earlier in protos.defined_names(self._proto):
            self._graph.outputs = [new if each is old else each for each in self._graph.outputs]

    def fold(self, name: str, value: np.ndarray) -> None:
        """Make the tensor a constant."""
        self.tensor(name).inputs.clear()
        self._proto.initializer.append(numpy_helper.from_array(value, name))

    def close(self, *, keeps_defaults: bool = False) -> set[str]:
        """Drop the nodes and weights that no output needs, and return the names still in use.

        With `keeps_defaults`, an unused input keeps its default value, and so stays optional.
        """
        graph, proto = self._graph.cleanup(), self._proto
        nodes = sorted(graph.nodes, key=lambda node: self._messages[node][0])
        protos.assign(proto.node, map(self._rewired, nodes))
        for declared, tensor in zip(proto.output, graph.outputs, strict=True):
            declared.name = tensor.name
        used = set(graph.tensors())
        kept = used.union(each.name for each in proto.input) if keeps_defaults else used
        protos.keep(proto.initializer, lambda tensor: tensor.name in kept)
        protos.keep(proto.sparse_initializer, lambda tensor: tensor.values.name in kept)
        del proto.value_info[:]
        return used

    def _link(self, message: NodeProto, position: float) -> gs.Node:
        inputs = [self.tensor(name) for name in protos.reads(message)]
        outputs = [self.tensor(name) for name in message.output if name]
        node = _Node(message.op_type, message.name, inputs=inputs, outputs=outputs)
        self._graph.nodes.append(node)
        self._messages[node] = position, message
        return node

    def _rewired(self, node: gs.Node) -> NodeProto:
        message = self._messages[node][1]
        inputs = zip(protos.reads(message), node.inputs, strict=True)
        protos.redirect([message], {old: new.name for old, new in inputs if new.name != old})
        outputs = iter(node.outputs)
        message.output[:] = [name and next(outputs).name for name in message.output]
        return message
