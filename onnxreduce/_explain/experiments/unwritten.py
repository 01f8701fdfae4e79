"""An output that the engine leaves as it was. No value in a model excuses that."""

from dataclasses import replace

import numpy as np

from onnxreduce._explain.lab import Answer, Lab, Question

QUESTION = Question("unwritten", "Does the engine write the output at all?")


def run(lab: Lab) -> Answer | None:
    if lab.failure.kind != "unwritten":
        return None
    name, expected = lab.failure.output or "", lab.evidence.expected
    what = "the output" if np.ma.getmaskarray(lab.evidence.actual[name]).all() else "a part of"
    evidence = (
        f"{lab.target_name} never writes {what} {name!r}. Its buffer was filled with a different "
        "pattern before each of two runs, and kept that pattern both times."
    )
    own = np.ravel(expected[name])
    twins = (e for e in expected if e != name and np.array_equal(np.ravel(expected[e]), own))
    if twin := next(twins, None):
        evidence += f" The output {twin!r} has the same values."
    return replace(QUESTION.answer("confirmed", evidence, "runtime-bug"), is_decisive=True)
