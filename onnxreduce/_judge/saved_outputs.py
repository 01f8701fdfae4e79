"""--expected: the reference and the target, each against the outputs that the user has saved."""

from collections.abc import Callable
from dataclasses import replace

from onnxreduce._core.errors import InputError
from onnxreduce._core.failure import Failure
from onnxreduce._core.request import Tensors
from onnxreduce._core.thresholds import TF32_BITS
from onnxreduce._core.trial import Observation
from onnxreduce._graph.case import Case
from onnxreduce._inputs.derived import Derived
from onnxreduce._judge.criterion import Criterion, compare
from onnxreduce._judge.metric import Metric
from onnxreduce._judge.reference import Reference
from onnxreduce._judge.verdict import Evidence, Job


class SavedOutputs(Reference):
    """What a framework gave for each sample. It tells a bad export from a bad runtime."""

    def __init__(self, metric: Metric, values: dict[Case, Tensors]) -> None:
        super().__init__(metric)
        self._values = values
        self.identity = {"expected": [Case(case.model, own).key for case, own in values.items()]}

    def review(self, job: Job, evidence: Evidence) -> Evidence:
        """Hold the target against the saved outputs. The remark is what they say of the export."""
        case, seen = job.sample, evidence.observation
        if isinstance(case, Derived):
            return evidence
        if seen.unresolved or any(each.output is None for each in seen.failures):
            return evidence.seeing(reference_error="")
        saved = self._outputs(case)
        direct = self.metric.compare(job.conversion or case, saved, evidence.actual, probes=False)
        if seen.reference_error:
            remark = "The reference cannot run this model, so only --expected was compared."
            return replace(direct, remark=remark)
        if difference := self._difference(case, evidence.expected):
            return replace(direct, remark=self._blame(case, difference, direct.observation))
        # The baseline matches them, so the usual verdict holds. It can tell rounding from a fault.
        if seen.failures:
            return evidence
        is_firm = not all(each.is_default for each in direct.criteria.values())
        return direct if is_firm else replace(direct, observation=seen)

    def right_outputs(self, job: Job, evidence: Evidence) -> Tensors:
        return self._outputs(job.sample) if job.sample in self._values else evidence.expected

    def require_agreement(self, examine: Callable[[Job], Evidence]) -> None:
        """Raise unless the baseline gives them too: it alone can say what a cut should give."""
        for case in self._values:
            run = self.sides.run_baseline(case)
            if not run.problem and (difference := self._difference(case, run.outputs)):
                on_target = examine(Job(case, is_reviewed=True)).observation
                raise InputError(f"{self._blame(case, difference, on_target)} Nothing was reduced.")

    def _outputs(self, case: Case) -> Tensors:
        names = (each.name for each in case.model.graph.output)
        return {name: self._values[case][name] for name in names if name in self._values[case]}

    def _difference(self, case: Case, reference: Tensors) -> Failure | None:
        """How the baseline's outputs differ from the saved ones, beyond what rounding explains."""
        saved = self._outputs(case)
        compared = self.metric.compare(case, reference, reference | saved)
        for each in (each for each in compared.observation.failures if not each.rounding):
            name = each.output or ""
            criterion = _lenient(compared.criteria[name]).within(each.part)
            if failure := compare(name, saved[name], reference[name], criterion):
                return failure
        return None

    def _blame(self, case: Case, difference: Failure, on_target: Observation) -> str:
        reference = self.sides.baseline_details["runtime"]
        sample = f" on sample {list(self._values).index(case) + 1}" if len(self._values) > 1 else ""
        fact = (
            f"The reference, {reference}, differs from --expected{sample} in "
            f"{difference.output!r}: {difference.message}."
        )
        if on_target.passed:
            return f"{fact} The target agrees with --expected, so choose another --reference."
        return (
            f"{fact} So the export is at fault, unless the expected outputs were saved for other "
            f"inputs. {self._first_to_differ(case)}"
        )

    def _first_to_differ(self, case: Case) -> str:
        source, saved = self.sides.source(case), self._values[case]
        names = [name for name in (*case.feeds, *source.topology.producer) if name in saved]
        if set(names) <= set(source.whole.outputs):
            return "To see where it starts, save inner tensors too, under their names in the model."
        for agreeing, name in enumerate(names):
            usual = _lenient(Criterion.usual(self.sides.precision.lowest(case, name)))
            value = source.recording.unrounded(name)
            if value is not None and (failure := compare(name, saved[name], value, usual)):
                index = source.topology.producer.get(name)
                node = None if index is None else case.model.graph.node[index]
                maker = f"the output of {node.op_type} {node.name!r}" if node else "an input"
                before = f" {names[agreeing - 1]!r}, before it, agrees." if agreeing else ""
                first = f"The first tensor that differs is {name!r}"
                return f"{first}, {maker}: {failure.message}.{before}"
        return "No inner tensor differs by more than TF32 would."


def _lenient(criterion: Criterion) -> Criterion:
    """They may come from a GPU, where PyTorch uses TF32 for convolutions by default."""
    tf32 = Criterion.usual(TF32_BITS)
    limits = max(criterion.rel_l2, tf32.rel_l2), max(criterion.rel_max, tf32.rel_max)
    return replace(criterion, rel_l2=limits[0], rel_max=limits[1])
