"""Each situation gets its cause, its verdict and a workaround that holds on the original."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxreduce
from benchmarks.networks import Network, fixture, network, splice, with_opset
from onnxreduce._explain.experiments import drift, undefined
from onnxreduce._run.sides import Sides
from onnxreduce._setup.demo import encoder
from tests.helpers import cli, not_on_tensorrt_8, ort_faults, parsed, rtx_faults, slow


def reduced(net, folder, **options):
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=folder, **options)
    assert result.verified
    return result


def experiment(diagnosis, name):
    return next(each for each in diagnosis.experiments if each.name == name)


def inside_encoder(name):
    fault = fixture(name)
    model, inputs = encoder(np.float32, layers=2)
    return splice(
        Network(with_opset(model, fault.model.opset_import[0].version), inputs), fault, 0.5
    )


@ort_faults
@pytest.mark.parametrize(
    ("name", "optimizer", "hidden_by_outputs"),
    [
        ("transpose_matvec", "MatmulTransposeFusion", True),
        ("skip_layernorm_axis", "SkipLayerNormFusion", True),
        ("layernorm_pow4", "LayerNormFusion", True),
        slow("double_qdq", "DoubleQDQPairsRemover", True),
        ("qgemm_bias_scale", "QDQSelectorActionTransformer", False),
        ("transpose_resize_axes", "TransposeOptimizer", True),
        ("relu_clip_double", "FuseReluClip", True),
    ],
)
def test_the_optimiser_is_named(tmp_path, name, optimizer, hidden_by_outputs):
    found = reduced(net := inside_encoder(name), tmp_path, target="onnxruntime").diagnosis
    assert found.verdict == "runtime-bug"
    assert experiment(found, "optimizer").data["optimizers"] == [optimizer]
    assert (experiment(found, "fusion").outcome == "confirmed") == hidden_by_outputs
    assert experiment(found, "optimization-level").outcome == "confirmed"
    assert all(each.verified for each in found.workarounds)
    assert optimizer in found.workarounds[-1].description
    assert len(onnx.load(tmp_path / "workaround.onnx").graph.output) == len(net.model.graph.output)


@ort_faults
def test_a_fusion_fault_is_placed_and_its_workaround_adds_no_output(tmp_path):
    net = inside_encoder("transpose_matvec")
    model, inputs = net.save(tmp_path)
    flags = ["--inputs", inputs, "--target", "onnxruntime"]
    done = cli("diagnose", model, *flags, "-o", tmp_path / "out", expect=1)
    assert "'fault/t' (from Transpose to MatMul) is marked as a network output." in done.stdout
    changed = tmp_path / "out" / "workaround.onnx"
    assert [each.name for each in onnx.load(changed).graph.output] == ["hidden_states"]
    cli("check", changed, *flags, expect=0)


@ort_faults
def test_the_workaround_covers_every_place_with_the_fault(tmp_path):
    net = parsed(
        """g (float[2,8,8] x, float[2,8,8] z, float[8] v) => (float[2,8] y) {
          a = Transpose<perm=[0,2,1]>(x) b = MatMul(a, v)
          c = Transpose<perm=[0,2,1]>(z) d = MatMul(c, v) y = Add(b, d) }"""
    )
    reduced(net, tmp_path, target="onnxruntime")
    nodes = onnx.load(tmp_path / "workaround.onnx").graph.node
    assert [each.op_type for each in nodes[:-1]] == ["Transpose", "Neg", "Neg", "MatMul"] * 2


@ort_faults
def test_a_structural_quantisation_error_names_its_pair(tmp_path):
    net = fixture("double_qdq")
    found = onnxreduce.diagnose(net.model, net.inputs, target="onnxruntime", min_cosine=0.999)
    quantization = experiment(found, "quantization")
    assert quantization.outcome == "ruled-out"
    assert quantization.data["pair"] == ["n2_QuantizeLinear", "n3_DequantizeLinear"]
    assert quantization.data["steps"] == 25


@pytest.mark.parametrize(
    ("net", "options"),
    [
        pytest.param(fixture("double_qdq"), {"target": "onnxruntime"}, marks=ort_faults),
        (fixture("fp16_layernorm"), {"target": "onnx-reference"}),
        slow(Network(*encoder(np.float16, layers=1)), {"target": "onnx-reference", "atol": 1e-4}),
    ],
    ids=["optimiser", "overflow", "drift"],
)
def test_a_resumed_run_repeats_no_experiments_build(tmp_path, monkeypatch, net, options):
    first, builds, real = reduced(net, tmp_path, **options), [], Sides.run

    def run(self, case, side, **more):
        builds.extend(
            [more.get("path")] * (side.pool == self.target.pool and "timeout" not in more)
        )
        return real(self, case, side, **more)

    monkeypatch.setattr(Sides, "run", run)
    again = reduced(net, tmp_path, **options)
    assert [each and each.name for each in builds] == ["repro.onnx"]
    assert (again.diagnosis, again.checks, again.work) == (
        first.diagnosis,
        first.checks,
        first.work,
    )


def one_step_rounding():
    """Values on and beside ties, which two correct ways to compute them round differently."""
    return parsed(
        """g (float[4096] x) => (float[4096] y) <float s = {0.1}, int8 z = {0}> {
          e = Exp(x) l = Log(e) q = QuantizeLinear(l, s, z) y = DequantizeLinear(q, s, z) }""",
        opset=19,
        x=np.where(np.arange(4096) % 20, 0.01, 0.05) + np.arange(4096) % 97 * 0.1,
    )


def test_one_step_rounding_is_no_failure_by_default_and_no_bug_when_asked(tmp_path):
    net = one_step_rounding()
    default = onnxreduce.check(net.model, net.inputs, target="onnx-reference")
    assert not default.fails and "rounding can explain it" in default.notes[0]
    result = reduced(net, tmp_path, target="onnx-reference", atol=1e-4)
    assert (result.status, result.diagnosis.verdict) == ("no-local-culprit", "precision-loss")
    quantization = experiment(result.diagnosis, "quantization")
    assert (quantization.outcome, quantization.data["steps"]) == ("confirmed", 1)


def test_fp16_overflow_is_named_and_mended(tmp_path):
    net = fixture("fp16_layernorm")
    found = reduced(net, tmp_path, target="onnx-reference").diagnosis
    overflow = experiment(found, "fp16-overflow")
    assert (found.verdict, overflow.outcome) == ("precision-loss", "confirmed")
    assert overflow.data["tensor"] == "p" and overflow.data["range"][1] > 65504
    onnx.checker.check_model(tmp_path / "workaround.onnx", full_check=True)
    assert not onnxreduce.check(
        tmp_path / "workaround.onnx", net.inputs, target="onnx-reference"
    ).fails


@pytest.mark.slow
def test_drift_has_no_culprit_and_shows_where_it_grows(tmp_path):
    net = Network(*encoder(np.float16, layers=2))
    result = reduced(net, tmp_path, target="onnx-reference", atol=1e-4, rtol=1e-4)
    assert (result.status, result.minimal) == ("no-local-culprit", False)
    assert len(result.nodes) == result.original_nodes
    assert result.diagnosis.verdict == "precision-loss"
    growth = experiment(result.diagnosis, "drift").data["growth"]
    assert growth[-1][0] == "hidden_states" and growth[-1][2] > growth[0][2]


def test_an_error_that_is_there_from_the_start_is_not_said_to_grow(source_of):
    net = parsed("g (float16[256] x) => (float16[256] y) { e = Exp(x) n = Neg(e) y = Abs(n) }")
    growth = {"e": 0.2, "n": 0.2, "y": 0.21}
    failing = SimpleNamespace(fails=True)
    lab = SimpleNamespace(
        source=source_of(net),
        failure=onnxreduce.Failure(
            "values", "", "", "", "y", onnxreduce.Difference(1, 1, 0.21, 1, 1, 1), True
        ),
        observe=lambda read, case: (failing, read(SimpleNamespace(actual=None, expected=growth))),
        error_of=lambda actual, expected, name: growth[name],
    )
    assert drift.run(lab).experiment.evidence.endswith("is 0.2 as early as 'e'.")
    growth["e"] = 0.001
    assert drift.run(lab).experiment.evidence.endswith("from 'e' (0.001) to 'n' (0.2).")


@pytest.mark.parametrize(
    ("node", "inputs", "outcome"),
    [
        ("Cast<to=3>(x)", {"x": [1, np.nan, 2]}, "confirmed"),
        ("Cast<to=3>(x)", {"x": [1, 128, 2]}, "confirmed"),
        ("Cast<to=3>(x)", {"x": [-128.5, 127.9, 2]}, "ruled-out"),
        ("Div(i, i)", {"i": [1, 0, 2]}, "confirmed"),
        ("ScatterElements(x, i, x)", {"i": [0, 2, -1]}, "confirmed"),
        ("ScatterElements(x, i, x)", {"i": [1, 2, 0]}, "ruled-out"),
    ],
)
def test_what_onnx_leaves_undefined_is_spotted(source_of, node, inputs, outcome):
    # The CPU runtimes happen to agree on all of these, so the failure is assumed.
    source = source_of(parsed(f"g (float[3] x, int64[3] i) => (y) {{ y = {node} }}", **inputs))
    failure = onnxreduce.Failure("values", "", "", output="y")
    lab = SimpleNamespace(source=source, case=source.case, failure=failure, is_minimal=True)
    assert undefined.run(lab).experiment.outcome == outcome


@ort_faults
def test_random_inputs_are_flagged():
    found = onnxreduce.diagnose(fixture("transpose_matvec").model, target="onnxruntime")
    assert experiment(found, "random-inputs").outcome == "untested"
    assert experiment(found, "third-opinion").outcome == "confirmed"


@rtx_faults
@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("scatter_add", "unsupported"),
        slow("loop_condition", "runtime-bug"),
        ("qdq_deconv1d", "runtime-bug"),
    ],
)
def test_refusals_are_told_from_bugs(name, verdict):
    net = fixture(name)
    assert onnxreduce.diagnose(net.model, net.inputs, build_only=True).verdict == verdict


def cancelling_convolution():
    """Weights that sum to zero on inputs far from zero, which magnifies TF32's rounding."""
    net = parsed(
        """g (float[1,64,16,16] x, float[64,64,3,3] w) => (float[1,64,14,14] y)
        { c = Conv(x, w) y = Relu(c) }"""
    )
    weights = net.inputs.pop("w")
    weights -= weights.mean(axis=(1, 2, 3), keepdims=True)
    net.model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    del net.model.graph.input[1]
    net.inputs["x"] += 1000
    return net


