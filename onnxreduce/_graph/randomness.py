"""Which tensors are random, and so cannot be compared between runtimes."""

from onnx import NodeProto, numpy_helper

from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.functions import without_functions
from onnxreduce._graph.scope import Scope
from onnxreduce._graph.source import Source, Uncarvable


def random_tensors(source: Source) -> set[str]:
    """The main graph's tensors whose values depend on a random operator."""
    nodes = protos.all_nodes(source.case.model)
    if not any(node.op_type in ops.RANDOM or _has_a_training_mode(node) for node in nodes):
        return set()
    source = source.derived(without_functions(source.case))
    model, random_ops = source.case.model, set(ops.RANDOM)

    def is_random(node: NodeProto) -> bool:
        return any(e.op_type in random_ops or _drops_out(e, source) for e in protos.walk([node]))

    while new := {f.name for f in model.functions if any(map(is_random, f.node))} - random_ops:
        random_ops |= new
    random: set[str] = set()
    for node in model.graph.node:
        if is_random(node) or not random.isdisjoint(protos.reads(node)):
            random.update(node.output)
    return random


def seeded(case: Case) -> Case:
    """The case with one seed for all of its random operators."""

    def with_a_seed(scope: Scope, node: NodeProto) -> list[str] | None:
        return scope.again(seed=1 if node.op_type == "Dropout" else 1.0) if draws(node) else None

    def draws(node: NodeProto) -> bool:
        return node.op_type in ops.RANDOM or _has_a_training_mode(node)

    if not any(map(draws, protos.all_nodes(case.model))):
        return case
    (editor := Editor(case)).rewrite(with_a_seed)
    return editor.case()


def _has_a_training_mode(node: NodeProto) -> bool:
    return node.op_type == "Dropout" and any(node.input[2:])


def _drops_out(node: NodeProto, source: Source) -> bool:
    """Dropout copies its input, unless it is training and has a ratio above zero."""
    return _has_a_training_mode(node) and not any(_is_zero(n, source) for n in node.input[1:] if n)


def _is_zero(name: str, source: Source) -> bool:
    try:
        return not source.value(name).any()
    except Uncarvable:
        bodies = protos.all_graphs(source.case.model)[1:]
        stored = [each for body in bodies for each in body.initializer if each.name == name]
        constants = (node for body in bodies for node in body.node if node.op_type == "Constant")
        stored += [protos.attribute(node, "value") for node in constants if name in node.output]
        return bool(stored) and all(t and not numpy_helper.to_array(t).any() for t in stored)
