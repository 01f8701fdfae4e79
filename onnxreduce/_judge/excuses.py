"""When a failure on an input of our own making says nothing against the model."""

import contextlib

from onnxreduce._core.failure import BUILD_STAGES
from onnxreduce._graph.case import Case
from onnxreduce._graph.hazards import FP16_MAX, beyond, first_to_lose_a_number, undefined
from onnxreduce._graph.source import Source, Uncarvable
from onnxreduce._inputs.derived import Derived
from onnxreduce._judge.metric import Metric
from onnxreduce._judge.verdict import Evidence, Job

_LIKE_THE_USERS = ("size", "other values")


def with_excuses(job: Job, evidence: Evidence, metric: Metric) -> Evidence:
    """What is excused is no failure, and `void` says why. Only the user's inputs give figures."""
    sample, seen = job.sample, evidence.observation
    if not isinstance(sample, Derived):
        return evidence
    counts_rounding = _counts_rounding(job, sample)
    if job.original and seen.reading:
        has_margin = seen.reading["has_margin"] or not counts_rounding
        evidence = evidence.seeing(reading={"has_margin": has_margin})
    if not seen.failures or seen.failures[0].stage in BUILD_STAGES:
        return evidence
    faults = tuple(each for each in seen.failures if counts_rounding or not each.rounding)
    if reason := _hazard(job, sample, metric) if faults else "rounding explains its error":
        return evidence.seeing(failures=(), void=reason, reading=None)
    return evidence.seeing(failures=faults)


def _counts_rounding(job: Job, sample: Derived) -> bool:
    """It does within the user's own profile, and where the precisions are of our choosing."""
    if job.conversion:
        return sample.kind in _LIKE_THE_USERS
    return sample.kind == "size" and bool(sample.profile)


def _hazard(job: Job, sample: Derived, metric: Metric) -> str:
    """What goes wrong in the model itself on these inputs, and does not on the user's."""
    sides = metric.sides
    own, usual = (_undefined(sides.source(each)) for each in (sample, sample.base))
    if new := sorted(own - usual):
        return new[0]
    if sample.kind in ("size", "masked", "drawn"):
        return ""
    sources = (sides.source(Case(job.case.model, each.feeds)) for each in (sample, sample.base))
    may_lower = sides.target.settings.fp16
    own, usual = ({name for name, *_ in beyond(each, FP16_MAX, may_lower)} for each in sources)
    return "a tensor overflows FP16 by growing beyond the headroom" if own - usual else ""


def _undefined(source: Source) -> set[str]:
    found, nodes = set(), source.whole.nodes
    with contextlib.suppress(Uncarvable):
        found |= {f"a {node.op_type} {what}" for node, what in undefined(source, nodes)}
    if first_to_lose_a_number(source, nodes) is not None:
        found.add("the model makes NaN or Inf of it, even in FP32")
    return found
