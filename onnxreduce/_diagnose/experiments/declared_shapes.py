"""A shape in `value_info` that is not the real one. Optimisers may trust it."""

from onnxreduce._diagnose.lab import Answer, Lab, Question
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.source import Source

QUESTION = Question(
    "declared-shapes", "Does the model declare a shape that a tensor does not have?"
)


def run(lab: Lab) -> Answer | None:
    source = lab.source
    wrong = next(source.misdeclared(source.whole.nodes), None)
    if wrong is None or source.recording.has_stand_ins:
        return None
    sizes = (str(dim) if isinstance(dim, int) else "?" for dim in protos.dims(wrong.type) or ())
    found = (
        f"The model declares {wrong.name!r} as [{', '.join(sizes)}], but on these inputs it "
        f"is {list(source.recording.shape(wrong.name) or ())}"
    )
    effect = lab.effect(_undeclared(source))
    if effect == "gone":
        evidence = f"{found}. Without that declaration the failure is gone."
        return QUESTION.answer("confirmed", evidence, "model-problem", tensor=wrong.name)
    if effect == "same":
        return QUESTION.answer("ruled-out", f"{found}, but it fails without that too.")
    return QUESTION.answer("untested", f"{found}, and without that it fails otherwise.", "unknown")


def _undeclared(source: Source) -> Case:
    model = protos.copy(source.case.model)
    wrong = {each.name for each in source.misdeclared(source.whole.nodes)}
    del model.graph.value_info[:]
    for output in (each for each in model.graph.output if each.name in wrong):
        value = source.value(output.name)
        output.CopyFrom(protos.declare(output.name, value, [None] * value.ndim))
    return Case(model, source.case.feeds, source.case.profile)
