"""The model of --reference-model, and whose damage a difference from it is."""

import os
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from onnxreduce._core.errors import InputError
from onnxreduce._core.failure import Difference, Failure
from onnxreduce._core.request import Run, Tensors
from onnxreduce._core.results import Conversion
from onnxreduce._core.thresholds import ORDINARY_FP16_LOSS
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.load import load
from onnxreduce._graph.scratch import Scratch
from onnxreduce._inputs.declared import allows, dtype_of, required_inputs
from onnxreduce._inputs.derived import Derived
from onnxreduce._judge.conversion.comparison import Comparison
from onnxreduce._judge.criterion import Criterion
from onnxreduce._judge.metric import Metric
from onnxreduce._judge.reference import MOST_KEPT_SAMPLES, Reference
from onnxreduce._judge.verdict import Evidence, Job


@dataclass(frozen=True)
class Loss:
    """What one sample has lost against the float model."""

    comparison: Comparison
    figures: Conversion
    failures: list[tuple[Failure, Criterion]]
    """Empty unless the conversion is to blame for more than is ordinary."""
    differences: dict[str, Difference]
    is_targets_too: bool


class FloatModel(Reference):
    """The model as it was before its conversion, with weights in a folder of its own."""

    def __init__(self, metric: Metric, path: str | os.PathLike[str]) -> None:
        super().__init__(metric)
        self.folder = self.sides.scratch.folder / "float"
        self.folder.mkdir()
        self._model, weights_digest, _ = load(path, self.folder)
        self.identity = {"float model": Case(self._model, {}).key + weights_digest}
        self._beside = replace(self.sides, scratch=Scratch(self.folder))
        self._latest: Comparison | None = None
        self._float_run = lru_cache(MOST_KEPT_SAMPLES)(
            lambda sample: self._beside.record(self.on_inputs_of(sample))
        )

    def baseline(self, job: Job) -> tuple[Case, Run]:
        """A change may take the model nearer to the float one, so it is its own baseline."""
        return job.case, self.sides.run_baseline(job.case)

    def review(self, job: Job, evidence: Evidence) -> Evidence:
        """A fault of the target stands. Rounding is judged by what it costs against this model."""
        if not evidence.actual or not all(e.rounding for e in evidence.observation.failures):
            return evidence
        if isinstance(job.sample, Derived):  # The scales were not calibrated for it.
            return evidence.seeing(failures=(), reading={"has_margin": True})
        comparison = self.comparison(job.case, job.sample)
        failures = comparison.failures(evidence.actual)
        lost = tuple(replace(each, rounding=True) for each, _ in failures)
        figures = {"error": comparison.error(evidence.actual), "has_margin": not lost}
        return evidence.seeing(failures=lost, reading=figures)

    def right_outputs(self, job: Job, evidence: Evidence) -> Tensors:
        is_derived = isinstance(job.sample, Derived)
        return evidence.expected if is_derived else self._float_run(job.sample).outputs

    def on_inputs_of(self, case: Case) -> Case:
        feeds = {}
        for each in required_inputs(self._model):
            value, dims = case.feeds.get(each.name), protos.dims(each.type)
            if value is None or not allows(dims, value.shape):
                has = "no such input" if value is None else f"the shape {list(value.shape)} for it"
                raise InputError(
                    f"--reference-model takes {each.name!r} as {dims}, but the model has {has}. "
                    "Name the model that this one was converted from."
                )
            feeds[each.name] = value.astype(dtype_of(each))
        return Case(self._model, feeds)

    def takes(self, case: Case) -> bool:
        inputs = required_inputs(self._model)
        return all(allows(protos.dims(each.type), case.feeds[each.name].shape) for each in inputs)

    def comparison(self, case: Case, sample: Case | None = None) -> Comparison:
        """`case` may be a changed `sample`. Only the latest is kept, as it holds every tensor."""
        latest = self._latest
        if latest is None or latest.case is not case:
            original, run = self.on_inputs_of(case), self._float_run(sample or case)
            latest = self._latest = Comparison(self.metric, case, self._beside, original, run)
        return latest

    def loss(self, case: Case, evidence: Evidence, low_score: Failure | None) -> Loss:
        """`evidence` is from the usual check of the case, against itself on the reference."""
        comparison, usual = self.comparison(case), evidence.observation.failures
        actual, defined = evidence.actual, comparison.as_defined
        own = comparison.error(defined) if defined else None
        added = comparison.error(actual, defined) if actual and defined else None
        lost = partial(comparison.failures, low_score=low_score)
        is_wrong = any(not each.rounding for each in usual)
        is_the_targets = usual and (
            not defined or ((added or 0) > (own or 0) and (is_wrong or not lost(defined)))
        )
        failures = lost(actual) if actual and not is_the_targets else []
        figures = Conversion(
            matched=len(comparison.twins.of),
            tensors=len(comparison.twins.tensors),
            error=comparison.error(actual) if actual else None,
            conversion_error=own,
            runtime_error=added,
            is_harmful=bool(failures),
        )
        # An overflow is wrong against the reference too, which computes FP16 in FP32.
        is_targets_too = is_wrong and (added or 0) > ORDINARY_FP16_LOSS
        return Loss(comparison, figures, failures, comparison.differences(actual), is_targets_too)
