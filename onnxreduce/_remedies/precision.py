"""Some nodes in FP32, in a model or a build that is otherwise in FP16 or BF16."""

from collections.abc import Collection, Set
from dataclasses import replace
from typing import Any

from onnx import TensorProto

from onnxreduce._core.settings import Settings
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.widen import widen_nodes
from onnxreduce._remedies.remedy import Applied, Draft, Remedy

_LOWERABLE = {TensorProto.FLOAT, *ops.HALF_TYPES}


def float_nodes(case: Case) -> list[str]:
    """Those of the main graph whose precision there is to choose."""
    return [
        node.name
        for node in case.model.graph.node
        if not (node.op_type == "Constant" or node.op_type in ops.QDQ or any(protos.bodies(node)))
        if any(case.element_type(name) in _LOWERABLE for name in node.output)
    ]


def widened(case: Case, names: Set[str]) -> Case:
    nodes = {index for index, node in enumerate(case.model.graph.node) if node.name in names}
    has_halves = case.has_halves
    return widen_nodes(case, nodes) if nodes and has_halves else case


def pins(case: Case, names: Set[str], own: Settings) -> dict[str, Any]:
    """The settings that hold a weakly typed build to FP32 at these nodes and weights."""
    graph = case.model.graph
    nodes = [node for node in graph.node if node.name in names]
    # The parser names a weight's layer after it. The type of an output is the model's to say.
    constants = [each.name for each in graph.initializer if each.name in names]
    passed_on = {name for node in nodes for name in node.input}
    passed_on -= {each.name for each in graph.output}
    makers = [node.name for node in nodes if not passed_on.isdisjoint(node.output)]
    layers = dict.fromkeys([*(node.name for node in nodes), *constants], "fp32")
    outputs = dict.fromkeys([*makers, *constants], "fp32")
    return {
        "precision_constraints": "obey",
        "layer_precisions": {**(own.layer_precisions or {}), **layers},
        "layer_output_types": {**(own.layer_output_types or {}), **outputs} or None,
    }


def around(case: Case, tensors: Collection[str]) -> list[str]:
    """The nodes that make or read the tensors, and those of the tensors that are weights."""
    graph, wanted = case.model.graph, set(tensors)
    nodes = (
        node.name
        for node in graph.node
        if node.op_type not in ops.SHAPE_READERS
        if not wanted.isdisjoint((*node.input, *node.output))
    )
    return [*nodes, *(each.name for each in graph.initializer if each.name in wanted)]


def _noted(draft: Draft, places: Collection[str]) -> Applied:
    graph = draft.case.model.graph
    known = [*(each.name for each in graph.node), *(each.name for each in graph.initializer)]
    done = [name for name in dict.fromkeys(known) if name in places]
    return replace(draft, in_fp32=draft.in_fp32.union(done)), done


IN_FP32 = Remedy("fp32", "Compute {} in FP32.", _noted, costs_speed=True)
