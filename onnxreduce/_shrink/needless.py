"""Reduce the builder's settings too, so that a report lists only those that the failure needs."""

from dataclasses import replace
from functools import cache
from typing import Any

from onnxreduce._core.minimise import minimise
from onnxreduce._core.settings import DEFAULTS, ROWS
from onnxreduce._graph.space import case_of
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.verdict import Evidence, Job
from onnxreduce._run.layer_settings import suited_to
from onnxreduce._search.search import Search


def needless_settings(judge: Judge, search: Search) -> dict[str, Any]:
    """The default of each of the user's settings that the search's best fails without."""
    sides, case, output = judge.sides, case_of(search.best), search.failure.output
    if not sides.is_tensorrt:
        return {}
    given = [
        name
        for name, default in DEFAULTS.items()
        if ROWS[name].is_reducible and getattr(sides.target.settings, name) != default
        if name != "strongly_typed" or sides.traits["has_weak_typing"]
    ]
    with_all = cache(lambda: judge.examine(Job(case)))

    def defaults_beside(kept: list[str]) -> dict[str, Any]:
        return {name: DEFAULTS[name] for name in given if name not in kept}

    def has_the_same_values(evidence: Evidence) -> bool:
        """Without a pin, say, an overflow could take the fault's place."""
        if output is None or search.failure.kind == "unwritten":
            return True
        before = replace(with_all(), expected=with_all().actual, actual=evidence.actual)
        is_compared = output in before.criteria and output in before.expected
        return is_compared and not before.mismatch(output, before.criteria[output])

    def fails_with(kept: list[str]) -> bool | None:
        settings = {**defaults_beside(kept), "stop_after": search.stop_after}
        trial = judge.trial(Job(case, settings, is_experiment=True, read=has_the_same_values))
        seen = search.experiment(trial, lambda each: search.sought.find(each) is not None)
        return None if seen.unresolved else bool(seen.reading and search.sought.find(seen))

    # Later settings depend on earlier ones, and are the first that `minimise` leaves out.
    suited = suited_to(case, sides.target).settings
    in_use = [name for name in given if getattr(suited, name) != DEFAULTS[name]]
    return defaults_beside(minimise(in_use, fails_with, may_be_empty=True).items)
