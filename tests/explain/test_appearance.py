"""What wrong values look like."""

import numpy as np
import pytest

import onnxreduce
from onnxreduce._core.failure import Failure
from onnxreduce._explain.appearance import appearance
from tests.helpers import ort_faults, parsed

WRONG = Failure("values", "wrong values", "", output="y")
RIGHT = np.random.default_rng(0).standard_normal((2, 3, 8)).astype(np.float32)


def second_sample(values):
    return np.stack([RIGHT[0], values[1]])


@pytest.mark.parametrize("noise", [0, 1e-4])
@pytest.mark.parametrize(
    ("actual", "words"),
    [
        (RIGHT.transpose(1, 0, 2).reshape(RIGHT.shape), "as if transposed with perm=[1, 0, 2]."),
        (RIGHT[..., ::-1], "The output has the right values in another order."),
        (RIGHT[[0, 0]], "The right values for index 0 on axis 0 are repeated along it."),
        (RIGHT.mean(1, keepdims=True).repeat(3, 1), "One slice is repeated along axis 1."),
        (RIGHT * 0.25, "the right ones times 0.25."),
        (-RIGHT, "the right ones times -1."),
        (RIGHT - 3, "the right ones minus 3."),
        (second_sample(RIGHT * 2), "times 2. The large errors are all at index 1 on axis 0."),
    ],
)
def test_a_pattern_is_named_through_rounding(actual, words, noise):
    expected = RIGHT + noise * np.random.default_rng(1).standard_normal(RIGHT.shape)
    assert words in appearance(WRONG, expected, actual)


@pytest.mark.parametrize(
    ("actual", "text"),
    [
        (RIGHT * 0, "The output is all zeros."),
        (np.maximum(RIGHT, 0), "The wrong values are all zeros."),
        (np.minimum(RIGHT, 0.5), "The wrong values are all 0.5."),
    ],
)
def test_one_value_in_place_of_many(actual, text):
    assert appearance(WRONG, RIGHT, actual) == text


def test_a_few_round_values_prove_no_pattern():
    assert appearance(WRONG, np.array([0.75]), np.array([0.0])) == ""
    assert appearance(WRONG, np.array([[0, 0], [1, 0.8]]), np.array([[0.0, 1], [0, 1]])) == ""


@ort_faults
def test_a_repro_with_few_values_is_described_as_it_was_before(tmp_path):
    net = parsed(
        "g (float[8,8] x, float[8] v) => (float[8] y) { t = Transpose(x) y = MatMul(t, v) }",
        x=np.roll(np.eye(8), 1, axis=0),
    )
    found = onnxreduce.check(net.model, net.inputs, target="onnxruntime")
    assert found.notes == ("In 'y', the output has the right values in another order.",)
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path, target="onnxruntime")
    for name in ("report.md", "report.html", "report.json"):
        assert "the right values in another order" in (tmp_path / name).read_text("utf-8")
    assert result.appearance.startswith("At the model's own shapes and values, the output has")


@pytest.mark.parametrize("shape", [(), (1,), (2, 2), (8,), (2, 3, 4), (300, 1000)])
@pytest.mark.parametrize("draw", ["random", "standard_normal"])
def test_unrelated_values_get_no_pattern(shape, draw):
    random, tries = np.random.default_rng(2), 300 if np.prod(shape) < 100 else 2
    pairs = (getattr(random, draw)((2, *shape)) for _ in range(tries))
    claims = [appearance(WRONG, np.asarray(want), np.asarray(got)) for want, got in pairs]
    assert sum(map(bool, claims)) <= tries // 100


@pytest.mark.parametrize(
    "values", [np.array(["a"]), np.array([np.nan, 1]), np.zeros(0), [np.ones(2)], np.array([1j])]
)
def test_what_cannot_be_told_is_not(values):
    assert appearance(WRONG, values, values[::-1]) == ""
