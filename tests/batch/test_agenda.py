"""The order of the turns, with made-up times."""

from dataclasses import replace

import pytest

from onnxreduce._batch.agenda import Agenda, Pick
from onnxreduce._core.failure import Failure
from tests.batch.records import ROUNDING, error, failing, passing, reduced, waiting


class Rehearsal:
    """The models grow in the order given."""

    def __init__(self, *records, deadline=None, earlier=()):
        self.records, self.now = {each.name: each for each in records}, 0
        sizes = {each.name: size for size, each in enumerate(records)}
        self.agenda = Agenda(self.records, sizes, 0, deadline, earlier)

    def start(self, places=1):
        names = []
        while len(names) < places and (pick := self.agenda.next(self.now)):
            self.agenda.start(pick, self.now)
            names.append(pick.name)
        return names

    def end(self, record, at):
        self.records[record.name], self.now = record, at
        self.agenda.end(record.name, at, wants_more=not record.finished)


def test_with_one_place_checks_and_reductions_get_equal_time():
    night = Rehearsal(*map(waiting, "abcd"))
    night.start()
    night.end(failing("a"), 10)
    assert night.start() == ["a"]
    night.end(reduced("a", "1"), 50)
    assert night.start() == ["b"]
    night.end(failing("b", error("one")), 60)
    assert night.start() == ["c"]
    night.end(passing("c"), 100)
    assert night.start() == ["b"]


def test_reductions_take_half_of_the_places_while_models_are_unchecked():
    night = Rehearsal(*(failing(e, error(e)) for e in "abcdef"), *map(waiting, "uvwxyz"))
    assert sorted(night.start(6)) == [*"abcuvw"]


def test_what_looks_new_goes_first_and_the_rest_waits_for_the_checks():
    night = Rehearsal(
        reduced("done", "1"),
        failing("same error", error("old")),
        failing("error elsewhere", error("old"), ("Gemm",)),
        failing("rounding", ROUNDING),
        failing("has the operators"),
        failing("refused", error("UNSUPPORTED_NODE: no", "parse")),
        failing("other operators", operators=("Gemm",)),
        *map(waiting, "xyz"),
        earlier=[reduced("gone", "2", error("old"))],
    )
    beside_checks = "other operators", "x", "refused", "y", "same error", "z"
    assert night.start(10) == [*beside_checks, "has the operators", "rounding", "error elsewhere"]


def test_a_failure_waits_for_the_reduction_of_its_like_but_not_all_night():
    night = Rehearsal(failing("a"), failing("b"), failing("c", operators=("Gemm",)))
    assert night.start(3) == ["a", "c"]
    night.now = 600
    assert night.start() == ["b"]


def test_no_turn_starts_that_is_too_short_for_its_check():
    slow = [passing("slow", check_seconds=200)]
    records = *map(waiting, ["a", "slow", "b", "c"]), failing("failed", check_seconds=60)
    night = Rehearsal(*records, deadline=100, earlier=slow)
    assert night.start() == ["a"]
    night.end(passing("a", check_seconds=40), 40)
    assert night.start() == ["b"]
    night.end(passing("b", check_seconds=45), 85)
    assert night.start() == []


def test_a_quick_refusal_or_a_hang_is_no_measure_of_the_next_build():
    night = Rehearsal(*map(waiting, "abcde"), deadline=4000)
    night.start(4)
    night.end(failing("a", error("no", "parse"), check_seconds=0.01, finished=True), 1)
    night.end(passing("b", check_seconds=40), 50)
    night.end(passing("c", check_seconds=70), 90)
    hang = Failure("hang", "hang in build", "no answer", "build")
    night.end(failing("d", hang, check_seconds=3600), 3600)
    assert (night.agenda.check_seconds("e"), night.agenda.overrun_seconds("e")) == (40, 140)


@pytest.mark.parametrize(("check", "turn"), [(1, 250), (40, 400)])
def test_a_reduction_is_paused_only_after_its_turn_and_for_one_that_had_no_more(check, turn):
    first = failing("a", check_seconds=check)
    night = Rehearsal(first, failing("b", error("other")), deadline=1000)
    night.start()
    assert night.agenda.to_pause(Pick("b", False), turn - 1) is None
    assert night.agenda.to_pause(Pick("b", False), turn) == "a"
    night.end(replace(first, state="partial"), turn)
    assert night.start() == ["b"]
    assert night.agenda.to_pause(Pick("a", False), 999) is None


def test_a_reduction_makes_room_for_checks_once_it_has_had_as_long_as_they():
    night = Rehearsal(waiting("a"), waiting("b"))
    night.start()
    night.end(failing("a"), 1000)
    night.start()
    assert [night.agenda.to_pause(Pick("b", True), now) for now in (1999, 2001)] == [None, "a"]


def test_a_check_is_never_paused():
    night = Rehearsal(waiting("a"), waiting("b"), deadline=100)
    night.start()
    assert night.agenda.to_pause(Pick("b", True), 99) is None


@pytest.mark.parametrize(("deadline", "left"), [(None, 45), (30, 20)])
def test_the_time_left_follows_the_pace_up_to_the_deadline(deadline, left):
    night = Rehearsal(*map(waiting, "abcdefghij"), deadline=deadline)
    night.start(2)
    assert night.agenda.seconds_left(5) is None
    night.end(passing("a", check_seconds=1), 10)
    night.start()
    assert night.agenda.seconds_left(10) == left
