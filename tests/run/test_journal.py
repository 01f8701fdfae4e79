"""A damaged line of the journal costs its own check, and no other."""

import json
import math
from dataclasses import asdict, replace

import pytest

from onnxreduce._core.failure import Difference, Failure
from onnxreduce._core.trial import Observation, Size, Trial
from onnxreduce._run.journal import Journal

DIFFERENCE = Difference(math.inf, 1, 0.5, 0.5, 0.0, 1.0)
SEEN = Observation((Failure("values", "wrong values", "far off", difference=DIFFERENCE),))


@pytest.mark.parametrize(
    ("whole", "damaged"),
    [
        ('"far off"', "null"),
        ('"rel_l2": 0.5', '"rel_l2": "n/a"'),
        ('"rel_l2": 0.5', '"rel_l2": null'),
        ('"output": null', '"output": 3'),
        ('"observation"', "observation"),
    ],
)
def test_a_damaged_line_is_left_out(tmp_path, whole, damaged):
    first, second = (
        json.dumps({"key": key, "nodes": 1, "observation": asdict(SEEN), "rules": 3})
        for key in "ab"
    )
    (path := tmp_path / "journal.jsonl").write_text(f"{first.replace(whole, damaged)}\n{second}\n")
    journal = Journal(path)
    assert (journal.get("a", 0), journal.get("b", 0).failures) == (None, SEEN.failures)


@pytest.mark.parametrize(
    ("signature", "is_kept"), [("wrong values", True), ("never written", False)]
)
def test_older_answers_go_if_the_whole_model_now_fails_otherwise(tmp_path, signature, is_kept):
    path, old = tmp_path / "journal.jsonl", Failure("values", "wrong values", "", output="y")
    entry = {"nodes": 1, "rules": 3, "observation": {"failures": [asdict(old)]}}
    path.write_text("".join(json.dumps({"key": key, **entry}) + "\n" for key in ("whole", "cut")))
    journal = Journal(path)
    journal.forget_outdated(["whole"])
    journal.add(
        Trial("whole", Size(), Observation), Observation((replace(old, signature=signature),))
    )
    assert [each.count("cut") for each in (journal, Journal(path))] == [is_kept] * 2
