"""A model that shows some of its inner tensors, or takes other values for them."""

from collections.abc import Iterable, Mapping

import numpy as np
from onnx import helper

from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.source import Source


def tapped(source: Source, names: Iterable[str]) -> Case:
    """The model with more outputs. They have no shape, which would tell the runtime something."""
    case, model = source.case, protos.copy(source.case.model)
    for name in dict.fromkeys(names):
        if name not in source.whole.outputs:
            element = helper.np_dtype_to_tensor_dtype(source.value(name).dtype)
            model.graph.output.append(helper.make_tensor_value_info(name, element, None))
    return Case(model, case.feeds, case.profile)


def injected(
    case: Case, values: Mapping[str, np.ndarray], errors: Mapping[str, np.ndarray]
) -> Case:
    """The model with `values` in place of some tensors, and `errors` added to others."""
    model, feeds = protos.copy(case.model), dict(case.feeds)
    graph, taken, nodes = model.graph, protos.all_names(model), []
    for node in graph.node:
        nodes.append(node)
        for position, name in enumerate(node.output):
            if name not in values and name not in errors:
                continue
            own, given = (protos.unused_name(f"{name}_{end}", taken) for end in ("own", "given"))
            node.output[position], feeds[given] = own, values.get(name, errors.get(name))
            graph.input.append(protos.declare(given, feeds[given]))
            op, operands = ("Identity", [given]) if name in values else ("Add", [own, given])
            nodes.append(helper.make_node(op, operands, [name], given))
    protos.assign(graph.node, nodes)
    # A wrong value may have a wrong shape.
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    return case.edited(model, feeds)
