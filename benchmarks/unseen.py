"""Whether what `fix` ships is right on inputs and shapes that it never saw.

    python -m benchmarks.unseen [--count 300] [--first 0] [--jobs N]

Each seed gives a random model, one sample for `fix`, and other inputs for the test. That uses the
runtimes alone. Exits with 1 if any shipped model is wrong.
"""

import copy
import sys
import time
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.transformers.float16 import convert_float_to_float16

import onnxreduce
from benchmarks import hidden_faults
from benchmarks.fix import interface
from benchmarks.hidden_faults import CLEARLY_WRONG, Builder, error, run
from benchmarks.measure import over_seeds, print_header, print_row
from benchmarks.networks import Network

WIDTH, UNSEEN, LONGEST = 8, 6, 300
# Relative L2: what `fix` calls harmless rounding in FP16, and ten times its tolerance in FP32.
# The models of `hidden_faults` have their own limit, as a tie at a Quantize can fall either way.
FP16_LIMIT, FP32_LIMIT = 0.05, 1e-3


# Blocks from [batch, length, WIDTH] to the same.


def _linear(b, x):
    return b.MatMul(x, b.weights(WIDTH, WIDTH) / WIDTH**0.5)


def _attention(b, x):
    bounded = b.Tanh(x)
    scores = b.MatMul(_linear(b, bounded), b.Transpose(bounded, perm=[0, 2, 1]))
    bias = b.Mul(b.Sub(1.0, b.Unsqueeze("mask", [1])), b.pick([-1e9, -3e38, -1e30]))
    return b.Add(x, b.MatMul(b.Softmax(b.Add(scores, bias)), bounded))


def _norm_of_large_values(b, x):
    large = b.Mul(x, b.pick([10.0, 40.0, 300.0]))
    mean_square = b.ReduceMean(b.Pow(large, 2.0), [-1])
    return b.Div(large, b.Sqrt(b.Add(mean_square, 1e-6)))


def _squares_inside(b, x):
    return b.Div(large := b.Mul(x, b.pick([30.0, 200.0])), b.ReduceL2(b.Add(large, 1.0), [-1]))


def _mean_by_size(b, x):
    length = b.Cast(b.Gather(b.Shape(x), 1), to=TensorProto.FLOAT)
    total = b.ReduceSum(b.Add(b.Abs(x), b.pick([1.0, 500.0])), [1])
    return b.Add(x, b.Tanh(b.Div(b.Div(total, length), 500.0)))


def _change_of_unit(b, x):
    factor = b.pick([1e5, 1e9])
    return b.Div(b.Mul(x, factor), factor / 2)


def _positions(b, x):
    steps = b.Range(0, b.Gather(b.Shape(x), 1), 1)
    positions = b.Unsqueeze(b.Cast(b.Mul(steps, 17), to=TensorProto.FLOAT), [1])
    return b.Add(x, b.Sin(b.Mul(positions, b.random.uniform(0.5, 1, WIDTH))))


def _ids_beside(b, x):
    b.outputs.append(b.Add("ids", 1.0))
    return x


_PLAIN = [
    _linear,
    lambda b, x: b.Add(x, b.Tanh(_linear(b, x))),
    lambda b, x: b.Mul(x, b.Sigmoid(x)),
    lambda b, x: b.Add(x, b.weights(WIDTH)),
]
_HAZARDS = [
    _attention,
    _norm_of_large_values,
    _squares_inside,
    _mean_by_size,
    _change_of_unit,
    _positions,
    _ids_beside,
]
_REFUSABLE = {
    "Softplus": lambda b, x: b.Softplus(x),
    "Mish": lambda b, x: b.Mish(x),
    "Celu": lambda b, x: b.Celu(x, alpha=b.pick([0.5, 2.0])),
    "HardSwish": lambda b, x: b.HardSwish(x),
    "Softsign": lambda b, x: b.Softsign(x),
    "LogSoftmax": lambda b, x: b.LogSoftmax(x, axis=b.pick([1, 2])),
    "Softmax": lambda b, x: b.Softmax(x, axis=b.pick([1, 2])),
    "Clip": lambda b, x: b.Clip(x, -1.0, b.pick([-2.0, 50.0])),
    "Mean": lambda b, x: b.Mean(x, b.weights(WIDTH), b.Tanh(x)),
    "ReduceL2": lambda b, x: b.Add(x, b.ReduceL2(x, [b.pick([1, 2])])),
    "ReduceLogSumExp": lambda b, x: b.Sub(x, b.ReduceLogSumExp(x, [b.pick([1, 2])])),
    "LayerNormalization": lambda b, x: b.LayerNormalization(x, *b.weights(2, WIDTH)),
}


