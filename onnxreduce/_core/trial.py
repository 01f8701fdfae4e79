"""A check that is ready to run, and how large its model is."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from onnxreduce._core.observation import Observation


class Size(NamedTuple):
    """What "smaller" means. Earlier fields weigh more, so inlining may add nodes."""

    functions: int = 0
    bodies: int = 0
    nodes: int = 0
    outputs: int = 0
    dynamic_dims: int = 0
    values: int = 0


@dataclass(frozen=True)
class Trial:
    """A model, its feeds and the side that runs them."""

    key: str
    """Equal where all three are. The journal stores observations under it."""
    size: Size
    run: Callable[[], Observation]
    is_experiment: bool = False
    """It serves the diagnosis, and does not count as a check or as the search's work."""
    stopping_after: Callable[[str], Trial | None] = lambda stage: None
    """The same trial up to the end of a stage, if the target can stop there."""


def short_key(text: str) -> str:
    """For a part of a trial's key. Journals store these, so it must not change."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]
