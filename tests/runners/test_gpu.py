"""Build routes, debug tensors and other tools' command lines on a real GPU."""

import pytest
from onnx.numpy_helper import from_array

import onnxreduce
from benchmarks.networks import fixture
from tests.helpers import cli, parsed, rtx_faults, weak_typing
from tests.report.reports import read
from tests.runners.test_tensorrt import experiment, reduce

pytestmark = pytest.mark.gpu

IMAGE = "g (float[2,3,4,5] x) => (float[2,3,4,5] y) { y = Relu(x) }"


@rtx_faults
def test_fix_offers_the_switch_that_cures_a_fusion_with_both_latencies(tmp_path):
    net = fixture("segformer_block")
    result = onnxreduce.fix(net.model, net.inputs, output_dir=tmp_path)
    print(read(tmp_path), read(result.faults[0].directory))
    assert result.status == "fixed" and not result.settings
    assert "_ppg=off" in result.build_route.route and result.build_route.ms > 0 < result.fixed_ms
    assert experiment(result.faults[0], "inside").outcome == "confirmed"


@rtx_faults
def test_a_switch_cures_a_builders_error(tmp_path):
    result = reduce(fixture("qdq_deconv1d"), tmp_path)
    assert result.diagnosis.switches == ("-quantize_ppg=off",)


@rtx_faults
def test_a_fault_that_no_switch_cures_says_so(tmp_path):
    result = reduce(fixture("gridsample_linear"), tmp_path)
    assert (
        "No compiler switch makes the failure go away. "
        "The model still fails with the switches that were tried (12)"
    ) in read(result.directory)


@weak_typing
@pytest.mark.parametrize("formats", [("fp16:chw4", "fp16:hwc8"), ("fp32:hwc", "fp32:chw32")])
def test_values_cross_in_the_engines_type_and_layout(tmp_path, formats):
    model, _ = parsed(IMAGE).save(tmp_path)
    flags = f"--inputIOFormats={formats[0]}", f"--outputIOFormats={formats[1]}"
    cli("check", f"--onnx={model}", "--fp16", "--refit", *flags, "--repeats=1", expect=0)


@weak_typing
def test_best_clips_where_trtexec_would():
    text = "g (float[1,64,32,32] x, float[64,64,3,3] w) => (float[1,64,30,30] y) { y = Conv(x, w) }"
    net = parsed(text)
    weight = net.model.graph.input.pop()
    net.model.graph.initializer.append(from_array(net.inputs.pop(weight.name), weight.name))
    result = onnxreduce.check(net.model, net.inputs, best=True, repeats=1)
    assert "INT8 has no scales" in result.notes[0]
    assert all(each.rounding for each in result.failures)


def test_pytorchs_tensors_serve_as_inputs_and_outputs():
    torch = pytest.importorskip("torch")
    x = torch.randn(2, 3, 4, 5, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    model, options = parsed(IMAGE).model, {"repeats": 1}
    assert not onnxreduce.check(model, {"x": x}, expected={"y": x.relu()}, **options).fails
    assert onnxreduce.check(model, {"x": x}, expected={"y": -x}, **options).fails
