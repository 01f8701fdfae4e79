"""The last word on a repro: its written files, built in a process that has seen no other model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxreduce._api.session import Session
from onnxreduce._core import files
from onnxreduce._core.file_names import TIMING_CACHE
from onnxreduce._core.observation import Failure
from onnxreduce._core.sameness import Sought
from onnxreduce._graph.case import Case
from onnxreduce._oracle.oracle import Evidence
from onnxreduce._report import write

_PINNED_BUILDS = 2


@dataclass
class FinalCheck:
    """Builds the repro in `directory` until it has failed often enough, and counts as it goes."""

    session: Session
    directory: Path
    sought: Sought
    settings: dict[str, Any]
    """Those in which the repro differs from the run."""
    may_pin: bool = True
    failed: int = 0
    builds: int = 0
    failure: Failure | None = None
    """Set once it is verified, as is `evidence`."""
    evidence: Evidence | None = None
    note: str = ""
    """Why the repro comes with a timing cache, if it does."""

    def run(self, case: Case, wanted: int, least_share: float) -> None:
        """It has to fail in `wanted` builds, and in that share of all."""
        session = self.session
        write.repro(self.directory, case, session.sides.scratch.folder)
        (self.directory / TIMING_CACHE).unlink(missing_ok=True)
        case = Case(case.model, write.read_inputs(self.directory, case), case.profile)
        # Each round starts a process, which takes classic TensorRT as long as several builds.
        first, later = max(session.repeats, wanted), 3 * session.repeats * (session.repeats > 1)
        for builds, is_last in ((first, False), (later, True)):
            self._build(case, builds, wanted, least_share)
            # The cache tells of the whole model, so with --anonymize it is the last resort.
            is_wanted = is_last and not self.failure if session.options.anonymize else True
            if self.failed < self.builds and self.may_pin and is_wanted:
                self._pin(case)
            if self.failure:
                return

    def _build(self, case: Case, most: int, wanted: int, least_share: float) -> None:
        # A stopped run verifies too: an unverified repro may be a false one.
        with self.session.sides.workers.fresh():
            for _ in range(most):
                evidence = self._examine(case, None)
                failure = self.sought.find(evidence.observation)
                self.failed, self.builds = self.failed + bool(failure), self.builds + 1
                if failure and self.failed >= max(wanted, least_share * self.builds):
                    self.failure, self.evidence = failure, evidence
                    return

    def _pin(self, case: Case) -> None:
        """See whether the tactics that the search has used make it fail every time."""
        path, sides = self.directory / TIMING_CACHE, self.session.sides
        if not (timings := sides.timings_for(sides.target)):
            return
        files.write_bytes(path, timings)
        with self.session.sides.workers.fresh():
            for _ in range(_PINNED_BUILDS):
                evidence = self._examine(case, str(path))
                if not (failure := self.sought.find(evidence.observation)):
                    path.unlink()
                    return
        self.note = (
            f"It depends on the tactics. With no timing cache it failed in {self.failed} of "
            f"{self.builds} builds, and with {TIMING_CACHE} in {_PINNED_BUILDS} of "
            f"{_PINNED_BUILDS}. That file works only on this GPU model and release, and holds "
            "timings and kernels for the original's layers too."
        )
        self.failure, self.evidence = failure, evidence
        self.failed, self.builds = self.failed + _PINNED_BUILDS, self.builds + _PINNED_BUILDS

    def _examine(self, case: Case, timing_cache: str | None) -> Evidence:
        settings = {**self.settings, "verbose": True, "retime": True, "timing_cache": timing_cache}
        return self.session.oracle.examine(case, self.directory / "repro.onnx", **settings)
