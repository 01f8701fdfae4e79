"""Which run's wrong values to describe for a repro."""

import contextlib

from onnxreduce._core.errors import OnnxReduceError
from onnxreduce._core.observation import Failure
from onnxreduce._diagnose.appearance import appearance
from onnxreduce._graph.space import case_of
from onnxreduce._oracle.oracle import Evidence
from onnxreduce._oracle.trials import Trials
from onnxreduce._search.scheduler import Scheduler
from onnxreduce._search.search import Search


def seen_in(evidence: Evidence | None, failure: Failure | None) -> str:
    if evidence is None or failure is None or (name := failure.output) is None:
        return ""
    return appearance(failure, evidence.expected.get(name), evidence.actual.get(name))


def before_cropping(search: Search, trials: Trials, scheduler: Scheduler) -> str:
    """A repro can have too few values to show a pattern. The same nodes had more, at one build."""
    step = next(each for each in search.steps if each.nodes == search.steps[-1].nodes)
    if search.failure.kind != "values" or step is search.steps[-1]:
        return ""

    def looks(evidence: Evidence) -> str:
        return seen_in(evidence, search.sought.find(evidence.observation))

    with contextlib.suppress(OnnxReduceError):
        trial = trials.experiment(case_of(step.candidate), {}, looks)
        if found := scheduler.result(trial, 0).reading:
            return f"At the model's own shapes and values, {found[0].lower()}{found[1:]}"
    return ""
