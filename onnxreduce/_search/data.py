"""Simplify shapes and values without setting off a fault that the model's own never meet.

Every node was needed before. If one can go afterwards, the new data has a fault of its own.
"""

import copy
from collections.abc import Callable
from dataclasses import replace

from onnxreduce._core.candidate import Candidate
from onnxreduce._search.search import Search

_Passes = Callable[[Search], bool]
_MOST_OTHER_FAULTS = 4


def shrink_data(search: Search, edit: _Passes, delete: _Passes) -> bool:
    """Whether `edit` changed the best, from which `delete` must be unable to take a node."""
    if search.failure.kind == "error":
        return edit(search)  # Its message tells it from any other.
    search.rebase()
    own_data, steps = search.best, len(search.steps)
    barred: list[Candidate] = []
    search.veto = lambda edited: any(search.fails(_cut_like(each, edited)) for each in barred)
    try:
        while len(barred) < _MOST_OTHER_FAULTS and edit(search):
            # On a copy, so that a stop cannot leave the other fault as the best.
            trial = copy.copy(search)
            trial.steps = search.steps[:]
            if not delete(trial) or _has_a_trace(search, _cut_like(trial.best, own_data)):
                return True
            search.others["made by other data"] = trial.failure, trial.best
            barred.append(trial.best)
            del search.steps[steps:]
        return False
    finally:
        search.veto = None


def _cut_like(pattern: Candidate, whole: Candidate) -> Candidate:
    """The nodes of `pattern`, with the shapes and values of `whole`."""
    names, nodes = pattern.node_names, whole.topology.nodes
    kept = frozenset(index for index in whole.nodes if nodes[index].name in names)
    return replace(pattern, origin=whole.origin, nodes=kept)


def _has_a_trace(search: Search, candidate: Candidate) -> bool:
    """The failure may have been there all along, but faint, or missed by chance."""
    patient = copy.copy(search)
    patient.patient = True
    return patient.fails(candidate) or any(
        each.signature == search.failure.signature and each.output and not each.rounding
        for _, _, _, seen in search.checker.observe_each([candidate])
        for each in seen.failures
    )
