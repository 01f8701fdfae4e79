"""Seeded models with two real faults of ONNX Runtime, of which only one makes an output wrong.

The other is hidden in one of the ways in `hidings.py`, where a reducer can slip into it.
"""

import contextlib
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from benchmarks.hidings import HIDINGS
from benchmarks.networks import Network

# In the name of each node of a live fault, and of nothing else.
LIVE_SITE = "live_site"
# Both are relative L2 errors.
CLEARLY_WRONG, ROUNDING = 1e-2, 1e-4
_NODES = range(15, 61)
_MOST_DRAWS = 200
_GLUE = ("Identity", "Reshape", "Tanh", "Unsqueeze")
_OPSETS = [helper.make_opsetid("", 17)]


@dataclass
class TwoFaults:
    network: Network
    live: tuple[str, ...]
    """The optimisers without which the model is right."""
    hidden: tuple[str, ...]
    hiding: str


class Builder:
    """`builder.Add(x, 1.0)` adds a node and returns its output; values become initialisers."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes, self.constants, self.functions, self.outputs = [], [], [], []
        self.feeds = {}
        self._count = 0

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self._node, op_type)

    def _node(self, op_type, *operands, outputs=1, **attributes):
        inputs = [each if isinstance(each, str) else self.constant(each) for each in operands]
        results = [self._name("t") for _ in range(outputs)]
        name = self._name(f"{op_type}_")
        self.nodes.append(helper.make_node(op_type, inputs, results, name, **attributes))
        return results[0]

    def _name(self, stem):
        self._count += 1
        return f"{stem}{self._count}"

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def weights(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(_array(value), self._name("w")))
        return self.constants[-1].name

    def feed(self, value):
        name = self._name("x")
        self.feeds[name] = _array(value)
        return name

    def barrier(self, x):
        """The same values, by a node that no optimiser removes or moves."""
        return self.Einsum(x, equation="...->...")

    def duplicate(self, tensor):
        (node,) = (each for each in self.nodes if tensor in each.output)
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        return self._node(node.op_type, *node.input, **attributes)

    def branch(self, taken, untaken):
        """An If on an input, whose bodies the two functions build."""
        bodies = []
        for build in (taken, untaken):
            nodes, result = self._apart(build)
            output = helper.make_tensor_value_info(result, TensorProto.FLOAT, [None, 8, 8])
            bodies.append(helper.make_graph(nodes, self._name("body"), [], [output]))
        condition = self.chance(0.5)
        then, otherwise = bodies if condition else reversed(bodies)
        return self.If(self.feed(condition), then_branch=then, else_branch=otherwise)

    def call(self, build):
        """A call of a local function, whose body `build` builds."""
        nodes, result = self._apart(build)
        made = {name for node in nodes for name in node.output}
        inputs = sorted({name for node in nodes for name in node.input} - made)
        name = self._name("Block")
        self.functions.append(helper.make_function("local", name, inputs, [result], nodes, _OPSETS))
        return self._node(name, *inputs, domain="local")

    def _apart(self, build):
        outer, self.nodes = self.nodes, []
        result = build()
        inner, self.nodes = self.nodes, outer
        return inner, result

    def network(self, batch):
        shape, inputs = [batch, 8, 8], []
        for name, value in self.feeds.items():
            kind = helper.np_dtype_to_tensor_dtype(value.dtype)
            dims = shape if value.ndim == 3 else value.shape
            inputs.append(helper.make_tensor_value_info(name, kind, dims))
        outputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n in self.outputs]
        graph = helper.make_graph(self.nodes, "two_faults", inputs, outputs, self.constants)
        opsets = _OPSETS + [helper.make_opsetid("local", 1)] * bool(self.functions)
        model = helper.make_model(
            graph, ir_version=9, opset_imports=opsets, functions=self.functions
        )
        return Network(model, self.feeds)


def _array(value):
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array


# The fixtures as blocks from [batch, 8, 8] to the same. `between` is applied to a tensor inside the
# fused pattern.


def _transpose_matvec(b, x, random, between):
    product = b.MatMul(between(b.Transpose(x, perm=[0, 2, 1])), random.normal(0, 0.5, 8))
    return b.Add(x, b.Unsqueeze(product, [2]))


def _skip_layernorm_axis(b, x, random, between, skip=None):
    total = between(b.Add(x, skip or b.Tanh(x)))
    return b.LayerNormalization(total, *random.normal(size=(2, 8)), axis=1)


def _layernorm_pow4(b, x, random, between, bias=1.0):
    deviation = b.Sub(x, b.ReduceMean(x, axes=[-1]))
    variance = b.ReduceMean(between(b.Pow(deviation, 4.0)), axes=[-1])
    unit = b.Div(deviation, b.Sqrt(b.Add(variance, 1e-5)))
    return b.Add(b.Mul(unit, random.normal(size=8)), bias * random.normal(size=8))


def _double_qdq(b, x, random, between):
    coarse = between(_quantised(b, x, random.choice([0.25, 0.5])))
    return _quantised(b, coarse, 0.01)


def _qgemm_bias_scale(b, x, random, between):
    rows = between(_quantised(b, b.Reshape(x, [-1, 8]), 0.05))
    weights = b.DequantizeLinear(random.integers(116, 141, (8, 8), np.uint8), 0.05, np.uint8(128))
    bias = b.DequantizeLinear(random.integers(-25, 26, 8, np.int32), 0.1)
    return b.Reshape(b.Gemm(rows, weights, bias), [-1, 8, 8])


def _quantised(b, x, scale):
    grid = b.constant(scale), b.constant(np.uint8(128))
    return b.DequantizeLinear(b.QuantizeLinear(x, *grid), *grid)


_FAULTS = {
    "transpose_matvec": (_transpose_matvec, ("MatmulTransposeFusion",)),
    "skip_layernorm_axis": (_skip_layernorm_axis, ("SkipLayerNormFusion",)),
    # The fusion runs at two levels, and each has its own switch.
    "layernorm_pow4": (_layernorm_pow4, ("LayerNormFusionL1", "LayerNormFusionL2")),
    "double_qdq": (_double_qdq, ("DoubleQDQPairsRemover",)),
    "qgemm_bias_scale": (_qgemm_bias_scale, ("QDQSelectorActionTransformer",)),
}


def _fault(b, kind, site, x, between=lambda inner: inner, seed=None, **options):
    random = np.random.default_rng(b.random.integers(2**32) if seed is None else seed)
    first = len(b.nodes)
    result = _FAULTS[kind][0](b, x, random, between, **options)
    for node in b.nodes[first:]:
        # A repro of another fault may well keep a node that only feeds or follows this one.
        glue = node.op_type in _GLUE or (kind, node.op_type) == ("transpose_matvec", "Add")
        node.name = node.name if glue else f"{site}/{node.name}"
    return result


def _filler(b, x):
    blocks = [
        lambda x: b.MatMul(x, b.weights(8, 8) / math.sqrt(8)),
        lambda x: b.Mul(b.Tanh(x), 2.0),
        lambda x: b.Add(x, b.Tanh(b.MatMul(x, b.weights(8, 8) / 2))),
        lambda x: b.Add(x, b.Softmax(x)),
        lambda x: b.Add(x, b.weights(8) / 2),
        lambda x: b.LeakyRelu(x, alpha=0.5),
    ]
    for _ in range(b.pick([0, 1, 1, 2, 3])):
        x = b.pick(blocks)(x)
    return x


def _draw(seed, hiding, live_kind, hidden_kind, *, mended=False):
    """If `mended`, the same model and values, but with the live fault's fusion blocked."""
    b = Builder(seed)

    def live(x):
        for _ in range(b.pick([1, 1, 1, 2])):
            # The runtime removes an Identity before it fuses.
            between = b.Identity if b.chance(0.15) else lambda inner: inner
            build = partial(_fault, b, live_kind, LIVE_SITE, x, b.barrier if mended else between)
            in_branch = partial(b.branch, untaken=partial(b.Sin, x))
            x = _filler(b, b.pick([in_branch, b.call])(build) if b.chance(0.25) else build())
        return x

    def hidden(x):
        for _ in range(1 if hiding.finish else b.pick([1, 1, 1, 2, 3])):
            x = _filler(b, hiding.hide(b, x, partial(_fault, b, hidden_kind, "hidden_site")))
        return x

    size = b.pick([2, 2, 3])
    start = _filler(b, b.feed(b.weights(size, 8, 8)))
    order = b.pick(["before", "after", "around", "beside"])
    if hiding.finish:
        ends = [hiding.finish(b, live(hidden(start)))]
    elif order == "beside":
        ends = [each(start) for each in b.pick([(live, hidden), (hidden, live)])]
        if b.chance(0.6):
            ends = [_filler(b, b.Add(*ends))]
    else:
        middle = live(start if order == "after" else hidden(start))
        ends = [middle if order == "before" else hidden(middle)]
        if b.chance(0.3):
            ends.insert(b.pick([0, 1]), b.Sin(b.pick([start, middle])))
    b.outputs += [b.Identity(each) if each in b.feeds else each for each in ends]
    return b.network("batch" if b.chance(0.3) else size)


