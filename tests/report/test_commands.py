"""The printed Polygraphy and trtexec commands."""

import shlex

import numpy as np
import pytest

from onnxreduce._core.failure import Failure
from onnxreduce._core.request import ShapeRange
from onnxreduce._judge.criterion import Criterion
from tests.helpers import parsed
from tests.report.reports import (
    RTX,
    hostile,
    negation,
    outputs,
    printed,
    publish,
    read,
    run_polygraphy,
    tensorrt,
    unzip,
)

PROFILE = {"x": ShapeRange((1, 3), (4, 3), (8, 3))}


def test_commands_carry_the_options_and_the_profile(tmp_path):
    settings = {"tf32": False, "fp16": True, "int8": True, "opt_level": 5, "workspace": 64}
    publish(tmp_path, target=tensorrt("10.16.0", tf32=False), settings=settings, profile=PROFILE)
    assert printed(tmp_path, "trtexec") == (
        "trtexec --onnx=repro.onnx --noTF32 --fp16 --builderOptimizationLevel=5 "
        "--memPoolSize=workspace:64 --minShapes=x:1x3 --optShapes=x:4x3 --maxShapes=x:8x3 "
        "--shapes=x:2x3 --loadInputs=x:input_0.bin --dumpOutput --verbose"
    )
    command = printed(tmp_path, "polygraphy")
    assert command.startswith("polygraphy run repro.onnx --trt --onnxrt --fp16 ")
    assert "--tf32" not in command and "TF32 off" in read(tmp_path)

    # Polygraphy itself says what it makes of the command.
    (tmp_path / "report.md").write_text(f"```sh\n{command} --gen -\n```")
    script = run_polygraphy(tmp_path).stdout
    assert "min=[1, 3], opt=[4, 3], max=[8, 3]" in script
    assert "builder_optimization_level=5" in script and str(64 << 20) in script


@pytest.mark.parametrize(
    ("target", "tool", "polygraphy"),
    [
        (tensorrt("8.6.1"), "trtexec", "polygraphy run repro.onnx --trt --onnxrt --tf32 --trt-min"),
        (tensorrt("11.1.0"), "trtexec", "--tf32 --strongly-typed"),
        (RTX, "tensorrt_rtx", "POLYGRAPHY_USE_TENSORRT_RTX=1 polygraphy run"),
        (RTX | {"tf32": False}, "tensorrt_rtx", "NVIDIA_TF32_OVERRIDE=0 polygraphy run"),
    ],
)
def test_commands_fit_the_version(tmp_path, target, tool, polygraphy):
    publish(tmp_path, target=target)
    assert polygraphy in printed(tmp_path, "polygraphy")
    assert "--noTF32" not in printed(tmp_path, tool)
    assert "--stronglyTyped" not in printed(tmp_path, tool)


@pytest.mark.parametrize(("version", "integer"), [("8.6.1", np.int32), ("10.3.0", np.int64)])
def test_raw_inputs_have_the_engines_types_and_shape_inputs_their_values(
    tmp_path, version, integer
):
    text = "g (double[2,3] x, int64[2] s, int64[1] i) => (double[A,B] y) { y = Reshape(x, s) }"
    network = parsed(text, s=[3, 2], i=[7])
    publish(tmp_path, network, target=tensorrt(version))
    folder = unzip(tmp_path, tmp_path / "bundle")
    assert "--shapes=s:3x2 --loadInputs=i:input_1.bin,x:input_2.bin " in printed(folder, "trtexec")
    assert np.fromfile(folder / "input_1.bin", integer).tolist() == [7]
    assert np.allclose(np.fromfile(folder / "input_2.bin", np.float32), network.inputs["x"].ravel())


def test_repro_without_inputs_loads_none(tmp_path):
    network = parsed("g () => (float[2] y) <float[2] c = {1, 2}> { y = Neg(c) }")
    values = {"expected": outputs(y=[1, 2]), "actual": outputs(y=[-1, -2])}
    publish(tmp_path, network, target=RTX, **values)
    assert "--loadInputs" not in printed(tmp_path, "tensorrt_rtx")
    publish(tmp_path, network, **values)
    assert "FAILED | Output: 'y'" in run_polygraphy(unzip(tmp_path, tmp_path / "b")).stdout


