"""Models that are easy to pass though they are wrong, or to blame for the wrong reason."""

import sys

import numpy as np
import pytest
from onnx.numpy_helper import from_array

import onnxreduce
from benchmarks.networks import FIXTURES
from onnxreduce._core.words import ONLY_BUILT
from onnxreduce._judge import reach
from onnxreduce._judge.reach import explains
from tests.helpers import BUILD_ONLY, ROOT, operators, ort_faults, parsed, repro, rtx_faults
from tests.report.reports import run_script

ON_ORT, ON_THE_EVALUATOR = {"target": "onnxruntime"}, {"target": "onnx-reference"}
FAULTY = ROOT / "tests" / "api" / "faulty_evaluator"
ON_A_FAULTY_EVALUATOR = {
    **ON_THE_EVALUATOR,
    "target_python": ["env", f"PYTHONPATH={FAULTY}", sys.executable],
    "diagnose": False,
}


def files(name):
    return FIXTURES / "answers" / f"{name}.onnx", FIXTURES / "answers" / f"{name}.npz"


def reduce(net, folder, **options):
    return onnxreduce.reduce(net.model, net.inputs, output_dir=folder, **options)


@ort_faults
def test_a_tie_at_a_quantize_excuses_no_other_error(tmp_path):
    result = onnxreduce.reduce(*files("gate_int8"), output_dir=tmp_path, diagnose=False, **ON_ORT)
    assert (operators(tmp_path), result.attribution) == (["Transpose", "MatMul"], "confirmed")


@pytest.mark.parametrize("name", ["gate_float", "cls_int8"])
def test_a_near_tie_excuses_no_loss_against_the_float_model(name):
    float_model = FIXTURES / "answers" / f"{name}.float.onnx"
    result = onnxreduce.check(*files(name), reference_model=float_model, **ON_ORT)
    assert result.fails and result.conversion.is_harmful


def test_smaller_shapes_do_not_slip_into_another_fault_of_the_same_node(tmp_path):
    onnxreduce.reduce(*files("two_faults_one_node"), output_dir=tmp_path, **ON_A_FAULTY_EVALUATOR)
    (row,) = repro(tmp_path).inputs.values()
    assert operators(tmp_path) == ["Softmax"] and row.shape[0] == 1 and row.shape[1] > 32


def test_rounder_values_do_not_either(tmp_path):
    net = parsed("g (float[3] x) => (float[3] y) <float[3] w = {9.7, 2.2, 3.1}> { y = Mul(x, w) }")
    reduce(net, tmp_path, **ON_A_FAULTY_EVALUATOR)
    assert np.frombuffer(repro(tmp_path).model.graph.initializer[0].raw_data, "f4").max() > 9


@ort_faults
def test_a_model_that_stays_whole_is_not_confirmed(tmp_path):
    whole = FIXTURES / "onnxruntime" / "transpose_matvec"
    paths = (whole.with_suffix(each) for each in (".onnx", ".npz"))
    result = onnxreduce.reduce(*paths, output_dir=tmp_path, diagnose=False, **ON_ORT)
    assert result.minimal and result.attribution is None


@rtx_faults
def test_an_engine_for_one_value_of_an_input_is_no_silent_pass(tmp_path):
    model, inputs = files("cumsum_axis_input")
    result = onnxreduce.check(model, inputs, **BUILD_ONLY)
    assert not result.fails and "only for the sample's value of 'axis'" in result.notes[0]
    assert onnxreduce.check(model, inputs, min_values={"axis": [0]}, **BUILD_ONLY).fails

    samples = [{**np.load(inputs), "axis": np.array(axis)} for axis in (1, 0)]
    assert onnxreduce.check(model, samples, min_values={"axis": [1]}, **BUILD_ONLY).fails
    with pytest.raises(onnxreduce.InputError, match="Swap them"):
        onnxreduce.check(model, inputs, min_values={"axis": [1]}, max_values={"axis": [0]})
    result = onnxreduce.reduce(model, samples, output_dir=tmp_path, anonymize=True, **BUILD_ONLY)
    assert operators(tmp_path) == ["CumSum"] and result.diagnosis.verdict == "unsupported"
    assert "Make that a constant" in result.diagnosis.summary
    assert run_script(tmp_path).returncode == 1 and onnxreduce.verify(tmp_path).fails


@rtx_faults
def test_samples_that_differ_in_a_size_share_one_engine():
    net = parsed("g (float[1] x, int64[1] n) => (float[N] y) { y = Expand(x, n) }")
    samples = [{**net.inputs, "n": np.array([size])} for size in (2, 5)]
    result = onnxreduce.check(net.model, samples, **BUILD_ONLY)
    assert not result.fails and result.notes == (ONLY_BUILT,)


def test_nan_that_the_model_makes_is_its_own_problem(tmp_path):
    net = parsed(
        "g (float[4,4] x) => (int64[4,1] y) { a = Asin(x) y = ArgMin<axis=1>(a) }",
        x=[[0.5, 2, -0.5, 0.1]] * 4,
    )
    found = reduce(net, tmp_path, **ON_THE_EVALUATOR).diagnosis
    assert (
        found.verdict == "model-problem" and "With finite numbers in their place" in found.summary
    )


