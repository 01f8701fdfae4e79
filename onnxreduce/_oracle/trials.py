"""From a case to a trial that the scheduler can run and the journal can store."""

import hashlib
import json
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from onnxreduce._core.observation import Observation
from onnxreduce._core.settings import TRT
from onnxreduce._core.trial import Trial, short_key
from onnxreduce._graph.case import Case
from onnxreduce._oracle.oracle import Evidence, Oracle
from onnxreduce._oracle.sides import Sides

Reader = Callable[[Evidence], Any]
"""Boils evidence down to the JSON that an experiment needs of it, for the journal to keep."""
# TensorRT's limit for an input whose values are a shape.
_SHAPE_INPUT_SIZE = 64


class Trials:
    """Makes trials for one oracle. One that runs out of memory is run again, alone."""

    def __init__(
        self, oracle: Oracle, sides: Sides, *, rebuilds: bool = False, changed: str = ""
    ) -> None:
        """With `rebuilds`, a model is built for each repeat even where all its builds are alike.

        `changed` tells the target's settings from the run's own, if they are others.
        """
        self._changed = changed and "-" + short_key(changed)
        self._oracle = oracle
        self._sides = sides
        self._rebuilds = rebuilds
        self._attempts: Counter[str] = Counter()
        self._timings: dict[str, bytes] = {}
        self._turns = threading.Condition()
        self._running = 0
        self._originals: list[Case] = []
        self._unjudged: list[Case] = []
        self._failing: dict[str, Evidence] = {}
        self._latest: dict[Case, Evidence] = {}
        self.keeps_every_sample = False
        """Whether `evidence_of_whole` is going to be asked."""

    def keep_evidence_of(self, cases: list[Case]) -> None:
        """Hold on to the outputs when one of these fails, which saves attribution a whole build."""
        self._originals = self._unjudged = cases

    def judge_anew(self, cases: list[Case]) -> None:
        """Until one of these fails, each is built as the user would build it."""
        self._unjudged = cases

    def failing_evidence(self, case: Case) -> Evidence:
        """What was kept of the case, or else a new run of it."""
        return self._failing.get(case.key) or self._oracle.examine(case)

    def evidence_of_whole(self, case: Case) -> Evidence:
        """That of the sample's latest check, or a new one if the journal stood in for that."""
        return self._latest.get(case) or self.examine_whole(case)

    def of_whole(self, case: Case) -> Trial:
        """For a sample that can use the engine of another, which has just failed."""
        return Trial(
            case.key + self._changed, case.size, lambda: self.examine_whole(case).observation
        )

    def of(self, case: Case) -> Trial:
        """The case on the run's own target, whose settings are in the folder's fingerprint."""
        run = partial(self._observe, case, {}, None)
        stopping = partial(self._stopping_after, case)
        return Trial(case.key + self._changed, case.size, run, stopping_after=stopping)

    @property
    def reuses_engine(self) -> bool:
        """Whether repeats of the user's model only run its one engine again."""
        return self._is_tensorrt and not (self._rebuilds or self._sides.times_tactics)

    def examine_whole(self, case: Case) -> Evidence:
        """With no shared timing cache, and with one engine for all samples that it fits."""
        settings: dict[str, Any] = {}
        if self._is_tensorrt:
            self._attempts[case.key] += not self.reuses_engine
            engine = f"{what_is_built(case)}-{self._attempts[case.key]}{self._changed}"
            settings = {"retime": True, "engine": engine}
        evidence = self._oracle.examine(case, **settings)
        with self._turns:
            if self.keeps_every_sample and case in self._originals:
                self._latest[case] = evidence
            if "timings" in evidence.details:
                self._timings[settings["engine"]] = evidence.details["timings"]
            if evidence.observation.failures and case in self._unjudged:
                # The search starts from the tactics that fail.
                self._sides.timings.begin(self._timings.get(settings.get("engine", ""), b""))
                self._unjudged, self._timings = [], {}
        return evidence

    def experiment(self, case: Case, settings: dict[str, Any], read: Reader | None) -> Trial:
        """The case with changed settings. These and the name of `read` become part of its key."""
        changes = repr((sorted(settings.items()), read and read.__qualname__))
        key = f"{case.key}{self._changed}-{short_key(changes)}"
        return Trial(key, case.size, partial(self._observe, case, settings, read), True)

    @property
    def _is_tensorrt(self) -> bool:
        return self._oracle.has_settings and self._sides.target.runtime == TRT

    def _stopping_after(self, case: Case, stage: str) -> Trial | None:
        is_no_gain = stage == "build" and self._sides.target.settings.build_only
        if not self._is_tensorrt or is_no_gain:
            return None
        if stage == "optimize" and not self._sides.times_tactics:
            return None
        return replace(self.experiment(case, {"stop_after": stage}, None), is_experiment=False)

    def _observe(self, case: Case, settings: dict[str, Any], read: Reader | None) -> Observation:
        is_whole = not settings and case in self._unjudged
        examine = partial(self.examine_whole if is_whole else self._oracle.examine, case)
        with self._turns:
            self._running += 1
        try:
            evidence = examine(**settings)
        finally:
            with self._turns:
                self._running -= 1
                self._turns.notify_all()
        if evidence.observation.unresolved.startswith("memory"):
            with self._turns:
                self._turns.wait_for(lambda: not self._running)
                self._sides.workers.close_idle()
                evidence = examine(**settings)
        if evidence.observation.failures and not settings and case in self._originals:
            self._failing = {case.key: evidence}
        # Through JSON, so that it is the same whether it is new or comes from the journal.
        return replace(
            evidence.observation, reading=read and json.loads(json.dumps(read(evidence)))
        )


def what_is_built(case: Case) -> str:
    """Equal for two cases if one engine serves both."""

    def part(name: str, value: Any) -> object:
        if name in case.profile:
            return case.profile[name]
        may_be_a_shape = value.dtype.kind in "iub" and value.size <= _SHAPE_INPUT_SIZE
        return value.shape, value.tolist() if may_be_a_shape else None

    parts = [(name, part(name, value)) for name, value in sorted(case.feeds.items())]
    return hashlib.sha256(case.serialized + repr(parts).encode()).hexdigest()[:32]
