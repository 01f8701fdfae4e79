"""How long some builds of a model take to run. They take turns, so all meet the same noise."""

import time
from collections.abc import Sequence

from onnxreduce._core.trial import Observation, Trial, short_key
from onnxreduce._fix.plan import Build
from onnxreduce._run.scheduler import Scheduler
from onnxreduce._run.sides import Sides

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 60
_SECONDS = 3


def milliseconds(builds: Sequence[Build], sides: Sides, scheduler: Scheduler) -> list[float | None]:
    """The shortest time of each, or None for one that does not run or cannot be timed.

    A busy host only ever adds time, and on a fast model it adds more than remedies differ by.
    """
    names = [short_key(repr((case.key, sorted(settings.items())))) for case, settings in builds]

    def measure() -> Observation:
        rounds: dict[int, list[float]] = {number: [] for number in range(len(builds))}
        started = time.monotonic()
        for done in range(_MOST_ROUNDS + 1):
            for number in list(rounds):
                case, settings = builds[number]
                # With no limit on its threads, as in the user's application.
                side = sides.target.having(**settings, timed=names[number], threads=0)
                run = sides.run(case, side)
                if run.problem:
                    del rounds[number]
                else:
                    rounds[number].append(1e3 * min(run.details["seconds"]))
            # The first round builds, and warms up.
            started = started if done else time.monotonic()
            if not rounds or (done >= _LEAST_ROUNDS and time.monotonic() - started > _SECONDS):
                break
        timed = (rounds.get(number) for number in range(len(builds)))
        return Observation(reading=[each and min(each[1:]) for each in timed])

    trial = Trial(f"latency-{'-'.join(names)}", builds[0].case.size, measure, is_experiment=True)
    return list(scheduler.result(trial, 0).reading)
