"""Which plan to go on with: the fastest that passes, or else the one that gets furthest."""

import math
from collections.abc import Callable, Sequence

from onnxreduce._fix import latency
from onnxreduce._fix.judge import Grade, Judge
from onnxreduce._fix.plan import Plan, Workshop
from onnxreduce._oracle.sides import Sides
from onnxreduce._search.scheduler import Scheduler

# A smaller gain is within the noise of the measurement, and the earlier plan is the plainer one.
_LEAST_GAIN = 0.02


class Chooser:
    """Builds the whole model with each plan, and times those that pass."""

    def __init__(
        self, judge: Judge, workshop: Workshop, sides: Sides, scheduler: Scheduler
    ) -> None:
        self._judge, self._workshop = judge, workshop
        self._sides, self._scheduler = sides, scheduler

    def best(
        self, plans: Sequence[Plan], grade: Callable[[Plan], Grade], before: Grade | None
    ) -> Plan | None:
        """None if all do worse than `before`. One that does not pass may meet a second fault."""
        graded = list(zip(plans, self._scheduler.each(grade, plans), strict=True))
        passing = [plan for plan, found in graded if found.has_margin]
        if passing := passing or [plan for plan, found in graded if found.passes]:
            return self._fastest(passing)
        graded.sort(key=lambda each: (-each[1].stage, each[1].error or math.inf))
        for plan, found in graded:
            is_no_worse = found.stage >= (before.stage if before else 0)
            if is_no_worse and self._judge.keeps_the_function(plan, found.sample):
                return plan
        return None

    def _fastest(self, plans: list[Plan]) -> Plan:
        if len(plans) == 1 or not self._judge.runs_the_target:
            return plans[0]
        builds = list(map(self._workshop.build, plans))
        times = [
            each or math.inf for each in latency.milliseconds(builds, self._sides, self._scheduler)
        ]
        limit = (1 + _LEAST_GAIN) * min(times)
        return next(plan for plan, own in zip(plans, times, strict=True) if own <= limit)
