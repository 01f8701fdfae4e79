"""`verify` for a whole batch: which of its repros still fail."""

import queue
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from joblib import Parallel, delayed

import onnxreduce
from onnxreduce._batch import folder
from onnxreduce._batch.record import Repro, title
from onnxreduce._core.errors import InputError, OnnxReduceError, Stopped
from onnxreduce._core.options import CHECK_RULES, Options

ReplayOutcome = Literal["fixed", "still-fails", "fails-differently", "error"]


@dataclass(frozen=True)
class Replay:
    job: str
    fault: str
    directory: str
    outcome: ReplayOutcome
    detail: str


def replay_batch(path: Path, overrides: Mapping[str, Any], stop: threading.Event) -> list[Replay]:
    """Each repro's outcome, fault by fault. Here `jobs` and `gpus` are the whole replay's."""
    summary = folder.status(path)
    if summary.state == "running":
        raise InputError(f"The batch in {path} is still running. Verify it once it has ended.")
    overrides = dict(overrides)
    own = Options(jobs=overrides.pop("jobs", None), gpus=overrides.pop("gpus", ()))
    gpus = [[number] for number in own.gpus] or [[]]
    width = own.jobs or len(gpus)
    free: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
    for number in range(width):
        free.put(gpus[number % len(gpus)])

    def replay(repro: Repro) -> tuple[ReplayOutcome, str]:
        # One --check must not replace the target of the jobs that had none.
        skipped = () if "check" in summary.records[repro.job].options else ("check", *CHECK_RULES)
        options = {name: value for name, value in overrides.items() if name not in skipped}
        gpu = free.get()
        try:
            return _outcome(path, repro, {**options, "gpus": gpu}, stop)
        finally:
            free.put(gpu)

    def repros() -> Iterator[Repro]:
        for fault in summary.faults:
            for job in fault.jobs:
                yield from (r for r in summary.records[job].repros if r.fault == fault.best.fault)

    def original(repro: Repro) -> tuple[str, str]:
        return repro.reduced_from or repro.job, repro.fault

    distinct = {original(each): each for each in repros()}
    found = Parallel(width, backend="threading")(map(delayed(replay), distinct.values()))
    if stop.is_set():
        raise Stopped("Stopped before every repro had been replayed.")
    outcomes = dict(zip(distinct, found, strict=True))
    return [Replay(e.job, e.fault, e.directory, *outcomes[original(e)]) for e in repros()]


def exit_code(replays: list[Replay]) -> int:
    outcomes = {each.outcome for each in replays}
    return 1 if outcomes - {"fixed", "error"} else 2 if "error" in outcomes else 0


def _outcome(
    path: Path, repro: Repro, options: dict[str, Any], stop: threading.Event
) -> tuple[ReplayOutcome, str]:
    if stop.is_set():
        return "error", "stopped"
    try:
        result = onnxreduce.verify(path / repro.directory, stop=stop, **options)
    except OnnxReduceError as error:
        return "error", str(error)
    if not result.fails:
        return "fixed", f"was: {title(repro.failure)}"
    if any(each.repeats(repro.failure) for each in result.failures):
        return "still-fails", title(repro.failure)
    return "fails-differently", title(result.failures[0])
