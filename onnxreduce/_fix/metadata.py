"""Loading strips a model of its notes, which a model to ship gets back."""

from typing import Any

from onnx import ModelProto

from onnxreduce._graph import protos


def restore(model: ModelProto, loaded: ModelProto, given: ModelProto) -> None:
    """Into `model`, which was made from `loaded`, which is the user's `given` one as loaded."""
    # Loading names the nodes that have no name, and keeps those of their outputs.
    by_outputs = {tuple(node.output): node for node in protos.all_nodes(given)}
    nodes = {node.name: by_outputs.get(tuple(node.output)) for node in protos.all_nodes(loaded)}
    bodies = {each.name: each for each in protos.all_graphs(given)[1:]}
    functions = {(each.domain, each.name): each for each in given.functions}
    pairs: list[tuple[Any, Any]] = [(model, given), (model.graph, given.graph)]
    pairs += [(each, bodies.get(each.name)) for each in protos.all_graphs(model)[1:]]
    pairs += [(each, functions.get((each.domain, each.name))) for each in model.functions]
    pairs += [(each, nodes.get(each.name)) for each in protos.all_nodes(model)]
    for own, original in pairs:
        if original is not None:
            protos.assign(own.metadata_props, original.metadata_props)
            if original.doc_string:
                own.doc_string = original.doc_string
