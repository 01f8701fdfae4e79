"""--reference-model: what a conversion has cost, whose doing that is, and where."""

import functools
import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxreduce
from benchmarks import exports
from benchmarks.cases import minilm
from benchmarks.networks import Network, fixture
from onnxreduce._setup.demo import encoder
from tests.helpers import cli, operators, ort_faults, parsed, report
from tests.report.reports import run_script, unzip

# With weights of 7 bits, ONNX Runtime's kernels give the same result on every CPU.
quantized = functools.partial(exports.quantized, reduce_range=True)


def against(original, converted, folder, command=onnxreduce.reduce, **options):
    options = {"target": "onnxruntime", "reference_model": original.save(folder)[0], **options}
    options |= {"output_dir": folder / "out"} if command is onnxreduce.reduce else {}
    return command(converted.model, converted.inputs, **options)


def rescaled(net, node, factor):
    """With the scale of one pair, or of one weight, times the factor."""
    model = onnx.ModelProto.FromString(net.model.SerializeToString())
    scale = next(each for each in model.graph.initializer if each.name == node.input[1])
    value = numpy_helper.to_array(scale) * np.float32(factor)
    scale.CopyFrom(numpy_helper.from_array(value, scale.name))
    return Network(model, net.inputs)


def nodes_of(net, op):
    return [node for node in net.model.graph.node if node.op_type == op]


def cnn():
    net = parsed(
        """g (float[1,8,12,12] x) => (float[1,8,12,12] y) {
        [c0] a = Conv<pads=[1,1,1,1]>(x, w0) [r0] b = Relu(a) [c1] c = Conv<pads=[1,1,1,1]>(b, w1)
        [sum] d = Add(c, b) [r1] e = Relu(d) [c2] y = Conv<pads=[1,1,1,1]>(e, w2) }"""
    )
    for number, each in enumerate(np.random.default_rng(1).normal(size=(3, 8, 8, 3, 3)) / 8):
        net.model.graph.initializer.append(numpy_helper.from_array(np.float32(each), f"w{number}"))
    return net


@pytest.mark.slow
def test_minilm_with_one_bad_scale_gets_that_pair_named(tmp_path):
    try:
        original = minilm(17)
    except OSError:
        pytest.skip("needs MiniLM from Hugging Face")
    sound = quantized(original, ["MatMul"], OpTypesToExcludeOutputQuantization=["MatMul"])
    bad = nodes_of(sound, "QuantizeLinear")[14]
    result = against(original, rescaled(sound, bad, 1 / 30), tmp_path)
    assert operators(tmp_path / "out") == ["QuantizeLinear", "DequantizeLinear"]
    assert result.nodes[0].name == bad.name == result.conversion.places[0].nodes[0]
    assert (result.attribution, result.diagnosis.verdict) == ("confirmed", "model-problem")
    assert result.conversion.matched == result.conversion.tensors > 300


@pytest.mark.parametrize("symmetric", [True, False], ids=["as for TensorRT", "Relu folded"])
def test_ordinary_noise_passes_and_any_bad_scale_is_ranked_first(tmp_path, symmetric):
    original = cnn()
    sound = quantized(original, ["Conv", "Add", "Relu"], ActivationSymmetric=symmetric)
    assert bool(nodes_of(sound, "Relu")) == symmetric
    found = against(original, sound, tmp_path, onnxreduce.check)
    assert not found.fails and 0 < found.conversion.conversion_error < 0.05
    for bad in nodes_of(sound, "DequantizeLinear"):
        result = against(original, rescaled(sound, bad, 0.05), tmp_path)
        assert bad.name in [node.name for node in result.nodes] and len(result.nodes) <= 4
        assert result.conversion.places[0].output_error > 0.3


def test_the_repro_and_its_twin_replay_and_the_user_is_not_told_to_file_it(tmp_path):
    original = cnn()
    sound = quantized(original)
    bad = rescaled(sound, nodes_of(sound, "QuantizeLinear")[0], 0.05)
    model, inputs = bad.save(tmp_path, "int8")
    flags = ["--target", "onnxruntime", "--reference-model", original.save(tmp_path)[0]]
    out = tmp_path / "out"
    assert "nothing to file" in cli("reduce", model, "--inputs", inputs, "-o", out, *flags).stdout
    assert str(tmp_path) not in json.dumps(report(out))
    assert "| Error at the output |" in (out / "report.md").read_text()
    assert run_script(unzip(out, tmp_path / "bundle")).returncode == 1
    assert "the same failure" in onnxreduce.verify(out / "bundle.zip").notes[0]
    beside = {"target": "onnxruntime", "reference_model": out / "twin.onnx"}
    assert onnxreduce.check(out / "repro.onnx", out / "inputs.npz", **beside).fails


def test_a_limit_of_the_users_makes_ordinary_noise_a_failure(tmp_path):
    result = against(cnn(), quantized(cnn()), tmp_path, min_cosine=0.999999)
    assert result.verified and result.diagnosis.verdict == "precision-loss"
    assert onnxreduce.verify(tmp_path / "out").fails


