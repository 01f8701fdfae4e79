"""Which tensors are random, and so cannot be compared between runtimes as they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx import ModelProto, NodeProto, ValueInfoProto, numpy_helper

from onnxreduce._core.request import Tensors
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.functions import without_functions
from onnxreduce._graph.scope import Scope
from onnxreduce._graph.source import Source, Uncarvable


def random_tensors(source: Source) -> set[str]:
    """The main graph's tensors whose values depend on a random operator."""
    if not any(map(_may_draw, protos.all_nodes(source.case.model))):
        return set()
    source = source.derived(without_functions(source.case))
    model = source.case.model
    is_random = _holding(model, lambda node: node.op_type in ops.RANDOM or _drops_out(node, source))
    random: set[str] = set()
    for node in model.graph.node:
        if is_random(node) or not random.isdisjoint(protos.reads(node)):
            random.update(node.output)
    return random


@dataclass(frozen=True)
class Draws:
    """What the main graph's random nodes gave in one run. Fed in, it leaves nothing to chance."""

    values: Tensors
    operands: Sequence[ValueInfoProto]
    """Those whose values the nodes read. They become outputs, or nothing would check them."""

    @classmethod
    def of(cls, source: Source) -> "Draws":
        """Raises `Uncarvable` if the reference cannot tell."""
        model, topology, random = source.case.model, source.topology, random_tensors(source)
        drawing = filter(_holding(model, _may_draw), model.graph.node)
        nodes = [node for node in drawing if not random.isdisjoint(node.output)]
        drawn = [name for node in nodes for name in node.output]
        used = {*topology.consumers, *source.whole.outputs}
        # With a seed, the next run gets the same values, and so its answers from the journal.
        steady = source.derived(seeded(source.case))
        read = {
            e for node in nodes if not node.op_type.endswith("Like") for e in protos.reads(node)
        }
        operands = (e for e in source.inner_tensors() if e in read and e not in drawn)
        values = {name: steady.value(name) for name in drawn if name in used}
        return cls(values, [*map(source.declare_as_inferred, operands)])

    def fed_into(self, case: Case) -> Case:
        """The case, or a changed form of it, cut at those nodes. It is for these shapes alone."""
        editor = Editor(Case(case.model, case.feeds | self.values))
        graph = editor.model.graph
        protos.keep(graph.node, lambda node: self.values.keys().isdisjoint(node.output))
        for declared in (graph.value_info, graph.output):
            protos.keep(declared, lambda each: each.name not in self.values)
        graph.input.extend(protos.declare(*each) for each in self.values.items())
        outputs = protos.names(graph.output)
        graph.output.extend(each for each in self.operands if each.name not in outputs)
        return editor.trimmed()


def seeded(case: Case) -> Case:
    """The case with one seed for all of its random operators."""

    def with_a_seed(scope: Scope, node: NodeProto) -> list[str] | None:
        seed = 1 if node.op_type == "Dropout" else 1.0
        return scope.again(seed=seed) if _may_draw(node) else None

    if not any(map(_may_draw, protos.all_nodes(case.model))):
        return case
    (editor := Editor(case)).rewrite(with_a_seed)
    return editor.case()


def _holding(model: ModelProto, test: Callable[[NodeProto], bool]) -> Callable[[NodeProto], bool]:
    """The same test, which a node also meets by one in its bodies or its function."""
    functions: set[str] = set()

    def holds(node: NodeProto) -> bool:
        return any(each.op_type in functions or test(each) for each in protos.walk([node]))

    while new := {f.name for f in model.functions if any(map(holds, f.node))} - functions:
        functions |= new
    return holds


def _may_draw(node: NodeProto) -> bool:
    return node.op_type in ops.RANDOM or _has_a_training_mode(node)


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
