"""Reduce the builder's settings too, so that a report lists only those that the failure needs."""

from functools import cache
from typing import Any

from onnxreduce._api.session import Session
from onnxreduce._core.settings import DEFAULTS, ROWS, TRT
from onnxreduce._graph.space import case_of
from onnxreduce._oracle.compare import compare
from onnxreduce._oracle.layer_settings import suited_to
from onnxreduce._oracle.oracle import Evidence
from onnxreduce._search.search import Search


def needless_settings(session: Session, search: Search) -> dict[str, Any]:
    """The default of each of the user's settings that the search's best fails without."""
    sides, case, output = session.sides, case_of(search.best), search.failure.output
    if not session.oracle.has_settings or sides.target.runtime != TRT:
        return {}
    # The later ones depend on the earlier, and have to go first.
    given = [
        name
        for name, default in reversed(DEFAULTS.items())
        if ROWS[name].is_reducible and getattr(sides.target.settings, name) != default
        if name != "strongly_typed" or sides.traits["has_weak_typing"]
    ]
    with_all = cache(lambda: session.oracle.examine(case))

    def has_the_same_values(evidence: Evidence) -> bool:
        """Without a pin, say, an overflow could take the fault's place."""
        if output is None:
            return True
        before = with_all()
        criterion = before.criteria.get(output)
        return bool(criterion and output in before.actual) and not compare(
            output, before.actual[output], evidence.actual.get(output), before.criteria[output]
        )

    def fails_without(names: list[str]) -> bool:
        settings = {**_defaults(names), "stop_after": search.stop_after}
        trial = session.trials.experiment(case, settings, has_the_same_values)
        seen = search.experiment(trial, lambda each: search.sought.find(each) is not None)
        return bool(seen.reading and search.sought.find(seen))

    in_use = suited_to(case, sides.target).settings
    needless = [name for name in given if getattr(in_use, name) == DEFAULTS[name]]
    rest = [name for name in given if name not in needless]
    if len(rest) > 1 and fails_without(given):
        return _defaults(given)
    for name in rest:
        needless += [name] * fails_without([*needless, name])
    return _defaults(needless)


def _defaults(names: list[str]) -> dict[str, Any]:
    return {name: default for name, default in DEFAULTS.items() if name in names}
