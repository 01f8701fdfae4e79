"""All that the search needs of ONNX. `_graph.space` provides it, and tests do so in memory."""

from collections.abc import Iterator, Set
from typing import Protocol

from onnxreduce._core.candidate import Candidate, Rewrite
from onnxreduce._core.topology import BodyReaders
from onnxreduce._core.trial import Trial


class Space(Protocol):
    def trial(self, candidate: Candidate) -> Trial | None:
        """The candidate, ready to run; None if it cannot be built."""

    def rebase(self, candidate: Candidate) -> Candidate:
        """The same model as a source of its own, so that later cuts use its current values."""

    def rewrites(self, candidate: Candidate, kind: str) -> Iterator[Rewrite]:
        """The rewrites of one kind, boldest first. None of them builds a larger model."""

    def readers_in_bodies(self, candidate: Candidate) -> BodyReaders:
        """How often each tensor inside an If, Loop or Scan is read."""

    def with_extra_readers(self, candidate: Candidate, names: Set[str]) -> Candidate | None:
        """The same values, with one more reader for each of these tensors, wherever it is."""
