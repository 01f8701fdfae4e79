"""Simplify shapes and values without setting off a fault that the model's own never meet.

Every node was needed before. If one can go afterwards, the new data has a fault of its own.
"""

from collections.abc import Callable
from dataclasses import replace

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.errors import Stopped
from onnxreduce._core.failure import Match
from onnxreduce._core.trial import Sought
from onnxreduce._search.search import Guard, Proposal, Search

_Passes = Callable[[Search], bool]
_MOST_OTHER_FAULTS = 4


class _DataGuard(Guard):
    """Refuses shapes and values with which the nodes of a known other fault fail."""

    def __init__(self) -> None:
        self.other_faults: list[Candidate] = []

    def vetoes(self, search: Search, proposal: Proposal) -> bool:
        assert proposal.candidate is not None
        cuts = (_with_data_of(proposal.candidate, each) for each in self.other_faults)
        return any(search.match(cut) is Match.SAME for cut in cuts)


class KeepsTheError(Guard):
    """Refuses data with which most of the error is gone. Triagers dismiss a small one."""

    def __init__(self, search: Search) -> None:
        self._sought = Sought(search.failure)

    def vetoes(self, search: Search, proposal: Proposal) -> bool:
        assert proposal.candidate is not None
        failure = search.failure_of(proposal.candidate)
        return failure is not None and self._sought.grade(failure) is Match.FAINT


def shrink_data(search: Search, edit: _Passes, delete: _Passes) -> bool:
    """Run the passes in `edit`, and return whether they changed the best.

    The passes in `delete` then try to remove a node. If they can, and what is left is healthy on
    the data from before, the edits are undone and made again without those that set that off.
    """
    if search.failure.kind == "error":
        return edit(search)  # Its message tells it from any other.
    search.rebase()
    steps = len(search.steps)
    try:
        return _edit_with_guard(search, edit, delete)
    except Stopped:
        search.rewind(steps)  # The edits so far have not been put to the test.
        raise


def _edit_with_guard(search: Search, edit: _Passes, delete: _Passes) -> bool:
    own_data, steps, guard = search.best, len(search.steps), _DataGuard()
    while len(guard.other_faults) < _MOST_OTHER_FAULTS:
        with search.guarded(guard):
            if not edit(search):
                break
        with search.fork() as fork:
            if not delete(fork):
                return True
        with search.patiently():
            # The failure may have been there all along, but faint, or missed by chance.
            if search.match(_with_data_of(own_data, fork.best)) <= Match.FAINT:
                return True
        fork.set_aside("made by other data")
        guard.other_faults.append(fork.best)
        search.rewind(steps)
    return False


def _with_data_of(whole: Candidate, part: Candidate) -> Candidate:
    """The nodes of `part`, with the shapes and values that they have in `whole`."""
    return replace(part, source=whole.source, nodes=whole.shared_with(part))
