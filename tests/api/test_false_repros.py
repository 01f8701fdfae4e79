"""Failures that are not the model's own, or are no bug, must never be reported as its bug."""

import itertools
import random
import threading

import numpy as np
import pytest
from onnx import numpy_helper

import onnxreduce
from onnxreduce._graph import protos
from tests.helpers import operators, ort_faults, parsed, repro

# ONNX Runtime fuses Add and this LayerNormalization wrongly, but only if nothing else needs `s`.
BLOCKED_FUSION = "c = Cos(x) s = Add(x, c) l = LayerNormalization<axis=1>(s, w, w)"
REAL_FAULT = "t = Transpose<perm=[0,2,1]>(r) y = MatMul(t, v)"


def blocked(outputs, rest):
    inputs = "float[2,8,8] x, float[8] v, float[8] w"
    return parsed(f"g ({inputs}) => ({outputs}) {{ {BLOCKED_FUSION} {rest} }}", opset=19)


@ort_faults
@pytest.mark.parametrize(
    ("outputs", "rest"),
    [("float[2,8] y", "r = Mul(l, s)"), ("float[2,8] y, float[2,8,8] s", "r = Mul(l, x)")],
    ids=["second reader", "output"],
)
def test_a_fault_that_a_cut_sets_off_is_set_aside(tmp_path, outputs, rest):
    net = blocked(outputs, f"{rest} {REAL_FAULT}")
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, target="onnxruntime")
    assert operators(tmp_path) == ["Transpose", "MatMul"]
    assert result.minimal and all(each.verified for each in result.diagnosis.workarounds)
    assert any("is not what makes the original" in note for note in result.notes)
    assert [each.nodes for each in result.other_failures] == [2]


@ort_faults
def test_a_second_reader_that_blocks_nothing_still_goes(tmp_path):
    rest = f"r = Mul(l, s) {REAL_FAULT} z = Sin(t)"
    net = blocked("float[2,8] y, float[2,8,8] z", rest)
    onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, target="onnxruntime")
    assert operators(tmp_path) == ["Transpose", "MatMul"]


def test_a_stop_never_returns_to_the_fault_that_was_set_aside(tmp_path):
    net = parsed(
        """g (float[256] x) => (float[256] y, float[256] z)
        { s = Sin(x) e = Exp(s) y = Add(e, s) z = Cos(x) }"""
    )
    stop, phases = threading.Event(), set()

    def check(model, inputs):
        present = {node.op_type for node in model.graph.node}
        is_blocked = "Add" in present or "s" in [each.name for each in model.graph.output]
        # It needs a size of its own, so that the journal cannot answer the last pass.
        is_real = len(present) == 4 and inputs["x"].size >= 4
        return is_real or ({"Sin", "Exp"} <= present and not is_blocked)

    def progress(now):
        if "surroundings" in phases and now.phase != "surroundings" and now.nodes < 4:
            stop.set()
        phases.add(now.phase)

    options = {"check": check, "progress": progress, "stop": stop}
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, **options)
    assert stop.is_set() and len(result.nodes) == 4


@ort_faults
def test_a_stop_before_the_search_ends_sets_it_aside_too(tmp_path):
    net = blocked("float[2,8] y", f"r = Mul(l, s) {REAL_FAULT}")
    stop = threading.Event()

    def progress(now):
        if now.phase == "shapes":
            stop.set()

    options = {"target": "onnxruntime", "output_dir": tmp_path}
    result = onnxreduce.reduce(net.model, net.inputs, progress=progress, stop=stop, **options)
    assert result.status == "partial" and result.verified
    assert {"Transpose", "MatMul"} <= set(operators(tmp_path))
    assert any("is not what makes the original" in note for note in result.notes)
    onnxreduce.reduce(net.model, net.inputs, **options)
    assert operators(tmp_path) == ["Transpose", "MatMul"]


def in_a_body(kind, nodes):
    """A network whose nodes turn `v` into `w`, inside an If or a Loop."""
    around = {
        "If": f"""y = If(yes) <then_branch = a () => (float[8] w) {{ v = Abs(x) {nodes} }},
            else_branch = b () => (float[8] n) {{ n = Relu(x) }}>""",
        "Loop": f"""y = Loop(two, yes, x) <body = a (int64 i, bool go, float[8] v)
            => (bool go, float[8] w) {{ {nodes} }}>""",
    }
    constants = "bool yes = {1}, int64 two = {2}"
    return parsed(f"g (float[8] x) => (float[8] y) <{constants}> {{ {around[kind]} }}")


def has_the_real_fault(model):
    bodies = protos.all_graphs(model)[1:]
    return any({"Tanh", "Exp"} <= {node.op_type for node in body.node} for body in bodies)


def real_in_a_body_or_fused(model, inputs):
    """Sin would fuse wrongly with an Exp that alone reads it."""
    return has_the_real_fault(model) or any(
        [each.op_type for each in graph.node if node.output[0] in each.input] == ["Exp"]
        and node.output[0] not in [each.name for each in graph.output]
        for graph in protos.all_graphs(model)
        for node in graph.node
        if node.op_type == "Sin"
    )


