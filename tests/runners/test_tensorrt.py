"""Our calls to classic TensorRT, held to its real bindings. None of this is a run on a GPU."""

import json

import numpy as np
import pytest

import onnxreduce
from onnxreduce._run.workers import Workers
from tests.helpers import cli, parsed, slow
from tests.report.reports import printed, read, run_script, unzip
from tests.runners.bindings import RELEASES

QUICK = {"repeats": 1, "diagnose": False, "keep_values": True}


def chain(*operators):
    steps = (f"[n{i}] t{i + 1} = {op}(t{i})" for i, op in enumerate(operators))
    text = f"g (float[4] t0) => (float[4] t{len(operators)}) {{ {' '.join(steps)} }}"
    return parsed(text, t0=[0.5, 0.25, 1, 0.75])


def reduce(net, folder, **options):
    return onnxreduce.reduce(net.model, net.inputs, output_dir=folder / "out", **options)


def experiment(result, name):
    return next(each for each in result.diagnosis.experiments if each.name == name)


@pytest.mark.parametrize(
    ("release", "options", "creation_flags", "builder_flags"),
    [
        ("8.6", {"fp16": True, "opt_level": 1}, 0b1, ["FP16", "TF32"]),
        ("10", {"bf16": True, "tf32": False, "workspace": 8}, 0, ["BF16"]),
        ("10", {"strongly_typed": True}, 0b10, ["TF32"]),
        ("11", {"sparse_weights": True}, 0b1, ["SPARSE_WEIGHTS", "TF32"]),
    ],
)
def test_flags_profiles_shape_inputs_and_data_dependent_outputs(
    classic, release, options, creation_flags, builder_flags
):
    builds = classic(release)
    text = "g (int64[N] x, int64[2] s) => (int64[2,M] y) { r = Reshape(x, s) y = NonZero(r) }"
    net = parsed(text, x=[0, 7, 0, 9], s=[2, 2])
    result = onnxreduce.check(net.model, net.inputs, repeats=1, max_shapes={"x": [8]}, **options)
    assert not result.fails and result.differences["y"].max_abs == 0
    assert (builds()[-1]["network"], builds()[-1]["flags"]) == (creation_flags, builder_flags)


def test_static_inputs_get_a_profile_too(classic):
    classic("10")
    net = parsed("g (int64[3] x) => (int64[1,M] y) { y = NonZero(x) }", x=[0, 7, 1])
    assert not onnxreduce.check(net.model, net.inputs, repeats=1).fails


@pytest.mark.parametrize(
    ("release", "options", "advice"),
    [
        ("8.6", {"bf16": True}, "no --bf16. Leave"),
        ("8.6", {"strongly_typed": True}, "no strong typing"),
        ("11", {"fp16": True}, "AutoCast"),
        ("11", {"layer_precisions": {"*": "fp32"}}, "no --layer-precisions"),
        ("10", {"tactic_sources": ["-CUDDN"]}, "no tactic source CUDDN. It has CUBLAS"),
        ("10", {"tactic_sources": ["+none"]}, "no tactic source NONE"),
        ("10", {"dla_core": 1, "fp16": True}, "no DLA core 1"),
        ("11", {"best": True}, "no --best: it takes precisions"),
        ("11", {"build_route": "-gone=off"}, "no switch -gone. trtexec --helpBuildRoute"),
        ("8.6", {"hardware_compatibility": "sameComputeCapability"}, "It has NONE, AMPERE_PLUS"),
        ("10", {"exclude_lean_runtime": True}, "no lean runtime .* without the builder's flags"),
        ("10", {"timing_cache": __file__}, "is no timing cache"),
    ],
)
def test_what_a_release_lacks_is_a_set_up_error(classic, release, options, advice):
    classic(release)
    with pytest.raises(onnxreduce.SetupError, match=advice):
        onnxreduce.check(chain("Neg").model, **options)


def test_an_old_driver_is_named(classic):
    classic("10", OLD_DRIVER="1")
    with pytest.raises(onnxreduce.SetupError, match="the driver is too old"):
        onnxreduce.check(chain("Neg").model)


