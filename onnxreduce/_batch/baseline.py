"""An earlier night, and whether each of tonight's failures is new against it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from onnxreduce._batch.record import Record, Repro
from onnxreduce._core.failure import BUILD_STAGES, Failure

Change = Literal["new", "known", "fixed", "undecided", ""]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What a job came to, the last time that it was checked."""

    state: Literal["passes", "fails", "flaky", "bad-model"]
    failure: Failure | None = None
    faults: tuple[str, ...] = ()
    """The ids that can be held against tonight's."""

    @classmethod
    def of(cls, record: Record, *, with_ids: bool) -> Outcome | None:
        if record.state == "bad-model":
            return cls(state="bad-model")
        if not record.is_failing:
            return cls(state="passes") if record.state in ("passes", "fixed") else None
        ids = tuple(each.fault for each in record.repros if each.has_lasting_id and with_ids)
        state: Literal["fails", "flaky"] = "flaky" if record.state == "flaky" else "fails"
        return cls(state=state, failure=record.failure, faults=ids)


@dataclass(frozen=True, kw_only=True)
class EarlierFault:
    fault: str
    title: str
    operators: str
    jobs: list[str]


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """All that a summary needs of the earlier night, whose folder may be gone by the morning."""

    path: str
    started: str
    environment: dict[str, list[str]] = field(default_factory=dict)
    faults: list[EarlierFault]
    jobs: dict[str, Outcome]

    @cached_property
    def ids(self) -> set[str]:
        return {each.fault for each in self.faults}

    def change_of(self, record: Record) -> Change:
        """A job that passed and now fails is new, even if other jobs had its fault."""
        before = self.jobs.get(record.name)
        was = before.state if before else None
        if record.state == "bad-model":
            return "known" if was == "bad-model" else "new"
        if not record.is_failing:
            return "fixed" if self._is_mended(record) else ""
        if was == "passes":
            return "new"
        repros = record.repros
        if all(self.knows(record, each) for each in repros) if repros else self._is_alike(record):
            return "known"
        lacks_an_id = record.has_work_left and not any(each.has_lasting_id for each in repros)
        return "undecided" if lacks_an_id else "new"

    def knows(self, record: Record, repro: Repro) -> bool:
        """By its id; or else because its job failed alike, and the two ids say nothing against it.

        They do not if one night had none, or if another release has reworded an error.
        """
        if repro.fault in self.ids:
            return True
        if repro is not record.repros[0] or not self._is_alike(record):
            return False
        has_two_ids = repro.has_lasting_id and self.jobs[record.name].faults
        return repro.failure.kind == "error" or not has_two_ids

    def is_fixed(self, fault: EarlierFault, records: Mapping[str, Record]) -> bool:
        """Only if it is seen to be: an error, or another fault, may hide it."""
        own = [records[name] for name in fault.jobs if name in records]
        return bool(own) and all(each.state == "passes" and self._is_mended(each) for each in own)

    def changes_in(self, environment: Mapping[str, Sequence[str]]) -> list[dict[str, str]]:
        """What differs, with its value before and now. Nothing if a night has recorded none."""
        if not (self.environment and environment):
            return []
        changes = []
        for name in dict.fromkeys([*environment, *self.environment]):
            before, now = (
                ", ".join(each.get(name, ())) for each in (self.environment, environment)
            )
            if before != now:
                changes.append({"what": name, "before": before or "none", "now": now or "none"})
        return changes

    def _is_alike(self, record: Record) -> bool:
        """Whether it failed this way before, and no less badly."""
        before = self.jobs.get(record.name)
        if not (before and before.failure and record.failure):
            return False
        return before.failure.repeats(record.failure)

    def _is_mended(self, record: Record) -> bool:
        before = self.jobs.get(record.name)
        if not before or record.state not in ("passes", "fixed"):
            return False
        needs_a_run = before.failure is not None and before.failure.stage not in BUILD_STAGES
        is_unseen = needs_a_run and record.options.get("build_only")
        return before.state in ("fails", "bad-model") and not is_unseen
