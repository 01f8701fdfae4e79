"""What is known of each job. summary.json holds it, and a batch resumes from it."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from onnxreduce._core import routes
from onnxreduce._core.failure import Failure
from onnxreduce._core.reasons import reason
from onnxreduce._core.words import count
from onnxreduce._run.folder import has_all_results

FORMAT = {"format": "onnxreduce-summary", "version": 1}

# In the order in which jobs are listed: what needs attention comes first.
LABELS = {
    "running": "running",
    "not-fixed": "not fixed",
    "extra-outputs": "needs extra outputs",
    "reduced": "reduced",
    "partial": "partly reduced",
    "fails": "not yet reduced",
    "no-local-culprit": "rounding only",
    "flaky": "flaky",
    "error": "error",
    "out-of-time": "out of time",
    "waiting": "waiting",
    "fixed": "fixed",
    "passes": "passed",
}


@dataclass(frozen=True, kw_only=True)
class Repro:
    job: str
    fault: str
    directory: str
    """Relative to the batch's folder."""
    failure: Failure
    operators: list[str]
    nodes: int
    bytes: int
    minimal: bool
    runtime: str
    verdict: str = ""
    headline: str = ""
    switches: tuple[str, ...] = ()
    """Those of TensorRT's compiler that cure it."""


@dataclass(frozen=True, kw_only=True)
class Record:
    """What is known of one job."""

    name: str
    model: str
    directory: str
    options: dict[str, Any]
    state: str = "waiting"
    """A key of `LABELS`."""
    finished: bool = False
    """Running the batch again would skip it."""
    failure: Failure | None = None
    """How the whole model fails."""
    error: str = ""
    original_nodes: int | None = None
    repros: list[Repro] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    progress: str = ""
    """What it is doing, while it runs."""
    files: list[str] = field(default_factory=list)
    fingerprint: str = ""

    @property
    def shown_state(self) -> str:
        return "running" if self.progress else self.state

    @property
    def label(self) -> str:
        return LABELS[self.shown_state]

    @property
    def detail(self) -> str:
        return self.progress or self.error or (title(self.failure) if self.failure else "")

    @property
    def size(self) -> str:
        whole = "" if self.original_nodes is None else f"{self.original_nodes:,}"
        return f"{whole} to {self.repros[0].nodes:,}" if self.repros else whole

    @property
    def time(self) -> str:
        minutes, rest = divmod(round(self.seconds), 60)
        if minutes >= 60:
            return f"{minutes // 60} h {minutes % 60} min"
        return f"{minutes} min {rest} s" if minutes else f"{self.seconds:.1f} s"

    @property
    def is_failing(self) -> bool:
        is_left = self.state in ("not-fixed", "extra-outputs")
        return is_left or (self.failure is not None and self.state != "fixed")

    @property
    def has_work_left(self) -> bool:
        return not self.finished and self.state != "error"

    def reopened(self) -> Record:
        """The record as unfinished and without its repros, whose files are being replaced."""
        state = "fails" if self.failure else "waiting"
        return replace(self, state=state, finished=False, repros=[])

    def as_on_disk(self, batch: Path) -> Record:
        """The record, reopened if any of the job's results is gone."""
        return self if has_all_results(batch / self.directory) else self.reopened()


@dataclass(frozen=True)
class FaultGroup:
    best: Repro
    jobs: list[str]

    @property
    def title(self) -> str:
        where = f" ({routes.passes_of(self.best.switches)})" if self.best.switches else ""
        return title(self.best.failure) + where

    @property
    def operators(self) -> str:
        shown, rest = self.best.operators[:8], self.best.operators[8:]
        return ", ".join(shown) + (f" and {len(rest)} more" if rest else "")


@dataclass
class Summary:
    """The state of all jobs, as summary.json holds it."""

    state: Literal["running", "finished", "unfinished"]
    started: str
    updated: str
    records: dict[str, Record]

    @property
    def listed(self) -> list[Record]:
        rank = {state: number for number, state in enumerate(LABELS)}
        return sorted(self.records.values(), key=lambda r: (rank[r.shown_state], r.name))

    @property
    def counts(self) -> dict[str, int]:
        return Counter(record.shown_state for record in self.listed)

    @property
    def faults(self) -> list[FaultGroup]:
        """Those that hit the most jobs come first."""
        groups: dict[str, list[Repro]] = {}
        for repro in (each for record in self.records.values() for each in record.repros):
            groups.setdefault(repro.fault, []).append(repro)
        faults = [
            FaultGroup(min(e, key=_merit), sorted({r.job for r in e})) for e in groups.values()
        ]
        return sorted(faults, key=lambda each: (not each.best.minimal, -len(each.jobs), each.jobs))

    @property
    def headline(self) -> str:
        failing = sum(record.failure is not None for record in self.records.values())
        total = count(len(self.records), "job")
        if all(record.state == "passes" for record in self.records.values()):
            return f"{len(self.records)} of {total} passed"
        errors = sum(record.state == "error" for record in self.records.values())
        if errors and not failing and self.state == "finished":
            return f"{errors} of {total} could not be checked"
        faults = f", from {count(len(self.faults), 'fault')}" if self.faults else ""
        fixed = sum(record.state == "fixed" for record in self.records.values())
        return f"{failing} of {total} failed{faults}" + (f"; {fixed} fixed" if fixed else "")

    @property
    def advice(self) -> str:
        left = {
            "running": "The batch is still running.",
            "unfinished": "Work is left. The same command goes on from here.",
        }.get(self.state, "")
        passing = (each for each in self.records.values() if each.state in ("passes", "fixed"))
        built = sum(bool(each.options.get("build_only")) for each in passing)
        unchecked = f"With --build-only, {count(built, 'job')} may still give wrong values."
        return f"{left} {unchecked}".strip() if built else left

    @property
    def exit_code(self) -> int:
        records = self.records.values()
        if self.state != "finished":
            return 3
        if any(record.is_failing for record in records):
            return 1
        return 4 if any(record.error for record in records) else 0

    def to_json(self) -> dict[str, Any]:
        return {
            **FORMAT,
            "state": self.state,
            "started": self.started,
            "updated": self.updated,
            "counts": self.counts,
            "faults": [
                {"fault": each.best.fault, "jobs": each.jobs, "repro": _plain(each.best)}
                for each in self.faults
            ],
            "jobs": [_plain(record) for record in self.records.values()],
        }


def _merit(repro: Repro) -> tuple[object, ...]:
    return not repro.minimal, repro.nodes, repro.bytes, repro.job


def _plain(value: Record | Repro) -> dict[str, Any]:
    """Without the fields that are seldom set, so an older summary stays as it is."""
    unset = (("part", None), ("rounding_untested", False), ("switches", ()))
    return asdict(value, dict_factory=lambda items: dict(e for e in items if e not in unset))


def title(failure: Failure) -> str:
    """One line for a failure. An error gets its message, since its signature lacks the names."""
    if failure.kind != "error":
        return failure.signature
    return f"error in {failure.stage}: {reason(failure.message)}"
