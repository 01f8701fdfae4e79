"""The model of --reference-model, and whose damage a difference from it is."""

import os
from dataclasses import dataclass

from onnxreduce._conversion.comparison import ORDINARY_FP16, Comparison
from onnxreduce._core.errors import InputError
from onnxreduce._core.observation import Difference, Failure
from onnxreduce._core.results import Conversion
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.load import load
from onnxreduce._graph.scratch import Scratch
from onnxreduce._inputs.declared import allows, dtype_of, required_inputs
from onnxreduce._oracle.compare import Criterion
from onnxreduce._oracle.differential import DifferentialOracle
from onnxreduce._oracle.oracle import Evidence
from onnxreduce._oracle.sides import Sides


@dataclass(frozen=True)
class Loss:
    """What one sample has lost against the float model."""

    comparison: Comparison
    figures: Conversion
    failures: list[tuple[Failure, Criterion]]
    """Empty unless the conversion is to blame for more than is ordinary."""
    differences: dict[str, Difference]
    is_targets_too: bool


class FloatModel:
    """The model as it was before its conversion, with weights in a folder of its own."""

    def __init__(
        self, path: str | os.PathLike[str], oracle: DifferentialOracle, sides: Sides
    ) -> None:
        self.folder = sides.scratch.folder / "float"
        self.folder.mkdir()
        self._model, weights_digest, _ = load(path, self.folder)
        self.digest = Case(self._model, {}).key + weights_digest
        self._oracle, self._sides = oracle, sides
        self._latest: Comparison | None = None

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

    def comparison(self, case: Case) -> Comparison:
        """Only the latest is kept, as each holds every tensor of both models."""
        found = self._latest
        if found is None or found.case is not case:
            beside = self._sides.in_scratch(Scratch(self.folder))
            original = self.on_inputs_of(case)
            found = self._latest = Comparison(self._oracle, self._sides, case, beside, original)
        return found

    def loss(self, case: Case, evidence: Evidence) -> Loss:
        """`evidence` is from the usual check of the case, against itself on the reference."""
        found, usual = self.comparison(case), evidence.observation.failures
        actual, defined = evidence.actual, found.as_defined
        own = found.error(defined) if defined else None
        added = found.error(actual, defined) if actual and defined else None
        is_wrong = any(not each.rounding for each in usual)
        is_the_targets = usual and (
            not defined or ((added or 0) > (own or 0) and (is_wrong or not found.failures(defined)))
        )
        failures = found.failures(actual) if actual and not is_the_targets else []
        figures = Conversion(
            matched=len(found.twins.of),
            tensors=len(found.twins.tensors),
            error=found.error(actual) if actual else None,
            conversion_error=own,
            runtime_error=added,
            is_harmful=bool(failures),
        )
        # An overflow is wrong against the reference too, which computes FP16 in FP32.
        is_targets_too = is_wrong and (added or 0) > ORDINARY_FP16
        return Loss(found, figures, failures, found.differences(actual), is_targets_too)
