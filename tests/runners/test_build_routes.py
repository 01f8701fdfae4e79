"""Naming the compiler pass, on the real RTX builder and behind classic TensorRT's real bindings."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import onnxreduce
from benchmarks.networks import fixture
from onnxreduce._batch.outcome import _repro
from onnxreduce._batch.summary import FaultGroup
from onnxreduce._shrink import identity
from tests.helpers import BUILD_ONLY, rtx_faults
from tests.report.reports import printed, read, run_script
from tests.runners.test_tensorrt import chain, experiment, reduce

FUSED = "Exp", "Sqrt", "Cos"


def diagnosis(net, **options):
    found = onnxreduce.diagnose(net.model, net.inputs, **{"repeats": 1, **options})
    return found, next(each for each in found.experiments if each.name == "compiler-pass")


@rtx_faults
@pytest.mark.slow
def test_on_rtx_a_switch_that_needs_the_missing_gpu_is_not_ruled_out(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found, tried = diagnosis(fixture("qdq_deconv1d"), **BUILD_ONLY)
    assert len(tried.data["tried"]) == 11 and "not be checked with '-quantize_ppg" in tried.evidence
    assert tried.outcome == "untested" and "No compiler switch" not in found.summary


@rtx_faults
@pytest.mark.parametrize("switch", ["-no_such_pass=off", "-reshape_ppg=maybe"])
def test_a_switch_that_the_compiler_ignores_is_refused(switch):
    with pytest.raises(onnxreduce.SetupError, match=f"ignores {switch} in --build-route"):
        onnxreduce.check(chain(*FUSED).model, build_route=f"-copy_ppg=off {switch}", **BUILD_ONLY)


@rtx_faults
def test_a_flag_that_needs_the_gpu_that_is_missing_is_no_bug(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(onnxreduce.SetupError, match="takes a GPU"):
        onnxreduce.check(fixture("qdq_deconv1d").model, refit=True, **BUILD_ONLY)


def test_the_report_opens_with_the_pass_and_other_operators_are_the_same_fault(classic, tmp_path):
    builds = classic("10")
    result = reduce(chain(*FUSED), tmp_path, keep_values=True, repeats=1)
    title, _, _, _, opening = read(result.directory).splitlines()[:5]
    assert title.endswith("(compiler pass reshape_ppg)") and "-reshape_ppg=off" in opening
    assert not any("build_route" in each for each in builds())
    assert experiment(result, "inside").data["nodes"] == ["n2"]
    assert "1 produce or feed a tensor" in experiment(result, "inside").evidence
    assert run_script(result.directory).returncode == 1

    task = SimpleNamespace(job=SimpleNamespace(name="a"), batch=tmp_path)
    assert FaultGroup(_repro(task, result), ["a"], "", "").title.endswith(
        "(compiler pass reshape_ppg)"
    )
    other = replace(result, nodes=result.nodes[:1])
    assert identity.by_cause(other) == result.fault != identity.by_operators(result)


def test_on_11_the_builders_own_list_is_searched_past_a_switch_that_breaks_the_build(classic):
    builds = classic("11", PASS="pass17")
    found, _ = diagnosis(chain(*FUSED))
    assert found.switches == ("-pass17=off",)
    assert "config.build_route = '-pass17=off'" in found.workarounds[-1].description
    tried = {word for each in builds() for word in each.get("build_route", "").split()}
    assert "-needed=off" in tried and not any("extra" in e or "copy" in e for e in tried)


@pytest.mark.parametrize(
    ("release", "variables", "outcome", "says"),
    [
        ("10", {}, "ruled-out", "were tried (5). The compiler ignored 7 of the"),
        ("10", {"DEAF": "1"}, "untested", "reads none from __LUNOWUD"),
    ],
)
def test_only_a_switch_that_was_taken_is_evidence(classic, release, variables, outcome, says):
    classic(release, **variables)
    found, tried = diagnosis(chain("Abs"))
    assert tried.outcome == outcome and says in tried.evidence
    assert ("No compiler switch makes the failure go away" in found.summary) == (
        outcome == "ruled-out"
    )


def test_the_users_own_variable_stays_on_and_goes_into_the_repro(classic, tmp_path, monkeypatch):
    builds = classic("10")
    monkeypatch.setenv("__LUNOWUD", "-copy_ppg=off")
    net = chain("Abs")
    result = reduce(net, tmp_path, keep_values=True, repeats=1, diagnose=False)
    assert printed(result.directory, "trtexec").startswith("__LUNOWUD=-copy_ppg=off trtexec")
    assert not onnxreduce.check(
        chain(*FUSED).model, build_route="-reshape_ppg=off", repeats=1
    ).fails
    assert builds()[-1]["route"] == ["-copy_ppg=off", "-reshape_ppg=off"]


def test_fix_offers_the_route_beside_its_change(classic, tmp_path):
    classic("10", PASS="copy_ppg")
    net = chain(*FUSED)
    result = onnxreduce.fix(net.model, net.inputs, output_dir=tmp_path, repeats=1, keep_values=True)
    assert result.status == "fixed" and not result.settings
    assert result.build_route.route == "-copy_ppg=off"
    text = read(tmp_path)
    assert "NVIDIA does not support this variable" in text
    assert "Latency after" in text and "Latency of the original with" in text
