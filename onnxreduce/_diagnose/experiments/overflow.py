"""The first tensor too large for FP16, and whether FP32 there mends the model."""

from collections.abc import Sequence
from typing import Any

from onnx import TensorProto

from onnxreduce._core.settings import WITHOUT_FP16
from onnxreduce._diagnose.lab import Answer, Lab, Question, Remedy, quoted
from onnxreduce._graph.case import Case
from onnxreduce._graph.hazards import FP16_MAX, beyond
from onnxreduce._graph.source import Source
from onnxreduce._graph.widen import widen_nodes

QUESTION = Question("fp16-overflow", "Does a tensor overflow FP16?")
# Other inputs will give other values, so the workaround also covers tensors that come close.
_HEADROOM = 4
_NO_FP16 = Remedy("Build without FP16.", WITHOUT_FP16)


def run(lab: Lab) -> Answer | None:
    by_flag = lab.sides.target.settings.fp16
    if not lab.is_mismatch or not (by_flag or TensorProto.FLOAT16 in lab.case.element_types):
        return None
    first = next(beyond(lab.source, FP16_MAX, by_flag), None)
    if first is None:
        return QUESTION.answer("ruled-out", f"Every FP16 tensor stays within {FP16_MAX:,.0f}.")
    name, low, high = first
    extent = f"is {low:,.6g}" if low == high else f"ranges from {low:,.6g} to {high:,.6g}"
    found = f"{name!r} {extent}, past FP16's {FP16_MAX:,.0f}"
    data: dict[str, Any] = {"tensor": name, "range": [low, high]}
    if by_flag:
        return _in_a_weakly_typed_engine(lab, found, data)
    effect = lab.effect(_mended(lab.source))
    if effect == "gone":
        remedy = Remedy(
            f"Compute the nodes around {name!r}, and any like it, in FP32.", rewrite=_mended
        )
        evidence = f"{found}. With FP32 there, the failure is gone."
        return QUESTION.answer("confirmed", evidence, "precision-loss", [remedy], **data)
    if effect == "same":
        return QUESTION.answer("ruled-out", f"{found}, but FP32 there does not help.", **data)
    return QUESTION.answer("untested", f"{found}, but FP32 there fails otherwise.", **data)


def _in_a_weakly_typed_engine(lab: Lab, found: str, data: dict[str, Any]) -> Answer:
    can_pin = lab.sides.target.runtime == "tensorrt"
    if can_pin and lab.effect(**_pinned(lab, *_layers([lab.source])).settings) == "gone":
        layers, makers = _layers(lab.originals())
        remedy = _pinned(lab, layers, makers)
        data["layer_precisions"], data["layer_output_types"] = layers, makers
        evidence = f"{found}. With the layers there pinned to FP32, the failure is gone."
        return QUESTION.answer("confirmed", evidence, "precision-loss", [remedy, _NO_FP16], **data)
    effect = lab.effect(**_NO_FP16.settings)
    if effect == "gone":
        # Layers that the parser adds have no name to pin them by, so it may be the overflow still.
        pins = ", though not with only the layers there pinned to FP32" * can_pin
        evidence = f"{found}. With FP16 off everywhere, the failure is gone{pins}."
        return QUESTION.answer("confirmed", evidence, "precision-loss", [_NO_FP16], **data)
    if effect == "same":
        return QUESTION.answer("ruled-out", f"{found}, but it fails without FP16 too.", **data)
    return QUESTION.answer("untested", f"{found}, but FP32 fails otherwise.", **data)


def _layers(samples: Sequence[Source]) -> tuple[list[str], list[str]]:
    """The layers to compute in FP32, and those of them whose results have to stay so."""
    tensors, topology = _too_large(samples, fp32_as_fp16=True), samples[0].topology
    # A weight is a layer of its own name. The type of an input or an output is the model's to say.
    makers = [
        topology.nodes[topology.producer[name]].name if name in topology.producer else name
        for name in tensors
        if name not in samples[0].case.feeds and name not in samples[0].whole.outputs
    ]
    around = (topology.nodes[index].name for index in sorted(_around(samples[0], tensors)))
    return list(dict.fromkeys([*around, *makers])), makers


def _pinned(lab: Lab, layers: list[str], makers: list[str]) -> Remedy:
    own = lab.sides.target.settings
    return Remedy(
        f"Obey precision constraints, with FP32 as the precision of {quoted(layers)}"
        + f", and as the output type of {quoted(makers)}" * bool(makers)
        + ". trtexec has --precisionConstraints=obey, --layerPrecisions and --layerOutputTypes."
        " Where your nodes have no names, give them these first.",
        {
            "precision_constraints": "obey",
            "layer_precisions": {**(own.layer_precisions or {}), **dict.fromkeys(layers, "fp32")},
            "layer_output_types": {
                **(own.layer_output_types or {}),
                **dict.fromkeys(makers, "fp32"),
            },
        },
    )


def _mended(*samples: Source) -> Case:
    return widen_nodes(samples[0].case, _around(samples[0], _too_large(samples, False)))


def _too_large(samples: Sequence[Source], fp32_as_fp16: bool) -> list[str]:
    found = (beyond(each, FP16_MAX / _HEADROOM, fp32_as_fp16) for each in samples)
    return list(dict.fromkeys(name for each in found for name, _, _ in each))


def _around(source: Source, tensors: list[str]) -> set[int]:
    """The nodes that make or read them."""
    topology = source.topology
    readers = {index for name in tensors for index in topology.consumers.get(name, ())}
    return readers | {topology.producer[name] for name in tensors if name in topology.producer}
