"""What gives the right outputs. `SavedOutputs` and `FloatModel` are the other references."""

from functools import lru_cache

from onnxreduce._core.request import Run, Tensors
from onnxreduce._graph.case import Case
from onnxreduce._judge.metric import Metric
from onnxreduce._judge.verdict import Evidence, Job

MOST_KEPT_SAMPLES = 32


class Reference:
    """The same model on the baseline: another runtime, or another release of the target.

    Only that can say what a part of the model should give. So every job is held against it first,
    and a subclass then reviews the evidence of a whole model.
    """

    def __init__(self, metric: Metric) -> None:
        self.metric, self.sides = metric, metric.sides
        self.identity: dict[str, object] = {}
        """What its verdicts rest on, for the run's fingerprint."""
        self.run_sample = lru_cache(MOST_KEPT_SAMPLES)(self.sides.run_baseline)

    def baseline(self, job: Job) -> tuple[Case, Run]:
        """The model that sets the tolerance, and the run that has the right outputs.

        Both come from the model without changes, so that no change can loosen them.
        """
        if job.original is None:
            return job.case, self.sides.run_baseline(job.case)
        return job.conversion or job.original, self.run_sample(job.original)

    def right_outputs(self, job: Job, evidence: Evidence) -> Tensors:
        """What a score holds the target's outputs against."""
        return evidence.expected

    def review(self, job: Job, evidence: Evidence) -> Evidence:
        """The evidence for a sample or a changed model, as this reference sees it."""
        return evidence
