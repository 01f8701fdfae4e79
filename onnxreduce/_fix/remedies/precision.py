"""Some nodes in FP32, in a model or a build that is otherwise in FP16 or BF16."""

from collections.abc import Collection
from dataclasses import replace

from onnx import TensorProto

from onnxreduce._fix.remedies.remedy import Applied, Draft, Remedy
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case

_LOWERABLE = {TensorProto.FLOAT, *ops.HALF_TYPES}


def float_nodes(case: Case) -> list[str]:
    """Those of the main graph whose precision there is to choose."""
    nodes = (node for node in case.model.graph.node if not any(protos.bodies(node)))
    nodes = (node for node in nodes if node.op_type not in {"Constant", *ops.QDQ})
    return [n.name for n in nodes if not _LOWERABLE.isdisjoint(map(case.element_type, n.output))]


def _noted(draft: Draft, places: Collection[str]) -> Applied:
    graph = draft.case.model.graph
    known = [*(each.name for each in graph.node), *(each.name for each in graph.initializer)]
    done = [name for name in dict.fromkeys(known) if name in places]
    return replace(draft, in_fp32=draft.in_fp32.union(done)), done


IN_FP32 = Remedy("fp32", "Compute {} in FP32.", _noted, costs_speed=True)


def _summed(draft: Draft, places: Collection[str]) -> Applied:
    nodes = (node for node in draft.case.model.graph.node if node.op_type in ("MatMul", "Gemm"))
    done = [node.name for node in nodes if node.name in places and node.name not in draft.in_fp32]
    return replace(draft, summed_in_fp32=draft.summed_in_fp32.union(done)), done


FP32_SUMS = Remedy("fp32-sums", "Put Casts around {}, so that TensorRT sums in FP32.", _summed)
"""TensorRT fuses the Casts, and still multiplies in FP16."""