def _model(b, blocks):
    blocks = [*blocks, *(b.pick(_PLAIN) for _ in range(b.pick([1, 2, 4])))]
    x = "x"
    for at in b.random.permutation(len(blocks)):
        x = blocks[at](b, x)
    read = {name for node in b.nodes for name in node.input}
    dims = {
        "x": ["batch", "length", WIDTH],
        "mask": ["batch", "length"],
        "ids": ["batch", "length"],
    }

    def declared(name, like):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, dims[like])

    inputs = [declared(name, name) for name in dims if name in read]
    outputs = [declared(x, "x"), *(declared(name, "ids") for name in b.outputs)]
    graph = helper.make_graph(b.nodes, "unseen", inputs, outputs, b.constants)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])


def _feeds(model, random, batch, length, scale, *, is_tame):
    x = random.standard_normal((batch, length, WIDTH))
    values = {
        "x": 2.5 * scale * x / np.abs(x).max(),
        "mask": np.arange(length) < random.integers(length * is_tame, length + 1, (batch, 1)),
        "ids": random.integers(0, 100 if is_tame else 50_000, (batch, length)),
    }
    return {each.name: values[each.name].astype(np.float32) for each in model.graph.input}


@dataclass
class Drawn:
    network: Network
    options: dict
    unseen: list[dict]
    limit: float
    run: object
    """Runs a model as the user's application would."""
    unfixed: onnx.ModelProto | None
    """What the user would ship without `fix`, if anything."""


def _drawn(b, model, scales):
    """One small and tame sample. The unseen inputs go to the ends of the profile.

    Their largest value is the sample's, times one of the `scales`.
    """
    random = b.random
    sample = _feeds(model, random, b.pick([1, 2]), b.pick([1, 3, 6]), 1, is_tame=True)
    sizes = [
        (1, 1),
        (4, LONGEST),
        *zip(*random.integers(1, [[5], [LONGEST]], (2, UNSEEN - 2)), strict=True),
    ]
    unseen = [_feeds(model, random, *each, b.pick(scales), is_tame=False) for each in sizes]
    profile = {
        "min_shapes": {"batch": 1, "length": 1},
        "max_shapes": {"batch": 4, "length": LONGEST},
    }
    return Network(model, sample), profile, unseen


def conversion(seed):
    """FP32 to FP16, on a target that really computes in FP16 and on one that does not."""
    b = Builder(seed)
    model = _model(b, [b.pick(_HAZARDS) for _ in range(b.pick([1, 2, 3]))])
    network, profile, unseen = _drawn(b, model, [0.25, 1, 4])
    options = {"convert": "fp16", "target": b.pick(["onnx-reference", "onnxruntime"]), **profile}
    return Drawn(network, options, unseen, FP16_LIMIT, _in_true_fp16, _plainly_converted(model))


def _plainly_converted(model):
    """By ONNX Runtime's converter, which leaves its Casts out of order."""
    plain = convert_float_to_float16(copy.deepcopy(model), keep_io_types=True, op_block_list=[])
    return gs.export_onnx(gs.import_onnx(plain).toposort())


def _in_true_fp16(network):
    return ReferenceEvaluator(network.model).run(None, network.inputs)


