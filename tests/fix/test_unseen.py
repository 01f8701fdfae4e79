"""What `fix` ships has to be right on inputs that it never saw."""

import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxreduce
from benchmarks import unseen
from benchmarks.networks import FIXTURES, fixture
from onnxreduce._graph.case import Case
from tests.fix.helpers import (
    ORT,
    TRUE_FP16,
    assert_right_when_optimized,
    fix,
    remedies,
    run,
    shipped,
)
from tests.fix.remedies.test_properties import in_double
from tests.helpers import BUILD_ONLY, ROOT, cli, ort_faults, parsed, report

FP16 = {"convert": "fp16", **TRUE_FP16}


def unseen_inputs(name):
    path = FIXTURES / "answers" / f"{name}.unseen.npz"
    return dict(np.load(path)) if path.exists() else fixture(name).inputs


def refusing(operator):
    def has_it(model, _):
        return any(node.op_type == operator for node in model.graph.node)

    return {"check": has_it, "repeats": 1}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rms_overflow", {"convert": "fp16", **ORT}),
        ("argmax_id", FP16),
        ("float_ids", FP16),
        ("nanoseconds", FP16),
        ("masked_softmax", FP16),
        ("size_divisor", {**FP16, "max_shapes": {"x": [1, 100_000]}}),
    ],
)
def test_a_conversion(name, options, tmp_path):
    net, feeds = fixture(name), unseen_inputs(name)
    model = shipped(fix(net, tmp_path, **options), net)
    actual = ReferenceEvaluator(model).run(None, feeds)
    for own, right in zip(actual, run(net.model, feeds, False), strict=True):
        limit = 0 if (right == np.round(right)).all() else 5e-3
        assert np.linalg.norm(own - right) <= limit * np.linalg.norm(right)


def test_a_random_output_keeps_its_size(tmp_path):
    net = fixture("random_out")
    model = shipped(fix(net, tmp_path, **FP16), net)
    own, right = (ReferenceEvaluator(each).run(["y"], net.inputs)[0] for each in (model, net.model))
    assert 0.5 < np.linalg.norm(own) / np.linalg.norm(right) < 2


@ort_faults
@pytest.mark.parametrize("name", ["taken_back", "blind_ones", "in_function"])
def test_a_fault_that_the_sample_hides(name, tmp_path):
    net = fixture(name)
    profile = {"opt_shapes": {"S": 8}, "max_shapes": {"S": 8}} if name == "taken_back" else {}
    result = fix(net, tmp_path, **ORT, **profile)
    assert_right_when_optimized(shipped(result, net), net, unseen_inputs(name))


@ort_faults
def test_a_fault_behind_a_switch_is_mended_though_the_sample_passes(tmp_path):
    net = parsed(
        """g (float[2,8,8] x, float[8] v, bool on) => (float[2,8] y) <float zero = {0}> {
            t = Transpose<perm=[0,2,1]>(x)  p = MatMul(t, v)  y = Where(on, p, zero) }""",
        on=False,
    )
    result = fix(net, tmp_path, **ORT)
    assert_right_when_optimized(shipped(result, net), net, {**net.inputs, "on": np.array(True)})
    mended = [each.description for each in result.further_inputs if each.outcome == "mended"]
    assert mended == ["'on' switched over"]


@ort_faults
def test_check_runs_the_corners_of_the_profile_beside_given_inputs():
    net = parsed(
        """g (float[2,S,S] x, float[S] v) => (float[2,S] y) {
            t = Transpose<perm=[0,2,1]>(x)  y = MatMul(t, v) }""",
        x=[[[1]], [[2]]],
        v=[3],
    )
    assert not onnxreduce.check(net.model, net.inputs, **ORT).fails
    assert onnxreduce.check(
        net.model, net.inputs, opt_shapes={"S": 8}, max_shapes={"S": 8}, **ORT
    ).fails


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("definition_softplus", "Softplus"),
        ("definition_layernorm", "LayerNormalization"),
        ("grid_far", "GridSample"),
    ],
)
def test_a_rewrite(name, operator, tmp_path):
    net, feeds = fixture(name), unseen_inputs(name)
    model = shipped(fix(net, tmp_path, **refusing(operator)), net)
    # ONNX Runtime takes the wrong border for a grid of 3e38.
    with np.errstate(over="ignore"):
        (own,), right = run(model, feeds, False), in_double(Case(net.model, {}), feeds)
    assert np.linalg.norm(own - right) <= 1e-3 * np.linalg.norm(right)


def test_an_input_that_only_overflows_beyond_the_headroom_is_reported_and_costs_nothing(tmp_path):
    net = parsed("g (float[8] x) => (float[8] y) { e = Exp(x)  y = Log(e) }", x=np.arange(8) + 0.5)
    result = fix(net, tmp_path, **FP16)
    (larger,) = (each for each in result.further_inputs if "as large" in each.description)
    assert (result.status, larger.outcome, remedies(result)) == ("fixed", "set-aside", [])
    assert "beyond the headroom" in (tmp_path / "out" / "report.md").read_text()


def test_a_square_has_room_for_inputs_that_are_4_times_as_large(tmp_path):
    text = "g (float[8] x) => (float[8] y) { q = Mul(x, x)  y = Sqrt(q) }"
    model = shipped(fix(net := parsed(text, x=np.arange(8) + 90.5), tmp_path, **FP16), net)
    larger = 4 * net.inputs["x"]
    np.testing.assert_allclose(ReferenceEvaluator(model).run(None, {"x": larger})[0], larger, 2e-3)


def test_a_conversion_is_judged_with_no_gpu(tmp_path):
    net = parsed("g (float[8] x) => (float[8] y) { e = Exp(x)  y = Log(e) }", x=np.arange(8) + 9.5)
    model = shipped(fix(net, tmp_path, convert="fp16", **BUILD_ONLY), net)
    np.testing.assert_allclose(
        ReferenceEvaluator(model).run(None, net.inputs)[0], net.inputs["x"], 2e-3
    )


def test_an_output_that_is_lost_beside_its_twin(tmp_path):
    python = ["env", f"PYTHONPATH={ROOT / 'tests/fix/lost_output'}", sys.executable]
    result = fix(net := fixture("twin_outputs"), tmp_path, target_python=python, **TRUE_FP16)
    assert shipped(result, net) and remedies(result) == ["own-output"]


@pytest.mark.slow
def test_a_model_that_needs_another_output_is_not_called_fixed(tmp_path):
    text = "g (float[2] x) => (float[2] y) { t = Sin(x)  y = Cos(t) }"
    model, inputs = parsed(text).save(tmp_path)
    (script := tmp_path / "fused.py").write_text(
        "import sys, onnx\ngraph = onnx.load(sys.argv[1]).graph\n"
        "sys.exit({'Sin', 'Cos'} <= {e.op_type for e in graph.node} and len(graph.output) == 1)"
    )
    check, out = f"{sys.executable} {script} {{model}}", tmp_path / "out"
    cli("fix", model, "--inputs", inputs, "-o", out, "--repeats", 1, "--check", check, expect=3)
    assert report(out)["status"] == "extra-outputs" and not (out / "fixed.onnx").exists()
    assert len(onnx.load(out / "extra_outputs.onnx").graph.output) == 2


@pytest.mark.parametrize("seed", [2, 39, 5160])
def test_the_benchmark(seed, tmp_path):
    outcome = unseen.trial(seed, tmp_path)
    assert (outcome.status, outcome.is_wrong) == ("fixed", False)
