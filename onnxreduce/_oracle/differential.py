"""The usual check: does the target agree with the reference?"""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxreduce._core.job import Run, Settings, Tensors
from onnxreduce._core.observation import Failure, Observation
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.rounding import with_rounding
from onnxreduce._oracle.bench import Bench
from onnxreduce._oracle.compare import Criterion, compare, measure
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


@dataclass(frozen=True)
class Evidence:
    """An observation with what it was drawn from."""

    observation: Observation
    expected: Tensors
    actual: Tensors
    log: str = ""
    details: dict[str, Any] | None = None


def is_unsupported(reference_error: str) -> bool:
    """Whether the reference lacks a feature, as opposed to finding the model invalid."""
    return bool(_UNSUPPORTED.search(reference_error))


def _arrays(value: Any) -> list[np.ndarray]:
    """The tensors in an output, which may be a sequence, a map or an empty optional."""
    if isinstance(value, list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [array for part in parts for array in _arrays(part)]
    return [] if value is None else [np.asarray(value)]


class Differential:
    def __init__(self, bench: Bench, names: set[str]) -> None:
        self._bench = bench
        self._names = set(names)
        self._former_names: dict[str, str] = {}

    def follow_renaming(self, new_names: dict[str, str]) -> None:
        self._names.update(new_names.values())
        self._former_names = {new: old for old, new in new_names.items()}

    def examine(
        self, case: Case, path: Path | None = None, settings: Settings | None = None
    ) -> Evidence:
        """`path` is a file of the case for the target to read; `settings` override the target's."""
        bench = self._bench
        settings = settings or bench.target
        if settings.build_only:
            reference, target = Run(), bench.run(case, settings, path=path)
        else:
            with ThreadPoolExecutor(1) as pool:
                pending = pool.submit(bench.run_reference, case)
                target = bench.run(case, settings, path=path)
            reference = pending.result()
        observation = replace(self._judge(case, reference, target), seconds=target.seconds)
        return Evidence(observation, reference.outputs, target.outputs, target.log, target.details)

    def criterion(self, case: Case, output: str) -> Criterion:
        output = self._former_names.get(output, output)
        return Criterion.of(self._bench.options, output, self._bench.precision.lowest(case))

    def without_names(self, message: str) -> str:
        return signature(message, self._names)

    def _judge(self, case: Case, reference: Run, target: Run) -> Observation:
        for run in (target, reference):
            if run.problem in ("memory", "unfit", "lost"):
                return Observation(unresolved=f"{run.problem}: {run.message}")
        rejection = reference.message if reference.problem else ""
        if target.problem:
            return Observation((self._stoppage(target),), reference_error=rejection)
        if rejection:
            return Observation(reference_error=rejection)
        random = ops.random_tensors(case.model)
        compared = (
            compare(name, value, target.outputs.get(name), self.criterion(case, name))
            for name, value in reference.outputs.items()
            if name not in random
        )
        failures = self._weigh(case, reference.outputs, list(filter(None, compared)))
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
            text = f"{run.stage} error: {self.without_names(run.message)}"
            return Failure("error", text, run.message, run.stage)
        if run.problem == "hang":
            return Failure("hang", f"hang in {run.stage}", run.message, run.stage)
        return Failure("crash", f"{run.message} in {run.stage}", run.message, run.stage)

    def _weigh(self, case: Case, expected: Tensors, failures: list[Failure]) -> list[Failure]:
        """Mark the errors that rounding explains, and drop those that are also harmless."""
        if not any(each.kind == "values" and each.difference for each in failures):
            return failures
        bench = self._bench
        few = protos.count_nodes(case.model) <= _FEW_NODES
        samples = [
            bench.run(with_rounding(case, bench.precision, coarser), bench.reference).outputs
            for coarser in ((2, 1, 0) if few else (2,))
        ]
        weighed = []
        for failure in failures:
            name, own = failure.output or "", failure.difference
            if failure.kind != "values" or own is None:
                weighed.append(failure)
                continue
            criterion = self.criterion(case, name)
            parts = _arrays(expected[name])
            is_exact = all(part.dtype.kind in "iub" for part in parts)
            noise = [
                measure(part, noisy, criterion)[0]
                for sample in samples
                for part, noisy in zip(parts, _arrays(sample.get(name)), strict=False)
                if noisy.shape == part.shape
            ]
            # The last node rounds too.
            floor = 0 if is_exact else 2.0 ** (2 - bench.precision.lowest(case))
            rel_l2 = max([floor, *(each.rel_l2 for each in noise)]) * _NOISE_MARGIN
            rel_max = max([floor, *(each.rel_max for each in noise)]) * _NOISE_MARGIN
            rounding = own.rel_l2 <= rel_l2 and own.rel_max <= rel_max
            size = own.wrong_share if is_exact else own.rel_l2
            if not (rounding and criterion.is_default and size < _HARMLESS):
                weighed.append(replace(failure, rounding=rounding))
        return weighed
