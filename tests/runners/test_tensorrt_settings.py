"""Layers' types, I/O formats and the flags for portable engines, behind the real bindings."""

from importlib.util import find_spec

import pytest

import onnxreduce
from onnxreduce._core.minimise import Minimum
from onnxreduce._core.options import Options
from onnxreduce._core.patterns import spelled_out
from onnxreduce._fix.plan import Build
from onnxreduce._fix.trtexec_flags import trtexec_flags
from onnxreduce._session.opening import open_session
from tests.helpers import parsed
from tests.report.reports import printed, read, run_script, unzip
from tests.runners.test_tensorrt import QUICK, chain, reduce

NORM = "g (float[4] x) => (float[1] y) { [neg] n = Neg(x) [norm] y = ReduceL2(n) }"
IMAGE = "g (float[2,3,2,5] x) => (float[2,3,2,5] y) { [a] n = Exp(x) [b] y = %s(n) }"


@pytest.mark.parametrize("release", ["8.6", "10"])
def test_a_pin_reaches_every_layer_of_its_node_unless_names_are_exact(classic, release):
    builds = classic(release)
    net = parsed(NORM, x=[300, 1, 1, 1])
    options = {"fp16": True, "precision_constraints": "obey", "layer_precisions": {"norm": "fp32"}}
    assert not onnxreduce.check(net.model, net.inputs, repeats=1, **options).fails
    assert builds()[-1]["pinned"] == ["norm", "ONNXTRT_sum_2"]
    assert onnxreduce.check(net.model, net.inputs, repeats=1, exact_layers=True, **options).fails


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_wildcards_the_longer_counts(classic, order):
    classic("10")
    net, types = parsed(NORM, x=[300, 1, 1, 1]), dict([("*", "fp16"), ("no*", "fp32")][::order])
    options = {"fp16": True, "precision_constraints": "obey", "layer_precisions": types}
    assert not onnxreduce.check(net.model, net.inputs, repeats=1, **options).fails
    assert spelled_out(types, ["norm", "tail"]) == {"norm": "fp32", "tail": "fp16"}


def test_trtexecs_flags_have_the_precision_and_the_parsers_names(classic):
    classic("10")
    net = parsed(NORM, x=[300, 1, 1, 1])
    with open_session(net.model, net.inputs, Options(fp16=True)) as session:
        flags = trtexec_flags(session, Build(session.cases[0], {}), {"norm"})
    assert flags == [
        "--fp16",
        "--precisionConstraints=obey",
        "--layerPrecisions=norm:fp32,ONNXTRT_sum_2:fp32",
    ]


@pytest.mark.parametrize(
    ("release", "formats"),
    [("8.6", ("fp16:chw4", "fp16:hwc8")), ("11", ("hwc8", "fp32:chw+chw4"))],
)
def test_values_cross_in_the_engines_type_and_layout(classic, release, formats):
    classic(release)
    net = parsed(IMAGE % "Neg")
    options = {"input_formats": formats[:1], "output_formats": formats[1:], "fp16": release != "11"}
    result = onnxreduce.check(net.model, net.inputs, repeats=1, **options)
    assert not result.fails and (result.differences["y"].max_abs > 0) == options["fp16"]


def test_a_format_goes_with_its_tensor_into_the_repro(classic, tmp_path, monkeypatch):
    classic("10")
    # As if the fault needed every setting.
    monkeypatch.setattr(
        "onnxreduce._shrink.needless.minimise", lambda e, *_, **__: Minimum(e, True, 0)
    )
    formats = {"input_formats": ["fp32:hwc8"], "output_formats": ["fp16:chw"]}
    result = reduce(
        parsed(IMAGE.replace("Exp", "Neg") % "Abs"), tmp_path, fp16=True, **formats, **QUICK
    )
    folder = unzip(result.directory, tmp_path / "bundle")
    assert result.needless_settings == ("input_formats",)
    assert "--fp16 --outputIOFormats=fp16:chw --loadInputs" in printed(folder, "trtexec")
    assert run_script(folder).returncode == 1 and onnxreduce.verify(folder).fails


@pytest.mark.parametrize(
    ("options", "says"),
    [
        (
            {"input_formats": ["fp16:chw"]},
            "makes 't0' fp16, and in the model it is fp32. Add --fp16",
        ),
        ({"output_formats": ["int8:chw"]}, "nothing to compare"),
        ({"input_formats": ["chw", "chw"]}, "has 2 formats"),
    ],
)
def test_a_format_that_does_not_suit_the_model_is_refused(classic, options, says):
    classic("10")
    with pytest.raises(onnxreduce.InputError, match=says):
        onnxreduce.check(chain("Neg").model, **options)


def test_a_format_for_which_there_is_no_kernel_is_no_bug(classic):
    classic("10")
    found = onnxreduce.diagnose(chain("Softsign").model, direct_io=True, repeats=1)
    assert found.verdict == "unsupported" and "not with these I/O formats" in found.summary


def test_best_makes_up_scales_that_are_no_bug_and_go_into_the_bundle(classic, tmp_path):
    builds = classic("10")
    net = parsed("g (float[4] x) => (float[4] y) { y = Exp(x) }", x=[1.9, 1.8, 1.7, 0])
    result = reduce(net, tmp_path, best=True, repeats=1, keep_values=True)
    assert builds()[1]["flags"] == ["BF16", "FP16", "INT8", "TF32"]
    assert result.diagnosis.verdict == "precision-loss" and "INT8 has no scales" in result.notes[0]
    assert read(result.directory, "calibration.cache").startswith("TRT-101601-Entropy")
    assert onnxreduce.verify(result.directory).fails
    assert reduce(net, tmp_path, best=True, repeats=1, keep_values=True).resumed_checks


def test_onnx_runtimes_provider_names_the_tensorrt_that_it_lacks():
    onnxruntime = pytest.importorskip("onnxruntime")
    if "TensorrtExecutionProvider" not in onnxruntime.get_available_providers() or find_spec(
        "tensorrt"
    ):
        pytest.skip("needs onnxruntime-gpu, and no classic TensorRT")
    with pytest.raises(onnxreduce.SetupError, match="works only with TensorRT 10"):
        onnxreduce.check(chain("Neg").model, target="onnxruntime", provider="tensorrt")
