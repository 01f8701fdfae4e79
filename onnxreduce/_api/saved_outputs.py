"""--expected: the reference and the target, each against the outputs that the user has saved."""

from collections.abc import Callable
from dataclasses import replace

from onnxreduce._core.errors import InputError
from onnxreduce._core.observation import Failure, Observation
from onnxreduce._core.request import Run, Tensors
from onnxreduce._graph.case import Case
from onnxreduce._graph.rounding import TF32_BITS
from onnxreduce._oracle.compare import Criterion, compare
from onnxreduce._oracle.differential import DifferentialOracle
from onnxreduce._oracle.oracle import Evidence
from onnxreduce._oracle.sides import Sides


class SavedOutputs:
    """What a framework gave for each sample. It tells a bad export from a bad runtime."""

    def __init__(
        self, values: dict[Case, Tensors], oracle: DifferentialOracle, sides: Sides
    ) -> None:
        self._values = values
        self._oracle, self._sides = oracle, sides

    @property
    def digest(self) -> list[str]:
        return [Case(case.model, outputs).key for case, outputs in self._values.items()]

    def judged(
        self, case: Case, evidence: Evidence, converted: Case | None = None
    ) -> tuple[Evidence, str]:
        """The usual check's evidence, held against them; and what that says of the export.

        If the target ran a `converted` form of the case, the tolerance is that of its precision.
        """
        seen = evidence.observation
        if seen.unresolved or any(each.output is None for each in seen.failures):
            return replace(evidence, observation=replace(seen, reference_error="")), ""
        direct = self._oracle.judge(
            converted or case, Run(self._outputs(case)), Run(evidence.actual), probes=False
        )
        if seen.reference_error:
            return direct, "The reference cannot run this model, so only --expected was compared."
        if difference := self._difference(case, evidence.expected):
            return direct, self._blame(case, difference, direct.observation)
        # The reference matches them, so the usual verdict holds. It can tell rounding from a fault.
        is_firm = not all(each.is_default for each in direct.criteria.values())
        if seen.failures:
            return evidence, ""
        return direct if is_firm else replace(direct, observation=seen), ""

    def require_agreement(self) -> None:
        """Raise unless the reference gives them too: it alone can say what a cut should give."""
        for case in self._values:
            run = self._sides.run_or_widen(case, self._sides.baseline)
            if not run.problem and (difference := self._difference(case, run.outputs)):
                on_target = self.judged(case, self._oracle.examine(case))[0].observation
                raise InputError(f"{self._blame(case, difference, on_target)} Nothing was reduced.")

    def require_passing(self, evidence_of: Callable[[Case], Evidence]) -> None:
        """Where the target agrees with the reference, it can still be too far from these."""
        for case in self._values:
            for each in self.judged(case, evidence_of(case))[0].observation.failures:
                raise InputError(
                    f"The target differs from --expected in {each.output!r} ({each.message}), but "
                    "it is within the tolerance of the reference, so there is nothing to reduce."
                )

    def _outputs(self, case: Case) -> Tensors:
        names = (each.name for each in case.model.graph.output)
        return {name: self._values[case][name] for name in names if name in self._values[case]}

    def _difference(self, case: Case, reference: Tensors) -> Failure | None:
        """Between the reference's outputs and these, beyond what rounding explains."""
        saved = self._outputs(case)
        found = self._oracle.judge(case, Run(reference), Run(reference | saved))
        for each in (each for each in found.observation.failures if not each.rounding):
            name = each.output or ""
            criterion = _lenient(found.criteria[name]).within(each.part)
            if failure := compare(name, saved[name], reference[name], criterion):
                return failure
        return None

    def _blame(self, case: Case, difference: Failure, on_target: Observation) -> str:
        reference = self._sides.baseline_details["runtime"]
        sample = f" on sample {list(self._values).index(case) + 1}" * (len(self._values) > 1)
        found = (
            f"The reference, {reference}, differs from --expected{sample} in "
            f"{difference.output!r}: {difference.message}."
        )
        if on_target.passed:
            return f"{found} The target agrees with them, so choose another --reference."
        return (
            f"{found} So the export is at fault, unless they were saved for other inputs. "
            f"{self._first_to_differ(case)}"
        )

    def _first_to_differ(self, case: Case) -> str:
        source, saved = self._sides.source(case), self._values[case]
        names = [name for name in (*case.feeds, *source.topology.producer) if name in saved]
        if set(names) <= set(source.whole.outputs):
            return "To see where it starts, save inner tensors too, under their names in the model."
        usual = _lenient(Criterion.usual(self._sides.precision.lowest(case)))
        for agreeing, name in enumerate(names):
            value = source.recording.unrounded(name)
            if value is not None and (failure := compare(name, saved[name], value, usual)):
                index = source.topology.producer.get(name)
                node = None if index is None else case.model.graph.node[index]
                maker = f"the output of {node.op_type} {node.name!r}" if node else "an input"
                before = f" {names[agreeing - 1]!r}, before it, agrees." * bool(agreeing)
                found = f"{name!r}, {maker}: {failure.message}"
                return f"The first tensor that differs is {found}.{before}"
        return "No inner tensor differs by more than TF32 would."


def _lenient(criterion: Criterion) -> Criterion:
    """They may come from a GPU, where PyTorch uses TF32 for convolutions by default."""
    tf32 = Criterion.usual(TF32_BITS)
    limits = max(criterion.rel_l2, tf32.rel_l2), max(criterion.rel_max, tf32.rel_max)
    return replace(criterion, rel_l2=limits[0], rel_max=limits[1])
