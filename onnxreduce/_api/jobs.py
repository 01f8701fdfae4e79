"""How many checks run at once, where the user does not say."""

from collections.abc import Sequence

import psutil

from onnxreduce._core.side import Side
from onnxreduce._graph import weights
from onnxreduce._graph.case import Case
from onnxreduce._hosted import system
from onnxreduce._oracle.sides import Sides

_MOST_JOBS_PER_GPU = 8
# Builds that time tactics slow each other down, and upset each other's choices.
_TIMING_JOBS_PER_GPU = 1
_WORKER_BYTES = 1 << 30


def jobs_that_fit(case: Case, sides: Sides, in_use: Sequence[Side], gpus: int) -> int:
    """By the GPUs, and by the cores and memory of the smallest machine that hosts a side."""
    hosts = [sides.workers.links.to(side).facts for side in in_use if side.python]
    cores = min([system.cores(), *(each["cores"] for each in hosts)])
    memory = min(
        psutil.virtual_memory().available,
        gpus * sides.target_details.get("gpu_memory", 1 << 60),
        *(each["memory"] for each in hosts),
    )
    per_job = _WORKER_BYTES + 3 * weights.external_bytes(case.model)
    is_timed = sides.times_tactics or sides.baseline_times_tactics
    per_gpu = _TIMING_JOBS_PER_GPU if is_timed else _MOST_JOBS_PER_GPU
    return max(1, min(cores // 2, per_gpu * gpus, int(memory) // per_job))
