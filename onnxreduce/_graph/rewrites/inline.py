"""Bring the contents of local functions, branches and loop bodies into the main graph."""

from functools import partial

from onnx import GraphProto, helper

from onnxreduce._core.topology import ELSEWHERE
from onnxreduce._graph import protos, provenance
from onnxreduce._graph.case import Case, Edits
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.functions import without_functions
from onnxreduce._graph.rewrites.lift import iterations
from onnxreduce._graph.source import Source


def edits(source: Source) -> Edits:
    if source.case.model.functions:
        yield "functions", partial(_inline_functions, source.case)
    for index, node in enumerate(source.case.model.graph.node):
        if node.op_type == "If":
            yield node.name, partial(_inline_branch, source, index, taken=True)
            continue
        for body in protos.bodies(node):
            cases = list(iterations(source, node, body))
            for step in sorted({0, 1, len(cases) - 1} & set(range(len(cases)))):
                yield (node.name, step), Editor(cases[step]).trimmed


def untaken_edits(source: Source) -> Edits:
    """A branch that never runs can still break the build."""
    for index, node in enumerate(source.case.model.graph.node):
        if node.op_type == "If":
            yield node.name, partial(_inline_branch, source, index, taken=False)


def _inline_functions(case: Case) -> Case | None:
    inlined = without_functions(case)
    return Editor(inlined).trimmed() if inlined.size.functions < case.size.functions else None


def _inline_branch(source: Source, index: int, *, taken: bool) -> Case:
    editor = Editor(source.case)
    graph = editor.model.graph
    node = protos.copy(graph.node[index])
    then = bool(source.value(node.input[0]).all()) == taken
    branch: GraphProto = protos.attribute(node, "then_branch" if then else "else_branch")
    del graph.node[index]
    taken_names = protos.all_names(editor.model) | set(node.output)

    produced = {name for inner in branch.node for name in inner.output}
    names: dict[str, str] = {}
    copies = []
    for inner, outer in zip(branch.output, node.output, strict=True):
        if inner.name in produced and inner.name not in names:
            names[inner.name] = outer
        else:
            copies.append((inner.name, outer))
    for name in sorted(protos.defined_names(branch) - names.keys()):
        names[name] = protos.unused_name(name, taken_names)
    for number, (old, new) in enumerate(copies):
        branch.node.append(helper.make_node("Identity", [old], [new], new))
        provenance.mark(branch.node[-1], (*provenance.origin_of(node), ELSEWHERE, number))
    protos.redirect(branch.node, names)
    node_names = {each.name for each in graph.node}
    for inner_node in branch.node:
        inner_node.name = protos.unused_name(inner_node.name, node_names)
        inner_node.output[:] = [names.get(name, name) for name in inner_node.output]
    for tensor in branch.initializer:
        tensor.name = names[tensor.name]
    graph.initializer.extend(branch.initializer)
    protos.assign(graph.node, [*graph.node[:index], *branch.node, *graph.node[index:]])
    return editor.trimmed()
