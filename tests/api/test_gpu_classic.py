"""What only classic TensorRT has, on a real GPU. Its builds are slow, so the models are small."""

import numpy as np
import onnx
import pytest

import onnxreduce
from benchmarks.cases import with_bad_clip
from benchmarks.exports import quantized
from benchmarks.networks import Network, fixture
from onnxreduce._core.options import Options
from onnxreduce._session.opening import open_session
from onnxreduce._setup.demo import convolutions
from tests.helpers import classic_faults, parsed, weak_typing
from tests.report.reports import run_polygraphy, run_script, unzip

pytestmark = [pytest.mark.gpu, weak_typing]


def cnn(layers=3, **more):
    return Network(*convolutions(np.float32, layers, **more))


def healthy_cnn():
    net = cnn(6)
    del net.model.graph.node[3:]
    del net.model.graph.initializer[3:]
    net.model.graph.output[0].name = net.model.graph.node[-1].output[0]
    return net


def with_a_plugin():
    text = """g (float[1,3,4] boxes, float[1,3,1] scores)
        => (int32[1,1] count, float[1,2,4] kept, float[1,2] best, int32[1,2] classes) {
        count, kept, best, classes = EfficientNMS_TRT <score_threshold = 0.1, iou_threshold = 0.5,
            max_output_boxes = 2, background_class = -1, score_activation = 0, box_coding = 0>
            (boxes, scores) }"""
    boxes, scores = [[[0, 0, 1, 1], [0, 0, 1, 1.1], [2, 2, 3, 3]]], [[[0.9], [0.8], [0.7]]]
    return parsed(text, 16, boxes=boxes, scores=scores)


def reduce(net, folder, **options):
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=folder / "out", **options)
    print(result.seconds_to_repro, result.seconds, result.notes, result.diagnosis, sep="\n")
    return result


@classic_faults
def test_a_wrong_clip_is_reduced_with_its_settings_and_its_bundle_replays(tmp_path):
    text = """g (float[8,8] x) => (float[8,8] y) {
        t = Transpose(x) r = Relu(t) y = Transpose(r) }"""
    net = with_bad_clip(parsed(text, 16), 0)
    settings = {"sparse_weights": True, "tactic_sources": ["-EDGE_MASK_CONVOLUTIONS"]}
    result = reduce(net, tmp_path, workspace=256, **settings)
    assert [node.op_type for node in result.nodes] == ["Clip"]
    assert (result.attribution, result.diagnosis.verdict) == ("confirmed", "runtime-bug")
    assert set(result.needless_settings) == {"workspace", *settings}
    assert not any("could not finish" in each.evidence for each in result.diagnosis.experiments)
    folder = unzip(result.directory, tmp_path / "bundle")
    assert run_script(folder).returncode == 1
    assert "Difference exceeds" in run_polygraphy(folder).stdout


@classic_faults
def test_a_parser_error_reads_well(tmp_path):
    result = reduce(fixture("scatter_add"), tmp_path, diagnose=False)
    assert result.failure.message.startswith(
        "ScatterElements node with the output 'y': UNSUPPORTED_NODE in addScatterLayer"
    )


def test_an_overflow_inside_an_fp32_graph_is_named_and_pinned(tmp_path):
    result = reduce(cnn(6, channels=128, side=56), tmp_path, fp16=True, keep_values=True)
    assert len(result.nodes) <= 3 and result.attribution == "confirmed"
    assert result.diagnosis.verdict == "precision-loss" and "'layer4/" in result.diagnosis.summary
    pinning, setting = result.diagnosis.workarounds
    assert pinning.verified and "--layerPrecisions" in pinning.description
    assert setting.verified and setting.description.startswith("As a last resort")


def test_a_sound_qdq_model_passes_with_int8():
    net = quantized(healthy_cnn())
    assert not onnxreduce.check(net.model, net.inputs, int8=True, repeats=1).fails


def test_a_calibration_cache_is_obeyed_and_a_tight_one_is_no_bug(tmp_path):
    net, cache = healthy_cnn(), tmp_path / "calibration.txt"
    names = ["image", *(node.output[0] for node in net.model.graph.node)]
    lines = (f"{name}: {np.array(6 / 127, '>f4').tobytes().hex()}" for name in names)
    cache.write_text("\n".join(["TRT-8501-EntropyCalibration2", *lines, ""]))
    result = reduce(net, tmp_path, int8=True, calibration_cache=cache)
    assert result.diagnosis.verdict == "precision-loss" and "clipped" in result.diagnosis.summary
    assert run_script(result.directory).returncode == 1


def test_outputs_whose_size_depends_on_the_data():
    text = "g (float[5] x) => (int64[1,N] y) { y = NonZero(x) }"
    samples = [{"x": np.float32(each)} for each in ([0, 7, 0, 9, 4], [0, 0, 0, 0, 1])]
    result = onnxreduce.check(parsed(text, 16).model, samples, repeats=1)
    assert not result.fails and result.differences["y"].max_abs == 0


def test_a_bundled_plugin_runs_and_the_timing_cache_of_one_process_serves_another(tmp_path):
    net = with_a_plugin()
    with open_session(net.model, net.inputs, Options()) as session:
        run = session.sides.run(session.cases[0], session.sides.target)
        assert np.allclose(run.outputs["best"], [[0.9, 0.7]], atol=1e-3), run.message
        (cache := tmp_path / "timing.cache").write_bytes(session.sides.timings.data)
    onnx.save(net.model, tmp_path / "model.onnx")
    assert not onnxreduce.check(tmp_path / "model.onnx", build_only=True, timing_cache=cache).fails


def test_too_little_workspace_is_a_shortage():
    net = parsed("g (float[4096,256] x) => (int64[2,N] y) { y = NonZero(x) }", 16)
    with pytest.raises(onnxreduce.SetupError, match="raise --workspace"):
        onnxreduce.check(net.model, net.inputs, workspace=0, repeats=1)


def test_fp32_is_the_reference_for_a_model_with_a_plugin(tmp_path):
    net, other = with_a_plugin(), cnn(6, channels=128, side=56)
    net.model.graph.MergeFrom(other.model.graph)
    net.inputs |= other.inputs
    options = {"reference": "tensorrt", "fp16": True, "keep_values": True, "repeats": 2}
    result = reduce(net, tmp_path, **options)
    assert {node.op_type for node in result.nodes} == {"Conv"} and len(result.nodes) <= 3
    assert (result.attribution, result.diagnosis.verdict) == ("confirmed", "precision-loss")
