"""A damaged line of the journal costs its own check, and no other."""

import json
import math
from dataclasses import asdict

import pytest

from onnxreduce._core.failure import Difference, Failure
from onnxreduce._core.trial import Observation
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
