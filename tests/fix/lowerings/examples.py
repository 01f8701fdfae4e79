"""Small models from nested calls, with seeded values and attributes, for the lowerings' tests."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.networks import Network
from onnxreduce._graph import protos

EXAMPLES = []


@dataclass(eq=False)
class Fed:
    """An input of the model. A plain array is a constant."""

    value: np.ndarray
    fixed_axes: tuple = ()


@dataclass(eq=False)
class Node:
    op: str
    operands: tuple
    attributes: dict
    count: int = 1
    skipped: tuple = ()

    def __getitem__(self, position):
        return self, position


def node(op, *operands, count=1, skipped=(), **attributes):
    """An operator of ONNX Runtime's own starts with "ms."."""
    given = {name: each for name, each in attributes.items() if each is not None}
    while operands and operands[-1] is None:  # Some kernels crash on an empty name at the end.
        operands = operands[:-1]
    return Node(op, operands, given, count, skipped)


@dataclass
class Example:
    lowerings: tuple
    draw: object
    opsets: tuple
    seeds: int
    tolerance: float
    name: str = field(init=False)

    def __post_init__(self):
        self.name = self.draw.__name__

    def network(self, seed):
        """Odd seeds have dynamic sizes, and the opsets take turns."""
        chance = Chance(seed, self.opsets[seed // 2 % len(self.opsets)])
        return network(self.draw(chance), chance.opset, is_dynamic=seed % 2)


def example(*lowerings, opsets=(11, 17, 21), seeds=12, tolerance=2e-5):
    """For a function that draws a model, which each of these lowerings has to keep."""

    def register(draw):
        EXAMPLES.append(Example(lowerings, draw, opsets, seeds, tolerance))
        return draw

    return register


class Chance:
    def __init__(self, seed, opset):
        self.seed, self.opset, self._random = seed, opset, np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self._random.integers(len(choices))]

    def turn(self, *choices):
        """Each comes up, where there are as many seeds."""
        return choices[self.seed % len(choices)]

    def maybe(self, value):
        return self.pick(value, None)

    def numbers(self, low, high, count):
        return self._random.integers(low, high + 1, count).tolist()

    def number(self, low, high):
        return int(self._random.integers(low, high + 1))

    def floats(self, *shape, scale=1.0):
        return np.asarray(scale * self._random.standard_normal(shape), np.float32)

    def between(self, low, high, *shape):
        return np.asarray(self._random.uniform(low, high, shape), np.float32)

    def integers(self, dtype, *shape, low=None, high=None):
        limits = np.iinfo(dtype)
        low, high = limits.min if low is None else low, limits.max if high is None else high
        return np.asarray(self._random.integers(low, high, shape, dtype, endpoint=True))

    def shuffled(self, values):
        return self._random.permutation(values)


def network(results, opset=17, is_dynamic=False):
    """Of a node, one of its outputs, or a list of those. Its outputs have no declared types."""
    graph, feeds, names = onnx.GraphProto(name="example"), {}, {}

    def name_of(operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        if isinstance(operand, tuple):
            return f"{name_of(operand[0])}_{operand[1]}" if operand[1] else name_of(operand[0])
        if id(operand) not in names:
            names[id(operand)] = (name := f"tensor{len(names)}"), operand
            add(name, operand)
        return names[id(operand)][0]

    def add(name, operand):
        if isinstance(operand, Node):
            inputs = list(map(name_of, operand.operands))
            outputs = [name_of(operand[at]) for at in range(operand.count)]
            outputs = ["" if at in operand.skipped else e for at, e in enumerate(outputs)]
            domain = "com.microsoft" if operand.op.startswith("ms.") else ""
            op, given = operand.op.removeprefix("ms."), operand.attributes
            graph.node.append(helper.make_node(op, inputs, outputs, domain=domain, **given))
        elif isinstance(operand, Fed):
            value = feeds[name] = np.asarray(operand.value)
            varying = set(range(value.ndim if is_dynamic else 0)) - set(operand.fixed_axes)
            dims = [f"{name}_{at}" if at in varying else e for at, e in enumerate(value.shape)]
            graph.input.append(protos.declare(name, value, dims))
        else:
            graph.initializer.append(numpy_helper.from_array(np.asarray(operand), name))

    for each in results if isinstance(results, list) else [results]:
        is_whole = isinstance(each, Node)
        given = (
            [each[at] for at in range(each.count) if at not in each.skipped] if is_whole else [each]
        )
        graph.output.extend(onnx.ValueInfoProto(name=name_of(result)) for result in given)
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return Network(helper.make_model(graph, opset_imports=imports, ir_version=10), feeds)
