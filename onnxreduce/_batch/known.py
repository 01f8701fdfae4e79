"""The repros that a night knows so far: its own, and those of its baseline."""

from onnxreduce._batch.record import Record, Repro
from onnxreduce._batch.task import Earlier

_MOST_OFFERED = 24


class KnownRepros:
    def __init__(self) -> None:
        self._distinct: dict[object, tuple[Earlier, Repro]] = {}
        self._by_job: dict[str, list[tuple[Earlier, Repro]]] = {}

    def add(self, earlier: Earlier) -> None:
        """Only a finished job counts, as any other is going to replace its files."""
        record = earlier.record
        for repro in record.repros if record.finished else ():
            key = repro.fault, tuple(repro.operators), repr(record.setup)
            self._distinct.setdefault(key, (earlier, repro))
            self._by_job.setdefault(record.name, []).append((earlier, repro))

    def likely_in(self, record: Record) -> list[tuple[Earlier, Repro]]:
        """Those whose operators its model has: its own of the baseline, then with its signature."""
        if not (failure := record.failure):
            return []
        operators, own = set(record.operators), self._by_job.get(record.name, [])
        others = [e for e in self._distinct.values() if operators.issuperset(e[1].operators)]
        others.sort(key=lambda each: each[1].failure.signature != failure.signature)
        return [*own, *(each for each in others if each not in own)][:_MOST_OFFERED]
