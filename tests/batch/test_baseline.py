"""What is new, known and fixed against an earlier night."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from onnxreduce._batch import wording
from onnxreduce._batch.publish import publish
from onnxreduce._batch.summary import Summary
from tests.batch.records import (
    ENVIRONMENT,
    ROUNDING,
    WRONG,
    error,
    failing,
    night_of,
    passing,
    reduced,
    waiting,
)

BAD = waiting("a", state="bad-model", error="It is truncated.")
BROKEN = waiting("a", state="error", error="The disk is full.")
ONLY_ROUNDING = failing("a", ROUNDING, state="no-local-culprit", finished=True)
FAINT = replace(WRONG, difference=replace(WRONG.difference, rel_l2=1e-4, rel_max=1e-4))
OLD_WORDS = error("graph.cpp:12 no kernel fits")
NEW_WORDS = error("builder.cpp:99 no kernel fits")
OF_0_2_0 = reduced("a", "1", environment={})


@pytest.mark.parametrize(
    ("before", "now", "change", "code"),
    [
        (reduced("a", "1"), reduced("a", "1"), "known", 0),
        (reduced("a", "1"), reduced("a", "2"), "new", 1),
        (reduced("a", "1"), passing("a"), "fixed", 0),
        (reduced("a", "1"), passing("a", options={"build_only": True}), "", 0),
        (reduced("a", "1"), failing("a"), "known", 3),
        (reduced("a", "1"), BROKEN, "", 4),
        (reduced("a", "1", OLD_WORDS), reduced("a", "2", NEW_WORDS), "known", 0),
        (reduced("a", "1", OLD_WORDS), reduced("a", "2", error("other")), "new", 1),
        (OF_0_2_0, reduced("a", "2"), "known", 0),
        (failing("a"), reduced("a", "2"), "known", 0),
        (failing("a", FAINT), reduced("a", "2"), "new", 1),
        (failing("a", state="flaky", finished=True), passing("a"), "", 0),
        (ONLY_ROUNDING, ONLY_ROUNDING, "known", 0),
        (ONLY_ROUNDING, reduced("a", "2"), "new", 1),
        (passing("a"), reduced("a", "0"), "new", 1),
        (passing("a"), failing("a"), "new", 1),
        (reduced("a", "1", wrong_outputs=1), reduced("a", "1", wrong_outputs=2), "new", 1),
        (reduced("a", "1"), failing("a", state="fixed", finished=True), "", 0),
        (passing("a"), BAD, "new", 1),
        (BAD, BAD, "known", 0),
        (waiting("a"), reduced("a", "0"), "new", 1),
        (waiting("a"), reduced("a", "2"), "new", 1),
        (waiting("a"), failing("a"), "new", 1),
        (ONLY_ROUNDING, failing("a"), "undecided", 3),
    ],
)
def test_only_what_is_new_fails_the_night(before, now, change, code):
    other = reduced("other", "0", environment=before.environment or ENVIRONMENT)
    other = replace(other, environment={}) if before is OF_0_2_0 else other
    tonight = night_of(now, other, after=night_of(before, other))
    assert (tonight.change_of(now), tonight.exit_code) == (change, code)
    stored = json.loads(json.dumps(tonight.to_json()))
    assert stored["jobs"][0].get("change", "") == change
    assert Summary.from_json(stored).to_json() == tonight.to_json()


@pytest.mark.parametrize(
    ("second", "is_fixed"),
    [(passing("b"), True), (None, True), (waiting("b"), False), (reduced("b", "2"), False)],
)
def test_a_fault_is_fixed_only_if_its_models_are_seen_to_pass(second, is_fixed):
    last = night_of(reduced("a", "1"), reduced("b", "1"))
    changes = night_of(passing("a"), *filter(None, [second]), after=last).to_json()["changes"]
    assert (changes["fixed"], changes["not_seen"]) == ((["1"], []) if is_fixed else ([], ["1"]))


def test_a_night_that_got_nowhere_forgets_nothing():
    first = night_of(reduced("a", "1"), passing("b"))
    second = night_of(waiting("a"), waiting("b"), after=first)
    third = night_of(reduced("a", "1"), reduced("b", "1"), after=second)
    assert [third.change_of(each) for each in third.records.values()] == ["known", "new"]


@pytest.mark.parametrize(
    ("first", "second", "fault"),
    [(ONLY_ROUNDING, failing("a"), "2"), (passing("a"), BAD, "1"), (passing("a"), BROKEN, "1")],
    ids=["undecided", "bad model", "error"],
)
def test_a_night_with_no_verdict_on_a_job_does_not_make_its_fault_known(first, second, fault):
    other = reduced("other", "1")
    last = night_of(second, other, after=night_of(first, other))
    assert night_of(reduced("a", fault), other, after=last).exit_code == 1


def test_a_model_that_is_added_with_a_known_fault_is_new_once():
    tonight = night_of(reduced("v2", "1"), after=night_of(reduced("v1", "1")))
    assert (tonight.exit_code, tonight.faults[0].change) == (1, "known")
    assert night_of(reduced("v2", "1"), after=tonight).exit_code == 0


def test_options_that_two_jobs_trade_are_a_change():
    fp16 = {"options": {"fp16": True}}
    last = night_of(passing("a", **fp16), passing("b"))
    (change,) = night_of(passing("a"), passing("b", **fp16), after=last).environment_changes
    assert change["what"] == "option fp16"


def test_a_fault_that_comes_back_is_new():
    second = night_of(passing("a"), after=night_of(reduced("a", "1")))
    assert night_of(reduced("a", "1"), after=second).faults[0].change == "new"


def test_a_note_follows_an_error_that_is_reworded():
    tonight = night_of(reduced("a", "2", NEW_WORDS), after=night_of(reduced("a", "1", OLD_WORDS)))
    tonight.notes = {"1": "#4711"}
    assert tonight.faults[0].note == "#4711"


def test_faults_are_ranked_by_novelty_then_by_whether_they_can_be_filed_then_by_jobs():
    records = [reduced(f"refused{n}", "refusal", verdict="unsupported") for n in range(5)]
    records += [reduced("a", "rare"), reduced("b", "common"), reduced("c", "common")]
    newest = reduced("d", "rounding", verdict="precision-loss")
    ranked = [e.best.fault for e in night_of(*records, newest, after=night_of(*records)).faults]
    assert ranked == ["rounding", "common", "rare", "refusal"]


def test_junit_fails_the_new_skips_the_known_and_names_what_changed(tmp_path):
    last = night_of(reduced("known", "1"), reduced("mended", "2"), passing("new"))
    upgraded = {"environment": ENVIRONMENT | {"target": "TensorRT 11.1"}, "options": {"fp16": True}}
    records = reduced("known", "1"), passing("mended"), reduced("new", "3")
    tonight = night_of(*(replace(each, **upgraded) for each in records), after=last)
    tonight.notes = {"1": "#4711"}
    publish(tonight, tmp_path)
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert [case[0].tag for case in suite.iter("testcase")] == ["skipped", "system-out", "failure"]
    assert "#4711" in suite.find("testcase/skipped").text
    assert [each.get("value") for each in suite.iter("property")] == [
        "1 new fault, 1 job newly failing; 1 known fault, 1 fixed; no longer failing: 'mended'",
        "option fp16 has changed from none to true",
        "target has changed from TensorRT 10.8 to TensorRT 11.1",
        "wrong values",
    ]


def test_nothing_new_is_not_said_of_models_that_were_not_checked():
    last = night_of(passing("a"))
    assert wording.headline(night_of(passing("a"), after=last)).startswith("Nothing new;")
    for record in (BROKEN, waiting("a")):
        assert wording.headline(night_of(record, after=last)).startswith("Nothing new so far;")
