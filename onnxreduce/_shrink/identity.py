"""A fault's id. It holds no name from a model, so it is the same in every model and every run."""

from onnxreduce._core.results import NO_FAULT_OF_THE_TARGET, Result
from onnxreduce._core.trial import short_key

# Experiments that, if confirmed, say what makes the failure go away.
_CURES = ("tf32", "half-precision", "optimizer", "fp16-overflow", "calibration", "int8-saturation")


def by_operators(result: Result) -> str:
    """One error is one fault whatever surrounds it. Others are told apart by all of their nodes."""
    assert result.failure is not None
    is_an_error = result.failure.kind == "error"
    operators = [] if is_an_error else sorted(node.op_type for node in result.nodes)
    return _id(result.failure.signature, operators)


def by_cause(result: Result) -> str:
    """From the kind of failure, what cures it, and the operators that no other can stand in for.

    One compiler pass goes wrong on many operators, so with one those do not count.
    """
    assert result.failure is not None
    if result.diagnosis and result.diagnosis.switches and result.failure.kind != "error":
        return _id(result.failure.signature, result.diagnosis.switches)
    found = {each.name: each for each in result.diagnosis.experiments} if result.diagnosis else {}
    if not (result.diagnosis and "core" in found and found["core"].outcome == "confirmed"):
        return by_operators(result)
    cures = [
        (name, sorted(found[name].data.get("optimizers", ())))
        for name in _CURES
        if name in found and found[name].outcome == "confirmed"
    ]
    verdict = result.diagnosis.verdict
    blame = verdict if verdict in NO_FAULT_OF_THE_TARGET else ""
    return _id(result.failure.signature, blame, cures, found["core"].data["operators"])


def _id(*parts: object) -> str:
    return short_key(repr(parts))[:12]
