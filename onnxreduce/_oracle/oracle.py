"""The search's view of whichever check is in use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

from google.protobuf.message import EncodeError

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.observation import Observation
from onnxreduce._core.trial import Trial
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.source import Uncarvable
from onnxreduce._graph.space import case_of
from onnxreduce._oracle.differential import Evidence
from onnxreduce._oracle.workers import Workers


class Examiner(Protocol):
    def examine(self, case: Case, path: Path | None = None) -> Evidence: ...


class CaseOracle:
    def __init__(self, examiner: Examiner, workers: Workers) -> None:
        self._examiner = examiner
        self._workers = workers
        self._turns = threading.Condition()
        self._running = 0

    def prepare(self, candidate: Candidate) -> Trial | None:
        try:
            return self.trial(case_of(candidate))
        except (Uncarvable, EncodeError):
            return None

    def trial(self, case: Case) -> Trial:
        return Trial(case.key, protos.count_nodes(case.model), partial(self._observe, case))

    def _observe(self, case: Case) -> Observation:
        with self._beside_others():
            observation = self._examiner.examine(case).observation
        if not observation.unresolved.startswith("memory"):
            return observation
        with self._turns:
            self._turns.wait_for(lambda: not self._running)
            # Idle workers hold memory too.
            self._workers.close()
            return self._examiner.examine(case).observation

    @contextmanager
    def _beside_others(self) -> Iterator[None]:
        with self._turns:
            self._running += 1
        try:
            yield
        finally:
            with self._turns:
                self._running -= 1
                self._turns.notify_all()
