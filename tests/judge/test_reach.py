"""Noise excuses only the values that it reaches, and only as far as it moves them."""

import numpy as np
import pytest

from onnxreduce._judge.criterion import Criterion
from onnxreduce._judge.reach import explains

LIMITS = Criterion(1e-4, 4e-4)


def excused(model, actual, seed=0, size=1.0):
    """`model` gives the output for a draw of noise, which has the output's shape."""
    draws = size * np.random.default_rng(seed).standard_normal((4, len(actual)))
    pairs = [(model(each), model(-each)) for each in draws]
    return explains(model(0 * draws[0]), actual, pairs, LIMITS, 2.0**-20)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("count", [1, 10, 1000])
def test_noise_is_excused_up_to_about_its_own_size(seed, count):
    own = np.random.default_rng(100 + seed).standard_normal(count)
    assert excused(lambda noise: 5 + noise / 10, 5 + own / 40, seed)
    assert not excused(lambda noise: 5 + noise / 10, 5 + np.sign(own), seed)


def test_a_tie_excuses_its_other_side_and_nothing_between():
    scores = np.linspace(1, 2, 16)

    def gated(noise):
        return scores - 2 * (noise[0] > 0) + noise * 1e-6

    assert excused(gated, scores - 2)
    assert not excused(gated, scores - 1)
    assert not excused(gated, scores - np.linspace(0.5, 1.5, 16))


def test_a_pole_excuses_its_own_value_however_large_and_no_other():
    angles = np.array([np.pi / 2 - 1e-4, 0.3, 0.5, 0.7])

    def tangent(noise):
        return np.tan(angles + noise * 1e-3)

    nearer = np.tan(angles + np.array([0.95e-4, 0, 0, 0]))
    assert excused(tangent, nearer)
    assert not excused(tangent, nearer + np.array([0, 0, 50, 0]))


def test_what_is_left_of_a_cancellation_excuses_no_large_value():
    assert excused(lambda noise: 1e-7 + noise * 1e-6, np.full(8, -3e-7))
    assert not excused(lambda noise: 1e-7 + noise * 1e-6, np.full(8, 1e-3))


@pytest.mark.parametrize("seed", range(5))
def test_any_member_of_a_wide_tie_is_excused_but_no_clear_loser(seed):
    def winners(noise):
        dice = np.random.default_rng(int(abs(noise[0] + 9) * 1e6))
        tied = dice.integers(0, 30, 20) if noise.any() else np.zeros(20, int)
        return np.concatenate([tied, np.full(20, 7)])

    target = np.concatenate([np.random.default_rng(seed).integers(0, 30, 20), np.full(20, 7)])
    assert excused(winners, target, seed)
    assert not excused(winners, np.where(np.arange(40) < 20, target, 25), seed)


def test_only_a_nan_that_noise_makes_is_excused():
    with np.errstate(invalid="ignore"):
        cosines = np.array([1, 0.5])
        assert excused(lambda noise: np.arccos(cosines + noise * 1e-6), np.arccos([1.1, 0.5]))
        assert not excused(lambda noise: np.arccos(cosines + noise * 1e-6), np.arccos([1, 1.1]))


def test_a_tie_that_all_noise_breaks_is_no_pole():
    assert excused(lambda noise: 3.0 * (noise == 0), np.zeros(4))
    assert not excused(lambda noise: 3.0 * (noise == 0), np.full(4, -150.0))


def test_large_integers_are_told_apart():
    large = np.array([2**60, 2**60 + 1])
    assert not excused(lambda noise: large, large + 1)


def test_a_large_output_is_judged_alike():
    own = np.random.default_rng(9).standard_normal(600_000)
    assert excused(lambda noise: 5 + noise / 10, 5 + own / 10)
    assert not excused(lambda noise: 5 + noise / 10, 5 + own / 4)


@pytest.mark.parametrize("seed", range(5))
def test_where_noise_spans_many_poles_any_value_may_come_out(seed):
    angles = np.array([487.3, 0.3])

    def tangent(noise):
        return np.tan(angles + noise * np.array([2, 1e-6]))

    assert excused(tangent, np.array([45000, np.tan(0.3)]), seed)
    assert not excused(tangent, np.array([45000, 0.5]), seed)
