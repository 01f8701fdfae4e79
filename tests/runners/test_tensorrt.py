"""Our side of classic TensorRT's API, against a stand-in. None of this is a run on a GPU."""

import json
import os

import pytest

import onnxreduce
from tests.helpers import ROOT, parsed
from tests.report.reports import run_script


@pytest.fixture
def classic(tmp_path, monkeypatch):
    def install(version):
        log = tmp_path / "builds.log"
        monkeypatch.setenv(
            "PYTHONPATH", str(ROOT / "tests" / "runners" / "classic_stand_in"), os.pathsep
        )
        monkeypatch.setenv("STAND_IN_VERSION", version)
        monkeypatch.setenv("STAND_IN_LOG", str(log))
        return lambda: json.loads(log.read_text().splitlines()[-1])

    return install


@pytest.mark.parametrize(
    ("version", "options", "creation_flags", "builder_flags"),
    [
        ("8.6.1", {"fp16": True}, 0b1, ["FP16", "TF32"]),
        ("10.16.0", {"bf16": True, "tf32": False}, 0, ["BF16"]),
        ("10.16.0", {"strongly_typed": True}, 0b10, ["TF32"]),
        ("11.1.0", {}, 0b1, ["TF32"]),
    ],
)
def test_flags_narrowed_types_and_data_dependent_outputs(
    classic, version, options, creation_flags, builder_flags
):
    last_build = classic(version)
    net = parsed("g (int64[N] x) => (int64[1,M] y) { y = NonZero(x) }", x=[0, 7, 0, 9, 4])
    result = onnxreduce.check(net.model, net.inputs, repeats=1, **options)
    assert not result.fails and result.differences["y"].max_abs == 0
    assert last_build() == [creation_flags, builder_flags]


@pytest.mark.parametrize(
    ("version", "option", "advice"),
    [
        ("8.6.1", "bf16", "no --bf16"),
        ("8.6.1", "strongly_typed", "no strong typing"),
        ("11.1.0", "fp16", "AutoCast"),
    ],
)
def test_what_a_version_lacks_is_a_set_up_error(classic, version, option, advice):
    classic(version)
    net = parsed("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    with pytest.raises(onnxreduce.SetupError, match=advice):
        onnxreduce.check(net.model, **{option: True})


def test_values_that_narrowing_would_change_are_no_mismatch(classic):
    classic("8.6.1")
    net = parsed("g (int64[1] x) => (int64[1] y) { y = Neg(x) }", x=[2**40])
    with pytest.raises(onnxreduce.SetupError, match="do not fit the engine's int32"):
        onnxreduce.check(net.model, net.inputs)


def test_repro_py_knows_a_failure_that_logs_nothing(classic, tmp_path):
    classic("10.16.0")
    net = parsed("g (float[4] x) => (float[4] y) { y = Tan(x) }")
    options = {"build_only": True, "repeats": 1, "diagnose": False}
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path / "out", **options)
    assert result.failure.message == "The builder gave no reason."
    assert run_script(tmp_path / "out").returncode == 1


def test_builds_that_differ_are_counted_compared_and_pinned(classic, tmp_path):
    classic("10.16.0")
    net = parsed("g (float[4] x) => (float[4] y) { a = Exp(x) b = Sin(a) y = Neg(b) }")
    result = onnxreduce.reduce(
        net.model, net.inputs, output_dir=tmp_path / "out", jobs=1, keep_values=True
    )
    assert [node.op_type for node in result.nodes] == ["Sin"]
    assert 0 < result.failed_builds < result.builds
    rebuilds = next(each for each in result.diagnosis.experiments if each.name == "rebuilds")
    assert rebuilds.outcome == "confirmed" and "it pins the failure" in rebuilds.evidence
    assert {each["tactic"] for each in rebuilds.data["varying"]} == {"right", "wrong"}
    assert (tmp_path / "out" / "timing.cache").read_bytes() == b"wrong"

    # The journal holds the layers and the cache too.
    (tmp_path / "out" / "timing.cache").unlink()
    again = onnxreduce.reduce(
        net.model, net.inputs, output_dir=tmp_path / "out", jobs=1, keep_values=True
    )
    assert rebuilds in again.diagnosis.experiments
    assert (tmp_path / "out" / "timing.cache").read_bytes() == b"wrong"


def test_a_missing_precision_flag_is_named_before_anything_is_reduced(classic, tmp_path):
    classic("10.16.0")
    net = parsed("g (float16[2] x) => (float16[2] y) { y = Neg(x) }")
    with pytest.raises(onnxreduce.InputError, match="This model needs --fp16"):
        onnxreduce.reduce(net.model, output_dir=tmp_path / "out")


def test_a_gpu_before_ampere_has_no_tf32(classic, monkeypatch):
    classic("10.16.0")
    monkeypatch.setenv("STAND_IN_CAPABILITY", "7")
    net = parsed("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    assert onnxreduce.check(net.model, repeats=1).environment["target"]["tf32"] is False
