"""Search ahead while the whole model is still being built, which can take minutes.

A scout bets that a failure in some tile is the one that the whole model will show, and shrinks
that. It only fills the journal: the real search decides, and finds many of its checks made.
"""

import contextlib

from onnxreduce._core.candidate import Candidate
from onnxreduce._run.cursor import JournalCursor
from onnxreduce._run.scheduler import Overtaken, Scheduler
from onnxreduce._search import strategy
from onnxreduce._search.passes.probe import tiles
from onnxreduce._search.search import Search
from onnxreduce._search.space import Space

# A smaller model is built before a scout could learn anything.
_WORTH_SCOUTING = 64


def scout(
    scheduler: Scheduler, space: Space, whole: Candidate, repeats: int, keep_values: bool
) -> None:
    if scheduler.jobs == 1 or (trial := space.trial(whole)) is None:
        return
    if trial.size.nodes < _WORTH_SCOUTING or scheduler.expected(trial):
        return
    (first_check,) = scheduler.start([trial])
    cursor = JournalCursor(scheduler, until=first_check)
    trials = ((tile, each) for tile in tiles(whole) if tile and (each := space.trial(tile)))
    with contextlib.suppress(Overtaken):
        for tile, _, seen in cursor.observe_each(trials):
            if seen.failures and not (seen.failures[0].rounding or seen.reference_error):
                strategy.reach_fixed_point(Search(cursor, space, tile, seen, repeats), keep_values)
                return
