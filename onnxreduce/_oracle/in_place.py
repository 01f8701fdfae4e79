"""Attribution of a wrong output: the fault happens in the original, and it reaches that output.

The original is built with the tensors around the repro's nodes as extra outputs. Those nodes then
run on the baseline from the target's own inputs to them, and what they got wrong goes into a
baseline run of the rest. All of it takes one build.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np

from onnxreduce._core.assessment import Assessment
from onnxreduce._core.candidate import Candidate
from onnxreduce._core.observation import Failure, Observation
from onnxreduce._core.request import Run, Tensors
from onnxreduce._core.sameness import Match, Sought
from onnxreduce._core.trial import Trial
from onnxreduce._core.words import count
from onnxreduce._graph.case import Case
from onnxreduce._graph.inject import injected, tapped
from onnxreduce._graph.source import Source, Uncarvable
from onnxreduce._graph.space import case_of, source_of
from onnxreduce._oracle.differential import DifferentialOracle
from onnxreduce._oracle.effects import RealError, size
from onnxreduce._oracle.oracle import Evidence
from onnxreduce._oracle.sides import Sides
from onnxreduce._oracle.trials import Trials

# Sizes of a move of the output, where the real error is 1.
_NEGLIGIBLE = 0.02
_CLOSE = 0.3
_MOST_TAPPED_SITES = 32
_MOST_PAIRED_SITES = 8


class _NoEvidence(Exception):
    """A run that the test needs did not finish."""


@dataclass(frozen=True)
class _Local:
    """The outputs of a site's nodes on the target and on the baseline, from the same inputs."""

    actual: Tensors
    expected: Tensors
    failure: Failure | None


@dataclass(frozen=True)
class InPlace:
    """Makes the trials that attribute a wrong output."""

    sides: Sides
    oracle: DifferentialOracle
    trials: Trials

    def __call__(
        self, host: Candidate, sites: Sequence[frozenset[int]], sought: Sought, tries: int
    ) -> Trial:
        case, source = case_of(host), source_of(host)
        if host != source.whole:
            source, place = (
                source.derived(case),
                {old: new for new, old in enumerate(sorted(host.nodes))},
            )
            sites = [frozenset(map(place.__getitem__, each)) for each in sites]
        digest = hashlib.sha256(repr(("in place", [sorted(each) for each in sites])).encode())

        def run() -> Observation:
            try:
                return Observation(reading=asdict(_Test(self, source, sought, tries).assess(sites)))
            except (_NoEvidence, Uncarvable, MemoryError) as error:
                return Observation(unresolved=f"lost: {error}")

        return Trial(f"{case.key}-{digest.hexdigest()[:16]}", case.size, run, True)


