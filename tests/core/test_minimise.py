"""The one search for the fewest items, and that an unknown answer is never evidence."""

import random

import pytest

from onnxreduce._core.minimise import first_that_suffices, minimise


@pytest.mark.parametrize("at_once", [1, 4])
@pytest.mark.parametrize("seed", range(25))
def test_it_keeps_exactly_what_is_needed(seed, at_once):
    chance = random.Random(seed)
    items = list(range(chance.randint(1, 20)))
    needed = set(chance.sample(items, chance.randint(1, min(4, len(items)))))
    least = minimise(items, lambda some: needed <= set(some), at_once=at_once)
    assert (least.items, least.is_proven) == (sorted(needed), True)


@pytest.mark.parametrize("seed", range(25))
def test_whatever_is_unknown_the_result_was_seen_to_suffice(seed):
    chance, needed, seen = random.Random(seed), {2, 7}, [list(range(10))]

    def suffices(some):
        if chance.random() < 0.3:
            return None
        seen.extend([some] if needed <= set(some) else [])
        return needed <= set(some)

    least = minimise(range(10), suffices)
    assert least.items in seen
    assert not least.is_proven or set(least.items) == needed


def test_an_item_that_could_not_be_tried_stays_and_is_not_called_needed():
    least = minimise("abc", lambda some: None if "b" not in some else "a" in some)
    assert (least.items, least.is_proven) == (["a", "b"], False)


@pytest.mark.parametrize("at_once", [1, 3])
def test_of_two_that_stand_in_for_each_other_one_stays(at_once):
    least = minimise("abc", lambda some: "a" in some or "b" in some, at_once=at_once)
    assert least.items in (["a"], ["b"]) and least.is_proven


def test_the_empty_set_is_tried_only_if_it_may_suffice():
    assert minimise("ab", lambda some: True).items == ["a"]
    assert minimise("ab", lambda some: True, may_be_empty=True).items == []


def test_an_item_in_no_chunk_stays():
    assert minimise("abc", lambda some: True, [["a"], ["c"]]).items == ["b"]


def test_with_its_tests_spent_it_proves_nothing():
    least = minimise(range(40), lambda some: set(range(0, 40, 2)) <= set(some), most_tests=5)
    assert (least.tests, least.is_proven) == (5, False)


def test_an_unknown_guess_is_passed_over():
    assert first_that_suffices("abc", {"a": None, "b": False, "c": True}.get) == "c"
