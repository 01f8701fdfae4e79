"""The usual check: does the target agree with the baseline?"""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from onnxreduce._core.observation import Failure, Observation
from onnxreduce._core.options import Options
from onnxreduce._core.request import Run, Tensors
from onnxreduce._core.side import Side
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.rounding import with_rounding
from onnxreduce._oracle.compare import Criterion, compare, measure
from onnxreduce._oracle.oracle import Evidence, Oracle
from onnxreduce._oracle.sides import Sides
from onnxreduce._oracle.signature import signature

# Rounding is emulated up to two bits coarser than the target's, and an error must be this many
# times larger still. Few values make one sample unreliable, so small models get three.
_NOISE_MARGIN = 2
_FEW_NODES = 40
# With default tolerances, an error this small that rounding explains is no failure at all.
_HARMLESS = 0.05
_ORDER = ("shape", "nonfinite", "values")
_UNSUPPORTED = re.compile(
    r"NOT_IMPLEMENTED|not a registered function|Unsupported model IR|under development"
    r"|No Op registered|support.{0,40}opset",
    re.I,
)


def is_unsupported(reference_error: str) -> bool:
    """Whether the reference lacks a feature, as opposed to finding the model invalid."""
    return bool(_UNSUPPORTED.search(reference_error))


def _arrays(value: Any) -> list[np.ndarray]:
    """The tensors in an output, which may be a sequence, a map or an empty optional."""
    if isinstance(value, list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [array for part in parts for array in _arrays(part)]
    return [] if value is None else [np.asarray(value)]


class DifferentialOracle(Oracle):
    """Runs a case on the target and on the baseline, and compares the outputs."""

    has_settings = runs_beside_itself = True

    def __init__(self, options: Options, sides: Sides) -> None:
        super().__init__(options, sides)
        self._names: set[str] = set()
        self._former_names: dict[str, str] = {}

    def examine(self, case: Case, path: Path | None = None, **settings: Any) -> Evidence:
        sides = self._sides
        side = sides.target.having(**settings)
        if side.settings.build_only:
            baseline, target = Run(), sides.run(case, side, path=path)
        else:
            with ThreadPoolExecutor(1) as pool:
                pending = pool.submit(sides.run_or_widen, case, sides.baseline)
                target = sides.run(case, side, path=path)
            baseline = pending.result()
        random = ops.random_tensors(case.model) if baseline.outputs else set()
        criteria = {n: self._criterion(case, n) for n in baseline.outputs if n not in random}
        seen = replace(self._judge(case, baseline, target, criteria), seconds=target.seconds)
        return Evidence(
            seen, baseline.outputs, target.outputs, target.log, target.details, criteria
        )

    def describe(self) -> dict[str, Any]:
        return self._sides.target_details

    @property
    def sides_in_use(self) -> Sequence[Side]:
        target, baseline = self._sides.target, self._sides.baseline
        return [target] if target.settings.build_only else [target, baseline]

    @property
    def may_vary(self) -> bool:
        return self._sides.target.uses_gpu

    def admit(self, model: ModelProto) -> list[str]:
        self._names = protos.all_names(model)
        random = sorted(ops.random_tensors(model) & {each.name for each in model.graph.output})
        note = f"The outputs {random} depend on random operators and are not compared."
        return [note] if random and not self._options.build_only else []

    def follow_renaming(self, new_names: dict[str, str]) -> None:
        self._names.update(new_names.values())
        self._former_names = {new: old for old, new in new_names.items()}

    def _criterion(self, case: Case, output: str) -> Criterion:
        output = self._former_names.get(output, output)
        return Criterion.of(self._options, output, self._sides.precision.lowest(case))

    def _judge(
        self, case: Case, baseline: Run, target: Run, criteria: dict[str, Criterion]
    ) -> Observation:
        for run in (target, baseline):
            if run.problem in ("memory", "unfit", "lost"):
                return Observation(unresolved=f"{run.problem}: {run.message}")
        rejection = baseline.message if baseline.problem else ""
        if target.problem:
            return Observation((self._stoppage(target),), reference_error=rejection)
        if rejection:
            return Observation(reference_error=rejection)
        compared = (
            compare(name, baseline.outputs[name], target.outputs.get(name), criterion)
            for name, criterion in criteria.items()
        )
        failures = self._weigh(case, baseline.outputs, list(filter(None, compared)))
        failures.sort(
            key=lambda each: (
                each.rounding,
                _ORDER.index(each.kind),
                -(each.difference.severity if each.difference else 1),
            )
        )
        return Observation(tuple(failures))

    def _stoppage(self, run: Run) -> Failure:
        if run.problem == "error":
            text = f"{run.stage} error: {signature(run.message, self._names)}"
            return Failure("error", text, run.message, run.stage)
        if run.problem == "hang":
            return Failure("hang", f"hang in {run.stage}", run.message, run.stage)
        return Failure("crash", f"{run.message} in {run.stage}", run.message, run.stage)

    def _weigh(self, case: Case, expected: Tensors, failures: list[Failure]) -> list[Failure]:
        """Mark the errors that rounding explains, and drop those that are also harmless."""
        if not any(each.kind == "values" and each.difference for each in failures):
            return failures
        sides = self._sides
        few = case.size.nodes <= _FEW_NODES
        samples = [
            sides.run(with_rounding(case, sides.precision, coarser), sides.baseline).outputs
            for coarser in ((2, 1, 0) if few else (2,))
        ]
        weighed = []
        for failure in failures:
            name, own = failure.output or "", failure.difference
            if failure.kind != "values" or own is None:
                weighed.append(failure)
                continue
            criterion = self._criterion(case, name)
            parts = _arrays(expected[name])
            is_exact = all(part.dtype.kind in "iub" for part in parts)
            noise = [
                measure(part, noisy, criterion)
                for sample in samples
                for part, noisy in zip(parts, _arrays(sample.get(name)), strict=False)
                if noisy.shape == part.shape
            ]
            # The last node rounds too.
            floor = 0 if is_exact else 2.0 ** (2 - sides.precision.lowest(case))
            rel_l2 = max([floor, *(each.rel_l2 for each in noise)]) * _NOISE_MARGIN
            rel_max = max([floor, *(each.rel_max for each in noise)]) * _NOISE_MARGIN
            rounding = own.rel_l2 <= rel_l2 and own.rel_max <= rel_max
            size = own.wrong_share if is_exact else own.rel_l2
            if not (rounding and criterion.is_default and size < _HARMLESS):
                weighed.append(replace(failure, rounding=rounding))
        return weighed