def test_a_reference_that_is_the_less_exact_side_is_no_bug(tmp_path):
    net = parsed("g (float[2] x) => (float[2] y) { y = Sigmoid(x) }", x=[-16, -16.5])
    found = reduce(net, tmp_path, **ON_THE_EVALUATOR).diagnosis
    assert found.verdict == "precision-loss" and found.summary.startswith("Sigmoid")


def test_a_missing_fp64_kernel_is_made_up_for(tmp_path):
    text = "g (double[4,64] x) => (double[4,64] y) { a = Atan(x) y = Softmax(a) }"
    net = parsed(text)
    result = onnxreduce.check(net.model, net.inputs, **ON_THE_EVALUATOR)
    assert not result.fails and "FP64 computed in FP32" in result.notes[0]
    result = reduce(net, tmp_path / "cut", **ON_A_FAULTY_EVALUATOR)
    assert (operators(tmp_path / "cut"), result.stand_in) == (["Softmax"], "")


def test_fp32_stands_in_for_no_model_that_overflows_it():
    text = "g (double[2] x) => (double[2] y) { a = Atan(x) e = Exp(x) y = Mul(a, e) }"
    net = parsed(text, x=[100, 101])
    with pytest.raises(onnxreduce.InputError, match="NOT_IMPLEMENTED"):
        onnxreduce.check(net.model, net.inputs, **ON_THE_EVALUATOR)


def test_a_node_that_makes_an_inf_is_still_blamed_for_its_other_values():
    text = """g (float[3] x, float[3] w) => (float[3] y) { p = Mul(x, w) y = Tanh(p) }"""
    net = parsed(text, x=[3e38, 0.01, 0.02], w=[10, 2, 3])
    assert (
        onnxreduce.diagnose(net.model, net.inputs, **ON_A_FAULTY_EVALUATOR).verdict == "runtime-bug"
    )


def test_the_evaluator_stands_in_for_a_missing_kernel_but_not_for_itself():
    old = parsed("g (float[2] x) => (float[2] y) { y = Add(x, x) }", 5)
    with pytest.raises(onnxreduce.InputError, match="NOT_IMPLEMENTED"):
        onnxreduce.check(old.model, old.inputs, **ON_THE_EVALUATOR)
    result = onnxreduce.check(old.model, old.inputs, **ON_ORT)
    assert "the reference is onnx.reference" in result.notes[0]


@rtx_faults
def test_int8_without_qdq_is_unsupported_whatever_the_error_calls_itself():
    net = parsed("g (int8[2,2] a, int8[2] b) => (bool[2,2] y) { y = Equal(a, b) }")
    assert onnxreduce.diagnose(net.model, net.inputs, **BUILD_ONLY).verdict == "unsupported"


@pytest.mark.parametrize("are_constants", [False, True])
def test_nodes_that_are_each_right_are_no_bug_even_if_the_noise_misses_it(
    tmp_path, monkeypatch, are_constants
):
    # The probes explain only what is held to no tolerance, as single nodes are.
    monkeypatch.setattr(reach, "explains", lambda *given: not given[3].rel_l2 and explains(*given))
    text = "g (float[64] x, float far) => (float[64] y) { e = Erf(x) m = Mul(e, far) y = Sin(m) }"
    net = parsed(text, far=1e7)
    if are_constants:
        del net.model.graph.input[:]
        net.model.graph.initializer.extend(from_array(v, name) for name, v in net.inputs.items())
        net.inputs.clear()
    found = reduce(net, tmp_path, keep_values=True, **ON_THE_EVALUATOR).diagnosis
    assert found.verdict == "precision-loss"


def test_a_small_fault_that_a_later_node_amplifies_is_a_bug(tmp_path):
    text = """g (float[33] x, float far) => (float[33] y) {
        p = Softmax(x) m = Div(p, far) y = Sin(m) }"""
    net = parsed(text, x=[*np.linspace(0, 1, 32), -6], far=1e-3)
    options = {**ON_A_FAULTY_EVALUATOR, "diagnose": True, "keep_values": True}
    assert reduce(net, tmp_path, **options).diagnosis.verdict == "runtime-bug"


def test_a_sum_that_overflows_is_the_models_problem(tmp_path):
    net = parsed("g (int64[2,2] x) => (int64[1,1] y) { y = ReduceSum(x) }", x=[[-(2**63)] * 2] * 2)
    assert reduce(net, tmp_path, **ON_THE_EVALUATOR).diagnosis.verdict == "model-problem"


@ort_faults
def test_activations_that_onnx_runtime_does_quantise_are_still_rounding():
    weights = ",".join(map(str, np.random.default_rng(0).integers(-100, 100, 64 * 8)))
    text = f"""g (float[16,64] x) => (float[16,8] y)
        <int8[64,8] w = {{{weights}}}, float s = {{0.1}}>
        {{ d = DequantizeLinear(w, s) y = MatMul(x, d) }}"""
    net = parsed(text, 21)
    result = onnxreduce.check(net.model, net.inputs, atol=1e-3, **ON_ORT)
    assert [each.rounding for each in result.failures] == [True]
