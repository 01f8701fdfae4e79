"""The two moments at which a guard can step in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.sameness import Match

if TYPE_CHECKING:
    from onnxreduce._search.search import Search


class Proposal(NamedTuple):
    """A candidate for the best. For `controls`, see `Rewrite`."""

    candidate: Candidate | None
    controls: Callable[[], Sequence[Candidate | None]] = tuple


class Guard:
    """A rule against false repros. Override the hooks that it needs; none may change a step."""

    def amend(self, search: Search, candidate: Candidate) -> Candidate | None:
        """Before a check: what to check in the candidate's place, or None to skip it."""
        return candidate

    def vetoes(self, search: Search, proposal: Proposal) -> bool:
        """After a check that showed the failure: whether to refuse the step all the same."""
        return False


class ControlGuard(Guard):
    """Refuses a rewrite unless its control fails too: it may fail by how it was rewritten."""

    def vetoes(self, search: Search, proposal: Proposal) -> bool:
        # An error's message already says that it is the same one.
        enough = (Match.SAME, Match.UNKNOWN) if search.failure.kind == "error" else (Match.SAME,)
        found = (search.match(c, c.outputs) if c else Match.UNKNOWN for c in proposal.controls())
        return any(each not in enough for each in found)
