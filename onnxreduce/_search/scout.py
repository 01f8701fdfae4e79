"""Search ahead while the whole model is still being built, which can take minutes.

A scout bets that a failure in some tile is the one that the whole model will show, and shrinks
that. It only fills the journal: the real search decides, and finds many of its checks made.
"""

import contextlib

from onnxreduce._core.candidate import Candidate
from onnxreduce._search import strategy
from onnxreduce._search.checker import Checker
from onnxreduce._search.passes.probe import tiles
from onnxreduce._search.runner import Overtaken
from onnxreduce._search.search import Search, Space

# A smaller model is built before a scout could learn anything.
_WORTH_SCOUTING = 64


def scout(
    checker: Checker, space: Space, whole: Candidate, repeats: int, keep_values: bool
) -> None:
    runner, trial = checker.runner, checker.oracle.prepare(whole)
    if runner.jobs == 1 or trial is None or trial.nodes < _WORTH_SCOUTING or runner.expected(trial):
        return
    (first_check,) = runner.start([trial])
    ahead = Checker(checker.oracle, runner, until=first_check)
    with contextlib.suppress(Overtaken):
        for _, tile, _, seen in ahead.observe_each(tiles(whole)):
            if seen.failures and not (seen.failures[0].rounding or seen.reference_error):
                strategy.reduce(Search(ahead, space, tile, seen, repeats), keep_values=keep_values)
                return
