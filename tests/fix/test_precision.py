"""FP16 overflow, --convert, pinned layers and Q/DQ pairs that lose too much."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import TensorProto, load
from onnx.reference import ReferenceEvaluator
from typer.testing import CliRunner

import onnxreduce
from benchmarks.networks import FIXTURES, Network
from onnxreduce._batch.outcome import record_of_a_fix
from onnxreduce._cli import show
from onnxreduce._cli.app import app
from onnxreduce._core.options import Options
from onnxreduce._fix.report import headline
from tests.api.test_conversion import cnn, nodes_of, quantized, rescaled
from tests.batch.records import waiting
from tests.fix.helpers import ORT, TRUE_FP16, fix, remedies, run, shipped
from tests.helpers import parsed

RMS_NORM = """g (float[n,8] x) => (float[n,8] y) <float two = {2}, float eps = {1e-6}> {
    [first] a = Relu(x)  [square] q = Pow(a, two)  [mean] m = ReduceMean<axes = [1]>(q)
    [add] e = Add(m, eps)  [root] r = Sqrt(e)  [div] d = Div(a, r)  [last] y = Tanh(d)
}"""
SOFTPLUS = """g (float[8] x) => (float[8] y) <float one = {1}> {
    [first] a = Relu(x)  [exp] e = Exp(a)  [add] s = Add(e, one)
    [log] l = Log(s)  [last] y = Neg(l)
}"""


def samples(shape, *peaks):
    random = np.random.default_rng(0)
    return [{"x": np.float32(random.uniform(0.5, 1, shape) * peak)} for peak in peaks]


def error_in_true_fp16(model, net, feeds):
    (actual,), (expected,) = (
        ReferenceEvaluator(model).run(None, feeds),
        run(net.model, feeds, False),
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_two_overflows_are_both_fixed_though_each_sample_has_one(tmp_path):
    path = FIXTURES / "answers" / "two_overflows.onnx"
    net = Network(load(path), path.with_suffix(""))
    result = fix(net, tmp_path, **TRUE_FP16)
    shipped(result, net)
    assert result.samples == 2 and result.error_after < 5e-3
    assert not onnxreduce.check(result.file, net.inputs, **TRUE_FP16).fails


def test_a_conversion_has_room_for_larger_inputs_than_it_saw(tmp_path):
    net = parsed(RMS_NORM)
    result = fix(net, tmp_path, samples((2, 8), 200), convert="fp16", **TRUE_FP16)
    model = shipped(result, net)
    assert error_in_true_fp16(model, net, samples((5, 8), 390)[0]) < 5e-3
    assert not {"first", "last"} & set(result.fp32_nodes)
    block_list = json.loads((tmp_path / "out" / "fp32_nodes.json").read_text())
    assert block_list == ["square", "mean", "add", "root"]
    assert not (tmp_path / "out" / "trtexec_flags.txt").exists()  # No parser named the layers.


def test_what_cannot_be_rescaled_stays_in_fp32_and_samples_are_held_back(tmp_path):
    net = parsed(SOFTPLUS)
    result = fix(net, tmp_path, samples(8, 20, 21, 22, 23), convert="fp16", **TRUE_FP16)
    shipped(result, net)
    assert result.fp32_nodes == ("exp", "add", "log")
    assert (result.held_back.samples, result.held_back.failed) == ((4,), ())
    assert result.held_back.error < 5e-3


def test_a_held_back_sample_that_fails_joins_the_search_and_is_said_to(tmp_path):
    net, given = parsed(SOFTPLUS), samples(8, 1, 20)
    result = fix(net, tmp_path, given, convert="fp16", **TRUE_FP16)
    assert error_in_true_fp16(shipped(result, net), net, given[1]) < 5e-3
    assert (result.held_back.samples, result.held_back.failed) == ((), (2,))
    assert "not used to find the fix" not in (tmp_path / "out" / "report.md").read_text()


def test_only_the_nodes_whose_rounding_matters_stay_in_fp32(tmp_path):
    net = parsed(
        """g (float[64] x) => (float[64] y) <float k = {300}> {
            [grow] a = Mul(x, k)  [sin] s = Sin(a)  [abs] b = Abs(s)  [last] y = Exp(b)
        }"""
    )
    result = fix(net, tmp_path, convert="fp16", **TRUE_FP16)
    assert error_in_true_fp16(shipped(result, net), net, net.inputs) < 5e-3
    assert (result.fp32_nodes, result.minimal) == (("grow", "sin"), True)


@pytest.mark.parametrize(("kind", "element"), [("fp16", "FLOAT16"), ("bf16", "BFLOAT16")])
def test_a_harmless_conversion_needs_no_change(kind, element, tmp_path):
    net = parsed("g (float[8] x) => (float[8] y) <float k = {3}> { a = Abs(x)  y = Mul(a, k) }")
    result = fix(net, tmp_path, convert=kind, **TRUE_FP16)
    (weight,) = shipped(result, net).graph.initializer
    assert TensorProto.DataType.Name(weight.data_type) == element
    assert not (result.changes or result.fp32_nodes)


def test_saved_outputs_get_the_tolerance_of_the_conversion(tmp_path):
    net = parsed("g (float[8] x) => (float[8] y) { a = Abs(x)  y = Sqrt(a) }")
    np.savez(saved := tmp_path / "y.npz", y=np.sqrt(np.abs(net.inputs["x"])))
    result = fix(net, tmp_path, convert="fp16", expected=[saved], **TRUE_FP16)
    assert (result.status, result.fp32_nodes) == ("fixed", ())


def test_other_saved_outputs_under_the_same_name_start_afresh(tmp_path):
    net = parsed("g (float[8] x) => (float[8] y) { y = Abs(x) }")
    for factor in (1, 1.00001):
        np.savez(saved := tmp_path / "y.npz", y=np.abs(net.inputs["x"]) * np.float32(factor))
        result = fix(net, tmp_path, convert="fp16", expected=[saved], **TRUE_FP16)
    assert any("held a different run" in note for note in result.notes)


def test_the_report_says_what_was_not_compared_and_that_it_is_private(tmp_path):
    net = parsed("g (float[8] x) => (float[8] y, float[8] z) { y = Abs(x)  z = Exp(x) }")
    fix(net, tmp_path, convert="fp16", outputs=["y"], anonymize=True, **TRUE_FP16)
    text = (tmp_path / "out" / "report.md").read_text()
    assert "Only 'y' was compared" in text and "your model's own names" in text


def test_an_unused_input_with_a_default_stays(tmp_path):
    net = parsed(
        """g (float16[8] x, float16[1] spare) => (float16[8] y) <float16[1] spare = {0}> {
            e = Exp(x)  y = Log(e)
        }""",
        x=np.arange(8, 16),
    )
    model = shipped(fix(net, tmp_path, {"x": net.inputs["x"]}, **TRUE_FP16), net)
    assert [each.name for each in model.graph.initializer] == ["spare"]


def test_a_weakly_typed_build_gets_layer_precisions(classic, tmp_path, monkeypatch):
    classic("10")
    net = parsed(SOFTPLUS)
    result = fix(net, tmp_path, samples(8, 20), fp16=True, repeats=1)
    assert shipped(result, net).graph.node == net.model.graph.node
    assert result.settings["layer_precisions"] == dict.fromkeys(("exp", "add", "log"), "fp32")
    flags = (tmp_path / "out" / "trtexec_flags.txt").read_text()
    assert flags.startswith("--fp16 --precisionConstraints=obey --layerPrecisions=exp:fp32,add:")
    options = {"fp16": True, "repeats": 1, **result.settings}
    assert not onnxreduce.check(result.file, samples(8, 20), **options).fails
    assert not result.passes
    assert headline(result) == "Passes only if your build changes. Set the layer precisions"

    task = SimpleNamespace(record=waiting("a"), job=SimpleNamespace(options=Options()))
    assert record_of_a_fix(task, replace(result, faults=())).is_failing
    monkeypatch.setattr(show, "style", show.style)  # The command sets its own.
    monkeypatch.setattr(onnxreduce, "fix", lambda *_, **__: result)
    assert CliRunner().invoke(app, ["fix", str(result.file)]).exit_code == 3


def test_a_weakly_typed_build_of_a_conversion_needs_its_flag(classic, tmp_path):
    classic("10")
    with pytest.raises(onnxreduce.InputError, match="Add --fp16"):
        fix(parsed(SOFTPLUS), tmp_path, convert="fp16")


@pytest.mark.parametrize("which", [1, -2], ids=["a weight", "an activation"])
def test_only_the_pair_with_a_bad_scale_is_left_in_float(which, tmp_path):
    original = cnn()
    sound = quantized(original, ["Conv", "Add", "Relu"])
    bad = nodes_of(sound, "DequantizeLinear")[which]
    net, path = rescaled(sound, bad, 0.05), original.save(tmp_path)[0]
    result = fix(net, tmp_path, reference_model=path, **ORT)
    shipped(result, net)
    # Beside a quantised activation, ONNX Runtime would quantise a float weight itself, and wrongly.
    place = "c1" if bad.name.startswith("w") else bad.name
    assert remedies(result) == ["leave-in-float"] and result.changes[0].nodes == (place,)
    assert result.error_after < 0.05 < result.error_before
    rescaled(sound, bad, 0.05).save(tmp_path)
    again = fix(net, tmp_path, reference_model=path, **ORT)
    assert any("held a different run" in note for note in again.notes)


def test_sums_in_fp32_are_tried_and_not_kept_where_they_gain_nothing(classic, tmp_path):
    builds = classic("11")
    net = parsed(
        "g (float[4,8] x, float[8,8] w) => (float[4,8] y) { p = MatMul(x, w) y = Tanh(p) }"
    )
    result = fix(net, tmp_path, convert="fp16", repeats=1)
    casts = [each["nodes"].count("Cast") for each in builds()]
    assert shipped(result, net) and not result.changes and max(casts) == casts[-1] + 3
