"""--metric: the scores, and what each command makes of them."""

import json
import threading

import numpy as np
import pytest

import onnxreduce
from benchmarks.networks import FIXTURES, fixture
from onnxreduce._judge.criterion import Criterion
from onnxreduce._judge.scores import scorer
from onnxreduce._judge.task import Task
from tests.fix.helpers import ORT, TRUE_FP16, fix, shipped
from tests.helpers import cli, operators, ort_faults, parsed

RIGHT = np.float32([[9, 5, 1, 0], [0, 1, 5, 9], [3, 3, 0, 0], [0, 0, 0, 1]])
OWN = np.float32([[9, 5, 1, 0], [0, 1, 9, 5], [2, 3, 0, 0], [2, 1, 0, -1]])
INT8 = {"reference_model": FIXTURES / "answers" / "int8_fix.float.onnx", **ORT}


def scores(metric, right, own, unpadded=None):
    criteria = dict.fromkeys(right, Criterion(0, 0, unpadded=unpadded))
    found = Task(scorer(metric), 0.99, None).scores(right, own, criteria)
    return {each.output: pytest.approx(each.value) for each in found}


@pytest.mark.parametrize(
    ("metric", "value"), [("top1", 0.5), ("top2", 0.75), ("cosine", -(6**-0.5))]
)
def test_a_score(metric, value):
    assert scores(metric, {"y": RIGHT}, {"y": OWN}) == {"y": value}


def test_padding_does_not_count():
    unpadded = np.array([[True], [True], [True], [False]])
    assert scores("top1", {"y": RIGHT}, {"y": OWN}, unpadded) == {"y": 2 / 3}


def test_tokens_are_read_from_ids_and_logits_and_not_from_a_cache():
    right = {"logits": RIGHT, "ids": np.arange(4), "cache": RIGHT[:, :2]}
    own = {"logits": OWN, "ids": np.array([0, 1, 2, 7]), "cache": OWN[:, :2]}
    assert scores("tokens", right, own) == {"logits": 0.5, "ids": 0.75}


def test_another_shape_gets_no_score():
    assert scores("top1", {"y": RIGHT}, {"y": OWN[:1]}) == {}


def rounded(rows):
    """FP16 takes the second class for the first in these rows of 50, by 0.02%."""
    x = np.tile(np.float32([3, 1]), (50, 1))
    x[:rows] = 1, 1.0002
    return {"x": x}


SOUND = parsed("g (float[50,2] x) => (float[50,2] y) { y = Identity(x) }")


def against_saved(folder, samples, command=onnxreduce.check, **options):
    """The saved outputs are the inputs, and the model rounds them."""
    text = "g (float[50,2] x) => (float[50,2] y) { h = Cast<to=10>(x)  y = Cast<to=1>(h) }"
    for number, sample in enumerate(samples):
        np.savez(folder / f"{number}.npz", y=sample["x"])
    expected = [str(folder / f"{number}.npz") for number in range(len(samples))]
    return command(
        parsed(text).model, samples, expected=expected, metric="top1", **TRUE_FP16, **options
    )


@pytest.mark.parametrize(("rows", "score"), [(1, 0.99), (2, 0.98)])
def test_the_samples_count_together_and_a_low_score_fails_within_the_tolerance(
    rows, score, tmp_path
):
    result = against_saved(tmp_path, [rounded(rows), rounded(0)])
    assert (result.score, result.fails) == (score, score < 0.99)


def test_a_low_score_within_the_tolerance_leaves_nothing_to_reduce(tmp_path):
    with pytest.raises(onnxreduce.InputError, match="nothing to reduce"):
        against_saved(tmp_path, [rounded(2)], onnxreduce.reduce, output_dir=tmp_path / "out")


def test_a_conversion_keeps_in_fp32_what_the_score_needs(tmp_path):
    net = parsed("g (float[50,2] x) => (float[50,2] y) { y = Tanh(x) }")
    plain = fix(net, tmp_path, rounded(5), convert="fp16", **TRUE_FP16)
    assert not plain.fp32_nodes
    result = fix(net, tmp_path, rounded(5), convert="fp16", metric="top1", **TRUE_FP16)
    assert (len(result.fp32_nodes), result.score_before, result.score_after) == (1, 0.9, 1)


@ort_faults
def test_a_fault_passes_by_a_lax_score_and_is_reduced_by_a_strict_one(tmp_path):
    net = fixture("transpose_matvec")
    assert not onnxreduce.check(net.model, net.inputs, metric=lambda *_: 1, **ORT).fails
    onnxreduce.reduce(
        net.model, net.inputs, output_dir=tmp_path, metric="cosine", diagnose=False, **ORT
    )
    assert operators(tmp_path) == ["Transpose", "MatMul"] and onnxreduce.verify(tmp_path).fails
    failures = onnxreduce.check(net.model, net.inputs, metric="cosine", **ORT).failures
    assert len(failures) == 2 and not any(each.rounding for each in failures)


def test_no_score_excuses_nan():
    net = parsed(
        "g (float16[2,2] x) => (float16[2,2] y) { q = Mul(x, x)  y = Div(q, q) }",
        x=np.full((2, 2), 300),
    )
    assert onnxreduce.check(net.model, net.inputs, metric=lambda *_: 1, **TRUE_FP16).fails


def test_a_script_serves_a_batch_and_an_edit_of_it_counts(tmp_path):
    (models := tmp_path / "models").mkdir()
    SOUND.save(models)
    words = "batch", "models", "--target", "onnxruntime", "--metric", "own.py:mine"
    for value, code in (("1.0", 0), ("0.25", 4)):
        (tmp_path / "own.py").write_text(f"def mine(expected, actual):\n    return {value}\n")
        cli(*words, cwd=tmp_path, expect=code)
    assert "0.25" in json.dumps(json.loads((tmp_path / "batch-results/summary.json").read_text()))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"metric": "accuracy"}, "must be top1"),
        ({"metric": "top2"}, "would pass any model"),
        ({"metric": "missing.py"}, "does not exist"),
        ({"metric": "top1", "min_score": 99}, "from 0 to 1"),
        ({"min_score": 0.5}, "needs a --metric"),
        ({"metric": lambda expected, actual: expected["z"]}, "KeyError: 'z'"),
        ({"metric": lambda expected, actual: None}, "has to return a number"),
    ],
)
def test_a_bad_metric_is_named(options, advice):
    with pytest.raises(onnxreduce.InputError, match=advice):
        onnxreduce.check(SOUND.model, **ORT, **options)


def test_the_share_of_quantised_work_is_given_and_follows_the_score(tmp_path):
    net = fixture("int8_fix")
    result = fix(net, tmp_path, metric="cosine", **INT8)
    shipped(result, net)
    assert result.score_before < 0.99 <= result.score_after
    assert result.quantised_before == 1 > result.quantised_after
    assert "100% before" in (tmp_path / "out" / "report.md").read_text()


def test_the_share_is_given_when_the_run_is_cut_short(tmp_path):
    stop = threading.Event()

    def progress(state):
        if state.phase == "take back":
            stop.set()

    result = fix(
        fixture("int8_fix"), tmp_path, metric="cosine", progress=progress, stop=stop, **INT8
    )
    assert result.is_cut_short and result.quantised_before == 1 > result.quantised_after
