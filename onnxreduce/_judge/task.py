"""--metric: the user's task takes the place of the tolerance, over all samples together."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import ModelProto

from onnxreduce._core.failure import Failure
from onnxreduce._core.request import Tensors
from onnxreduce._core.thresholds import FIX_MARGIN
from onnxreduce._core.trial import Score
from onnxreduce._inputs.derived import Derived
from onnxreduce._judge.criterion import Criterion
from onnxreduce._judge.scores import Scorer
from onnxreduce._judge.verdict import Evidence, Verdict

LOW_SCORE = "low score"


@dataclass(frozen=True)
class Task:
    """It judges only the whole model. A part has no task, so a repro keeps the tolerance."""

    scorer: Scorer
    least: float
    model: ModelProto
    """The user's."""

    def scores(
        self, right: Tensors, actual: Tensors, criteria: Mapping[str, Criterion]
    ) -> tuple[Score, ...]:
        """None if an output has another shape or was never written, which no score excuses."""
        covered = {name: right[name] for name in self.covered(right, criteria)}
        for name, value in covered.items():
            own = actual.get(name)
            is_alike = getattr(own, "shape", None) == getattr(value, "shape", None)
            if own is None or not is_alike or np.ma.is_masked(own):
                return ()
        return tuple(self.scorer.scores(covered, actual, criteria))

    def covered(self, right: Tensors, criteria: Mapping[str, Criterion]) -> list[str]:
        return self.scorer.covered({name: right[name] for name in criteria if name in right})

    def is_content_with(self, evidence: Evidence) -> bool:
        """Whether the sample's score makes it needless to know why its values differ."""
        scores = self.scores(evidence.expected, evidence.actual, evidence.criteria)
        left = _unexcused(evidence.observation.failures, scores)
        return bool(scores) and not left and all(each.value >= self.least for each in scores)

    def judged(self, runs: Iterable[Verdict]) -> Iterator[Verdict]:
        """The runs without the failures that a score replaces, and last the score's own verdict."""
        scored = []
        for run in runs:
            if not isinstance(run.sample, Derived):
                scored += [replace(run, evidence=None)] if run.seen.scores else []
            elif run.fails and run.seen.scores and self._together([run]).value < self.least:
                yield run  # Both its values and its score are wrong.
                continue
            yield (last := _excused(run))
        if scored:
            score = self._together(scored)
            verdict = self._blame(scored, score) if score.value < self.least else last
            room = (1 - FIX_MARGIN) * max(0, 1 - self.least)
            reading = {"has_margin": score.value >= self.least + room}
            seen = replace(verdict.seen, reading=reading)
            yield replace(verdict, seen=seen, score=score.value, builds=last.builds)

    def sentence(self, score: float) -> str:
        relation = "below" if score < self.least else "against"
        return f"{self.scorer.title} is {score:.5g}, {relation} a --min-score of {self.least:g}"

    def _together(self, runs: Sequence[Verdict]) -> Score:
        """That of the worst output."""
        by_output: dict[str, list[Score]] = {}
        for score in (score for run in runs for score in run.seen.scores):
            by_output.setdefault(score.output, []).append(score)
        pooled = []
        for name, scores in by_output.items():
            rows = sum(each.rows for each in scores)
            # Rounded, so that 99 rows of 100 reach 0.99 however they are split.
            mean = round(sum(each.value * each.rows for each in scores) / rows, 12)
            worst = min(each.value for each in scores)
            pooled.append(Score(name, worst if self.scorer.takes_the_worst else mean, rows))
        return min(pooled, key=lambda each: each.value)

    def _blame(self, runs: Sequence[Verdict], score: Score) -> Verdict:
        """The sample to work on: one with a fault if there is any, or else the worst."""

        def precedence(run: Verdict) -> tuple[bool, bool, float]:
            own = self._together([run]).value
            return own >= self.least, all(each.rounding for each in run.seen.failures), own

        worst = min(runs, key=precedence)
        low = Failure("values", LOW_SCORE, self.sentence(score.value), output=score.output)
        low = replace(low, rounding=all(each.rounding for each in worst.seen.failures))
        return replace(worst, seen=replace(worst.seen, failures=(*worst.seen.failures, low)))


def _unexcused(failures: Iterable[Failure], scores: Iterable[Score]) -> tuple[Failure, ...]:
    """NaN, a wrong shape and an error stay failures."""
    covered = {each.output for each in scores}
    return tuple(each for each in failures if each.kind != "values" or each.output not in covered)


def _excused(run: Verdict) -> Verdict:
    seen, covered = run.seen, {each.output for each in run.seen.scores}
    if not covered:
        return run
    left = _unexcused(seen.failures, seen.scores)
    reading = seen.reading and {**seen.reading, "has_margin": True}
    forgiven = [name for name in seen.forgiven if name not in covered]
    return replace(run, seen=replace(seen, failures=left, reading=reading, forgiven=forgiven))
