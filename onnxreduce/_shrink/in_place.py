"""Attribution of a wrong output: the fault happens in the original, and it reaches that output.

The original is built with the tensors around the repro's nodes as extra outputs. Those nodes then
run on the baseline from the target's own inputs to them, and what they got wrong goes into a
baseline run of the rest. That takes one build, and one more if it explains only part of the error.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial

import numpy as np

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.failure import Failure, Match
from onnxreduce._core.request import Tensors
from onnxreduce._core.thresholds import (
    CLEAR_COSINE,
    CLEAR_DEVIATIONS,
    CLOSE_MOVE,
    HELD_FROM_A_CUT,
    HELD_IN_PLACE,
    NEGLIGIBLE_MOVE,
)
from onnxreduce._core.trial import Assessment, Observation, Sought, Trial
from onnxreduce._core.words import count
from onnxreduce._graph.case import Case
from onnxreduce._graph.editor import injected
from onnxreduce._graph.source import Source, Uncarvable
from onnxreduce._graph.space import case_of, source_of
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.verdict import Evidence, Job
from onnxreduce._shrink.effects import RealError, size
from onnxreduce._shrink.taps import Local, NoEvidence, Taps

_MOST_TAPPED_SITES = 32
_MOST_PAIRED_SITES = 8

_IS_RIGHT = Assessment("refuted", "In the original model, these nodes give the right values.")
_REACHES_NOTHING = Assessment(
    "refuted", "In the original model, these nodes' wrong values do not reach a wrong output."
)
_IS_CANCELLED = Assessment(
    "refuted", "In the original model, a similar error cancels these nodes' error."
)
_IS_NOT_MISSED = Assessment(
    "refuted", "The original model has the same error even when these nodes' values are corrected."
)
_CANNOT_BE_PUT_RIGHT = Assessment(
    "inconclusive",
    "These nodes explain part of the error, but the original model did not run with their values "
    "corrected.",
)


@dataclass(frozen=True)
class InPlace:
    """Makes the trials that attribute a wrong output."""

    judge: Judge
    _errors: dict[str, list[RealError]] = field(default_factory=dict)

    def __call__(
        self, host: Candidate, sites: Sequence[frozenset[int]], sought: Sought | None, tries: int
    ) -> Trial:
        """With no `sought`, the repro is of a further fault, and may spoil any wrong output."""
        case, source = case_of(host), source_of(host)
        if host != source.whole:
            source = source.derived(case)
            place = {old: new for new, old in enumerate(sorted(host.nodes))}
            sites = [frozenset(map(place.__getitem__, each)) for each in sites]
        question = "in place", sought is None, [sorted(each) for each in sites]

        def run() -> Observation:
            try:
                seen = self.judge.failing_evidence(Job(source.case), sought, 4 * tries)
                if seen is None or not seen.actual:
                    raise NoEvidence("the original gave no wrong output")
                if sought and sought.failure.kind == "unwritten":
                    return Observation(reading=asdict(_of_an_unwritten_output(source, sites, seen)))
                test = _Test(Taps(self.judge, source), seen, sought, tries)
                return Observation(reading=asdict(test.assess(sites)))
            except (NoEvidence, Uncarvable, MemoryError) as error:
                return Observation(unresolved=f"lost: {error}")

        digest = hashlib.sha256(repr(question).encode()).hexdigest()
        return Trial(f"{case.key}-{digest[:16]}", case.size, run, True)

    def same_error(self, host: Candidate, sought: Sought, cut: Candidate) -> Trial:
        """Its reading is whether the cut gives the host's wrong values, in the same output."""
        whole, case = case_of(host), case_of(cut)
        if whole.key not in self._errors:
            seen = self.judge.failing_evidence(Job(whole), sought, 4 * self.judge.repeats)
            wrong = seen.observation.failures if seen else ()
            alike = (each for each in wrong if sought.grade(each) is Match.SAME)
            self._errors[whole.key] = [RealError(each, seen) for each in alike if seen]

        def has_the_same_error(evidence: Evidence) -> bool:
            drifts = (each.drift(evidence.actual) for each in self._errors[whole.key])
            return any(each is not None and size(each) <= NEGLIGIBLE_MOVE for each in drifts)

        return self.judge.trial(Job(case, is_experiment=True, read=has_the_same_error))