def test_shell_characters_in_names_are_quoted(tmp_path):
    odd = ' $(touch a) `b` ;"c:0'
    publish(tmp_path, hostile(odd), target=tensorrt("10.16.0"))
    assert f"--loadInputs=x{odd}:input_0.bin" in shlex.split(printed(tmp_path, "trtexec"))
    assert f"x{odd}:[2,3]" in shlex.split(printed(tmp_path, "polygraphy"))


@pytest.mark.parametrize(("odd", "reason"), [(",a", "comma"), ("\nb", "control characters")])
def test_name_that_a_tool_cannot_take_gets_no_command(tmp_path, odd, reason):
    publish(tmp_path, hostile(odd), target=tensorrt("10.16.0"))
    assert printed(tmp_path, "trtexec") is None and reason in read(tmp_path)


def test_build_error_needs_no_inputs(tmp_path):
    failure = Failure("error", "build error: no tactic", "no tactic", "build")
    publish(tmp_path, target=tensorrt("10.16.0"), failure=failure)
    assert printed(tmp_path, "trtexec").endswith("--maxShapes=x:2x3 --skipInference --verbose")
    assert printed(tmp_path, "polygraphy").startswith("polygraphy convert")


@pytest.mark.parametrize(
    "criterion",
    [
        Criterion(0.005, 0.02),
        Criterion(0.005, 0.02, atol=0.1, rtol=0.1, stat="mean"),
        Criterion(0.005, 0.02, min_cosine=0.99),
    ],
    ids=["default", "tolerances", "cosine"],
)
def test_polygraphy_fails_the_error_and_forgives_rounding(tmp_path, criterion):
    network = negation()
    x = network.inputs["x"]
    for name, expected, code in (("wrong", x, 1), ("rounded", -1.002 * x, 0)):
        values = {"expected": {"y": expected}, "actual": {"y": -expected}}
        publish(tmp_path / name, network, criterion=criterion, **values)
        done = run_polygraphy(unzip(tmp_path / name, tmp_path / f"{name}-bundle"))
        assert done.returncode == code and ("Mismatched outputs" in done.stdout) == bool(code)


def test_other_outputs_and_infinities_do_not_keep_polygraphy_failing(tmp_path):
    text = "g (float[2] x) => (float[2] y, float[2] z) { y = Neg(x) z = RandomNormalLike(x) }"
    expected = outputs(y=[-1, -np.inf], z=[9, 9])
    network = parsed(text, x=[1, np.inf])
    publish(tmp_path, network, expected=expected, actual=outputs(y=[5, -np.inf]))
    assert run_polygraphy(unzip(tmp_path, tmp_path / "bundle")).returncode == 0


def test_commands_carry_the_builders_other_settings(tmp_path):
    settings = {
        "fp16": True,
        "tactic_sources": ("-CUDNN",),
        "precision_constraints": "obey",
        "layer_precisions": {"n*": "float32", "gone": "fp16"},
        "dla_core": 1,
        "allow_gpu_fallback": True,
    }
    traits = {"tactic_sources": ["+CUBLAS", "-CUDNN"]}
    publish(tmp_path, target=tensorrt("10.16.0"), settings=settings, traits=traits)
    assert (
        "--tacticSources=+CUBLAS,-CUDNN --precisionConstraints=obey --layerPrecisions=neg:fp32 "
        "--useDLACore=1 --allowGPUFallback"
    ) in printed(tmp_path, "trtexec")
    command = printed(tmp_path, "polygraphy")
    (tmp_path / "report.md").write_text(f"```sh\n{command} --gen -\n```")
    script = run_polygraphy(tmp_path).stdout
    assert "tactic_sources=[trt.TacticSource.CUBLAS]" in script and "use_dla=True" in script
    assert "{'neg': trt.float32}" in script


