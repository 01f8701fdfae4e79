"""An earlier night, and whether each of tonight's failures is new against it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from onnxreduce._batch.record import Record, Repro
from onnxreduce._core.failure import BUILD_STAGES, Failure

Change = Literal["new", "known", "fixed", "undecided", ""]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What a job came to, the last time that it was checked."""

    state: Literal["passes", "fails", "flaky", "unchecked"] = "unchecked"
    failure: Failure | None = None
    wrong_outputs: int = 0
    faults: tuple[str, ...] = ()
    """The ids that can be held against tonight's."""
    setup: dict[str, Any] = field(default_factory=dict)
    is_bad_model: bool = False
    """It has become one since."""

    def after(self, record: Record, *, with_ids: bool) -> Outcome:
        """This one, brought up to date with a later night's record."""
        if record.state == "bad-model":
            return replace(self, is_bad_model=True)
        if record.state in ("passes", "fixed"):
            return Outcome(state="passes", setup=record.setup)
        if not record.is_failing:
            return self
        ids = tuple(each.fault for each in record.repros if each.has_lasting_id)
        return Outcome(
            state="flaky" if record.state == "flaky" else "fails",
            failure=record.failure,
            wrong_outputs=record.wrong_outputs,
            faults=(ids or (self.faults if self.is_like(record) else ())) if with_ids else (),
            setup=record.setup,
        )

    def is_like(self, record: Record) -> bool:
        """Whether the job failed this way before, and no less badly."""
        return bool(self.failure and record.failure and self.failure.repeats(record.failure))

    def is_worse_in(self, record: Record) -> bool:
        """Whether the job was not seen to fail, or in fewer outputs. No known id excuses that."""
        return (
            self.state in ("passes", "unchecked") or 0 < self.wrong_outputs < record.wrong_outputs
        )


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

    def before(self, record: Record) -> Outcome:
        return self.jobs.get(record.name, Outcome())

    def change_of(self, record: Record) -> Change:
        before, repros = self.before(record), record.repros
        if record.state == "bad-model":
            return "known" if before.is_bad_model else "new"
        if not record.is_failing:
            return "fixed" if self._is_mended(record) else ""
        if before.is_worse_in(record):
            return "new"
        if all(self.knows(record, each) for each in repros) if repros else before.is_like(record):
            return "known"
        lacks_an_id = record.has_work_left and not any(each.has_lasting_id for each in repros)
        return "undecided" if lacks_an_id else "new"

    def knows(self, record: Record, repro: Repro) -> bool:
        """By its id; or else because its job failed alike, and the two ids say nothing against it.

        They do not if one night had none, or if another release has reworded an error.
        """
        if repro.fault in self.ids:
            return True
        if repro is not record.repros[0] or not self.before(record).is_like(record):
            return False
        has_two_ids = repro.has_lasting_id and self.before(record).faults
        return repro.failure.kind == "error" or not has_two_ids

    def is_fixed(self, fault: EarlierFault, records: Mapping[str, Record]) -> bool:
        """Only if it is seen to be: an error, or another fault, may hide it."""
        own = [records[name] for name in fault.jobs if name in records]
        return bool(own) and all(map(self._is_mended, own))

    def changes_in(
        self, environment: Mapping[str, Sequence[str]], records: Iterable[Record]
    ) -> list[dict[str, str]]:
        """What differs, with its value before and now. Nothing if a night has recorded none."""
        if not (self.environment and environment):
            return []
        changes = _differences(_joined(self.environment), _joined(environment))
        # Jobs may also have traded their options, which leaves those of the night as they were.
        for record in records:
            if (before := self.before(record)).state != "unchecked":
                own = _differences(options_as_text(before.setup), options_as_text(record.setup))
                changes = own | changes
        return [{"what": what, "before": a, "now": b} for what, (a, b) in sorted(changes.items())]

    def _is_mended(self, record: Record) -> bool:
        before = self.before(record)
        needs_a_run = before.failure is not None and before.failure.stage not in BUILD_STAGES
        is_unseen = needs_a_run and record.options.get("build_only")
        has_failed = before.state == "fails" or before.is_bad_model
        return record.state == "passes" and has_failed and not is_unseen


def options_as_text(setup: Mapping[str, Any]) -> dict[str, str]:
    return {f"option {name}": json.dumps(value) for name, value in setup.items()}


def _joined(environment: Mapping[str, Sequence[str]]) -> dict[str, str]:
    return {name: ", ".join(values) for name, values in environment.items()}


def _differences(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    pairs = {name: (before.get(name, "none"), now.get(name, "none")) for name in {*before, *now}}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
