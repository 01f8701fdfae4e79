"""Which job has the next turn, so that the time was well spent whenever the night ends."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

from onnxreduce._batch.record import Record, Repro
from onnxreduce._core import reasons

# A pause costs a reduction a few whole checks, so a turn has to be far longer than those.
_LEAST_TURN_SECONDS = 600
_CHECKS_IN_A_TURN = 10
# The verification of even a partial repro takes about as long as this many whole checks.
_CHECKS_TO_REDUCE = 2
# For the estimate, until a reduction has ended.
_CHECKS_IN_A_REDUCTION = 30
_RECENT = 20
_LEAST_OVERRUN_SECONDS = 2


class Promise(IntEnum):
    """What a failure's turn promises for its time, from most to least."""

    NEW = auto()
    NEW_REFUSAL = auto()
    KNOWN_ERROR = auto()
    """With a repro's operators. Confirming that takes no build of the whole model."""
    LOOKS_KNOWN = auto()
    ROUNDING = auto()
    KNOWN_ERROR_ELSEWHERE = auto()


class Pick(NamedTuple):
    name: str
    check_only: bool


@dataclass(frozen=True)
class _Running:
    check_only: bool
    started: float
    is_leading: bool
    """It is the first turn of a failure that looks new."""


class Agenda:
    """The jobs that wait and run. It keeps no clock: `now` is in seconds, from any start.

    Checks share the machine evenly with what looks new or is quick. The rest comes after them.
    """

    def __init__(
        self,
        records: Mapping[str, Record],
        sizes: Mapping[str, int],
        now: float,
        deadline: float | None,
        earlier: Sequence[Record] = (),
    ) -> None:
        """`records` is read as it changes. `earlier` are those of the baseline."""
        self._records, self._sizes = records, sizes
        self._deadline = math.inf if deadline is None else deadline
        self._least_turn = min(_LEAST_TURN_SECONDS, (self._deadline - now) / 4)
        open_jobs = sorted((n for n, r in records.items() if not r.finished), key=sizes.__getitem__)
        self._unchecked = deque(name for name in open_jobs if not records[name].failure)
        self._failing = {name: None for name in open_jobs if records[name].failure}
        self._running: dict[str, _Running] = {}
        self._turns: Counter[str] = Counter()
        self._spent = {True: 0.0, False: 0.0}
        """By `check_only`, the seconds of the turns that have ended."""
        self._recent: dict[bool, deque[float]] = {e: deque(maxlen=_RECENT) for e in (True, False)}
        self._recent_builds: deque[float] = deque(maxlen=_RECENT)
        self._checked = self._failed = 0
        self._known: dict[str, set[frozenset[str]]] = {}
        """By a failure's signature, the operators of each repro that has it."""
        self._promises: dict[str, Promise] = {}
        self._earlier_seconds = {each.name: each.check_seconds for each in earlier}
        for record in (*earlier, *records.values()):
            self._learn(record.repros if record.finished else ())

    @property
    def open_jobs(self) -> int:
        return len(self._unchecked) + len(self._failing) + len(self._running)

    def check_seconds(self, name: str) -> float:
        """How long a check of the job takes; if that is not known, one of the smaller models'."""
        own = self._records[name].check_seconds or self._earlier_seconds.get(name)
        return own or statistics.median_low(self._recent_builds or [0.0])

    def overrun_seconds(self, name: str) -> float:
        """Enough for a check of the job that is under way to finish, unless it hangs."""
        return max(
            _LEAST_OVERRUN_SECONDS, 2 * max([self.check_seconds(name), *self._recent_builds])
        )

    def next(self, now: float) -> Pick | None:
        """The turn that should start now, if there is room."""
        left = self._deadline - now
        while self._unchecked and self.check_seconds(self._unchecked[0]) >= left:
            self._unchecked.popleft()
        if self._unchecked and not self._is_reducing_due(now):
            return Pick(self._unchecked[0], True)
        ready = (
            name
            for name in sorted(self._failing, key=self._rank)
            if not self._unchecked or self._promise(name) <= Promise.KNOWN_ERROR
            if _CHECKS_TO_REDUCE * self.check_seconds(name) < left
            if not self._waits_for_its_like(name, now)
        )
        if best := next(ready, None):
            return Pick(best, False)
        return Pick(self._unchecked[0], True) if self._unchecked else None

    def to_pause(self, waiting: Pick, now: float) -> str | None:
        """The reduction that has had its share, and should make room for this turn."""
        is_checking = any(each.check_only for each in self._running.values())
        if waiting.check_only and (is_checking or not self._has_reduced_longer(now)):
            return None
        overdue = (
            name
            for name, each in self._running.items()
            if not each.check_only and self._turns[name] >= self._turns[waiting.name]
            if now - each.started >= self._turn_seconds(name)
        )
        return min(overdue, key=lambda name: self._running[name].started, default=None)

    def start(self, pick: Pick, now: float) -> None:
        name, is_leading = pick.name, False
        if pick.check_only:
            self._unchecked.remove(name)
        else:
            is_leading = self._promise(name) <= Promise.NEW_REFUSAL and not self._turns[name]
            del self._failing[name]
        self._running[name] = _Running(pick.check_only, now, is_leading)

    def end(self, name: str, now: float, *, wants_more: bool) -> None:
        """Call it once the job's record is that of the turn."""
        turn, record = self._running.pop(name), self._records[name]
        self._spent[turn.check_only] += now - turn.started
        self._recent[turn.check_only].append(now - turn.started)
        self._promises.pop(name, None)
        if not turn.check_only:
            self._turns[name] += 1
        elif record.check_seconds:
            # An error or a hang says nothing of how long a build takes.
            if not (record.failure and record.failure.stage):
                self._recent_builds.append(record.check_seconds)
            self._checked, self._failed = self._checked + 1, self._failed + wants_more
        if record.finished:
            self._learn(record.repros)
        elif wants_more and record.failure:
            self._failing[name] = None
        elif wants_more:
            self._unchecked.append(name)

    def seconds_left(self, now: float) -> float | None:
        """At the pace of the latest turns. None until a turn has ended."""
        checks, reductions = self._recent[True], self._recent[False]
        if not (checks or reductions):
            return None
        check = statistics.fmean(checks) if checks else 0.0
        reduction = statistics.fmean(reductions) if reductions else _CHECKS_IN_A_REDUCTION * check
        failures = len(self._failing) + len(self._unchecked) * self._failed / max(1, self._checked)
        # One that has outlasted the usual time is taken to be half done.
        ages = [
            (now - e.started, check if e.check_only else reduction) for e in self._running.values()
        ]
        rests = [usual - age if age < usual else age for age, usual in ages]
        work = len(self._unchecked) * check + failures * reduction + sum(rests)
        seconds = max([work / max(1, len(self._running)), *rests])
        return max(0.0, min(seconds, self._deadline - now))

    def _is_reducing_due(self, now: float) -> bool:
        """Whether reductions have had no more places, and no more time, than checks."""
        places = Counter(each.check_only for each in self._running.values())
        return places[False] <= places[True] and not self._has_reduced_longer(now)

    def _has_reduced_longer(self, now: float) -> bool:
        spent = dict(self._spent)
        for each in self._running.values():
            spent[each.check_only] += now - each.started
        return spent[False] > spent[True]

    def _turn_seconds(self, name: str) -> float:
        least = max(self._least_turn, _CHECKS_IN_A_TURN * self.check_seconds(name))
        return float(least * 2 ** self._turns[name])

    def _rank(self, name: str) -> tuple[int, Promise, int]:
        """A first turn goes before anyone's second, which only improves a repro that is there."""
        return self._turns[name], self._promise(name), self._sizes[name]

    def _learn(self, repros: Iterable[Repro]) -> None:
        for repro in repros:
            known = self._known.setdefault(repro.failure.signature, set())
            if frozenset(repro.operators) not in known:
                known.add(frozenset(repro.operators))
                self._promises.clear()

    def _promise(self, name: str) -> Promise:
        if name not in self._promises:
            self._promises[name] = self._weigh(self._records[name])
        return self._promises[name]

    def _weigh(self, record: Record) -> Promise:
        failure = record.failure
        assert failure is not None
        known = self._known.get(failure.signature, ())
        if failure.rounding:
            return Promise.ROUNDING
        is_covered = any(each.issubset(record.operators) for each in known)
        if failure.kind != "error":
            return Promise.LOOKS_KNOWN if is_covered else Promise.NEW
        if known:
            return Promise.KNOWN_ERROR if is_covered else Promise.KNOWN_ERROR_ELSEWHERE
        is_refusal = reasons.is_refusal(failure.message, failure.stage)
        return Promise.NEW_REFUSAL if is_refusal else Promise.NEW

    def _waits_for_its_like(self, name: str, now: float) -> bool:
        """Whether a reduction is under way whose repro will probably be this job's too."""
        record = self._records[name]
        for other, turn in self._running.items():
            leader = self._records[other]
            if not (turn.is_leading and leader.failure and record.failure):
                continue
            is_alike = leader.failure.signature == record.failure.signature and (
                record.failure.kind == "error" or set(leader.operators) <= set(record.operators)
            )
            if is_alike and now - turn.started < self._turn_seconds(other):
                return True
        return False
