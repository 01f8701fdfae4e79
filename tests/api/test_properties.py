"""What must hold for any graph, tried on seeded random ones."""

import random
import threading

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import onnxreduce
from benchmarks.networks import Network, fixture, splice
from onnxreduce._setup.demo import encoder
from tests.helpers import ort_faults, repro, slow

SHAPE = [2, 16, 16]


def random_network(seed, size=40):
    dice, values = random.Random(seed), np.random.default_rng(seed)
    tensors, nodes = ["x0", "x1"], []
    weights = [numpy_helper.from_array(np.float32(0.5), "half")]

    def add(op, *inputs, outputs=1, **attributes):
        names = [f"t{len(nodes)}_{i}" for i in range(outputs)]
        nodes.append(helper.make_node(op, inputs, names, f"n{len(nodes)}", **attributes))
        return names if outputs > 1 else names[0]

    def weight():
        value = values.standard_normal((16, 16), np.float32) / 4
        weights.append(numpy_helper.from_array(value, f"w{len(weights)}"))
        return weights[-1].name

    def branch(op, captured):
        name = f"{op}{len(nodes)}"
        output = helper.make_tensor_value_info(name, 1, SHAPE)
        return helper.make_graph(
            [helper.make_node(op, [captured], [name], name)], name, [], [output]
        )

    def condition(a):
        return add("Greater", add("ReduceMax", a, keepdims=0), "half")

    recipes = [
        lambda a, b: add(dice.choice(["Tanh", "Relu", "Neg", "Sigmoid"]), a),
        lambda a, b: add(dice.choice(["Add", "Sub", "Max"]), a, b),
        lambda a, b: add("MatMul", a, add("Transpose", weight())),
        lambda a, b: add("Clip", a, "", "half"),
        lambda a, b: add("Reshape", add("Flatten", a), add("Shape", b)),
        lambda a, b: add("Concat", *reversed(add("Split", a, outputs=2, axis=1)), axis=1),
        lambda a, b: add("ConcatFromSequence", add("SplitToSequence", a), axis=0),
        lambda a, b: add(
            "If", condition(a), then_branch=branch("Abs", a), else_branch=branch("Sin", b)
        ),
    ]
    while len(nodes) < size:
        tensors.append(dice.choice(recipes)(dice.choice(tensors[-3:]), dice.choice(tensors)))
    read = {name for node in nodes for name in node.input}
    inputs, outputs = (
        [helper.make_tensor_value_info(name, 1, SHAPE) for name in names]
        for names in (tensors[:2], [name for name in tensors[2:] if name not in read])
    )
    graph = helper.make_graph(nodes, "random", inputs, outputs, weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return Network(model, {name: values.standard_normal(SHAPE, np.float32) for name in tensors[:2]})


def arbitrary_check(net, seed):
    """Fails if either of two sets of nodes is kept, unless a mask is kept without its cure."""
    dice = random.Random(seed)
    *needed, mask, cure = dice.sample([node.name for node in net.model.graph.node], 7)

    def fails(names):
        kept = set(needed[:2]) <= names or set(needed[2:]) <= names
        return kept and (mask not in names or cure in names)

    return lambda model, inputs: fails({node.name for node in model.graph.node})


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return session.run(None, feeds)


@pytest.mark.parametrize("seed", range(10))
def test_any_cut_is_valid_and_gives_the_recorded_values(source_of, seed):
    source, dice = source_of(random_network(seed)), random.Random(seed)
    carved = 0
    for _ in range(15):
        share = dice.random()
        kept = [index for index in source.whole.nodes if dice.random() < share]
        flags = {"idle_support": dice.random() < 0.5, "expose_cuts": dice.random() < 0.5}
        if (candidate := source.whole.keeping(kept, **flags)) is None:
            continue
        carved += 1
        case = source.carve(candidate)
        onnx.checker.check_model(case.model, full_check=True)
        for name, value in zip(candidate.outputs, run(case.model, case.feeds), strict=True):
            np.testing.assert_array_equal(value, source.value(name))
    assert carved


@pytest.mark.parametrize("seed", range(6))
def test_candidates_are_valid_and_the_result_is_1_minimal(tmp_path, source_of, seed):
    net = random_network(seed)
    check, invalid = arbitrary_check(net, seed), []

    def strict(model, inputs):
        try:
            onnx.checker.check_model(model, full_check=True)
            run(model, inputs)
        except Exception as error:
            invalid.append(error)
        return check(model, inputs)

    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, check=strict)
    assert result.minimal and invalid == []
    source = source_of(repro(tmp_path))
    assert check(source.case.model, {})
    for index in source.whole.nodes:
        smaller = source.whole.keeping(source.whole.nodes - {index}, idle_support=True)
        assert smaller is None or not check(source.carve(smaller).model, {})


def outcome(folder):
    return [(folder / name).read_bytes() for name in ("repro.onnx", "inputs.npz")]


@pytest.mark.parametrize("seed", range(4))
def test_one_job_and_four_agree(tmp_path, seed):
    net = random_network(seed)
    for jobs in (1, 4):
        check = arbitrary_check(net, seed)
        onnxreduce.reduce(
            net.model, net.inputs, output_dir=tmp_path / str(jobs), check=check, jobs=jobs
        )
    assert outcome(tmp_path / "1") == outcome(tmp_path / "4")


@ort_faults
@pytest.mark.slow
def test_searching_ahead_of_the_first_check_changes_nothing(tmp_path):
    net = splice(Network(*encoder(np.float32, layers=3)), fixture("layernorm_pow4"), 0.5)
    for jobs in (1, 4):
        options = {"target": "onnxruntime", "jobs": jobs, "diagnose": False}
        assert onnxreduce.reduce(
            net.model, net.inputs, output_dir=tmp_path / str(jobs), **options
        ).minimal
    assert outcome(tmp_path / "1") == outcome(tmp_path / "4")


@ort_faults
@pytest.mark.parametrize("seed", [0, slow(1)])
def test_an_interrupted_run_ends_like_an_unbroken_one(tmp_path, seed):
    net = splice(Network(*encoder(np.float32, layers=2)), fixture("layernorm_pow4"), seed / 2)
    options = {"target": "onnxruntime", "jobs": 1, "diagnose": False}
    unbroken = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path / "a", **options)
    statuses = []
    for limit in (*sorted(random.Random(seed).sample(range(2, unbroken.checks - 1), 2)), 10**6):
        stop = threading.Event()

        def watch(progress, stop=stop, limit=limit):
            if progress.checks >= limit:
                stop.set()

        result = onnxreduce.reduce(
            net.model, net.inputs, output_dir=tmp_path / "b", progress=watch, stop=stop, **options
        )
        statuses.append(result.status)
        assert result.verified
    assert statuses == ["partial", "partial", "reduced"]
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")
    assert result.checks == unbroken.checks
