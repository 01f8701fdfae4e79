"""The loop of `fix`, in memory."""

import random

import pytest

from tests.fix.memory import Fault, MemoryRepairs, change, fixed, words


def curable(name, *more, **about):
    return Fault(name, f"cure {name}", ((f"cure {name}", *more),), **about)


def test_a_model_that_passes_is_left_as_it_is():
    assert fixed(MemoryRepairs([])).passing == [()]


@pytest.mark.parametrize("seed", range(20))
def test_every_fault_is_cured_and_every_needless_change_taken_back(seed):
    chance = random.Random(seed)
    names = [f"fault{number}" for number in range(chance.randint(1, 5))]
    alike = {name: [f"cure {name}-{n}" for n in range(chance.randint(0, 4))] for name in names}
    loop = fixed(MemoryRepairs([curable(name, *alike[name]) for name in names]))
    assert words(loop.passing[-1]) == {f"cure {name}" for name in names}
    assert loop.is_minimal and loop.is_complete


def test_a_plan_that_passes_beats_an_earlier_one_that_does_not():
    loop = fixed(MemoryRepairs([Fault("a", "right a", (("wrong a",), ("right a",)))]))
    assert words(loop.plan) == {"right a"}


def test_a_change_that_alters_the_function_is_not_taken_on_trust():
    fault = Fault("a", "cure a", (("cure a", "spoil b"), ("cure a",)))
    loop = fixed(MemoryRepairs([fault, Fault("b")], breaks=frozenset(["spoil b"])))
    assert words(loop.plan) == {"cure a"}


def test_past_a_blocker_the_rest_is_still_cured_and_nothing_passes():
    repairs = MemoryRepairs([Fault("hopeless"), curable("a"), Fault("hopeless too")])
    loop = fixed(repairs)
    assert list(repairs.blockers) == ["hopeless", "hopeless too"]
    assert (loop.passing, words(loop.plan), loop.is_complete) == ([], {"cure a"}, True)


def test_a_plan_that_could_not_be_checked_never_counts_as_passing():
    repairs = MemoryRepairs([curable("a")], is_unknown=bool)
    assert fixed(repairs).passing == [] and list(repairs.blockers) == ["a"]


def test_a_change_that_could_not_be_tried_without_stays_and_is_not_called_needed():
    repairs = MemoryRepairs([curable("a", "cure b")], is_unknown={"cure a"}.__eq__)
    loop = fixed(repairs)
    assert words(loop.passing[-1]) == {"cure a", "cure b"} and not loop.is_minimal


def test_a_change_goes_with_its_prerequisite_and_keeps_one_that_it_needs():
    needs = {"cure a": "inline f", "cure b": "inline g"}
    fault = Fault("a", "cure a", (("inline f", "inline g", "cure a", "cure b"),))
    loop = fixed(MemoryRepairs([fault], needs))
    assert words(loop.plan) == {"inline f", "cure a"}
    assert all(
        needs.get(each, each) in words(plan) for plan in loop.passing for each in words(plan)
    )


def test_what_the_user_asked_for_stays_with_its_prerequisite():
    asked = (change("inline f"), change("freeze x", basis="request"))
    loop = fixed(MemoryRepairs([curable("a")], {"freeze x": "inline f"}), asked)
    assert words(loop.plan) == {"inline f", "freeze x", "cure a"}


def test_a_held_back_sample_that_fails_joins_the_search():
    repairs = MemoryRepairs([curable("a"), curable("b", sample="two")])
    loop = fixed(repairs, samples=("one", "two", "three"), held_back=("two", "three"))
    assert all(words(plan) == {"cure a", "cure b"} for plan in loop.passing) and loop.passing
    assert (loop.held_back.failed, loop.held_back.samples) == ((2,), (3,))


def test_a_further_input_that_fails_joins_the_search_and_keeps_its_cure():
    repairs = MemoryRepairs([curable("a", "cure b"), curable("b", sample="larger")])
    loop = fixed(repairs, further=("other", "larger"))
    assert words(loop.passing[-1]) == {"cure a", "cure b"} and list(loop.joined) == ["larger"]


def test_a_change_that_brings_a_fault_is_withdrawn_and_never_blamed_on_the_model():
    first = Fault("a", "cure a", (("cure a", "cast a"),))
    repairs = MemoryRepairs([first, Fault("ours", made_by="cast a")])
    assert words(fixed(repairs).passing[-1]) == {"cure a"} and not repairs.blockers
