"""This machine as a place to run jobs: its GPUs, cores and memory, shared out."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from onnxreduce._batch.plan import Job
from onnxreduce._batch.supervisor import Supervisor
from onnxreduce._batch.task import Task, Turn
from onnxreduce._core.errors import InputError
from onnxreduce._core.options import Options
from onnxreduce._core.settings import TRT, short_provider
from onnxreduce._hosted import system
from onnxreduce._run.workers import visible_gpus
from onnxreduce._runners.tensorrt import installed_package

# The build of a smaller model keeps one core busy, and hardly the GPU.
_SMALL_BYTES = 16 << 20
_CORES_OF_A_LARGE_JOB = 4
# Builds that time tactics slow each other down, and upset each other's choices.
_SMALL_TIMED_JOBS_PER_GPU = 4
_PROCESS_BYTES = 1 << 30
# A job has a warm process on the GPU, and a new one in which it verifies.
_CONTEXT_BYTES = 2 << 30
# The reference and the target each hold the weights, and copy them while they load.
_COPIES_OF_WEIGHTS = 4


class _Need(NamedTuple):
    """The shares that a turn takes: of the machine's cores and memory, and of one GPU."""

    cores: float
    memory: float
    gpu: float


@dataclass
class _Slot:
    gpu: str | None
    supervisor: Supervisor = field(default_factory=Supervisor)
    need: _Need | None = None
    """Of the turn that runs in it."""


class Local:
    """Runs turns on this machine, as many at once as its GPUs, cores and memory allow."""

    def __init__(self, plan: Sequence[Job], jobs: int | None, gpus: Sequence[int]) -> None:
        """With a number of `jobs`, only the host's memory holds a turn back."""
        uses_gpu = any(_uses_gpu(job.options) for job in plan)
        self.gpus = _choose_gpus(gpus) if gpus or uses_gpu else []
        self.width = min(len(plan), jobs or max(system.cores(), len(self.gpus)))
        pins = self.gpus or [None]
        self._slots = [_Slot(pins[number % len(pins)]) for number in range(self.width)]
        self._is_width_given = jobs is not None
        self._memory = psutil.virtual_memory().available
        self._gpu_memory = _free_gpu_bytes() if self.gpus else 0
        # Threads suffice: each only waits for its job's process.
        self._threads = ThreadPoolExecutor(self.width)

    def describe(self) -> str:
        gpus = f", on GPU {', '.join(map(str, self.gpus))}" if self.gpus else ""
        most = self.width if self._is_width_given else "as many as fit"
        return f"{most} at a time{gpus}"

    def has_room(self, task: Task) -> bool:
        return self._slot_for(self._need(task)) is not None

    def start(self, task: Task, done: Callable[[Turn | Exception], None]) -> None:
        need = self._need(task)
        slot = self._slot_for(need)
        assert slot is not None
        slot.need = need
        if task.size > _SMALL_BYTES or task.is_alone:
            for idle in (each for each in self._slots if each.need is None):
                idle.supervisor.close()  # Nobody counts the memory of its warm workers.
        variables = {"OMP_NUM_THREADS": str(self._cores_for(task, need))}
        if slot.gpu is not None:
            variables["CUDA_VISIBLE_DEVICES"] = slot.gpu

        def finish(future: Future[Turn]) -> None:
            slot.need = None
            error = future.exception()
            done(error if isinstance(error, Exception) else future.result())

        self._threads.submit(slot.supervisor.run, task, variables).add_done_callback(finish)

    def require_alive(self) -> None:
        pass

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        for slot in self._slots:
            slot.supervisor.close()

    def _need(self, task: Task) -> _Need:
        if task.is_alone:
            return _Need(1, 1, 1)
        options = task.job.options
        weights, is_small = _COPIES_OF_WEIGHTS * task.size, task.size <= _SMALL_BYTES
        memory = (_PROCESS_BYTES + weights) / self._memory
        if self._is_width_given:
            return _Need(0, memory, 0)
        if options.target_python:
            return _Need(1, memory, 1)  # It may be on a machine of which nothing is known here.
        if options.check is not None:
            return _Need(1 / max(1, len(self.gpus)), memory, 1)
        gpu = 0.0
        if self.gpus:
            gpu = (_CONTEXT_BYTES + weights) / self._gpu_memory if self._gpu_memory else 1
            if _times_tactics(options):
                gpu = max(gpu, 1 / _SMALL_TIMED_JOBS_PER_GPU if is_small else 1)
        cores = 1 if is_small else _CORES_OF_A_LARGE_JOB
        # No GPU should stand idle for lack of cores.
        return _Need(min(cores / system.cores(), 1 / max(1, len(self.gpus))), memory, gpu)

    def _slot_for(self, need: _Need) -> _Slot | None:
        """A free one where the turn fits beside the others, or is alone; warm if possible."""
        running = [(each.gpu, own) for each in self._slots if (own := each.need)]

        def on(gpu: str | None) -> list[float]:
            return [own.gpu for place, own in running if place == gpu]

        def fits(wanted: float, taken: Sequence[float]) -> bool:
            return not taken or round(wanted + sum(taken), 6) <= 1

        cores, memory = [own.cores for _, own in running], [own.memory for _, own in running]
        if not (fits(need.cores, cores) and fits(need.memory, memory)):
            return None
        free = (e for e in self._slots if e.need is None and fits(need.gpu, on(e.gpu)))
        return min(free, key=lambda e: (len(on(e.gpu)), not e.supervisor.is_warm), default=None)

    def _cores_for(self, task: Task, need: _Need) -> int:
        """Its part, if as many turns like it run as can."""
        share = max(need.cores, need.memory, need.gpu / max(1, len(self.gpus)))
        at_once = max(1, min(self.width, task.open_jobs, int(1 / share)))
        # `reduce` makes one check at a time for every two cores, and each needs this memory.
        checks = max(1, int(1 / need.memory) // at_once)
        return max(1, min(system.cores() // at_once, 2 * checks))


def _uses_gpu(options: Options) -> bool:
    providers = {options.provider, options.reference_provider}
    return TRT in (options.target, options.reference) or providers != {"cpu"}


def _times_tactics(options: Options) -> bool:
    """Found without starting a runtime. Only TensorRT-RTX does not."""
    if TRT in (options.target, options.reference):
        return (options.tensorrt_package or installed_package()) != "tensorrt_rtx"
    return short_provider(options.provider) == "tensorrt"


def _free_gpu_bytes() -> int:
    """On the GPU that has the least. 0 if it is not known, as on a Jetson."""
    answers = (each.partition(" ")[0] for each in system.query_gpus("memory.free"))
    return min((int(each) << 20 for each in answers if each.isdecimal()), default=0)


def _choose_gpus(numbers: Sequence[int]) -> list[str | None]:
    """The ones asked for, or else all that are visible."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is not None:
        count = sum(each.strip() not in ("", "-1") for each in setting.split(","))
    elif (count := len(system.query_gpus("name"))) and max(numbers, default=0) >= count:
        raise InputError(f"There is no GPU {max(numbers)}: there are {count}, numbered from 0.")
    return visible_gpus(list(dict.fromkeys(numbers)) or range(count), setting)