def test_with_no_gpu_build_only_is_not_advised(classic, monkeypatch):
    classic("10", NO_GPU="1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(onnxreduce.SetupError, match="needs a GPU even to build") as raised:
        onnxreduce.check(chain("Neg").model, build_only=True)
    assert "--build-only" not in str(raised.value)


def test_values_that_narrowing_would_change_are_no_mismatch(classic):
    classic("8.6")
    net = parsed("g (int64[1] x) => (int64[1] y) { y = Neg(x) }", x=[2**40])
    with pytest.raises(onnxreduce.SetupError, match="do not fit the engine's int32"):
        onnxreduce.check(net.model, net.inputs)


@pytest.mark.parametrize("release", RELEASES)
def test_a_parser_error_reads_well_and_nothing_is_built_to_find_it(classic, tmp_path, release):
    builds = classic(release)
    result = reduce(chain("Neg", "Exp", "Asinh", "Neg"), tmp_path, **QUICK)
    assert result.failure.message.endswith("UNSUPPORTED_NODE in importAsinh: No Asinh.")
    assert len(result.nodes) == 1 and {tuple(each["nodes"]) for each in builds()} == {
        ("Transpose",)
    }


@pytest.mark.parametrize("release", RELEASES)
def test_an_error_before_tactics_is_reduced_without_timing_any(classic, tmp_path, release):
    builds = classic(release)
    result = reduce(chain("Neg", "Exp", "Relu", "Erf", "Cos", "Neg"), tmp_path, **QUICK)
    assert [node.op_type for node in result.nodes] == ["Erf"] and result.minimal
    assert result.attribution == "confirmed"
    assert {each for build in builds() for each in build["timed"]} == {"Transpose timed"}
    assert not (tmp_path / "out" / "passing.onnx").exists()  # None was built to the end.


def test_a_failing_tactic_is_the_reason_and_a_skipped_one_is_not(classic, tmp_path):
    classic("10")
    result = reduce(chain("Neg", "Cosh", "Exp"), tmp_path, **QUICK)
    assert result.failure.signature.endswith("implementation for node {#}.) No cosh kernel")
    assert len(result.nodes) == 1 and run_script(tmp_path / "out").returncode == 1


def test_a_quick_error_sets_no_time_limit_for_good_builds(classic, tmp_path, monkeypatch):
    classic("10")
    monkeypatch.setattr("onnxreduce._run.sides._LEAST_TIMEOUT", 0)
    monkeypatch.setattr("onnxreduce._run.sides._TIMEOUT_FACTOR", 0)
    seconds, run = [], Workers.run
    monkeypatch.setattr(Workers, "run", lambda *given: seconds.append(given[3]()) or run(*given))
    assert reduce(chain("Neg", "Cosh"), tmp_path, **QUICK).minimal and min(seconds) >= 300


def test_too_little_workspace_is_no_bug(classic, tmp_path):
    classic("10")
    with pytest.raises(onnxreduce.SetupError, match="raise --workspace, which is 1 MiB"):
        reduce(chain("Sinh"), tmp_path, workspace=1)


def test_a_parser_that_asks_for_an_impossible_size_has_no_shortage(classic):
    classic("8.6")
    (failure,) = onnxreduce.check(chain("Acosh").model, build_only=True, repeats=1).failures
    assert failure.stage == "parse" and failure.message.endswith("an impossible size.")


def test_repro_py_knows_a_failure_that_logs_nothing(classic, tmp_path):
    classic("10")
    result = reduce(chain("Tan"), tmp_path, build_only=True, **QUICK)
    assert result.failure.message == "The builder gave no reason."
    assert run_script(tmp_path / "out").returncode == 1


def test_the_search_times_each_tactic_once_and_the_repro_needs_no_cache(classic, tmp_path):
    builds = classic("10")
    result = reduce(chain("Neg", "Exp", "Relu", "Abs", "Tanh", "Neg"), tmp_path, keep_values=True)
    timed = [each for build in builds() for each in build["timed"]]
    assert timed.count("Exp timed") == 1 and timed.count("Abs timed") > 3
    assert (result.failed_builds, result.builds, result.needs_timing_cache) == (3, 3, False)
    assert json.loads(read(tmp_path / "out", "timing.cache")).keys() == {"Abs"}
    assert experiment(result, "rebuilds").outcome == "ruled-out"


def test_the_search_stays_in_the_process_that_compiled_the_whole_model(
    classic, tmp_path, monkeypatch
):
    builds = classic("10")
    monkeypatch.setattr("onnxreduce._hosted.system.cores", lambda: 8)
    reduce(chain("Exp", "Abs", "Neg"), tmp_path, **QUICK)
    *searched, verified = (each["process"] for each in builds() if "Abs" in each["nodes"])
    assert len(set(searched)) == 1 and verified not in searched
    assert len({each["process"] for each in builds()}) == 2


@pytest.mark.parametrize(("after", "is_last"), [((), False), (("Exp",), True)])
def test_a_remedy_for_an_output_comes_last_if_only_the_repro_has_that_output(
    classic, tmp_path, monkeypatch, after, is_last
):
    classic("10")
    orders = []
    monkeypatch.setattr("onnxreduce._fix.cures._cures", lambda _, each: orders.append(each) or ())
    reduce(chain("Exp", "Abs", *after), tmp_path, repeats=1, keep_values=True)
    assert (orders[0][-1].name == "own-output") == is_last


def test_cuts_leave_fused_layers_whole_until_one_is_left(classic, tmp_path):
    builds = classic("10")
    net = chain(*["Tanh", "Relu"] * 9, "Abs", *["Tanh", "Relu"] * 2)
    assert [node.op_type for node in reduce(net, tmp_path, **QUICK).nodes] == ["Abs"]
    assert all(each["nodes"].count("Tanh") == each["nodes"].count("Relu") for each in builds())


def test_a_healthy_model_is_built_anew_for_each_repeat_but_not_for_each_sample(classic):
    builds = classic("10")
    samples = [{"t0": np.full(4, value, np.float32)} for value in range(3)]
    assert onnxreduce.check(chain("Neg").model, samples).attempts == 12
    assert [each["timed"] for each in builds()[1:]] == [["Neg timed"]] * 4


@pytest.mark.parametrize("odds", [3, 1000])
def test_a_wrong_tactic_is_pinned_by_a_cache_that_the_bundle_loads(classic, tmp_path, odds):
    builds = classic("10", ODDS=str(odds))
    result = reduce(chain("Exp", "Sin", "Neg"), tmp_path, keep_values=True)
    assert [node.op_type for node in result.nodes] == ["Sin"] and result.needs_timing_cache
    assert result.attribution == "confirmed"
    # The search's cache is the last resort. The diagnosis has one of the repro's own build.
    is_the_searchs = "Exp" in json.loads(read(result.directory, "timing.cache"))
    assert (
        is_the_searchs == ("failure depends on the tactics" in read(result.directory)) == (odds > 3)
    )
    assert experiment(result, "rebuilds").outcome == "confirmed"
    assert "gone with 0x600d in place of 0xbad (sm90_wrong) at 'n1'" in result.diagnosis.summary
    assert all(each["is_editable"] for each in builds() if "Sin" in each["nodes"])
    folder = unzip(tmp_path / "out", tmp_path / "bundle")
    assert "--timingCacheFile=timing.cache" in printed(folder, "trtexec")
    assert "--load-timing-cache timing.cache" in printed(folder, "polygraphy")
    assert run_script(folder).returncode == 1 and builds()[-1]["is_editable"]
    if odds == 1000:
        with pytest.raises(onnxreduce.InputError, match="needs its timing"):
            onnxreduce.verify(folder)
        assert onnxreduce.verify(folder, timing_cache=folder / "timing.cache").fails
        assert builds()[-1]["is_editable"]


@pytest.mark.parametrize("jobs", [1, slow(3)])
def test_the_failing_builds_tactics_outlast_other_builds_and_the_run(classic, tmp_path, jobs):
    classic("10", ODDS="1000")
    options = {"keep_values": True, "diagnose": False, "jobs": jobs}
    for _ in range(2):
        result = reduce(chain("Exp", "Sin", "Neg"), tmp_path, **options)
        assert (result.status, len(result.nodes), result.needs_timing_cache) == ("reduced", 1, True)


def test_a_further_fault_of_one_tactic_is_found(classic, tmp_path):
    classic("10")
    net = chain("Neg", "Neg", "Abs", "Neg", "Sin", "Neg")
    result = reduce(net, tmp_path, all_faults=True, keep_values=True, diagnose=False)
    assert [each.nodes[0].op_type for each in (result, *result.further)] == ["Abs", "Sin"]


def test_every_build_is_held_against_the_saved_outputs(classic, tmp_path):
    """Only the second build of Sin gives the cosine that was saved."""
    classic("10", ODDS="1000")
    net = chain("Sin")
    np.savez(tmp_path / "saved.npz", t1=np.cos(net.inputs["t0"]))
    assert not onnxreduce.check(net.model, net.inputs, repeats=1).fails
    result = onnxreduce.check(net.model, net.inputs, expected=tmp_path / "saved.npz", jobs=1)
    assert result.fails and result.attempts == 2


def test_a_repro_that_needs_a_cache_is_not_anonymous(classic, tmp_path):
    classic("10", ODDS="1000")
    result = reduce(chain("Exp", "Sin"), tmp_path, anonymize=True, diagnose=False)
    assert result.verified and not (tmp_path / "out" / "bundle.zip").exists()


def test_the_users_timing_cache_is_used_and_left_alone(classic, tmp_path):
    builds = classic("10", ODDS="1")
    (cache := tmp_path / "own.cache").write_text('{"Sin": "wrong"}')
    result = reduce(chain("Exp", "Sin"), tmp_path, timing_cache=cache, **QUICK)
    assert result.needs_timing_cache and cache.read_text() == '{"Sin": "wrong"}'
    assert not any(each["is_editable"] for each in builds())


def test_only_the_settings_that_the_failure_needs_are_reported(classic, tmp_path):
    builds = classic("10")
    model, inputs = chain("Neg", "Atan", "Relu").save(tmp_path)
    flags = (
        "--sparsity=enable --memPoolSize=workspace:64 --tacticSources=-JIT_CONVOLUTIONS,+CUDNN"
        " --precisionConstraints=obey --layerPrecisions=n0:fp32,n*:fp16 --useDLACore=0"
        " --fp16 --allowGPUFallback --repeats 1 --no-diagnose"
    )
    cli("reduce", model, "--inputs", inputs, "-o", tmp_path / "out", *flags.split(), expect=0)
    first = builds()[1]
    assert (first["sources"], first["dla"]) == (0b1100, 0) and len(first["flags"]) == 5
    assert "Settings: TF32 on, default optimisation, SPARSE_WEIGHTS. The" in read(tmp_path / "out")
    assert printed(tmp_path / "out", "trtexec").startswith(
        "trtexec --onnx=repro.onnx --sparsity=enable --loadInputs"
    )
    assert onnxreduce.verify(tmp_path / "out").fails
    assert builds()[-1]["flags"] == ["SPARSE_WEIGHTS", "TF32"]


def test_an_overflow_inside_the_engine_is_named_and_its_layers_are_pinned(classic, tmp_path):
    classic("8.6")
    text = """g (float[4] x) => (float[4] y) <float big = {1e5}> {
        [exp] a = Exp(x) [grow] b = Mul(a, big) [back] c = Div(b, big) [last] y = Neg(c) }"""
    result = reduce(parsed(text), tmp_path, fp16=True, keep_values=True, repeats=1)
    assert result.diagnosis.verdict == "precision-loss"
    assert "With the layers there pinned to FP32" in result.diagnosis.summary
    pinning, setting = result.diagnosis.workarounds
    assert pinning.verified and "'grow', 'big', 'back' in FP32" in pinning.description
    assert setting.verified and setting.description.startswith("As a last resort")


def calibration(path, **limits):
    lines = (
        f"{name}: {np.array(each / 127, '>f4').tobytes().hex()}" for name, each in limits.items()
    )
    path.write_text("\n".join(["TRT-8601-EntropyCalibration2", *lines, "(Unnamed Layer* 1): 3c00"]))
    return {"int8": True, "calibration_cache": path}


def test_a_calibration_cache_rounds_clips_or_hides_no_fault(classic, tmp_path, monkeypatch):
    monkeypatch.setattr(onnxreduce.Result, "stays_whole", False)  # So that it gets a bundle.
    classic("10")
    net, path = chain("Neg", "Exp", "Relu"), tmp_path / "secret.cache"
    sound = calibration(path, t0=1, t1=1, t2=1, t3=1)
    assert not onnxreduce.check(net.model, net.inputs, repeats=1, **sound).fails

    result = reduce(net, tmp_path / "tight", repeats=1, **calibration(path, t1=1, t2=0.3))
    assert result.diagnosis.verdict == "precision-loss"
    assert "'t2' is clipped most" in result.diagnosis.summary
    assert run_script(result.directory).returncode == 1
    assert "--calib=calibration.cache" in printed(result.directory, "trtexec")
    assert onnxreduce.verify(result.directory / "bundle.zip").fails

    hiding = calibration(path, t1=1, t2=1, t3=0.2)
    result = reduce(chain("Relu", "Abs", "Neg"), tmp_path / "hidden", repeats=1, **hiding)
    assert ([e.op_type for e in result.nodes], result.diagnosis.verdict) == (["Abs"], "runtime-bug")
    assert onnxreduce.verify(result.directory / "bundle.zip").fails

    options = calibration(path, t1=3, t2=3, t3=3) | {"layer_precisions": {"n*": "int8"}}
    result = reduce(chain("Exp", "Abs", "Neg"), tmp_path, anonymize=True, repeats=1, **options)
    assert [node.op_type for node in result.nodes] == ["Abs"]
    assert not any(word in read(result.directory, "report.json") for word in ("secret", "n*"))


def test_a_missing_precision_flag_is_named_before_anything_is_reduced(classic, tmp_path):
    classic("10")
    net = parsed("g (float16[2] x) => (float16[2] y) { y = Neg(x) }")
    with pytest.raises(onnxreduce.InputError, match="This model needs --fp16"):
        reduce(net, tmp_path)


def test_a_gpu_before_ampere_has_no_tf32(classic):
    classic("10", CAPABILITY="7")
    assert onnxreduce.check(chain("Neg").model, repeats=1).environment["target"]["tf32"] is False


def twin_outputs(first="Exp", copy="Identity(a)"):
    text = f"""g (float[4] x) => (float[4] a, float[4] b, float[4] z) <int64[1] s = {{4}}> {{
        n = Neg(x) r = Relu(n) a = {first}(r) b = {copy} c = Identity(n) z = Cos(c) }}"""
    return parsed(text, x=[0.5, 0.25, 1, 0.75])


def test_an_output_that_is_never_written_fails_even_where_zero_is_right(classic, tmp_path):
    classic("10")
    net = twin_outputs("Sqrt")
    result = reduce(net, tmp_path, repeats=1, workspace=64)
    assert [node.op_type for node in result.nodes] == ["Sqrt", "Identity"]
    assert (result.failure.kind, result.failure.output) == ("unwritten", "b")
    assert (result.attribution, result.diagnosis.verdict) == ("confirmed", "runtime-bug")
    assert result.needless_settings == ("workspace",)
    assert "never writes the output" in read(result.directory, "report.md")
    assert "keep what the buffer held" in run_script(result.directory).stdout
    fixed = onnxreduce.fix(net.model, net.inputs, output_dir=tmp_path / "fixed", repeats=1)
    assert [each.remedy for each in fixed.changes] == ["own-output"]

    other = reduce(twin_outputs("Exp", "Reshape(a, s)"), tmp_path / "other", repeats=1)
    assert other.fault == result.fault


def test_values_that_look_like_the_fill_are_written_and_a_gap_is_not(classic):
    classic("10")
    net = parsed("g (int32[2] x) => (int32[2] y) { y = Neg(x) }", x=[-0x5A5A5A5A, 0x5A5A5A5B])
    assert not onnxreduce.check(net.model, net.inputs, repeats=1).fails
    (failure,) = onnxreduce.check(chain("Ceil").model, repeats=1).failures
    assert failure.message.startswith("2 of 4 values keep")


def test_repro_py_fails_where_a_new_build_picks_a_good_tactic(classic, tmp_path, monkeypatch):
    classic("10", ODDS="0")
    result = reduce(chain("Neg", "Sin"), tmp_path, **QUICK)
    assert result.failed_builds == result.builds and not result.needs_timing_cache
    monkeypatch.setenv("STAND_IN_ODDS", "2")
    assert run_script(unzip(result.directory, tmp_path / "bundle")).returncode == 1
