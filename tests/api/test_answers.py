"""Small models on which a wrong answer is easy to give. fixtures/README.md says why."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxreduce
from benchmarks.networks import FIXTURES
from tests.helpers import BUILD_ONLY, operators, ort_faults, report, rtx_faults
from tests.report.reports import run_script

ANSWERS = FIXTURES / "answers"
LAYER_NORM = ["ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add"]


@pytest.fixture
def answer(tmp_path):
    def reduce(name, **options):
        inputs = next((p for p in ANSWERS.glob(f"{name}*") if p.suffix != ".onnx"), None)
        options = options if "check" in options else {"target": "onnxruntime", **options}
        return onnxreduce.reduce(ANSWERS / f"{name}.onnx", inputs, output_dir=tmp_path, **options)

    return reduce


def experiment(result, name):
    return next(each for each in result.diagnosis.experiments if each.name == name)


@ort_faults
@pytest.mark.parametrize(
    ("name", "false"),
    [("cut_makes_shape_static", "LayerNormalization"), ("gated_off", "MatMul")],
)
def test_the_fault_that_the_model_meets_is_the_answer(answer, tmp_path, name, false):
    result = answer(name, diagnose=False)
    assert operators(tmp_path) == LAYER_NORM and report(tmp_path)["attribution"] == "confirmed"
    assert result.attribution_evidence.explained_share == 1
    (other,) = result.other_failures
    assert onnx.load(tmp_path / other.file).graph.node[-1].op_type == false
    for page in ("report.md", "report.html"):
        assert "is confirmed as a cause" in (tmp_path / page).read_text(encoding="utf-8")


def test_discarded_nan(answer, tmp_path):
    def has_nan(model, inputs):
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), None, ["CPUExecutionProvider"]
        )
        return any(np.isnan(each).any() for each in session.run(None, inputs))

    assert answer("discarded_nan", check=has_nan).attribution == "confirmed"
    assert operators(tmp_path) == ["Log"]


@ort_faults
@pytest.mark.slow
def test_golden_values_of_polygraphy_work_as_they_are(tmp_path, monkeypatch):
    pytest.importorskip("polygraphy")
    monkeypatch.chdir(shutil.copytree(ANSWERS / "golden", tmp_path / "golden"))
    polygraphy = shutil.which("polygraphy", path=Path(sys.executable).parent) or "polygraphy"
    words = (
        "run polygraphy_debug.onnx --onnxrt --load-inputs layerwise.json --load-outputs golden.json"
    )
    check = [polygraphy, *words.split(), "--atol", "1e-3"]
    result = onnxreduce.reduce("model.onnx", "inputs.json", check=check, repeats=1)
    assert (operators("model-repro"), result.attribution) == (["Transpose", "MatMul"], "confirmed")


@ort_faults
@pytest.mark.parametrize("name", ["masked_logits", "boxes_and_scores"])
def test_large_values_hide_no_wrong_small_ones(answer, tmp_path, name):
    result = answer(name, diagnose=False)
    assert result.original_failure.part and result.original_failure.difference.rel_l2 > 0.5
    assert (operators(tmp_path), result.attribution) == (["Transpose", "MatMul"], "confirmed")


def test_all_random(answer):
    with pytest.raises(onnxreduce.InputError, match="Nothing can be compared"):
        answer("all_random")


@pytest.mark.parametrize(
    ("name", "evidence"),
    [
        ("acos_of_one", "Acos 'Acos_7' lies on the edge of its domain"),
        ("threshold_nonzero", "Greater 'Greater_2' lies on a threshold"),
    ],
)
def test_rounding_at_an_edge(answer, name, evidence):
    # Which way a value on the edge falls depends on the processor.
    results = (answer(name, target=each) for each in ("onnxruntime", "onnx-reference"))
    if (result := next((each for each in results if each.verified), None)) is None:
        pytest.skip("all runtimes round this the same way here")
    assert (result.status, result.diagnosis.verdict) == ("no-local-culprit", "precision-loss")
    assert evidence in result.diagnosis.summary


def test_chaos_double(answer):
    result = answer("chaos_double", target="onnx-reference")
    assert (result.status, result.diagnosis.verdict) == ("no-local-culprit", "precision-loss")


@ort_faults
def test_drift_fp16(answer):
    assert experiment(answer("drift_fp16"), "drift").outcome == "untested"


@ort_faults
def test_reference_has_nan(answer):
    found = answer("reference_has_nan").diagnosis
    assert found.verdict == "model-problem" and "a scale of 2.7e+36" in found.summary


@ort_faults
def test_stale_value_info(answer):
    result = answer("stale_value_info")
    assert len(result.nodes) <= 4 and result.diagnosis.verdict == "model-problem"
    assert "'add_24' as [1, 6, 16]" in result.diagnosis.summary
    assert result.diagnosis.workarounds[0].verified


@ort_faults
def test_conv_qdq(answer):
    # One quantised value flips, which the default limits forgive on some CPUs.
    result = answer("conv_qdq", atol=1e-3, rtol=1e-3)
    assert experiment(result, "optimizer").data == {"optimizers": ["WeightBiasQuantization"]}


def test_two_overflows(answer, tmp_path):
    options = {"target": "onnx-reference"}
    result = answer("two_overflows", all_faults=True, **options)
    assert result.diagnosis.workarounds[0].verified
    assert not onnxreduce.check(
        tmp_path / "workaround.onnx", ANSWERS / "two_overflows", **options
    ).fails
    assert [operators(each.directory) for each in result.further] == [["Exp", "Log"]]
    assert run_script(tmp_path / "faults" / "2").returncode == 1


@rtx_faults
def test_profile_against_reshape(answer, tmp_path):
    profile = {
        f"{bound}_shapes": {"x": [n, 6, 16]} for bound, n in (("min", 1), ("opt", 4), ("max", 8))
    }
    with pytest.raises(onnxreduce.InputError, match="refuses --opt-shapes x:4x6x16: Reshape"):
        answer("profile_against_reshape", **BUILD_ONLY, **profile)
    assert not (tmp_path / "repro.onnx").exists()


@rtx_faults
def test_if_ranks(answer):
    profile = {"min_shapes": {"x": [1, 1, 16]}, "max_shapes": {"x": [2, 8, 16]}}
    found = answer("if_ranks", **BUILD_ONLY, **profile).diagnosis
    assert found.verdict == "unsupported" and "rounding" not in found.summary


@rtx_faults
def test_plugin_no_domain(answer):
    found = answer("plugin_no_domain", **BUILD_ONLY).diagnosis
    assert found.verdict == "unsupported" and "needs a plugin" in found.summary
    assert "checker" not in repr(found)
