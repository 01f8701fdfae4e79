"""Where the reference is another release of the target, give it the target's own settings."""

from dataclasses import replace

from onnxreduce._core.errors import SetupError
from onnxreduce._diagnose.lab import Answer, Lab, Question
from onnxreduce._oracle.compare import compare

QUESTION = Question("regression", "Does the reference's release get it right, built the same way?")


def run(lab: Lab) -> Answer | None:
    sides, name = lab.sides, lab.failure.output
    own, other = sides.target_details, sides.baseline_details
    if own["runtime"] != other["runtime"] or own["version"] == other["version"]:
        return None
    if lab.failure.rounding:
        return None
    release = f"{other['runtime']} {other['version']}"
    side = replace(sides.target, python=sides.baseline.python).having(timing_cache=None)
    for _ in range(lab.tries):
        try:
            run = sides.run(lab.case, side.having(retime=True))
        except SetupError:
            return QUESTION.answer("untested", f"{release} does not take the same settings.")
        if run.problem:
            return QUESTION.answer("untested", f"With the same settings, {release} cannot run it.")
        if name and compare(
            name, lab.evidence.expected[name], run.outputs.get(name), lab.criterion
        ):
            return QUESTION.answer("ruled-out", f"With the same settings, {release} is wrong too.")
    evidence = f"With the same settings, {release} passes, where {own['version']} fails."
    # Two releases that disagree do not say which is right, so the verdict is left to others.
    return QUESTION.answer("confirmed", evidence, release=other["version"])
