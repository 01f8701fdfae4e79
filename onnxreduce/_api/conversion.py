"""--reference-model: the worst place of a conversion as a repro, beside its float twin."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnx import NodeProto

from onnxreduce._api.outcome import with_nodes
from onnxreduce._api.session import Session
from onnxreduce._conversion.comparison import BROKEN_PLACE
from onnxreduce._conversion.float_model import Loss
from onnxreduce._conversion.ranking import Damage
from onnxreduce._conversion.twins import Twins
from onnxreduce._core.errors import InputError, SetupError
from onnxreduce._core.file_names import TWIN
from onnxreduce._core.observation import Failure, Observation
from onnxreduce._core.request import Tensors
from onnxreduce._core.results import (
    AttributionEvidence,
    Conversion,
    ConvertedPlace,
    Diagnosis,
    Result,
)
from onnxreduce._core.words import quoted
from onnxreduce._graph import ops, protos, weights
from onnxreduce._graph.case import Case
from onnxreduce._graph.hazards import FP16_MAX, all_finite
from onnxreduce._oracle.compare import Criterion, compare
from onnxreduce._oracle.oracle import Evidence
from onnxreduce._report import wording, write
from onnxreduce._report.finding import Finding

# Of the output's error: what a place must give alone, or what must go with it.
_TELLING_SHARE = 0.25
_RANDOM_INPUTS = (
    "The inputs were random, and may lie outside the range that the model was converted for. Try "
    "real ones with --inputs before you change it."
)


class _Pair(NamedTuple):
    """A model to write as the repro, and what it is held against."""

    converted: Case
    twin: Case
    expected: Tensors
    output: str
    criterion: Criterion


def worst_loss(session: Session, cases: Iterable[Case]) -> Loss | None:
    """The loss of the first harmed sample, or else the largest. The session gets a note of it."""
    if session.float_model is None:
        return None
    worst = None
    for case in cases:
        evidence = session.trials.evidence_of_whole(case)
        if evidence.observation.unresolved:
            session.require_verdict(case, evidence.observation)
        loss = session.float_model.loss(case, evidence)
        if worst is None or loss.failures or (loss.figures.error or 0) > (worst.figures.error or 0):
            worst = loss
        if loss.failures:
            break
    assert worst is not None
    session.conversion = worst.figures
    session.notes += _notes(worst, session.samples.generated)
    return worst


def _notes(loss: Loss, inputs_generated: bool) -> Iterator[str]:
    found = loss.comparison
    yield wording.conversion(loss.figures)
    if unmatched := [e.name for e in found.case.model.graph.output if e.name not in found.expected]:
        yield f"Not compared, as the float model has no such output: {quoted(unmatched)}."
    if not loss.failures:
        for node in dict.fromkeys(filter(None, map(found.near_tie, found.expected))):
            yield f"Ordinary noise flips a near tie at {node!r}. What follows from it is excused."
        return
    if inputs_generated:
        yield _RANDOM_INPUTS
    if loss.is_targets_too:
        yield (
            "The target is also wrong on the converted model itself. To reduce that, leave "
            "--reference-model out."
        )


def diagnosis_of(loss: Loss, inputs_generated: bool) -> Diagnosis:
    found = loss.comparison
    if not found.ranking:
        summary = "No place between matched tensors explains the loss, so none can be named."
        return Diagnosis(verdict="unknown", summary=summary)
    damage, effect = found.ranking[0]
    nodes = found.case.model.graph.node
    own = [nodes[each] for each in sorted(damage.place.nodes) if nodes[each].op_type != "Constant"]
    sentences = [
        f"The conversion loses most at {quoted([each.name for each in own])}.",
        *_what_happens(found.twins, damage, own),
        f"That alone gives the output {wording.error(effect)}.",
    ]
    if len(found.ranking) > 1 and found.ranking[1][1] > effect / 2:
        sentences.append("Other places add nearly as much.")
    if inputs_generated:
        return Diagnosis(verdict="unknown", summary=" ".join([*sentences, _RANDOM_INPUTS]))
    is_quantised = any(each.op_type in ops.QDQ for each in protos.walk(own))
    advice = "Calibrate it anew, or leave it in float." if is_quantised else "Keep it in FP32."
    is_broken = is_quantised and damage.error > BROKEN_PLACE
    summary = " ".join([*sentences, advice])
    return Diagnosis(verdict="model-problem" if is_broken else "precision-loss", summary=summary)


def _what_happens(twins: Twins, damage: Damage, nodes: list[NodeProto]) -> Iterator[str]:
    right, wrong = twins.value(damage.place.output), damage.result.astype(float)
    meant = (
        f"In the float model, the result there ranges from {right.min():.4g} to {right.max():.4g}"
    )
    if all_finite(wrong):
        comes = f"from {wrong.min():.4g} to {wrong.max():.4g}"
        yield f"{meant}, and it comes out {comes}, with {wording.error(damage.error)}."
    elif abs(right).max() > FP16_MAX:
        yield f"{meant}, past FP16's {FP16_MAX:,.0f}."
    else:
        yield f"{meant}, and it comes out with NaN or Inf."
    if any(each.op_type.startswith(("QLinear", "QGemm")) for each in nodes):
        yield "Integer tensors have no match, so it cannot be narrowed further; Q/DQ form could be."
        return
    for node in (each for each in nodes if each.op_type == "DequantizeLinear"):
        scale = twins.converted.value(node.input[1])
        yield f"The scale of {node.name!r} is {'up to ' * (scale.size > 1)}{scale.max():.3g}."


def with_ranking(loss: Loss) -> Conversion:
    twins = loss.comparison.twins
    nodes = twins.converted.topology.nodes
    places = (
        ConvertedPlace(
            tuple(nodes[each].name for each in sorted(damage.place.nodes)),
            twins.of[damage.place.output],
            damage.error,
            effect,
        )
        for damage, effect in loss.comparison.ranking
    )
    return replace(loss.figures, places=tuple(places))


def publish(session: Session, loss: Loss, base: Callable[[], Result]) -> Result:
    """Write the worst place if the target shows its damage, or else the whole model."""
    if session.options.anonymize:
        raise InputError(
            "The conversion is at fault, so there is nothing to post, and its damage lies in your "
            "own values. Leave --anonymize out to see where."
        )
    assert session.float_model is not None
    sides, found = session.sides, loss.comparison
    diagnosis = diagnosis_of(loss, session.samples.generated)
    for pair in _pairs(session, loss):
        directory = session.folder.new_draft()
        if evidence := _verified(session, pair, directory):
            break
    else:
        raise SetupError("The target's outputs differ from build to build. Run it again.")
    weights.save(pair.twin.model, session.float_model.folder, directory / TWIN)
    result = replace(
        with_nodes(base(), pair.converted, evidence.observation.failures[0], session.exported_from),
        status="no-local-culprit" if pair.converted is found.case else "reduced",
        original_failure=loss.failures[0][0],
        verified=True,
        repro_bytes=write.repro_bytes(directory),
        failed_builds=1,
        builds=1,
        diagnosis=diagnosis,
        conversion=with_ranking(loss),
    )
    result = replace(result, seconds_to_repro=result.seconds)
    if result.status == "reduced":
        result = _attributed(result, loss, *found.ranking[0])
    scratch, target = sides.scratch.folder, sides.target
    facts = (found.case, evidence, target, sides.baseline, sides.traits)
    finding = Finding(result, directory, pair.converted, scratch, *facts)
    return session.publish(directory, write.reports(finding))


def _pairs(session: Session, loss: Loss) -> Iterator[_Pair]:
    assert session.float_model is not None
    found, (failure, criterion) = loss.comparison, loss.failures[0]
    for damage, _ in found.ranking[:1]:
        place, twins = damage.place, found.twins
        if cut := twins.cut(place):
            usual = Criterion.usual(session.sides.precision.lowest(cut))
            expected = {place.output: twins.value(place.output)}
            yield _Pair(cut, twins.twin_of(place, cut), expected, place.output, usual)
    original = session.float_model.on_inputs_of(found.case)
    yield _Pair(found.case, original, found.expected, failure.output or "", criterion)


def _verified(session: Session, pair: _Pair, directory: Path) -> Evidence | None:
    """The written files on the target, in a fresh process, if they show the loss."""
    sides, case, name = session.sides, pair.converted, pair.output
    write.repro(directory, case, sides.scratch.folder)
    written = Case(case.model, write.read_inputs(directory, case), case.profile)
    with sides.workers.fresh():
        side = sides.target.having(verbose=True, retime=True)
        run = sides.run(written, side, path=directory / "repro.onnx")
    failure: Failure | None = compare(
        name, pair.expected[name], run.outputs.get(name), pair.criterion
    )
    if run.problem or failure is None:
        return None
    criteria = {name: replace(pair.criterion, part=None)}
    return Evidence(Observation((failure,)), pair.expected, run.outputs, run.log, {}, criteria)


def _attributed(result: Result, loss: Loss, damage: Damage, effect: float) -> Result:
    whole, rest = loss.figures.conversion_error, loss.comparison.error_without(damage)
    summary = f"Put into the float model, its error alone gives the output {wording.error(effect)}."
    if rest is not None and whole:
        summary += f" Taken out of the converted one, it leaves {rest:.2g} of {whole:.2g}."
    # Independent errors add up in their squares.
    share = None if not whole else 1.0 if effect >= whole else round((effect / whole) ** 2, 3)
    is_missed = rest is not None and bool(whole) and rest <= (1 - _TELLING_SHARE) * (whole or 0)
    return replace(
        result,
        attribution="confirmed" if is_missed or (share or 0) >= _TELLING_SHARE else "inconclusive",
        attribution_evidence=AttributionEvidence(summary, share),
    )