@pytest.mark.parametrize(
    ("version", "dynamic", "flags"),
    [
        ("10.16.0", ["b.so"], "--staticPlugins=./a.so --dynamicPlugins=./b.so"),
        ("8.5.2.2", [], "--plugins=./a.so --plugins=./b.so"),
    ],
)
def test_plugins_are_loaded_as_each_library_and_release_needs(tmp_path, version, dynamic, flags):
    settings, traits = {"plugins": ("/x/a.so", "/y/b.so")}, {"dynamic_plugins": dynamic}
    publish(tmp_path, target=tensorrt(version), settings=settings, traits=traits)
    assert flags in printed(tmp_path, "trtexec")
    assert (printed(tmp_path, "polygraphy") is None) == bool(dynamic)


def test_an_int8_input_keeps_its_type(tmp_path):
    text = "g (float[2] x, int8[2] q, int64[2] i) => (float[2] y) { y = Neg(x) }"
    publish(tmp_path, parsed(text), target=tensorrt("8.6.1"))
    assert "--inputIOFormats=fp32:chw,int8:chw,int32:chw" in printed(tmp_path, "trtexec")


def test_from_11_1_trtexec_compares_the_output_itself(tmp_path):
    publish(tmp_path, network := negation(), target=tensorrt("11.1.0.106"))
    folder = unzip(tmp_path, tmp_path / "bundle")
    flags = dict(each.partition("=")[::2] for each in shlex.split(printed(folder, "trtexec")))
    assert (flags["--loadRefOutputs"], flags["--accuracyAlgorithm"]) == ("y:expected.bin", "l0")
    right = np.fromfile(folder / "expected.bin", np.float32)

    def fails(actual):
        limit = float(flags["--atol"]) + float(flags["--rtol"]) * abs(right)
        return np.mean(abs(actual - right) > limit) >= float(flags["--accuracyThreshold"]) > 0

    x = network.inputs["x"].ravel()
    assert fails(x) and fails(-x + np.eye(6)[0]) and not fails(-1.002 * x)


@pytest.mark.parametrize(
    ("target", "actual"), [(tensorrt("11.0.0"), 1), (RTX, 1), (tensorrt("11.1.0"), np.nan)]
)
def test_no_comparison_is_promised_where_trtexec_would_pass(tmp_path, target, actual):
    publish(tmp_path, target=target, actual={"y": np.full((2, 3), actual, np.float32)})
    assert "--loadRefOutputs" not in read(tmp_path) and "does not check the values" in read(
        tmp_path
    )


def test_pins_that_trtexec_would_not_set_get_no_command(tmp_path):
    publish(tmp_path, target=tensorrt("10.16.0"), settings={"layer_precisions": {"neg": "fp32"}})
    assert printed(tmp_path, "trtexec") is None and "only with --precisionConst" in read(tmp_path)


def test_both_tools_get_the_flags_of_a_portable_engine_and_the_route(tmp_path):
    settings = {"version_compatible": True, "hardware_compatibility": "ampere+", "refit": True}
    settings |= {"max_aux_streams": 0, "tiling_level": 2, "build_route": "-copy_ppg=off"}
    settings |= {"preview": ("+aliasedPluginIO1003",)}
    traits = {"preview": ["+ALIASED_PLUGIN_IO_10_03", "-RUNTIME_ACTIVATION_RESIZE_10_10"]}
    publish(tmp_path, target=tensorrt("10.16.0"), settings=settings, traits=traits)
    assert printed(tmp_path, "trtexec").startswith(
        "__LUNOWUD=-copy_ppg=off trtexec --onnx=repro.onnx --refit --versionCompatible "
        "--hardwareCompatibilityLevel=ampere+ --preview=+aliasedPluginIO1003,"
        "-runtimeActivationResize --maxAuxStreams=0 --tilingOptimizationLevel=2 "
    )
    command = printed(tmp_path, "polygraphy")
    (tmp_path / "report.md").write_text(f"```sh\n{command} --gen -\n```")
    script = run_polygraphy(tmp_path).stdout
    assert "[trt.PreviewFeature.ALIASED_PLUGIN_IO_10_03]" in script and "Level.MODERATE" in script
    assert "Level.AMPERE_PLUS" in script and "max_aux_streams=0" in script