def test_kernels_that_saturate_on_this_cpu_are_no_bug(tmp_path):
    net = exports.quantized(cnn())
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, target="onnxruntime")
    if result.status == "passes":
        pytest.skip("needs an x86 CPU without VNNI")
    assert result.diagnosis.verdict == "precision-loss" and "VNNI" in result.diagnosis.summary
    assert any("x64quantprecision" in each.description for each in result.diagnosis.workarounds)


def test_scores_that_share_a_scale_with_boxes_are_lost(tmp_path):
    head = "g (float[4,50] b, float[6,50] s) => (float[10,50] y) <float k = {5}, int8 z = {0}>"
    random = np.random.default_rng(0)
    values = {"b": random.uniform(200, 600, (4, 50)), "s": random.random((6, 50))}
    original = parsed(f"{head} {{ y = Concat<axis=0>(b, s) }}", **values)
    pair = "c = Concat<axis=0>(b, s) q = QuantizeLinear(c, k, z) y = DequantizeLinear(q, k, z)"
    found = against(original, parsed(f"{head} {{ {pair} }}", **values), tmp_path, onnxreduce.check)
    assert found.fails and found.failures[0].part


def test_an_fp16_overflow_is_the_conversions_though_the_reference_hides_it(tmp_path):
    original, half = (Network(*encoder(e, 3, outlier_layer=1)) for e in (np.float32, np.float16))
    result = against(original, half, tmp_path, target="onnx-reference")
    assert operators(tmp_path / "out") == ["Pow"] and "layer1/norm2" in result.nodes[0].name
    assert "past FP16's" in result.diagnosis.summary and result.conversion.runtime_error < 0.05
    assert not against(original, half, tmp_path, onnxreduce.check).fails


def test_a_mask_that_was_clipped_to_fp16_is_not_blamed(tmp_path):
    text = """g ({0}[4,8] x, bool[4,8] keep) => ({0}[4,8] y) {{
        m = Where(keep, zero, low) s = Add(x, m) p = Softmax(s) [bad] y = Mul(p, gain) }}"""
    keep, nets = np.arange(32).reshape(4, 8) % 2, []
    for name, kind, gain in (("float", np.float32, 1), ("float16", np.float16, 2)):
        nets.append(parsed(text.format(name), keep=keep))
        for key, value in {"zero": 0, "low": np.finfo(kind).min, "gain": gain}.items():
            nets[-1].model.graph.initializer.append(numpy_helper.from_array(kind(value), key))
    result = against(*nets, tmp_path)
    assert [each.nodes for each in result.conversion.places] == [("bad",)]


@ort_faults
def test_a_runtimes_fault_is_reduced_as_usual(tmp_path):
    net = fixture("transpose_matvec")
    result = against(net, net, tmp_path)
    assert result.diagnosis.verdict == "runtime-bug" and not result.conversion.is_harmful
    assert result.conversion.conversion_error == 0 < result.conversion.runtime_error


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("g (float[4] z) => (float[4] y) { y = Neg(z) }", "takes 'z'"),
        ("g (float[5] x) => (float[5] y) { y = Neg(x) }", r"the shape \[4\]"),
        ("g (float[4] x) => (float[4] other) { other = Neg(x) }", "share no output"),
    ],
)
def test_another_model_is_refused(tmp_path, text, advice):
    net = parsed("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    with pytest.raises(onnxreduce.InputError, match=advice):
        against(parsed(text), net, tmp_path, onnxreduce.check)


def test_random_inputs_do_not_convict_a_calibration(tmp_path):
    original = cnn()
    original.inputs["x"] *= 1000
    converted = Network(quantized(original).model, None)
    result = against(original, converted, tmp_path)
    assert result.diagnosis.verdict == "unknown" and "random" in result.diagnosis.summary


@pytest.mark.parametrize(("scale", "fails"), [(0.1, False), (0.001, True)])
def test_a_flipped_near_tie_is_ordinary_and_a_clipped_score_is_not(tmp_path, scale, fails):
    head = f"g (float[1,3] x) => (int64[1,1] y) <float k = {{{scale}}}, int8 z = {{0}}>"
    pair = "q = QuantizeLinear(x, k, z) d = DequantizeLinear(q, k, z) y = ArgMax<axis=1>(d)"
    bodies = "y = ArgMax<axis=1>(x)", pair
    nets = [parsed(f"{head} {{ {each} }}", x=[[0.5, 2, 2.01]]) for each in bodies]
    found = against(*nets, tmp_path, onnxreduce.check)
    assert found.fails == fails and ("near tie" in found.notes[-1]) != fails


def test_a_conversion_that_changed_nothing_is_not_blamed_for_rounding(tmp_path):
    net = fixture("acos_of_one")
    result = against(net, net, tmp_path, target="onnx-reference")
    assert not result.conversion.is_harmful and "edge of its domain" in result.diagnosis.summary


def test_what_the_float_model_lacks_is_named(tmp_path):
    original = parsed("g (float[1,4] x) => (float[1,4] y) { y = Neg(x) }")
    text = "g (float[N,4] x) => (float[N,4] y, float[N,4] more) { y = Neg(x) more = Abs(x) }"
    found = against(original, Network(parsed(text).model, None), tmp_path, onnxreduce.check)
    assert not found.fails and "no such output: 'more'" in found.notes[-1]
    assert any("not tested at 'x' [2, 4]" in each for each in found.notes)