@dataclass
class _Test:
    tools: InPlace
    source: Source
    sought: Sought
    tries: int

    def assess(self, sites: Sequence[frozenset[int]]) -> Assessment:
        parts = [self._with_boundary(each) for each in sites[:_MOST_TAPPED_SITES]]
        if not parts[0].outputs:
            return Assessment("refuted", "Its nodes feed no output.")
        # More outputs can hide the fault or set off another. Then fewer are tried, and last none.
        for chosen in (parts, parts[:1])[: 1 + (len(parts) > 1)]:
            names = [
                name for part in chosen for name in (*self._tapped_inputs(part), *part.outputs)
            ]
            for _ in range(self.tries):
                run = self.tools.sides.run(tapped(self.source, names), self.tools.sides.target)
                drifts = (error.drift(run.outputs) for error in self._errors)
                if all(each is not None and size(each) <= _CLOSE for each in drifts):
                    try:
                        return self._from_taps(chosen, run.outputs)
                    except _NoEvidence:
                        break
        return self._from_a_cut(parts[0])

    def _from_taps(self, parts: Sequence[Candidate], taps: Tensors) -> Assessment:
        own, *others = (self._local(part, taps) for part in parts)
        after, before = (self._rest(each, {}) for each in (own.actual, own.expected))
        error, move = self._most_moved(after, before)
        if own.failure is None:
            if size(move) < _CLOSE:
                return Assessment("refuted", "In the original, its nodes give the right values.")
            return Assessment(
                "doubtful", "In the original, these nodes are off by no more than rounding."
            )
        if size(move) < _NEGLIGIBLE:
            return Assessment("refuted", "In the original, its wrong values reach no wrong output.")
        drift = error.drift(taps)
        if drift is not None and size(drift - move) <= _CLOSE * size(move):
            return Assessment("refuted", "In the original, it shows only with extra outputs.")

        wrong = [each for each in others if each.failure]
        if wrong and size(error.vector - move) > _NEGLIGIBLE:
            groups = [[each] for each in wrong] if 1 < len(wrong) < _MOST_PAIRED_SITES else []
            for group in (*groups, wrong):
                together = self._together(error, [own, *group])
                if together is not None and size(together) < _NEGLIGIBLE:
                    return Assessment("refuted", "In the original, a like error cancels its own.")
            move = move if together is None else together

        found = (
            "In the original these nodes are wrong, given the target's own inputs to them "
            f"({_amount(own.failure)})"
        )
        found += (
            f", and so is the same pattern in {count(len(wrong), 'other place')}." if wrong else "."
        )
        share, tested = _share(error, move), [bool(each.failure) for each in others]
        if _holds(error.vector, move, 0.25, math.inf):
            reach = f"In the reference, those wrong values cause {share:.0%} of the output's error."
            return Assessment("confirmed", f"{found} {reach}", share, tested)
        reach = "But in the reference, those wrong values move the output in another way."
        return Assessment("doubtful", f"{found} {reach}", share, tested)

    def _from_a_cut(self, part: Candidate) -> Assessment:
        """With no look inside the original, the nodes must predict its error by themselves."""
        case = self.source.carve(part)
        run = self.tools.sides.run(case, self.tools.sides.target)
        own = self._judged(part, case, run.outputs)
        changed = "Extra outputs change the original's error, so the nodes were run by themselves."
        if own.failure is None:
            return Assessment("doubtful", f"{changed} They were right.")
        error, move = self._most_moved(self._rest(own.actual, {}), self._original.expected)
        if size(move) < _NEGLIGIBLE:
            return Assessment("refuted", "Its wrong values reach no wrong output of the original.")
        # A cut may have set this fault off, so the error must hold all of its move, and no more.
        share, is_it = _share(error, move), _holds(error.vector, move, 0.8, 1.25)
        reach = f"cause {share:.0%} of the output's error" if is_it else "do not give that error"
        evidence = f"{changed} In the reference, their wrong values {reach}."
        return Assessment("confirmed" if is_it else "doubtful", evidence, share if is_it else None)

    @cached_property
    def _original(self) -> Evidence:
        for _ in range(4 * self.tries):
            evidence = self.tools.trials.failing_evidence(self.source.case)
            if self.sought.find(evidence.observation):
                return evidence
        raise _NoEvidence("the original did not fail again")

    @cached_property
    def _errors(self) -> list[RealError]:
        seen = self._original
        return [
            RealError(each, seen.expected, seen.actual, seen.criteria[each.output or ""])
            for each in seen.observation.failures
            if self.sought.grade(each) <= Match.FAINT
        ]

    def _with_boundary(self, site: frozenset[int]) -> Candidate:
        """The site as a cut whose outputs are all that the rest of the model reads of it."""
        source, topology = self.source, self.source.topology
        nodes = set(site)
        while tied := {
            each
            for index in nodes
            for name in topology.nodes[index].outputs
            if name in topology.uncuttable
            for each in topology.consumers.get(name, ())
            if each not in nodes
        }:
            nodes |= tied
        read = [
            name
            for index in sorted(nodes)
            for name in topology.nodes[index].outputs
            if name in source.whole.outputs
            or any(
                each not in nodes and topology.nodes[each].reads_values
                for each in topology.consumers.get(name, ())
            )
        ]
        outputs = [name for name in read if name not in source.fixed] or read
        return Candidate(
            source, frozenset(topology.with_support(nodes, source.whole.nodes)), tuple(outputs)
        )

    def _tapped_inputs(self, part: Candidate) -> list[str]:
        """An output stops a fusion, so none is made of a tensor of which only the shape is read."""
        readers = {index for index in part.nodes if part.topology.nodes[index].reads_values}
        read = {name for index in readers for name in part.topology.nodes[index].inputs}
        return sorted(part.topology.cuts(part.nodes) & read - self.source.fixed)

    def _local(self, part: Candidate, taps: Tensors) -> _Local:
        if not part.outputs:
            return _Local({}, {}, None)
        case = self.source.carve(part)
        feeds = case.feeds | self._as_recorded(taps, self._tapped_inputs(part))
        return self._judged(part, Case(case.model, feeds), taps)

    def _judged(self, part: Candidate, case: Case, outputs: Tensors) -> _Local:
        actual, expected = self._as_recorded(outputs, part.outputs), self._baseline(case)
        seen = self.tools.oracle.judge(case, Run(expected), Run(actual)).observation
        if seen.unresolved:
            raise _NoEvidence(seen.unresolved)
        return _Local(actual, expected, next((e for e in seen.failures if not e.rounding), None))

    def _as_recorded(self, outputs: Tensors, names: Sequence[str]) -> Tensors:
        """These outputs in the model's own types, which an engine may have narrowed."""
        if not all(isinstance(outputs.get(name), np.ndarray) for name in names):
            raise _NoEvidence("the target gave no value for a tensor")
        return {
            name: outputs[name].astype(self.source.value(name).dtype, copy=False) for name in names
        }

    def _together(self, error: RealError, group: Sequence[_Local]) -> np.ndarray | None:
        """The move that several sites cause. Each adds its error, so none undoes an earlier one."""
        values: Tensors = {}
        errors: Tensors = {}
        for local in group:
            for name, actual in local.actual.items():
                expected = local.expected[name]
                adds_up = "float" in actual.dtype.name and actual.shape == expected.shape
                if adds_up and np.isfinite(actual).all() and np.isfinite(expected).all():
                    errors[name] = np.asarray(actual - expected)
                else:
                    values[name] = actual
        try:
            return error.move(self._rest(values, errors))
        except _NoEvidence:
            return None

    def _most_moved(self, after: Tensors, before: Tensors) -> tuple[RealError, np.ndarray]:
        """Of the wrong outputs, the one whose error this change explains best."""
        moves = [
            (each, move) for each in self._errors if (move := each.move(after, before)) is not None
        ]
        if not moves:
            raise _NoEvidence("the outputs cannot be compared")
        return min(
            moves, key=lambda pair: (size(pair[1]) < _NEGLIGIBLE, size(pair[0].vector - pair[1]))
        )

    def _rest(self, values: Tensors, errors: Tensors) -> Tensors:
        return self._baseline(injected(self.source.case, values, errors))

    def _baseline(self, case: Case) -> Tensors:
        run = self.tools.sides.run_or_widen(case, self.tools.sides.baseline)
        if run.problem:
            raise _NoEvidence(run.message)
        return run.outputs


def _share(error: RealError, move: np.ndarray) -> float:
    return round(min(1.0, max(0.0, float(error.vector @ move))), 3)


def _holds(error: np.ndarray, move: np.ndarray, least: float, most: float) -> bool:
    """Whether the error is the move, or holds so many times the move and not by chance."""
    along, values = float(error @ move), np.count_nonzero((error != 0) | (move != 0))
    is_clear = along >= size(move) * min(0.7, 4 / math.sqrt(values))
    return size(error - move) <= _CLOSE or (is_clear and least <= along / size(move) ** 2 <= most)


def _amount(failure: Failure) -> str:
    if failure.kind == "values" and failure.difference:
        return f"relative L2 error {failure.difference.rel_l2:.2g}"
    return failure.signature
