"""The three moments at which a guard can step in."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from onnxreduce._core.candidate import Candidate

if TYPE_CHECKING:
    from onnxreduce._search.search import Search


class Proposal(NamedTuple):
    """A candidate for the best. `control` builds a model that has to fail too, if there is one."""

    candidate: Candidate | None
    control: Callable[[], Candidate | None] = lambda: None


class Refutation(NamedTuple):
    """Why the best does not show the model's own fault, and how the search can go on."""

    note: str
    sound_steps: int
    precaution: Guard
    """Keeps the next attempt from going the same way."""


class Guard:
    """A rule against false repros. Override the hooks that it needs; none may change a step."""

    def amend(self, search: Search, candidate: Candidate) -> Candidate | None:
        """Before a check: what to check in the candidate's place, or None to skip it."""
        return candidate

    def vetoes(self, search: Search, proposal: Proposal) -> bool:
        """After a check that showed the failure: whether to refuse the step all the same."""
        return False

    def refute(self, search: Search) -> Refutation | None:
        """When the search ends or is stopped: any objection to its best."""
        return None


class ControlGuard(Guard):
    """Refuses a rewrite whose control passes: it fails only because of how it was rewritten."""

    def vetoes(self, search: Search, proposal: Proposal) -> bool:
        control = proposal.control()
        return control is not None and search.spares(control, control.outputs)
