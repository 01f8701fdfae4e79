"""A shape in `value_info` that is not the real one. Optimisers may trust it."""

from dataclasses import replace

from onnxreduce._explain.lab import Answer, Lab, OtherCause
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.source import Source

QUESTION = OtherCause(
    "declared-shapes", "Does the model declare a shape that a tensor does not have?"
)


def run(lab: Lab) -> Answer | None:
    source = lab.source
    wrong = next(source.misdeclared(source.whole.nodes), None)
    if wrong is None or source.recording.has_stand_ins:
        return None
    sizes = (str(dim) if isinstance(dim, int) else "?" for dim in protos.dims(wrong.type) or ())
    fact = (
        f"The model declares {wrong.name!r} as [{', '.join(sizes)}], but on these inputs it "
        f"is {list(source.recording.shape(wrong.name) or ())}"
    )
    verdict = lab.ask(_undeclared(source))
    change = f"{fact}. Without that declaration"
    answer = QUESTION.tested(change, verdict, "model-problem", tensor=wrong.name)
    return replace(answer, cause="unknown") if verdict.answer is None else answer


def _undeclared(source: Source) -> Case:
    editor = Editor(source.case)
    wrong = {each.name for each in source.misdeclared(source.whole.nodes)}
    del editor.model.graph.value_info[:]
    for output in (each for each in editor.model.graph.output if each.name in wrong):
        value = source.value(output.name)
        output.CopyFrom(protos.declare(output.name, value, [None] * value.ndim))
    return editor.case()
