"""When one output counts as wrong."""

import ml_dtypes
import numpy as np
import pytest

from onnxreduce._core.options import Options
from onnxreduce._core.thresholds import FP32_BITS, TF32_BITS
from onnxreduce._judge.criterion import Criterion, compare

VALUES = np.random.default_rng(0).standard_normal(1000).astype(np.float32)


def verdict(expected, actual, bits=FP32_BITS, **options):
    failure = compare("y", expected, actual, Criterion.of(Options(**options), "y", bits))
    return failure and failure.signature


@pytest.mark.parametrize(
    ("bits", "rel_l2", "rel_max"),
    [(FP32_BITS, 1e-4, 4e-4), (TF32_BITS, 4.9e-3, 2e-2), (8, 3.9e-2, 0.16)],
)
def test_the_default_limits_are_those_of_the_manual(bits, rel_l2, rel_max):
    criterion = Criterion.of(Options(), "y", bits)
    assert (criterion.rel_l2, criterion.rel_max) == pytest.approx((rel_l2, rel_max), rel=0.03)


@pytest.mark.parametrize("scale", [1e-5, 1, 1e30, 1e300])
def test_the_default_follows_the_scale_and_the_precision(scale):
    expected = VALUES.astype(np.float64) * scale
    assert verdict(expected, expected * 1.00001) is None
    assert verdict(expected, expected * 1.001) == "wrong values"
    assert verdict(expected, expected * 1.001, TF32_BITS) is None


def test_one_wrong_value_among_many_counts():
    expected = np.ones(10**6, np.float32)
    actual = expected.copy()
    actual[7] = 1.05
    assert verdict(expected, actual, TF32_BITS) == "wrong values"


@pytest.mark.parametrize("options", [{}, {"atol": 1e9}, {"check_error_stat": "median"}])
def test_nan_and_inf_must_stand_in_the_same_places(options):
    special, plain = np.array([np.nan, np.inf, -np.inf, 1]), np.ones(4)
    assert verdict(special, special.copy(), **options) is None
    assert verdict(plain, special, **options) == "NaN or Inf appears"
    assert verdict(special, plain, **options) == "NaN or Inf is lost"
    assert verdict(special[1:2], special[2:3], **options) == "NaN or Inf is lost"


def test_integers_booleans_and_strings_are_exact():
    large = np.array([2**62, 5])
    assert verdict(large, large + np.array([1, 0])) == "wrong values"
    assert verdict(np.array([5]), np.array([5], np.int32)) is None
    assert verdict(np.array([0], np.uint8), np.array([255], np.uint8), atol=2) == "wrong values"
    assert verdict(np.array([True]), np.array([False])) == "wrong values"
    assert verdict(np.array(["a"], object), np.array(["b"], object)) == "wrong values"
    assert verdict(np.array(["a"], object), np.array(["a"])) is None


def test_shapes_sequences_and_missing_outputs():
    assert verdict(VALUES, VALUES[None]) == "wrong shape"
    assert verdict(VALUES, None) == "missing output"
    assert verdict(VALUES[:0], VALUES[:0]) is None
    assert verdict([VALUES, VALUES], [VALUES]) == "wrong length"
    assert verdict([VALUES, VALUES], [VALUES, -VALUES]) == "wrong values"


def test_a_type_that_numpy_lacks():
    expected = VALUES.astype(ml_dtypes.bfloat16)
    assert verdict(expected, VALUES, 8) is None
    assert verdict(expected, -expected, 8) == "wrong values"


def test_a_tolerance_by_name_outranks_the_general_one():
    assert verdict(VALUES, VALUES + 0.01, atol={"": 1e-3, "y": 0.1}) is None
    assert verdict(VALUES, VALUES + 0.01, atol={"": 1e-3, "z": 0.1}) == "wrong values"
    assert Criterion.of(Options(atol={"z": 0.1}), "y", FP32_BITS).is_default


def test_cosine_replaces_the_default():
    assert verdict(VALUES, 2 * VALUES, min_cosine=0.999) is None
    assert verdict(VALUES, VALUES + 0.5, min_cosine=0.999) == "wrong values"
    assert verdict(VALUES, 2 * VALUES, min_cosine=0.999, atol=0.1) == "wrong values"
