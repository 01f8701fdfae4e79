"""With random inputs, a dynamic model is tried across its profile, or at a batch of 2."""

import onnxreduce
from tests.helpers import operators, parsed, report

BOUNDS = ("min", "opt", "max")
# The stand-in for TensorRT gets Abs wrong, and here only the rows after the first pass through it.
WRONG_AT_2 = parsed(
    """g (float[N,4] x) => (float[N,4] y) <int64[1] o = {0}, int64[1] i = {1}, int64[1] n = {99}> {
    first = Slice(x, o, i) rest = Slice(x, i, n) a = Abs(rest) y = Concat<axis=0>(first, a) }"""
).model


def test_a_fault_at_a_batch_of_2_is_found_and_the_report_says_so(classic, tmp_path):
    classic("10")
    options = {"repeats": 1, "keep_values": True, "diagnose": False}
    onnxreduce.reduce(WRONG_AT_2, output_dir=tmp_path / "out", **options)
    assert operators(tmp_path / "out") == ["Abs"]
    assert (
        "The model fails at 'x' [2, 4]. The model passes at 'x' [1, 4]."
        in report(tmp_path / "out")["notes"]
    )
    assert not onnxreduce.check(WRONG_AT_2, repeats=1, input_shapes={"x": [1, 4]}).fails


def test_the_corners_of_a_profile_share_one_engine(classic):
    builds = classic("10")
    profile = {f"{bound}_shapes": {"x": [n, 4]} for bound, n in zip(BOUNDS, (1, 3, 5), strict=True)}
    found = onnxreduce.check(WRONG_AT_2, **profile)
    assert (
        "The model fails at 'x' [3, 4] and at 'x' [5, 4]. The model passes at 'x' [1, 4]."
        in found.notes
    )
    assert sum("Abs" in each["nodes"] for each in builds()) == 1


def test_a_size_that_the_model_cannot_take_is_left_out_with_a_note():
    text = "g (float[N,4] x) => (float[4] y) <int64[1] s = {4}> { y = Reshape(x, s) }"
    found = onnxreduce.check(parsed(text).model, target="onnxruntime")
    assert not found.fails and "The model was not tested at 'x' [2, 4]" in found.notes[-1]
