"""What is known of all jobs. summary.json holds it, and a batch resumes from it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import onnxreduce
from onnxreduce._batch.baseline import Baseline, Change, EarlierFault, Outcome, options_as_text
from onnxreduce._batch.record import LABELS, Record, Repro, title
from onnxreduce._core import routes
from onnxreduce._core.conform import restored

FORMAT = {"format": "onnxreduce-summary", "version": 1}

# By verdict, in the order of their claim to attention. A repro with none counts as "unknown".
KINDS = {
    "runtime-bug": "Likely runtime bugs",
    "unknown": "Cause not established",
    "reference-bug": "The reference is wrong",
    "model-problem": "Problems in the models",
    "unsupported": "Refused by the runtime",
    "precision-loss": "Rounding",
}
FOLDED = ("unsupported", "precision-loss")
# Left out of the JSON, so that an older summary stays as it is.
_UNSET: tuple[tuple[str, object], ...] = (
    *(("part", None), ("rounding_untested", False), ("switches", ()), ("reduced_from", "")),
    *(("check_seconds", 0), ("operators", ()), ("wrong_outputs", 0), ("environment", {})),
    ("has_bundle", True),
)


@dataclass(frozen=True)
class FaultGroup:
    """One fault, with its smallest repro and the jobs that have it."""

    best: Repro
    jobs: list[str]
    change: Change
    note: str

    @property
    def kind(self) -> str:
        return self.best.verdict if self.best.verdict in KINDS else "unknown"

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
    baseline: Baseline | None = None
    notes: dict[str, str] = field(default_factory=dict)
    """The user's, by the fault's id."""
    expected_end: str = ""

    @property
    def listed(self) -> list[Record]:
        """What needs attention comes first."""
        rank = {state: number for number, state in enumerate(LABELS)}
        return sorted(
            self.records.values(),
            key=lambda each: (self.change_of(each) != "new", rank[each.shown_state], each.name),
        )

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(record.shown_state for record in self.records.values())
        return Counter({state: found[state] for state in LABELS if state in found})

    @property
    def faults(self) -> list[FaultGroup]:
        """The new ones lead. Then come those that can be filed, and that hit the most jobs."""
        groups: dict[str, list[Repro]] = {}
        for repro in (each for record in self.records.values() for each in record.repros):
            groups.setdefault(repro.fault, []).append(repro)
        return sorted(map(self._group, groups.values()), key=_rank)

    @property
    def fixed_faults(self) -> list[EarlierFault]:
        return [each for each, is_fixed in self._faults_of_the_past() if is_fixed]

    @property
    def unseen_faults(self) -> list[EarlierFault]:
        """The baseline's that do not show tonight, but are not seen to be fixed either."""
        return [each for each, is_fixed in self._faults_of_the_past() if not is_fixed]

    @property
    def environment(self) -> dict[str, list[str]]:
        """The runtimes, machines and options of the jobs so far, each with all of its values."""
        found: dict[str, set[str]] = {}
        for record in (each for each in self.records.values() if each.environment):
            for name, value in (record.environment | options_as_text(record.setup)).items():
                found.setdefault(name, set()).add(value)
        return {name: sorted(values) for name, values in sorted(found.items())}

    @property
    def environment_changes(self) -> list[dict[str, str]]:
        return (
            self.baseline.changes_in(self.environment, self.records.values())
            if self.baseline
            else []
        )

    @property
    def exit_code(self) -> int:
        records = self.records.values()
        if self.state != "running" and self.jobs_that_are("new"):
            return 1
        if self.state != "finished":
            return 3
        if self.baseline:
            return 4 if any(each.state == "error" for each in records) else 0
        if any(each.is_failing for each in records):
            return 1
        return 4 if any(each.error for each in records) else 0

    def change_of(self, record: Record) -> Change:
        return self.baseline.change_of(record) if self.baseline else ""

    def jobs_that_are(self, change: Change) -> list[Record]:
        return [each for each in self.records.values() if self.change_of(each) == change]

    def as_baseline(self, path: str, names: Collection[str]) -> Baseline:
        """For a later night with these jobs. Its own baseline fills this night's gaps."""
        with_ids = self.environment.get("onnxreduce") == [onnxreduce.__version__]
        outcomes = dict(self.baseline.jobs) if self.baseline else {}
        for name, record in self.records.items():
            # What nobody was told is new must not come out as known.
            if self.change_of(record) != "undecided":
                outcomes[name] = outcomes.get(name, Outcome()).after(record, with_ids=with_ids)
        faults = [
            EarlierFault(fault=e.best.fault, title=e.title, operators=e.operators, jobs=e.jobs)
            for e in self.faults
            if e.best.has_lasting_id or self.records[e.best.job].finished
        ]
        return Baseline(
            path=path,
            started=self.started,
            environment=self.environment,
            faults=faults + self.unseen_faults,
            jobs={name: each for name, each in outcomes.items() if name in names},
        )

    def to_json(self) -> dict[str, Any]:
        faults = [
            {"fault": each.best.fault, "jobs": each.jobs, "repro": _plain(each.best)}
            | _where_set(change=each.change, note=each.note)
            for each in self.faults
        ]
        jobs = [_plain(e) | _where_set(change=self.change_of(e)) for e in self.records.values()]
        return {
            **FORMAT,
            "state": self.state,
            "started": self.started,
            "updated": self.updated,
            **_where_set(expected_end=self.expected_end),
            "counts": self.counts,
            **_where_set(environment=self.environment, changes=self._changes()),
            "faults": faults,
            "jobs": jobs,
            **_where_set(notes=self.notes, baseline=self.baseline and _plain(self.baseline)),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Summary:
        """Raises `KeyError`, `TypeError` or `AttributeError` if it is damaged."""
        jobs = ({key: e for key, e in job.items() if key != "change"} for job in data["jobs"])
        records = {each["name"]: restored(Record, each) for each in jobs}
        if any(each.state not in LABELS for each in records.values()):
            raise KeyError("state")
        return cls(
            *(data["state"], data["started"], data["updated"], records),
            baseline=restored(Baseline | None, data.get("baseline")),
            notes=restored(dict[str, str], data.get("notes", {})),
            expected_end=data.get("expected_end", ""),
        )

    def _group(self, repros: list[Repro]) -> FaultGroup:
        best, baseline = min(repros, key=_merit), self.baseline
        jobs, ids = sorted({each.job for each in repros}), [best.fault]
        change: Change = ""
        if baseline:
            known = [e.job for e in repros if baseline.knows(self.records[e.job], e)]
            is_open = all(self.change_of(self.records[name]) == "undecided" for name in jobs)
            change = "known" if known else "undecided" if is_open else "new"
            if best.fault not in baseline.ids:  # It had another id, which may have a note.
                ids += (each for name in known for each in baseline.jobs[name].faults[:1])
        note = next((self.notes[each] for each in ids if each in self.notes), "")
        return FaultGroup(best, jobs, change, note)

    def _faults_of_the_past(self) -> list[tuple[EarlierFault, bool]]:
        if not (baseline := self.baseline):
            return []
        tonight = {each.fault for record in self.records.values() for each in record.repros}
        gone = (each for each in baseline.faults if each.fault not in tonight)
        return [(each, baseline.is_fixed(each, self.records)) for each in gone]

    def _changes(self) -> dict[str, Any]:
        if not self.baseline:
            return {}
        faults = self.faults
        return {
            "new": [each.best.fault for each in faults if each.change == "new"],
            "known": [each.best.fault for each in faults if each.change == "known"],
            "fixed": [each.fault for each in self.fixed_faults],
            "not_seen": [each.fault for each in self.unseen_faults],
            "environment": self.environment_changes,
        }


def _merit(repro: Repro) -> tuple[object, ...]:
    return not repro.minimal, repro.nodes, repro.bytes, bool(repro.reduced_from), repro.job


def _rank(fault: FaultGroup) -> tuple[object, ...]:
    kind = list(KINDS).index(fault.kind)
    return fault.change != "new", kind, not fault.best.minimal, -len(fault.jobs), fault.jobs


def _where_set(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value}


def _plain(value: Record | Repro | Baseline) -> dict[str, Any]:
    return asdict(value, dict_factory=lambda items: dict(e for e in items if e not in _UNSET))