@pytest.mark.parametrize("kind", ["If", "Loop"])
@pytest.mark.parametrize(
    "nodes",
    [
        "s = Sin(v) t = Tanh(s) w = Exp(t)",
        "t = Tanh(v) s = Sin(t) e = Exp(s) w = Add(e, s)",
        "s = Sin(v) e = Exp(s) a = Add(e, s) w = Tanh(a)",
        "k = Constant<value = float[8] {1,2,3,4,5,6,7,8}>() t = Tanh(k) m = Mul(t, v) w = Exp(m)",
    ],
    ids=["bypass", "reader below the fault", "reader above the fault", "constants"],
)
def test_shrinking_a_body_in_place_keeps_its_own_fault(tmp_path, kind, nodes):
    net = in_a_body(kind, nodes)
    options = {"check": real_in_a_body_or_fused, "output_dir": tmp_path}
    result = onnxreduce.reduce(net.model, net.inputs, **options)
    assert sorted(node.op_type for node in result.nodes) == ["Exp", kind, "Tanh"]


@pytest.mark.parametrize("seed", range(6))
def test_a_random_body_keeps_its_own_fault_wherever_the_run_stops(tmp_path, seed):
    choose = random.Random(seed)
    blocks = ["{y} = Tanh({x})", "{y}s = Sin({x}) {y}e = Exp({y}s) {y} = Add({y}e, {y}s)"]
    blocks += choose.choices(["{y} = Atan({x})", "{y} = Mul({x}, v)", "{y} = Add({x}, v)"], k=3)
    choose.shuffle(blocks)
    names = itertools.pairwise(["v", "t1", "t2", "t3", "t4", "w"])
    nodes = " ".join(block.format(x=x, y=y) for block, (x, y) in zip(blocks, names, strict=True))
    net = in_a_body(choose.choice(["If", "Loop"]), nodes)
    stop, last_check = threading.Event(), choose.randint(6, 20)

    def progress(now):
        if now.checks >= last_check:
            stop.set()

    options = {"check": real_in_a_body_or_fused, "progress": progress, "stop": stop}
    onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, **options)
    assert has_the_real_fault(repro(tmp_path).model)


def test_bodies_that_use_the_same_names_are_told_apart(tmp_path):
    body = "b (int64 i, bool go, float[8] v) => (bool go, float[8] w) {{ s = {}(v) w = Exp(s) }}"
    net = parsed(
        f"""g (float[8] x) => (float[8] y) <bool yes = {{1}}, int64 two = {{2}}> {{
          a = Loop(two, yes, x) <body = {body.format("Cos")}>
          y = Loop(two, yes, a) <body = {body.format("Sin")}> }}"""
    )
    options = {"check": real_in_a_body_or_fused, "output_dir": tmp_path}
    result = onnxreduce.reduce(net.model, net.inputs, **options)
    assert operators(tmp_path) == ["Sin", "Exp"]
    assert not any("is not what makes the original" in note for note in result.notes)


@ort_faults
def test_a_healthy_model_under_tight_tolerances_does_not_slip_into_it(tmp_path):
    net = blocked("float[2,8,8] y", "r = Mul(l, s) e = Erf(r) n = Neg(e) y = Softmax(n)")
    options = {"target": "onnx-reference", "atol": 1e-9, "rtol": 1e-9}
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, **options)
    assert (result.status, result.diagnosis.verdict) == ("no-local-culprit", "precision-loss")


@ort_faults
def test_a_fault_that_a_bypass_would_set_off_is_not_taken(tmp_path):
    # Without the Softmax, two Q/DQ pairs meet, and ONNX Runtime merges them wrongly.
    net = parsed(
        """g (float[16,10] x) => (float[16,10] y)
        <float s = {0.03}, int8 z = {5}, float t = {0.00392157}, int8 u = {-128}> {
          q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) m = Softmax(d)
          r = QuantizeLinear(m, t, u) y = DequantizeLinear(r, t, u) }"""
    )
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, target="onnxruntime")
    assert "Softmax" in operators(tmp_path) and "one step" in result.diagnosis.summary


@ort_faults
def test_steps_are_counted_at_a_quantize_that_ends_the_model():
    net = parsed(
        """g (uint8[16,10] q) => (uint8[16,10] y)
        <float s = {0.03}, uint8 z = {0}, float t = {0.00392157}> {
          d = DequantizeLinear(q, s, z) m = Softmax(d) y = QuantizeLinear(m, t, z) }""",
        q=np.random.default_rng(0).integers(0, 256, (16, 10)),
    )
    found = onnxreduce.diagnose(net.model, net.inputs, target="onnxruntime")
    assert [e.data["steps"] for e in found.experiments if e.name == "quantization"] == [1]


STEP = "e = Exp(x) l = Log(e) m = Mul(l, k) r = Round(m)"


