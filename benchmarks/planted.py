"""Faults planted by a check that looks at the model, so that the true minimum is known.

As a command: python planted.py KIND MODEL INPUTS NODE...   exits with 1 if the fault shows.
"""

import sys
from itertools import pairwise

import numpy as np
import onnx


def nodes_by_name(graph):
    found = {}
    for node in graph.node:
        found[node.name] = node
        for attribute in node.attribute:
            found |= nodes_by_name(attribute.g)
    return found


def present(model, inputs, *names):
    return set(names) <= nodes_by_name(model.graph).keys()


def adjacent(model, inputs, *names):
    nodes = nodes_by_name(model.graph)
    return present(model, inputs, *names) and all(
        nodes[a].output[0] in nodes[b].input for a, b in pairwise(names)
    )


def fused(model, inputs, *names):
    """A chain none of whose inner tensors is an output."""
    nodes, outputs = nodes_by_name(model.graph), {each.name for each in model.graph.output}
    return adjacent(model, inputs, *names) and all(
        nodes[name].output[0] not in outputs for name in names[:-1]
    )


def exposed(model, inputs, first, second):
    """A chain whose inner tensor is an output too."""
    return adjacent(model, inputs, first, second) and not fused(model, inputs, first, second)


def feeds(model, inputs, first, last):
    """A path of any length from one node to the other."""
    reached = set()
    for node in model.graph.node:
        if node.name == first or not reached.isdisjoint(node.input):
            if node.name == last:
                return True
            reached.update(node.output)
    return False


def real_values(model, inputs, name):
    """The node must see what a Relu gives: zeros and positive values. Made-up ones will not do."""
    node = nodes_by_name(model.graph).get(name)
    if node is None or node.input[0] not in inputs:
        return node is not None and any(node.input[0] in n.output for n in model.graph.node)
    value = inputs[node.input[0]]
    return bool(value.min() == 0 < value.max())


if __name__ == "__main__":
    kind, model_path, inputs_path, *node_names = sys.argv[1:]
    candidate = onnx.load(model_path, load_external_data=False)
    values = np.load(inputs_path) if kind == "real_values" else {}
    sys.exit(int(globals()[kind](candidate, values, *node_names)))