def _of_an_unwritten_output(
    source: Source, sites: Sequence[frozenset[int]], original: Evidence
) -> Assessment:
    """It takes no look inside, for which more outputs would change which ones are written."""
    lost = (each.output or "" for each in original.observation.failures if each.kind == "unwritten")
    if sites[0].isdisjoint(map(source.topology.producer.get, lost)):
        return Assessment(
            "refuted", "The original model writes every output that these nodes produce."
        )
    return Assessment(
        "confirmed", "The original model never writes the output of these nodes either."
    )


class _Test:
    """Whether the repro's nodes cause the original's wrong output."""

    def __init__(self, taps: Taps, original: Evidence, sought: Sought | None, tries: int) -> None:
        self._taps = taps
        self._original = original
        self._is_further = sought is None
        self._tries = tries
        failures = original.observation.failures
        wrong = (each for each in failures if sought is None or sought.grade(each) <= Match.FAINT)
        self._errors = [RealError(each, original) for each in wrong if each.kind != "unwritten"]

    def assess(self, places: Sequence[frozenset[int]]) -> Assessment:
        own, *others = map(self._taps.site, places[:_MOST_TAPPED_SITES])
        if not own.outputs:
            return Assessment("refuted", "These nodes feed no output.")
        if not self._errors:
            return _REACHES_NOTHING
        lean = self._taps.without_inner_outputs(own)
        # More outputs can hide the fault or set off another. Then fewer are tried, and last none.
        choices = list(dict.fromkeys([(own, *others), (own,), (lean,)]))
        first_runs: list[Callable[[], Tensors]] = [partial(self._taps.run, e) for e in choices]
        first_runs[1:2] = map(self._taps.judge.ahead, first_runs[1:2])
        for sites, first_run in zip(choices, first_runs, strict=True):
            with suppress(NoEvidence):
                seen = self._run_with_the_same_error(sites, first_run)
                first, *rest = (self._taps.in_place(site, seen) for site in sites)
                if self._is_further:
                    return self._as_further(first, rest)
                return self._as_cause(first, rest, seen, untapped=[] if rest else others)
        if self._is_further:
            raise NoEvidence("extra outputs change the error")
        if lean != own:
            with suppress(NoEvidence):
                if (alone := self._taps.alone(own)).failure:
                    return self._from_a_cut(alone)
        return self._from_a_cut(self._taps.alone(lean))

    def _run_with_the_same_error(
        self, sites: Sequence[Candidate], first_run: Callable[[], Tensors]
    ) -> Tensors:
        for attempt in range(self._tries):
            seen = self._taps.run(sites) if attempt else first_run()
            drifts = (error.drift(seen) for error in self._errors)
            if all(each is not None and size(each) <= CLOSE_MOVE for each in drifts):
                return seen
        raise NoEvidence("extra outputs change the error")

    def _as_cause(
        self, own: Local, others: Sequence[Local], seen: Tensors, untapped: Sequence[Candidate]
    ) -> Assessment:
        error, move = self._most_moved(*map(self._taps.rest, (own.actual, own.expected)))
        if own.failure is None:
            faint = Assessment(
                "doubtful", "In the original model, these nodes differ only by rounding."
            )
            return _IS_RIGHT if size(move) < CLOSE_MOVE else faint
        if size(move) < NEGLIGIBLE_MOVE:
            return _REACHES_NOTHING
        drift, own_move = error.drift(seen), move
        if drift is not None and size(drift - move) <= CLOSE_MOVE * size(move):
            return Assessment(
                "refuted",
                "In the original model, this fault appears only when extra tensors are marked as "
                "outputs.",
            )
        if size(error.vector - move) > NEGLIGIBLE_MOVE:
            moves = [error.move(outputs) for outputs in self._with_like_errors(own, others)]
            if any(each is not None and size(each) < NEGLIGIBLE_MOVE for each in moves):
                return _IS_CANCELLED
            if self._is_cancelled_by_one_of(own, error, untapped):
                return _IS_CANCELLED
            move = moves[-1] if moves and moves[-1] is not None else move
        if drift is not None and _may_account_for(drift, own_move, move):
            if others:
                raise NoEvidence("extra outputs may have set off several sites")
            return Assessment(
                "doubtful",
                "In the original model, the extra outputs marked for this test may have "
                "triggered the fault.",
            )
        finding, share = _wrong_in_place(own.failure, others), _share(error, move)
        tested = [bool(each.failure) for each in others]
        if not _holds(error.vector, move, *HELD_IN_PLACE):
            reach = (
                "But when those wrong values are fed into the reference, its output changes in a "
                "different way."
            )
            return Assessment("doubtful", f"{finding} {reach}", share, tested)
        # Other sites count for this one only if the extra outputs set none of them off.
        credited = move if error.recurs_in(seen) else own_move
        reach = f"That causes {share:.0%} of the original model's error."
        confirmed = Assessment("confirmed", f"{finding} {reach}", share, tested)
        return self._objection(own, error, credited) or confirmed

    def _is_cancelled_by_one_of(
        self, own: Local, error: RealError, sites: Sequence[Candidate]
    ) -> bool:
        """For like sites that could not be seen in the original, and so are run by themselves."""

        def cancels(site: Candidate) -> bool:
            with suppress(NoEvidence):
                if site.outputs and (other := self._taps.alone(site)).failure:
                    move = error.move(self._taps.rest_with_errors_of([own, other]))
                    return move is not None and size(move) < NEGLIGIBLE_MOVE
            return False

        answers = [self._taps.judge.ahead(partial(cancels, e)) for e in sites[:_MOST_PAIRED_SITES]]
        return any(answer() for answer in answers)

    def _objection(self, own: Local, error: RealError, move: np.ndarray) -> Assessment | None:
        """A move that explains part of the error must also be missed when the target lacks it.

        A later fault may wipe out the move, and then has an error that looks like it.
        """
        if size(error.vector - move) <= CLOSE_MOVE:
            return None
        change = error.drift(self._taps.rest_on_target(own.expected))
        if change is None:
            return _CANNOT_BE_PUT_RIGHT
        is_missed = size(change) >= min(NEGLIGIBLE_MOVE, CLOSE_MOVE * size(move))
        return None if is_missed else _IS_NOT_MISSED

    def _as_further(self, own: Local, others: Sequence[Local]) -> Assessment:
        """An earlier fault may dwarf this one, so it need only fail an output by itself."""
        if own.failure is None:
            if own.has_sound_inputs:
                return _IS_RIGHT
            raise NoEvidence("an earlier fault spoils its inputs")
        wrong = {each.output for each in self._original.observation.failures}

        def spoils(case: Case, before: Tensors, after: Tensors) -> bool:
            """Rounding is weighed on the `case`, so that has to be the one that gives `before`."""
            seen = self._taps.metric.compare(case, before, after).observation
            return any(each.output in wrong and not each.rounding for each in seen.failures)

        whole, rest = self._taps.source.case, self._taps.rest
        if not spoils(injected(whole, own.expected, {}), rest(own.expected), rest(own.actual)):
            return _REACHES_NOTHING
        together = self._with_like_errors(own, others)
        if not all(spoils(whole, self._original.expected, each) for each in together):
            return _IS_CANCELLED
        reach = "Fed into the reference, those wrong values alone make an output wrong."
        evidence = f"{_wrong_in_place(own.failure, others)} {reach}"
        return Assessment("confirmed", evidence, None, [bool(each.failure) for each in others])

    def _from_a_cut(self, own: Local) -> Assessment:
        """With no look inside the original, the nodes must predict its error by themselves."""
        changed = (
            "Marking extra outputs changes the original model's error, so these nodes were run "
            "by themselves."
        )
        if own.failure is None:
            return Assessment("doubtful", f"{changed} On their real inputs they did not fail.")
        error, move = self._most_moved(self._taps.rest(own.actual), self._original.expected)
        if size(move) < NEGLIGIBLE_MOVE:
            return _REACHES_NOTHING
        # A cut may have set this fault off, so the error must hold all of its move, and no more.
        share, is_it = _share(error, move), _holds(error.vector, move, *HELD_FROM_A_CUT)
        reach = (
            f"cause {share:.0%} of the output's error" if is_it else "do not reproduce that error"
        )
        evidence = f"{changed} Fed into the reference, their wrong values {reach}."
        if not is_it:
            return Assessment("doubtful", evidence)
        return self._objection(own, error, move) or Assessment("confirmed", evidence, share)

    def _with_like_errors(self, own: Local, others: Sequence[Local]) -> Iterator[Tensors]:
        """The outputs with its error and another wrong site's, and last with all of them.

        Of many sites, those are paired with it whose errors are nearest to its own in size.
        """
        wrong = [each for each in others if each.failure]
        alike = sorted(wrong, key=lambda each: abs(_error_size(each) - _error_size(own)))
        pairs = [[each] for each in alike[:_MOST_PAIRED_SITES]] if len(wrong) > 1 else []
        for group in (*pairs, wrong) if wrong else ():
            yield self._taps.rest_with_errors_of([own, *group])

    def _most_moved(self, after: Tensors, before: Tensors) -> tuple[RealError, np.ndarray]:
        """Of the wrong outputs, the one whose error this change explains best."""
        every = ((error, error.move(after, before)) for error in self._errors)
        if not (moves := [(error, move) for error, move in every if move is not None]):
            raise NoEvidence("the outputs cannot be compared")
        moves.sort(key=lambda pair: size(pair[0].vector - pair[1]))
        return next((pair for pair in moves if size(pair[1]) >= NEGLIGIBLE_MOVE), moves[0])


