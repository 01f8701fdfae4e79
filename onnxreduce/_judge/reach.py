"""How ill-conditioned each value of an output is, from a few runs with noise: the probes.

Noise excuses only the values that it reaches, and only as far as it moves them. Where the probes
scatter, it excuses what lies among them. Where they fall into groups, as behind a tie, it excuses
what lies in a group, and nothing between.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from onnxreduce._core import thresholds
from onnxreduce._judge.criterion import Criterion, compare, measure

Pair = tuple[np.ndarray, np.ndarray]
"""An output of two probes whose noise is mirrored."""

_PIECE, _SAMPLED_PIECES = 1 << 14, 32


def explains(
    expected: np.ndarray, actual: np.ndarray, pairs: Sequence[Pair], limits: Criterion, ulp: float
) -> bool:
    """Whether the actual values could be one more probe. `ulp` is the last node's own rounding."""
    margin = thresholds.PART_ROUNDING_MARGIN if limits.part else thresholds.ROUNDING_MARGIN
    is_exact = expected.dtype.kind in "iub"
    is_reached = partial(_is_reached, margin=margin, ulp=None if is_exact else ulp)

    def strays(values: np.ndarray, known: Sequence[Pair], every: int = 1) -> np.ndarray:
        return _without(is_reached, expected, values, known, every)

    if not is_exact:
        # Each of many values may lie within reach, and yet all together lie too far out.
        noise = max(ulp, *(measure(expected, e, limits).rel_l2 for pair in pairs for e in pair))
        bounded = _without(lambda _, seen: _is_lost(seen), expected, actual, pairs, 1)
        error = compare("", expected, bounded, limits)
        if error and error.difference and error.difference.rel_l2 > margin * noise:
            return False
    rest = compare("", expected, strays(actual, pairs), limits)
    if rest is None or rest.kind != "values" or rest.difference is None or len(pairs) < 2:
        return rest is None
    # A few probes never reach all that noise can. They show how much by straying from each other.
    every = math.ceil(expected.size / (_SAMPLED_PIECES * _PIECE))
    held_out = [
        measure(expected, strays(probe, [*pairs[:at], *pairs[at + 1 :]], every), limits)
        for at, pair in enumerate(pairs)
        for probe in pair
    ]
    # The farthest may be alone in having flipped a tie.
    usual = sorted(held_out, key=lambda each: each.rel_l2)[:-1]
    share = every * sum(each.wrong_share for each in usual)
    size = math.sqrt(every) * math.hypot(*(each.rel_l2 for each in usual))
    return rest.difference.wrong_share <= share and rest.difference.rel_l2 <= margin * size


@np.errstate(all="ignore")
def _without(
    is_excused: Callable[[np.ndarray, np.ndarray], np.ndarray],
    expected: np.ndarray,
    values: np.ndarray,
    pairs: Sequence[Pair],
    every: int,
) -> np.ndarray:
    """The expected values, but for those of `values` that are not excused.

    `is_excused` gets some values, and rows of the expected ones and of each probe's. Only one in
    `every` pieces is looked at.
    """
    rest = np.array(expected, values.dtype, order="C")
    flat = [each.reshape(-1) for each in (values, expected, *(e for pair in pairs for e in pair))]
    is_exact = expected.dtype.kind in "iub"
    for start in range(0, rest.size, every * _PIECE):
        pieces = [each[start : start + _PIECE] for each in flat]
        # Integers count from the expected one, as float64 cannot tell large neighbours apart.
        zero = pieces[1].astype(np.int64) if is_exact else 0
        numbers = [each.astype(np.int64) - zero if is_exact else each for each in pieces]
        got, *seen = (each.astype(np.float64) for each in numbers)
        # A value that has moved less than in every probe needs no closer look.
        least_move = np.abs(np.stack(seen[1:]) - seen[0]).min(axis=0)
        (moved,) = np.nonzero(~(np.abs(got - seen[0]) <= np.nan_to_num(least_move, posinf=0)))
        stray = moved[~is_excused(got[moved], np.stack(seen)[:, moved])]
        rest.reshape(-1)[start + stray] = pieces[0][stray]
    return rest


@np.errstate(all="ignore")
def _is_reached(got: np.ndarray, seen: np.ndarray, margin: float, ulp: float | None) -> np.ndarray:
    want, probes = seen[0], seen[1:]
    is_among = ((seen == got) | (np.isnan(seen) & np.isnan(got))).any(axis=0)
    numbers = np.where(np.isfinite(seen), seen, np.nan)
    grain = _grain(seen)
    moves = np.abs(numbers[1:] - want)
    # If no probe stays near the expected value, that is no group of its own but a lucky draw.
    reach = thresholds.GRAINS_IN_A_GROUP * np.fmax(grain, np.fmin.reduce(moves, axis=0))
    move = np.fmax.reduce(moves, axis=0, initial=0)
    radius = (margin - 1) * np.minimum(reach, move)
    if ulp is not None:
        radius = np.maximum(radius, ulp * np.abs(want))
        unknown = thresholds.LOST_VALUE * np.maximum(np.abs(want), move)
        radius = np.where(_is_lost(seen), unknown, radius)
    radius = np.maximum(radius, thresholds.SAME_FLIP * np.abs(got - want))
    is_near = np.fmin.reduce(np.abs(numbers - got), axis=0) <= radius
    # Beyond the edge of a domain, the reference has no number to hold another against.
    has_no_measure = ~np.isfinite(want) & np.isfinite(probes).any(axis=0)
    return np.asarray(is_among | (np.isfinite(got) & (is_near | has_no_measure)))


def _grain(seen: np.ndarray) -> np.ndarray:
    """Of the distances to the nearest neighbour, the second largest: 0 within tight groups."""
    ordered = np.sort(np.where(np.isfinite(seen), seen, np.nan), axis=0)
    gaps = np.diff(ordered, axis=0, prepend=np.nan, append=np.nan)
    return np.asarray(np.sort(np.nan_to_num(np.fmin(gaps[:-1], gaps[1:])), axis=0)[-2])


def _is_lost(seen: np.ndarray) -> np.ndarray:
    """Where noise leaves nothing of a value, and does not move it in proportion either.

    Less noise than a probe's may then move it farther, as beside a pole. What is left of a
    cancellation is lost too, but there mirrored noise gives mirrored moves.
    """
    # Few values move by half their size, and only those need the slow tests.
    is_lost: np.ndarray = (np.abs(seen[1:] - seen[0]) >= np.abs(seen[0]) / 2).any(axis=0)
    seen = seen[:, is_lost]
    want, probes, grain = seen[0], seen[1:], _grain(seen)
    moves = probes - want
    one, other = moves[::2], moves[1::2]
    is_lopsided = np.abs(one + other) > np.maximum(np.abs(one), np.abs(other)) / 2
    usual = np.median(np.abs(moves), axis=0)
    is_scattered = (usual > np.abs(want) / 2) & (grain > usual / thresholds.GRAINS_IN_A_GROUP)
    has_fallen = moves / want <= -1 / 2
    # Behind a tie that all noise breaks, the values fall too, but all to the same one.
    are_distinct = np.ptp(probes, axis=0) > np.abs(probes).max(axis=0) / 4
    is_on_a_peak = (has_fallen[::2] & has_fallen[1::2]).any(axis=0) & (want != 0) & are_distinct
    is_lost[is_lost] = is_on_a_peak | (is_scattered & is_lopsided.any(axis=0))
    return is_lost
