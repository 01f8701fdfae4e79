"""What the original model says about a repro."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Standing = Literal["confirmed", "inconclusive", "doubtful", "refuted"]
"""From best to worst. "Inconclusive": evidence could not be had. "Doubtful": it points away from
the repro without ruling it out, so the search looks for a better one."""


@dataclass(frozen=True)
class Assessment:
    standing: Standing
    evidence: str
    """Sentences for the report. They hold no name from the model."""
    share: float | None = None
    """How much of the wrong output's error the repro's nodes explain, at all of their sites."""
    wrong_sites: Sequence[bool] = ()
    """For as many of the other sites as were tested, whether they are wrong too."""
