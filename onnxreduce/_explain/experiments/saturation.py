"""On x86 CPUs without VNNI, ONNX Runtime's 8-bit products saturate at 16 bits, by design."""

from onnxreduce._core.settings import ORT, short_provider
from onnxreduce._explain.lab import Answer, Lab, OtherCause, Setting
from onnxreduce._graph import ops

QUESTION = OtherCause("int8-saturation", "Do the CPU's 8-bit kernels saturate?")
_EXACT = Setting(
    'Add the session config entry "session.x64quantprecision" with the value "1".',
    {"exact_int8": True},
)


def run(lab: Lab) -> Answer | None:
    target = lab.sides.target
    is_on_cpu = target.runtime == ORT and short_provider(target.settings.provider) == "cpu"
    if not (is_on_cpu and lab.failure.kind == "values"):
        return None
    # Saturation needs long sums, so the original can have it where its repro does not.
    cases = (each for each in (lab.case, lab.original.case) if ops.has_qdq(each.model))
    if not any(lab.ask(each, **_EXACT.settings).passes for each in cases):
        return None
    evidence = (
        "ONNX Runtime's 8-bit kernels saturate on a CPU without VNNI, as its manual says. With its "
        "exact kernels the failure is gone; quantising with reduce_range avoids it too."
    )
    return QUESTION.answer("confirmed", evidence, "precision-loss", [_EXACT])