def generate(seed):
    """`range(len(HIDINGS))` covers every hiding."""
    hiding = HIDINGS[seed % len(HIDINGS)]
    random = np.random.default_rng(seed)
    for _ in range(_MOST_DRAWS):
        hidden = random.choice(hiding.kinds or list(_FAULTS))
        live = hidden if random.random() < 0.1 else random.choice(list(_FAULTS))
        draw = partial(_draw, random.integers(2**32), hiding, live, hidden)
        drawn = TwoFaults(draw(), _FAULTS[live][1], _FAULTS[hidden][1], hiding.label)
        # Some draws meet a third fault: a quantised Gemm in a branch can stop the session.
        with contextlib.suppress(Fail):
            if _count_nodes(drawn.network.model) in _NODES and _holds(drawn, draw(mended=True)):
                return drawn
    raise RuntimeError(f"This ONNX Runtime gives no model for seed {seed} ({hiding.label}).")


def _count_nodes(model):
    bodies = [each.g for node in model.graph.node for each in node.attribute]
    return sum(len(each.node) for each in (model.graph, *model.functions, *bodies))


def _holds(drawn, mended):
    """Whether the runtime itself shows that the live fault, and no other, reaches the outputs."""
    network = drawn.network
    right, wrong = run(network, optimised=False), run(network)
    return (
        all(np.isfinite(each).all() for each in right + wrong)
        and error(wrong, right) > CLEARLY_WRONG
        and error(run(network, disabled=drawn.live), right) < ROUNDING
        # No switch tells apart two faults of one kind; mending the live sites does.
        and error(run(mended), right) < ROUNDING
        and (
            drawn.hidden == drawn.live
            or error(run(network, disabled=drawn.hidden), wrong) < ROUNDING
        )
    )


def run(network, *, optimised=True, disabled=()):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    model, providers = network.model.SerializeToString(), ["CPUExecutionProvider"]
    session = ort.InferenceSession(model, options, providers, disabled_optimizers=set(disabled))
    return session.run(None, network.inputs)


def error(outputs, references):
    """The largest relative L2 error of any output; infinite if shapes or finiteness differ."""
    worst = 0.0
    for output, reference in zip(outputs, references, strict=True):
        finite = np.isfinite(reference)
        if not np.array_equal(np.isfinite(output), finite):
            return math.inf
        got, wanted = output[finite].astype(float), reference[finite].astype(float)
        worst = max(worst, np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted), 1e-6))
    return worst