def refusal(seed):
    """A runtime that lacks one operator, so that `fix` has to spell it otherwise."""
    b = Builder(seed)
    model = _model(b, [_REFUSABLE[operator := b.pick(list(_REFUSABLE))]])
    network, _, unseen = _drawn(b, model, [1e-3, 1, 30, 300])

    def lacks_it(candidate, _):
        return any(node.op_type == operator for node in candidate.graph.node)

    return Drawn(network, {"check": lacks_it, "repeats": 1}, unseen, FP32_LIMIT, _unoptimised, None)


def _unoptimised(network):
    return run(network, optimised=False)


def optimiser(seed):
    """Two real faults of ONNX Runtime, of which the sample shows only one."""
    network, random = hidden_faults.generate(seed).network, np.random.default_rng(seed)
    is_dynamic = bool(network.model.graph.output[0].type.tensor_type.shape.dim[0].dim_param)

    def other(value, batch, scale):
        if value.ndim == 3:
            shape = (batch if is_dynamic else len(value), *value.shape[1:])
            return (scale * random.standard_normal(shape)).astype(value.dtype)
        is_a_switch = value.size == 1 and value.dtype.kind in "bf" and value.item() in (0, 1)
        return np.full_like(value, random.integers(2)) if is_a_switch else value

    draws = zip(random.integers(1, 6, UNSEEN), random.choice([0.5, 1, 2], UNSEEN), strict=True)
    unseen = [{n: other(e, *draw) for n, e in network.inputs.items()} for draw in draws]
    return Drawn(network, {"target": "onnxruntime"}, unseen, CLEARLY_WRONG, run, network.model)


FAMILIES = (conversion, optimiser, refusal)


@dataclass
class Outcome:
    seed: int
    family: str
    status: str
    error: float | None
    """The worst on the unseen inputs, of what was shipped."""
    is_wrong: bool
    was_wrong: bool
    seconds: float


def _worst_error(drawn, model):
    worst = 0.0
    for feeds in drawn.unseen:
        right = _unoptimised(Network(drawn.network.model, feeds))
        own = drawn.run(Network(model, feeds))
        ids = (pair for pair in zip(own, right, strict=True) if pair[1].ndim == 2)
        worst = max(worst, error(own, right), *(float(not np.array_equal(*each)) for each in ids))
    return worst


def trial(seed, folder):
    family = FAMILIES[seed % len(FAMILIES)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Overflows are what is being looked for.
        drawn, started = family(seed), time.perf_counter()
        model, inputs = drawn.network.model, drawn.network.inputs
        result = onnxreduce.fix(
            model, inputs, output_dir=Path(folder) / str(seed), jobs=1, **drawn.options
        )
        seconds, worst = time.perf_counter() - started, None
        if result.passes:
            shipped = onnx.load(result.file) if result.file else model
            assert interface(shipped) == interface(model)
            worst = _worst_error(drawn, shipped)
        was_wrong = drawn.unfixed is None or _worst_error(drawn, drawn.unfixed) > drawn.limit
    is_wrong = worst is not None and worst > drawn.limit
    return Outcome(seed, family.__name__, result.status, worst, is_wrong, was_wrong, seconds)


def report(outcomes):
    print_header("family", "models", "unusable without fix", "shipped", "wrong", "worst error", "s")
    for family in Counter(each.family for each in outcomes):
        own = [each for each in outcomes if each.family == family]
        errors = [each.error for each in own if each.error is not None]
        before, wrong = sum(e.was_wrong for e in own), sum(e.is_wrong for e in own)
        seconds = f"{np.median([each.seconds for each in own]):.1f}"
        print_row(
            family, len(own), before, len(errors), wrong, f"{max(errors, default=0):.2g}", seconds
        )
    for each in (each for each in outcomes if each.is_wrong or each.error is None):
        print(f"- seed {each.seed}, {each.family}: {each.status}, error {each.error}")


def main():
    outcomes = over_seeds(trial, __doc__, 300)
    report(outcomes)
    return int(any(each.is_wrong for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
