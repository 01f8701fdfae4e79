"""Guards that hold a search to the output that is wrong in the original.

Some faults lie between outputs: of two with the same values, only one is written. Every cut makes
new outputs, and so can make such a fault of its own.
"""

from collections.abc import Callable
from dataclasses import replace

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.failure import Match
from onnxreduce._core.trial import Trial
from onnxreduce._search.search import Guard, Proposal, Search


class OwnOutputs(Guard):
    """A candidate has only outputs of the original, and fails in one that fails there."""

    def __init__(self, same_error: Callable[[Candidate], Trial] | None = None) -> None:
        """`same_error` reads whether a candidate gives the original's own wrong values."""
        self._same_error = same_error

    def amend(self, search: Search, candidate: Candidate) -> Candidate | None:
        own = search.steps[0].candidate.outputs
        kept = candidate.with_outputs(name for name in candidate.outputs if name in own)
        return None if search.wrong_outputs.isdisjoint(kept.outputs) else kept

    def vetoes(self, search: Search, proposal: Proposal) -> bool:
        assert proposal.candidate is not None
        if search.match(proposal.candidate, search.wrong_outputs) is not Match.SAME:
            return True
        trial = self._same_error and self._same_error(proposal.candidate)
        return bool(trial and not search.experiment(trial, lambda e: bool(e.reading)).reading)


class NoNewInnerOutputs(Guard):
    """A cut may end in a new output, but a tensor that nodes still read does not become one."""

    def amend(self, search: Search, candidate: Candidate) -> Candidate | None:
        read = {
            name for index in candidate.nodes for name in candidate.topology.nodes[index].inputs
        }
        new = read.difference(search.steps[0].candidate.outputs)
        return replace(candidate, outputs=tuple(n for n in candidate.outputs if n not in new))
