"""Guessed and stated shapes, as an LLM with a KV cache needs them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import onnxreduce
from onnxreduce._core.options import Options
from onnxreduce._inputs.profile import profile_for
from onnxreduce._inputs.samples import load_samples
from onnxreduce._inputs.wildcards import without_wildcards
from tests.helpers import ROOT, cli, parsed
from tests.inputs.test_inputs import taking

CACHES = [f"past_key_values.{layer}.{kind}" for layer in range(30) for kind in ("key", "value")]


def decoder(mask_length="total", new="sequence"):
    return taking(
        input_ids=(TensorProto.INT64, ["batch", new]),
        attention_mask=(TensorProto.INT64, ["batch", mask_length]),
        **dict.fromkeys(CACHES, (TensorProto.FLOAT, ("batch", 3, "past", 8))),
    )


def samples(model, **options):
    return load_samples(model, None, without_wildcards(Options(**options), model))


def shapes(model, **options):
    return {name: list(value.shape) for name, value in samples(model, **options).feeds[0].items()}


def test_a_cache_is_a_short_sequence():
    model = onnx.load(ROOT / "fixtures" / "answers" / "kv_cache.onnx")
    assert list(shapes(model).values()) == [[1, 3, 16, 64]] * 2
    unnamed = parsed(
        "g (float[1,3,A,8] a, float[1,3,1,8] b) => (float[1,3,B,8] y) { y = Concat<axis=2>(a, b) }"
    )
    assert shapes(unnamed.model)["a"] == [1, 3, 16, 8]


@pytest.mark.parametrize(
    ("name", "dims", "guess"),
    [
        ("pixel_values", ["N", 3, "H", "W"], [1, 3, 224, 224]),
        ("image", ["N", "H", "W", 3], [1, 224, 224, 3]),
        ("text_line", [1, 3, 48, "W"], [1, 3, 48, 224]),
        ("audio", ["N", 80, "frames"], [1, 80, 16]),
    ],
)
def test_an_image_is_still_an_image(name, dims, guess):
    assert shapes(taking(**{name: (TensorProto.FLOAT, dims)})) == {name: guess}


@pytest.mark.parametrize("length", ["total", "past + 1", "past + sequence", None])
def test_the_mask_covers_the_cache_and_the_new_tokens(length):
    found = shapes(decoder(length), input_shapes={"past": 7, "sequence": 2})
    assert found["attention_mask"] == [1, 9] and found[CACHES[-1]] == [1, 3, 7, 8]
    assert shapes(decoder(length, new=1))["attention_mask"] == [1, 17]


def test_a_name_goes_before_a_wildcard_and_that_before_a_dimension():
    given = {"past": 3, "*.value": [1, 3, 5, 8], CACHES[1]: [1, 3, 9, 8]}
    found = shapes(decoder(), input_shapes=given, target="onnxruntime")
    assert [found[name][2] for name in CACHES[:4]] == [3, 9, 3, 5]


def test_a_profile_by_dimension_moves_the_mask_along():
    model = decoder()
    options = Options(min_shapes={"past": 0, "sequence": 1}, max_shapes={"batch": 4, "past": 64})
    feeds = samples(model, input_shapes={"past": 8, "sequence": 2}).feeds[0]
    profile = profile_for(model, feeds, options)
    assert profile["attention_mask"] == ((1, 1), (1, 10), (4, 66))
    assert profile[CACHES[0]] == ((1, 3, 0, 8), (1, 3, 8, 8), (4, 3, 64, 8))


def test_sixty_guesses_make_one_short_note():
    (note,) = samples(decoder()).notes
    assert "[1, 3, 16, 8] for 'past_key_values.0.key'" in note and "and 58 more" in note
    assert "('batch', 'sequence', 'past')" in note and len(note) < 300
    assert not samples(decoder(), input_shapes={"batch": 1, "sequence": 1, "past": 1}).notes


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cache.*": [1]}, r"names 'cache\.\*', but the inputs are .* 56 more, and their dim"),
        ({"past": [1, 2]}, "the dimension 'past'"),
        ({"past_*": [1, 2]}, r"gives 'past_key_values.0.key' \[1, 2\]"),
    ],
)
def test_a_name_that_does_not_fit_is_refused(given, message):
    with pytest.raises(onnxreduce.InputError, match=message):
        samples(decoder(), input_shapes=given)


def test_wildcards_and_dimensions_work_on_the_command_line(tmp_path):
    net = parsed("g (float[N,3] x1, float[N,3] x2) => (float[N,3] y1, float[N,3] y2, float[N,3] z)"
                 "{ y1 = Abs(x1) y2 = Log(x2) z = Neg(x1) }")  # fmt: skip
    flags = ["--target", "onnxruntime", "--outputs", "y*", "--atol", "y*:1e-3", "--input-shapes"]
    model = net.save(tmp_path)[0]
    for shape in ("N=5", "N:5", "x*:5x3"):
        text = cli("check", model, *flags, shape, "--val-range", "x*:[1,2]", expect=0).stdout
        assert "'y2'" in text and "'z'" not in text and "guessed" not in text


def test_an_error_on_generated_inputs_shows_the_guesses():
    net = parsed("g (float[N,L] x) => (float[5] y) <int64[1] s = {5}> { y = Reshape(x, s) }")
    with pytest.raises(onnxreduce.InputError, match=r"(?s)cannot run.*random.*\[1, 16\] for 'x'"):
        onnxreduce.check(net.model, target="onnxruntime")
    with pytest.raises(onnxreduce.InputError) as caught:
        onnxreduce.check(net.model, {"x": np.ones((1, 4))}, target="onnxruntime")
    assert "random" not in str(caught.value)
