"""The models that the search can ask for: cuts of a source, and rewrites that start a new one."""

import contextlib
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, cast

import numpy as np
from google.protobuf.message import EncodeError

from onnxreduce._core.candidate import Candidate, Rewrite
from onnxreduce._core.request import Run
from onnxreduce._core.topology import BodyReaders
from onnxreduce._core.trial import Trial
from onnxreduce._graph import protos, readers
from onnxreduce._graph.case import Case, Edit
from onnxreduce._graph.hazards import all_finite, hazards
from onnxreduce._graph.rewrites import CONTROLS, REWRITES, STEPS_BETWEEN
from onnxreduce._graph.source import Source, Uncarvable


def source_of(candidate: Candidate) -> Source:
    return cast(Source, candidate.source)


def case_of(candidate: Candidate) -> Case:
    return source_of(candidate).carve(candidate)


@dataclass
class OnnxSpace:
    """The search's `Space`, for ONNX models."""

    _trial_of: Callable[[Case], Trial]
    _fp32_as_fp16: bool
    """The target may compute FP32 tensors in FP16."""
    _may_rewrite: Callable[[], bool]
    """False for a check that fails on any model that computes something else."""
    _last_rebased: dict[Candidate, Candidate] = field(default_factory=dict)

    def trial(self, candidate: Candidate) -> Trial | None:
        try:
            return self._trial_of(case_of(candidate))
        except (Uncarvable, EncodeError):
            return None

    def rebase(self, candidate: Candidate) -> Candidate:
        if candidate not in self._last_rebased:
            source = source_of(candidate)
            if candidate != source.whole:
                source = source.derived(source.carve(candidate))
            self._last_rebased = {candidate: source.whole, source.whole: source.whole}
        return self._last_rebased[candidate]

    def rewrites(self, candidate: Candidate, kind: str) -> Iterator[Rewrite]:
        source = source_of(self.rebase(candidate))
        known_hazards = cache(lambda: hazards(source, self._fp32_as_fp16))

        def build(edit: Edit) -> Candidate | None:
            try:
                case = edit()
            except Uncarvable:
                return None
            is_simpler = case is not None and case.size <= source.case.size
            if not is_simpler or (edited := _as_candidate(source, case)) is None:
                return None
            # A new overflow could pass for the failure, and take its place.
            met = hazards(source_of(edited), self._fp32_as_fp16)
            return None if met and not met <= known_hazards() else edited

        def controls(label: Any) -> list[Candidate | None]:
            if kind in STEPS_BETWEEN:
                edits = STEPS_BETWEEN[kind](source, *label)
                return list(filter(None, map(build, edits)))
            control = CONTROLS[kind](source, *label) if kind in CONTROLS else None
            return [] if control is None else [_as_candidate(source, control)]

        with contextlib.suppress(Uncarvable):
            for label, edit in REWRITES[kind](source):
                if not self._may_rewrite():
                    return
                yield Rewrite(label, partial(build, edit), partial(controls, label))

    def readers_in_bodies(self, candidate: Candidate) -> BodyReaders:
        graph = source_of(candidate).case.model.graph
        return readers.in_bodies(graph.node[index] for index in candidate.nodes)

    def with_extra_readers(self, candidate: Candidate, names: Set[str]) -> Candidate | None:
        source = source_of(self.rebase(candidate))
        return _as_candidate(source, readers.with_extra(source.case, names))


def _as_candidate(source: Source, case: Case | None) -> Candidate | None:
    case = case and _validated(source, case)
    return source.derived(case).whole if case else None


def _validated(source: Source, case: Case) -> Case | None:
    """The case with its outputs declared anew, if it is as sound as the one it was made from."""
    model = protos.copy(case.model)
    for output in model.graph.output:
        for dim in output.type.tensor_type.shape.dim:
            dim.Clear()
    if not Case(model, case.feeds).infers and source.case.infers:
        return None
    before, run = source.recorded_run, source.record(Case(model, case.feeds))
    if run.problem and not before.problem:
        return None
    # Dividing by a new zero would be a failure of our own making.
    if _all_finite(before) and not _all_finite(run):
        return None
    inputs = (dim for each in model.graph.input for dim in protos.dims(each.type) or ())
    is_static = all(isinstance(dim, int) for dim in inputs)
    for output in model.graph.output:
        value = run.outputs.get(output.name)
        if isinstance(value, np.ndarray):
            shape = value.shape if is_static else [None] * value.ndim
            output.CopyFrom(protos.declare(output.name, value, shape))
        elif not output.HasField("type"):
            # From a body, and the recorder cannot run it.
            if case.dims(output.name) is None:
                return None
            output.type.CopyFrom(case.types[output.name])
    return Case(model, case.feeds, case.profile)


def _all_finite(run: Run) -> bool:
    return all(map(all_finite, run.outputs.values()))
