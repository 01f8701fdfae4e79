"""From a case to a trial that the scheduler can run and the journal can store."""

import hashlib
import json
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from onnxreduce._core.observation import Observation
from onnxreduce._core.trial import Trial
from onnxreduce._graph.case import Case
from onnxreduce._oracle.oracle import Evidence, Oracle
from onnxreduce._oracle.workers import Workers

Reader = Callable[[Evidence], Any]
"""Boils evidence down to the JSON that an experiment needs of it, for the journal to keep."""


class Trials:
    """Makes trials for one oracle. One that runs out of memory is run again, alone."""

    def __init__(self, oracle: Oracle, workers: Workers) -> None:
        self._oracle = oracle
        self._workers = workers
        self._turns = threading.Condition()
        self._running = 0
        self._originals: list[Case] = []
        self._failing: dict[str, Evidence] = {}

    def keep_evidence_of(self, cases: list[Case]) -> None:
        """Hold on to the outputs when one of these fails, which saves attribution a whole build."""
        self._originals = cases

    def failing_evidence(self, case: Case) -> Evidence:
        """What was kept of the case, or else a new run of it."""
        return self._failing.get(case.key) or self._oracle.examine(case)

    def of(self, case: Case) -> Trial:
        """The case on the run's own target, whose settings are in the folder's fingerprint."""
        return Trial(case.key, case.size, partial(self._observe, case, {}, None))

    def experiment(self, case: Case, settings: dict[str, Any], read: Reader | None) -> Trial:
        """The case with changed settings. These and the name of `read` become part of its key."""
        changes = repr((sorted(settings.items()), read and read.__qualname__))
        key = f"{case.key}-{hashlib.sha256(changes.encode()).hexdigest()[:16]}"
        return Trial(key, case.size, partial(self._observe, case, settings, read), True)

    def _observe(self, case: Case, settings: dict[str, Any], read: Reader | None) -> Observation:
        with self._turns:
            self._running += 1
        try:
            evidence = self._oracle.examine(case, **settings)
        finally:
            with self._turns:
                self._running -= 1
                self._turns.notify_all()
        if evidence.observation.unresolved.startswith("memory"):
            with self._turns:
                self._turns.wait_for(lambda: not self._running)
                self._workers.close_idle()
                evidence = self._oracle.examine(case, **settings)
        if evidence.observation.failures and not settings and case in self._originals:
            self._failing = {case.key: evidence}
        # Through JSON, so that it is the same whether it is new or comes from the journal.
        return replace(
            evidence.observation, reading=read and json.loads(json.dumps(read(evidence)))
        )
