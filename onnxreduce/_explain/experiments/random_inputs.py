"""Maintainers dismiss a difference that only random inputs show."""

from onnxreduce._explain.lab import Answer, Lab, Question

QUESTION = Question("random-inputs", "Does the failure happen only on random inputs?")


def run(lab: Lab) -> Answer | None:
    if not lab.is_mismatch and lab.failure.stage != "run":
        return None
    if not lab.session.samples.generated:
        return QUESTION.answer("ruled-out", "The model fails on the inputs that were supplied.")
    advice = "The model has only been seen to fail on random inputs. Try real ones with --inputs."
    return QUESTION.answer("untested", advice)
