"""This machine as a place to run jobs: its GPUs, cores and memory, shared out."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import psutil
from joblib import Parallel, delayed

from onnxreduce._batch.plan import Job
from onnxreduce._batch.supervisor import Supervisor
from onnxreduce._batch.task import Task, Turn
from onnxreduce._core.errors import InputError
from onnxreduce._core.settings import TRT
from onnxreduce._hosted import system
from onnxreduce._run.workers import visible_gpus

_CORES_PER_JOB = 4
_PROCESS_BYTES = 1 << 30
# The reference and the target each hold the weights, and copy them while they load.
_COPIES_OF_WEIGHTS = 4


@dataclass
class _Slot:
    gpu: str | None
    supervisor: Supervisor = field(default_factory=Supervisor)
    reserved: int = 0


class Local:
    """Runs turns on this machine, as many at once as its GPUs, cores and memory allow."""

    def __init__(self, plan: Sequence[Job], jobs: int | None, gpus: Sequence[int]) -> None:
        options = [job.options for job in plan]
        runtimes = {name for each in options for name in (each.target, each.reference)}
        providers = {name for each in options for name in (each.provider, each.reference_provider)}
        uses_gpu = TRT in runtimes or bool(providers - {"cpu"})
        self.gpus = _choose_gpus(gpus) if gpus or uses_gpu else []
        alone = any(each.check is not None for each in options)
        usual = min(len(self.gpus), system.cores()) or system.cores() // _CORES_PER_JOB
        if any(each.target_python for each in options) or (alone and not self.gpus):
            usual = 1  # That Python may be on a machine of which nothing is known here.
        self.width = min(len(plan), jobs or max(1, usual))
        pins = self.gpus or [None]
        self._slots = [_Slot(pins[number % len(pins)]) for number in range(self.width)]
        self._memory = psutil.virtual_memory().available
        self._changed = threading.Condition()

    def describe(self) -> str:
        gpus = f", on GPU {', '.join(map(str, self.gpus))}" if self.gpus else ""
        return f"{self.width} at a time{gpus}"

    def run(self, tasks: Sequence[Task]) -> Iterator[Turn]:
        # Threads suffice: each only waits for its job's process.
        parallel = Parallel(self.width, "threading", "generator_unordered", batch_size=1)
        yield from parallel(delayed(self._run)(task, min(self.width, len(tasks))) for task in tasks)

    def require_alive(self) -> None:
        pass

    def close(self) -> None:
        for slot in self._slots:
            slot.supervisor.close()

    def _run(self, task: Task, width: int) -> Turn:
        need = _memory_needed(task)
        # `reduce` makes one check at a time for every two cores, and each needs this memory.
        cores = min(system.cores() // width, 2 * max(1, self._memory // width // need))
        with self._slot(need) as slot:
            variables = {"OMP_NUM_THREADS": str(max(1, cores))}
            if slot.gpu is not None:
                variables["CUDA_VISIBLE_DEVICES"] = slot.gpu
            return slot.supervisor.run(task, variables)

    @contextlib.contextmanager
    def _slot(self, need: int) -> Iterator[_Slot]:
        """Waits until the job fits in memory beside the others, or is alone."""

        def fits() -> bool:
            reserved = sum(slot.reserved for slot in self._slots)
            return not reserved or reserved + need <= self._memory

        with self._changed:
            self._changed.wait_for(fits)
            slot = next(each for each in self._slots if not each.reserved)
            slot.reserved = need
        try:
            yield slot
        finally:
            with self._changed:
                slot.reserved = 0
                self._changed.notify_all()


def model_bytes(task: Task) -> int:
    """The size of the job's files. Until it has read its model, their names are guessed."""
    model = str(task.job.model)
    usual = [model, f"{model}.data", f"{model}_data", str(task.job.model.with_suffix(".data"))]
    return sum(os.path.getsize(each) for each in task.record.files or usual if os.path.isfile(each))


def _memory_needed(task: Task) -> int:
    return _PROCESS_BYTES + _COPIES_OF_WEIGHTS * model_bytes(task)


def _choose_gpus(numbers: Sequence[int]) -> list[str | None]:
    """The ones asked for, or else all that are visible."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is not None:
        count = sum(each.strip() not in ("", "-1") for each in setting.split(","))
    elif (count := len(system.query_gpus("name"))) and max(numbers, default=0) >= count:
        raise InputError(f"There is no GPU {max(numbers)}: there are {count}, numbered from 0.")
    return visible_gpus(list(dict.fromkeys(numbers)) or range(count), setting)
