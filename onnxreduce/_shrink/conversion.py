"""--reference-model: the worst place of a conversion as a repro, beside its float twin."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnxreduce._core.errors import InputError, SetupError
from onnxreduce._core.files import TWIN
from onnxreduce._core.request import Tensors
from onnxreduce._core.results import (
    AttributionEvidence,
    Conversion,
    ConvertedPlace,
    Result,
)
from onnxreduce._core.thresholds import TELLING_SHARE
from onnxreduce._core.trial import Observation
from onnxreduce._explain.conversion import diagnosis_of_a_conversion
from onnxreduce._graph import weights
from onnxreduce._graph.case import Case
from onnxreduce._judge.conversion.ranking import Damage
from onnxreduce._judge.criterion import Criterion
from onnxreduce._judge.float_model import FloatModel, Loss
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.verdict import Evidence
from onnxreduce._report import wording, write
from onnxreduce._report.finding import Finding
from onnxreduce._session.run import RunSession
from onnxreduce._shrink.fault import with_attribution, with_repro
from onnxreduce._shrink.verification import written_job


class _Pair(NamedTuple):
    """A model to write as the repro, and what it is held against."""

    converted: Case
    twin: Case
    expected: Tensors
    output: str
    criterion: Criterion


def _with_ranking(loss: Loss) -> Conversion:
    twins = loss.comparison.twins
    nodes = twins.converted.topology.nodes
    places = []
    for damage, effect in loss.comparison.ranking:
        names = tuple(nodes[each].name for each in sorted(damage.place.nodes))
        places.append(ConvertedPlace(names, twins.of[damage.place.output], damage.error, effect))
    return replace(loss.figures, places=tuple(places))


def publish_conversion(session: RunSession, loss: Loss) -> Result:
    """Write the worst place if the target shows its damage, or else the whole model."""
    if session.options.anonymize:
        raise InputError(
            "The conversion is at fault, so there is nothing to post. The accuracy loss depends "
            "on your real values: run without --anonymize to see where it happens."
        )
    assert session.float_model is not None
    sides, whole, draft = session.sides, loss.comparison.case, session.folder.new_draft()
    for pair in _pairs(session.float_model, loss):
        if evidence := _verified(session.judge, pair, draft):
            break
    else:
        raise SetupError("The target's outputs differ from build to build. Run it again.")
    weights.save(pair.twin.model, session.float_model.folder, draft / TWIN)
    result, failure = session.result(session.folder.path), evidence.observation.failures[0]
    result = replace(
        with_repro(result, pair.converted, failure, session.exported_from),
        status="no-local-culprit" if pair.converted is whole else "reduced",
        original_failure=loss.failures[0][0],
        verified=True,
        seconds_to_repro=result.seconds,
        repro_bytes=write.repro_bytes(draft),
        failed_builds=1,
        builds=1,
        diagnosis=diagnosis_of_a_conversion(loss, session.samples.generated),
        conversion=_with_ranking(loss),
    )
    if result.status == "reduced":
        result = _attributed(result, loss, *loss.comparison.ranking[0])
    finding = Finding(
        result=result,
        draft=draft,
        case=pair.converted,
        scratch=sides.scratch.folder,
        original=whole,
        evidence=evidence,
        target_side=sides.target,
        baseline=sides.baseline,
        traits=sides.traits,
    )
    return session.publish(draft, write.reports(finding))


def _pairs(float_model: FloatModel, loss: Loss) -> Iterator[_Pair]:
    comparison, (failure, criterion) = loss.comparison, loss.failures[0]
    for damage, _ in comparison.ranking[:1]:
        place, twins = damage.place, comparison.twins
        if cut := twins.cut(place):
            usual = Criterion.usual(float_model.sides.precision.lowest(cut, place.output))
            expected = {place.output: twins.value(place.output)}
            yield _Pair(cut, twins.twin_of(place, cut), expected, place.output, usual)
    original = float_model.on_inputs_of(comparison.case)
    yield _Pair(comparison.case, original, comparison.expected, failure.output or "", criterion)


def _verified(judge: Judge, pair: _Pair, draft: Path) -> Evidence | None:
    """The evidence that the written files show the loss, if they do."""
    run = judge.verify([written_job(draft, pair.converted, judge.sides.scratch.folder)], 1).evidence
    assert run is not None
    criteria = {pair.output: replace(pair.criterion, part=None)}
    run = replace(run, expected=pair.expected, criteria=criteria)
    failure = run.mismatch(pair.output, pair.criterion) if run.actual else None
    return replace(run, observation=Observation((failure,))) if failure else None


def _attributed(result: Result, loss: Loss, damage: Damage, effect: float) -> Result:
    whole, rest = loss.figures.conversion_error, loss.comparison.error_without(damage)
    summary = (
        "Fed into the float model, these nodes' error alone gives the output "
        f"{wording.error(effect)}."
    )
    if rest is not None and whole:
        summary += (
            f" Removing that error from the converted model leaves {rest:.2g} of {whole:.2g}."
        )
    # Independent errors add up in their squares.
    share = None if not whole else 1.0 if effect >= whole else round((effect / whole) ** 2, 3)
    is_missed = rest is not None and bool(whole) and rest <= (1 - TELLING_SHARE) * (whole or 0)
    is_confirmed = is_missed or (share or 0) >= TELLING_SHARE
    return with_attribution(result, AttributionEvidence(summary, share), is_confirmed=is_confirmed)