def _error_size(site: Local) -> float:
    return site.failure.difference.rel_l2 if site.failure and site.failure.difference else 0


def _may_account_for(drift: np.ndarray, own_move: np.ndarray, joint_move: np.ndarray) -> bool:
    """A drift that is small beside the real error can still be all that the sites do.

    Its size counts whatever its direction, which a real fault further down can turn.
    """
    return size(drift) > CLOSE_MOVE * size(joint_move) or drift @ own_move > size(own_move) ** 2 / 2


def _share(error: RealError, move: np.ndarray) -> float:
    return round(min(1.0, max(0.0, float(error.vector @ move))), 3)


def _holds(error: np.ndarray, move: np.ndarray, least: float, most: float) -> bool:
    """Whether the error is the move, or holds so many times the move and not by chance."""
    along, values = float(error @ move), np.count_nonzero((error != 0) | (move != 0))
    is_clear = along >= size(move) * min(CLEAR_COSINE, CLEAR_DEVIATIONS / math.sqrt(values))
    is_held = is_clear and least <= along / size(move) ** 2 <= most
    return is_held or size(error - move) <= CLOSE_MOVE


def _wrong_in_place(failure: Failure, others: Sequence[Local]) -> str:
    amount, wrong = failure.signature, sum(bool(each.failure) for each in others)
    if failure.kind == "values" and failure.difference:
        amount = f"relative L2 error {failure.difference.rel_l2:.2g}"
    more = f", and so is the same pattern in {count(wrong, 'other place')}" if wrong else ""
    return f"Inside the original model, the result of these nodes is also wrong ({amount}){more}."
