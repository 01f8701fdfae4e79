"""Where the reference is another release of the target, give it the target's own settings."""

from dataclasses import replace

from onnxreduce._core.errors import SetupError
from onnxreduce._explain.lab import Answer, Lab, Question

QUESTION = Question("regression", "Does the reference's release pass with the same build settings?")


def run(lab: Lab) -> Answer | None:
    sides = lab.sides
    own, other = sides.target_details, sides.baseline_details
    is_another_release = own["runtime"] == other["runtime"] and own["version"] != other["version"]
    if not is_another_release or lab.failure.rounding:
        return None
    release = f"{other['runtime']} {other['version']}"
    side = replace(sides.target, python=sides.baseline.python).having(timing_cache=None)
    judge = lab.session.judge.on(side, f"the reference's {release}")
    try:
        verdict = judge.ask([lab.job(retime=True)], lab.tries, lab.sought)
    except SetupError:
        return QUESTION.answer("untested", f"{release} does not take the same settings.")
    if not verdict.passes:
        return QUESTION.tested(f"With the same settings in {release},", verdict)
    evidence = f"With the same settings, {release} passes, where {own['version']} fails."
    # Two releases that disagree do not say which is right, so the verdict is left to others.
    return QUESTION.answer("confirmed", evidence, release=other["version"])
