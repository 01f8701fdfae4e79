"""Command lines of trtexec and `polygraphy run`, with only their first words changed."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer.main

import onnxreduce
from onnxreduce._cli import show
from onnxreduce._cli.app import app, main
from onnxreduce._cli.foreign_flags import IGNORED, REFUSED, WITH_VALUES
from onnxreduce._cli.spellings import SPELLINGS
from onnxreduce._core.options import Options
from onnxreduce._inputs.samples import load_samples
from tests.helpers import cli, parsed

MODEL = """g (float[N,3,4,4] images) => (float[N,3,4,4] scores) {
    [stem] a = Tanh(images)  [head] scores = Neg(a) }"""
PROFILE = "--minShapes=images:1x3x4x4 --optShapes=images:2x3x4x4 --maxShapes=images:8x3x4x4"
# Each with the release that it is for, what the builder must get, and what is ignored.
LINES = [
    (
        "8.6",
        "trtexec --onnx=m.onnx --saveEngine=m.engine --explicitBatch --fp16 --workspace=4096 "
        "--iterations=5000 --avgRuns=100 --verbose",
        {"flags": ["FP16", "TF32"]},
        "--saveEngine, --explicitBatch, --avgRuns, --iterations",
    ),
    (
        "8.6",
        f"trtexec --onnx=m.onnx --best {PROFILE} --preview=-disableExternalTacticSourcesForCore0805"
        " --useCudaGraph --noDataTransfers --timingCacheFile=new.cache",
        {
            "flags": ["FP16", "INT8", "TF32"],
            "preview": {"DISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805": False},
        },
        "--useCudaGraph, --noDataTransfers, --timingCacheFile (no such file)",
    ),
    (
        "8.6",
        "trtexec --onnx=m.onnx --useDLACore=0 --inputIOFormats=fp16:hwc8 --outputIOFormats=fp16:chw"
        " --vc --dumpProfile --separateProfileRun",
        {
            "flags": ["DIRECT_IO", "FP16", "TF32", "VERSION_COMPATIBLE"],
            "parser": {"NATIVE_INSTANCENORM": True},
        },
        "--dumpProfile, --separateProfileRun",
    ),
    (
        "10",
        "trtexec --onnx=m.onnx --fp16 --fp8 --versionCompatible --excludeLeanRuntime --refit "
        "--hardwareCompatibilityLevel=ampere+ --pluginInstanceNorm --maxAuxStreams=0",
        {
            "flags": ["EXCLUDE_LEAN_RUNTIME", "FP16", "FP8", "REFIT", "TF32", "VERSION_COMPATIBLE"],
            "hardware_compatibility_level": "HardwareCompatibilityLevel.AMPERE_PLUS",
            "parser": {"NATIVE_INSTANCENORM": False},
            "max_aux_streams": "0",
        },
        "",
    ),
    (
        "10",
        "trtexec --onnx=m.onnx --fp16 --layerPrecisions=head:fp32 --shapes=images:2x3x4x4 "
        "--loadInputs=images:half.bin --inputIOFormats=fp16:chw --exportOutput=out.json",
        {"pinned": []},
        "--exportOutput, --layerPrecisions (as in trtexec without --precisionConstraints)",
    ),
    (
        "10",
        "trtexec --onnx=m.onnx --fp16 --precisionConstraints=obey --layerPrecisions=he*:fp32 "
        "--memPoolSize=workspace:2G --builderOptimizationLevel=5 --tilingOptimizationLevel=1 "
        "--maxTactics=8 --profilingVerbosity=detailed --exportLayerInfo=layers.json",
        {"pinned": ["head"], "tiling_optimization_level": "TilingOptimizationLevel.FAST"},
        "--profilingVerbosity, --exportLayerInfo",
    ),
    (
        "11",
        "trtexec --onnx=m.onnx --stronglyTyped '--setBuildRoute=-conv_lowering=off -pass3=off' "
        "--shapes=images:2x3x4x4 --loadInputs=images:x.bin --loadRefOutputs=scores:y.bin "
        "--accuracyAlgorithm=lInf --accuracyThreshold=0.001 --noCudaGraph",
        {"build_route": "-conv_lowering=off -pass3=off"},
        "--noCudaGraph",
    ),
    (
        "10",
        "polygraphy run m.onnx --trt --onnxrt --fp16 --pool-limit workspace:1e9 --atol 1e-2 "
        "--rtol 1e-2 --save-engine m.plan --inputs images:[2,3,4,4] --validate --fail-fast -vv",
        {"flags": ["FP16"]},
        "--save-engine, --fail-fast, --validate "
        "(NaN and Inf fail only where the reference has none)",
    ),
    (
        "10",
        "polygraphy run --model-type onnx m.onnx --onnxrt --providers cpu --trt --tf32 "
        "--trt-min-shapes images:[1,3,4,4] --trt-opt-shapes images:[2,3,4,4] --trt-max-shapes "
        "images:[4,3,4,4] --val-range [0,1] --save-inputs in.json --save-outputs out.json "
        "--log-format timestamp no-colors --hardware-compatibility-level ampere_plus",
        {
            "flags": ["TF32"],
            "hardware_compatibility_level": "HardwareCompatibilityLevel.AMPERE_PLUS",
        },
        "--save-inputs, --save-outputs, --log-format",
    ),
    (
        "11",
        "polygraphy run m.onnx --trt --onnxrt --strongly-typed --refittable --warm-up 3 --compare "
        "cosine_similarity --cosine-similarity-threshold 0.999 --preview-features "
        "aliased_plugin_io_10_03 --save-timing-cache t.cache --max-aux-streams 2",
        {
            "flags": ["REFIT"],
            "preview": {"ALIASED_PLUGIN_IO_10_03": True, "RUNTIME_ACTIVATION_RESIZE_10_10": False},
        },
        "--warm-up, --save-timing-cache",
    ),
]


@pytest.mark.parametrize(("release", "line", "built", "ignored"), LINES)
def test_a_line_runs_as_it_is(
    classic, tmp_path, monkeypatch, capsys, release, line, built, ignored
):
    builds = classic(release)
    (folder := tmp_path / "work").mkdir()
    net = parsed(MODEL)
    net.save(folder, "m")
    x = net.inputs["images"]
    for name, value in {"x": x, "half": x.astype(np.float16), "y": -np.tanh(x)}.items():
        value.tofile(folder / f"{name}.bin")
    before = set(folder.iterdir())
    monkeypatch.chdir(folder)
    monkeypatch.setattr(show, "style", show.Style())
    line = re.sub("^(trtexec|polygraphy run)", "onnxreduce reduce", line)
    monkeypatch.setattr(sys, "argv", shlex.split(line))
    with pytest.raises(SystemExit):
        main()
    output, errors = capsys.readouterr()
    assert "The model does not fail" in output, errors
    assert {key: builds()[1][key] for key in built} == built
    assert re.findall(r"(?m)^Ignored.*?: (.*)\.$", errors) == ([ignored] if ignored else [])
    assert {each.name for each in set(folder.iterdir()) - before} == {"m-repro"}


def test_the_inputs_that_trtexec_does_not_load_are_random(tmp_path):
    net = parsed("g (float[N,3] a, float[N,3] b) => (float[N,3] y) { y = Add(a, b) }")
    model, _ = net.save(tmp_path)
    (a := np.ones((5, 3), np.float32)).tofile(tmp_path / "a.bin")
    line = (f"--onnx={model}", "--loadInputs=a:a.bin", "--shapes=a:5x3", "--target=onnxruntime")
    # Equal outputs meet even a threshold of 0.
    exact = ("--accuracyAlgorithm=cos", "--accuracyThreshold=0")
    done = cli("check", *line, *exact, cwd=tmp_path, expect=0)
    assert "given for 'b', so those are random" in done.stdout + done.stderr

    (feeds,) = load_samples(net.model, {"a": a}, Options(fill_inputs=True)).feeds
    assert (feeds["a"] == a).all() and feeds["b"].shape == a.shape and feeds["b"].std() > 0
    options = {"target": "onnxruntime", "fill_inputs": True}
    with pytest.raises(onnxreduce.InputError, match="needs the inputs that those outputs came"):
        onnxreduce.check(net.model, {"a": a}, expected={"y": a}, **options)


def test_no_flag_of_either_tool_is_unknown():
    polygraphy = [Path(sys.executable).with_name("polygraphy"), "run", "--help"]
    listed = re.findall(r"(?m)^  -.*", subprocess.check_output(polygraphy, text=True))
    theirs = {flag for line in listed for flag in re.findall(r"(?:^  |, )(--[\w-]+)", line)}
    # Those that trtexec 8.5 to 11.1 reads.
    theirs.update(Path(__file__).with_name("trtexec_flags.txt").read_text().split())
    parameters = typer.main.get_command(app).commands["reduce"].params
    ours = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    respelled = {flag.partition("=")[0] for each in SPELLINGS.values() for flag in each}
    of_the_line = {"--onnx", "--trt", "--onnxrt", "--use-dla", "--help"}
    of_the_line |= {"--accuracyAlgorithm", "--accuracyThreshold", "--validate"}
    of_the_line |= WITH_VALUES.keys()
    assert len(theirs) > 300
    assert theirs - {*ours, *respelled, *IGNORED, *REFUSED, *of_the_line} == set()
    assert IGNORED.keys().isdisjoint({*ours, *respelled, *REFUSED})


class Tensor:
    """As much of PyTorch's as we use. NumPy takes it only once it is detached and on the CPU."""

    def __init__(self, value, dtype="torch.float32", steps=()):
        self.value, self.dtype, self.steps = value, dtype, steps

    def __getattr__(self, name):
        if name not in ("detach", "cpu", "float"):
            raise AttributeError(name)
        dtype = "torch.float32" if name == "float" else self.dtype
        return lambda: Tensor(self.value, dtype, (*self.steps, name))

    def numpy(self):
        assert {"detach", "cpu"} <= set(self.steps) and self.dtype != "torch.bfloat16"
        return self.value


def test_inputs_and_expected_may_be_dicts_of_tensors(tmp_path):
    net = parsed(MODEL)
    x = net.inputs["images"]
    inputs, right = {"images": Tensor(x, "torch.bfloat16")}, {"scores": Tensor(-np.tanh(x))}
    options = {"target": "onnxruntime"}
    assert not onnxreduce.check(net.model, inputs, expected=right, **options).fails
    wrong = [right, {"scores": Tensor(x)}]
    assert onnxreduce.check(net.model, [inputs] * 2, expected=wrong, **options).fails
    result = onnxreduce.reduce(net.model, inputs, expected=right, output_dir=tmp_path, **options)
    assert (result.status, result.options["expected"]) == ("passes", "<values>")
