"""The one interface to whatever decides if a model fails."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxreduce._core.observation import Observation
from onnxreduce._core.options import Options
from onnxreduce._core.request import Tensors
from onnxreduce._core.side import Side
from onnxreduce._graph.case import Case
from onnxreduce._oracle.compare import Criterion
from onnxreduce._oracle.sides import Sides


@dataclass(frozen=True)
class Evidence:
    """An observation with what it was drawn from."""

    observation: Observation
    expected: Tensors = field(default_factory=dict)
    actual: Tensors = field(default_factory=dict)
    log: str = ""
    details: dict[str, Any] = field(default_factory=dict)
    criteria: dict[str, Criterion] = field(default_factory=dict)
    """By output, for those that were compared."""


class Oracle(ABC):
    """Says whether a case fails, and how. The defaults are those for a check of the user's own."""

    has_settings = False
    """The target is a side of ours, so experiments can change it and reports can state it."""
    runs_beside_itself = False
    """Several checks can safely run at once, even if the user gave no --jobs."""

    def __init__(self, options: Options, sides: Sides) -> None:
        self._options = options
        self._sides = sides

    @abstractmethod
    def examine(self, case: Case, path: Path | None = None, **settings: Any) -> Evidence:
        """`path` is a file that holds the case. `settings` change the target's, if it has any."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The target's name and versions. Raises `SetupError` if it does not work."""

    @classmethod
    def programs(cls, options: Options) -> list[Path]:
        """Files of code whose content its answers depend on."""
        return []

    @property
    def identity(self) -> object:
        """Equal in two runs only if one may reuse the other's answers."""
        return self._options.check

    @property
    def sides_in_use(self) -> Sequence[Side]:
        """Those for which workers are worth starting ahead of time."""
        return ()

    @property
    def may_vary(self) -> bool:
        """Whether two checks of one model can disagree."""
        return True

    @property
    def jobs(self) -> int | None:
        """How many checks to run at once, or None for as many as the machine takes."""
        return self._options.jobs or (None if self.runs_beside_itself else 1)

    def admit(self, case: Case) -> list[str]:
        """Take note of the model under study, and return any notes for the user."""
        return []

    def meet(self, case: Case) -> None:  # noqa: B027
        """Take note of a changed form of that model."""

    def follow_renaming(self, new_names: dict[str, str]) -> None:  # noqa: B027
        """From now on, models have these names in place of the user's."""