@pytest.mark.parametrize(
    "text",
    [
        f"(float16[4096] y) {{ {STEP} y = Identity(r) }}",
        f"(seq(float16[4096]) y) {{ {STEP} y = SequenceConstruct(x, r) }}",
        f"""(float16[4096] y) <bool yes = {{1}}> {{ y = If(yes) <
          then_branch = a () => (float16[4096] r) {{ {STEP} }},
          else_branch = b () => (float16[4096] n) {{ n = Neg(x) }}> }}""",
        f"""(float16[4096] y) {{ y = local.F(x, k) }}
        <domain: "local", opset_import: ["" : 17]> F (x, k) => (r) {{ {STEP} }}""",
    ],
    ids=["flat", "sequence", "branch", "function"],
)
def test_rounding_at_a_step_is_no_failure_wherever_it_sits(text):
    net = parsed(f"g (float16[4096] x, float16[1] k) => {text}", k=[20])
    assert not onnxreduce.check(net.model, net.inputs, target="onnx-reference").fails
    exact = onnxreduce.check(net.model, net.inputs, target="onnx-reference", atol=0.5)
    assert [each.rounding for each in exact.failures] == [True]


def test_a_product_with_quantised_weights_alone_passes():
    net = parsed(
        """g (float[4,128] x) => (float[4,64] y) <float s = {0.01}>
        { w = DequantizeLinear(q, s) y = MatMul(x, w) }""",
        opset=21,
    )
    weights = np.random.default_rng(0).integers(-127, 127, (128, 64), np.int8)
    net.model.graph.initializer.append(numpy_helper.from_array(weights, "q"))
    assert not onnxreduce.check(net.model, net.inputs, target="onnxruntime").fails


def test_an_unsorted_top_k_is_the_models_problem(tmp_path):
    net = parsed(
        """g (float[4,64] x) => (float[4,16] y) <int64[1] k = {16}>
        { a = Abs(x) y, i = TopK<sorted=0>(a, k) }"""
    )
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, target="onnx-reference")
    assert result.diagnosis.verdict == "model-problem"


def test_the_evaluator_is_no_judge_of_itself():
    net = parsed("g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax<axis=1>(x) }", opset=11)
    if not onnxreduce.check(net.model, net.inputs, target="onnx-reference").fails:
        pytest.skip("this release of onnx has the old Softmax right")
    found = onnxreduce.diagnose(net.model, net.inputs, target="onnx-reference")
    assert found.verdict == "unknown" and "ONNX Runtime" not in found.summary


def real_or(other_fault):
    """The model's own fault needs Sin, Exp and Tanh, and at least 4 values."""

    def check(model, inputs):
        present = {node.op_type for node in model.graph.node}
        is_real = {"Sin", "Exp", "Tanh"} <= present and inputs["x"].size >= 4
        return is_real or ("Exp" in present and other_fault(model, inputs))

    return check


THREE_NEEDED = "g (float[8,8] x) => (float[8,8] y) { s = Sin(x) e = Exp(s) t = Tanh(e) y = Neg(t) }"
OTHER_FAULTS = {
    "constant folding": lambda model, inputs: not inputs,
    "a size of one": lambda model, inputs: any(1 in each.shape for each in inputs.values()),
    "whole numbers": lambda model, inputs: "x" in inputs and not np.any(inputs["x"] % 1),
}


@pytest.mark.parametrize("name", OTHER_FAULTS)
def test_a_fault_that_needs_other_bindings_shapes_or_values_is_not_taken(tmp_path, name):
    net, check = parsed(THREE_NEEDED), real_or(OTHER_FAULTS[name])
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, check=check)
    written = repro(tmp_path)
    assert result.minimal and operators(tmp_path) == ["Sin", "Exp", "Tanh"]
    assert written.inputs["x"].size == 4
    # Once the model's own fault is fixed, the repro must pass.
    assert not OTHER_FAULTS[name](written.model, written.inputs)


def test_a_fault_that_needs_static_shapes_is_not_taken(tmp_path):
    def is_static(model, inputs):
        dims = (dim for each in model.graph.input for dim in protos.dims(each.type))
        return all(isinstance(dim, int) for dim in dims)

    net = parsed(THREE_NEEDED.replace("8,8", "N,8"))
    onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, check=real_or(is_static))
    assert operators(tmp_path) == ["Sin", "Exp", "Tanh"]
    assert not is_static(repro(tmp_path).model, None)


@pytest.mark.parametrize("last_check", range(14, 40, 5))
def test_a_stop_while_shapes_shrink_keeps_the_models_own_nodes(tmp_path, last_check):
    net, stop = parsed(THREE_NEEDED), threading.Event()

    def progress(now):
        if now.checks >= last_check:
            stop.set()

    options = {"check": real_or(OTHER_FAULTS["a size of one"]), "progress": progress, "stop": stop}
    onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, **options)
    assert operators(tmp_path) == ["Sin", "Exp", "Tanh"]
