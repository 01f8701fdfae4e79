"""The body of an If, Loop or Scan as a model of its own, fed with its real values."""

from collections.abc import Iterator

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, numpy_helper

from onnxreduce._core.request import Tensors
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.source import Source, Uncarvable

_MOST_ITERATIONS = 64


def iterations(source: Source, node: NodeProto, body: GraphProto) -> Iterator[Case]:
    """The body in each iteration that the reference makes. An If's branch has one."""
    try:
        if node.op_type == "If":
            yield _lift(source, body, [])
        elif node.op_type == "Loop":
            yield from _loop(source, node, body)
        elif node.op_type == "Scan" and protos.opset(source.case.model) >= 9:
            yield from _scan(source, node, body)
    except Uncarvable:
        return


def _loop(source: Source, node: NodeProto, body: GraphProto) -> Iterator[Case]:
    limit, condition, *initial = (*node.input, "", "")[: max(2, len(node.input))]
    count = int(source.value(limit).item()) if limit else _MOST_ITERATIONS
    carried = [source.value(condition) if condition else np.array(True)]
    carried += map(source.value, initial)
    for step in range(max(1, min(count, _MOST_ITERATIONS))):
        case = _lift(source, body, [np.array(step, np.int64), *carried])
        yield case
        carried = _results(source, case, body)[: len(carried)]
        if not carried[0].all():
            return


def _scan(source: Source, node: NodeProto, body: GraphProto) -> Iterator[Case]:
    count = protos.attribute(node, "num_scan_inputs")
    values = [source.value(name) for name in node.input]
    state = values[:-count]
    axes = protos.attribute(node, "scan_input_axes", [0] * count)
    backwards = protos.attribute(node, "scan_input_directions", [0] * count)
    scanned = [
        np.moveaxis(value, axis, 0)[:: -1 if back else 1]
        for value, axis, back in zip(values[-count:], axes, backwards, strict=True)
    ]
    for step in range(min(len(scanned[0]), _MOST_ITERATIONS)):
        case = _lift(source, body, [*state, *(np.array(each[step]) for each in scanned)])
        yield case
        state = _results(source, case, body)[: len(state)]


def _lift(source: Source, body: GraphProto, arguments: list[np.ndarray]) -> Case:
    model = protos.copy(source.case.model)
    graph = model.graph
    graph.CopyFrom(body)
    feeds: Tensors = {each.name: value for each, value in zip(body.input, arguments, strict=False)}
    for name in protos.captures(body):
        if name in source.fixed:
            graph.initializer.append(numpy_helper.from_array(source.value(name), name))
        else:
            feeds[name] = source.value(name)
    protos.assign(graph.input, (protos.declare(name, value) for name, value in feeds.items()))
    produced = {name for node in graph.node for name in node.output}
    names = dict.fromkeys(each.name for each in body.output if each.name in produced)
    if not names:
        raise Uncarvable("the body computes nothing")
    protos.assign(graph.output, (ValueInfoProto(name=name) for name in names))
    del graph.value_info[:]
    return Case(model, feeds)


def _results(source: Source, case: Case, body: GraphProto) -> list[np.ndarray]:
    lifted = source.derived(case)
    return [lifted.value(output.name) for output in body.output]