@pytest.mark.gpu
@not_on_tensorrt_8("picks tactics that get this convolution right")
def test_tf32_is_found_out_and_is_no_bug(tmp_path):
    result = reduced(cancelling_convolution(), tmp_path)
    print(result.diagnosis)
    assert (result.status, result.diagnosis.verdict) == ("no-local-culprit", "precision-loss")
    assert experiment(result.diagnosis, "tf32").outcome == "confirmed"
    (workaround,) = result.diagnosis.workarounds
    assert workaround.verified and "TF32" in workaround.description


@pytest.mark.gpu
def test_a_tolerance_too_tight_for_tf32_never_yields_a_lone_convolution(tmp_path):
    result = reduced(network("squeezenet", size=64), tmp_path, atol=1e-6, rtol=1e-6)
    print(result.diagnosis)
    assert (result.status, result.diagnosis.verdict) == ("no-local-culprit", "precision-loss")
    assert experiment(result.diagnosis, "tf32").outcome == "confirmed"


@pytest.mark.gpu
@rtx_faults
@pytest.mark.parametrize(
    ("name", "verdict", "confirmed"),
    [
        ("fp16_layernorm", "precision-loss", "fp16-overflow"),
        ("cast_nan", "model-problem", "undefined"),
        ("gridsample_linear", "runtime-bug", "third-opinion"),
    ],
)
def test_verdicts_on_tensorrt(tmp_path, name, verdict, confirmed):
    found = reduced(fixture(name), tmp_path).diagnosis
    print(found)
    assert (found.verdict, experiment(found, confirmed).outcome) == (verdict, "confirmed")
    assert experiment(found, "rebuilds").data["failed"] == 4
    if name == "fp16_layernorm":
        assert "Pow_4" in found.fusions[0] and found.workarounds[0].verified
