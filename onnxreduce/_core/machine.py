"""What this machine has to work with."""

import os
import platform
import subprocess
from typing import Any

import psutil


def cores() -> int:
    """The cores that this process may use; OMP_NUM_THREADS lowers that."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(available or 1, int(limit) if limit.isdecimal() else 1 << 20))


def free_memory() -> int:
    return int(psutil.virtual_memory().available)


def describe(*, with_gpu: bool) -> dict[str, Any]:
    """The system, Python and driver. It is for a public report, so it names no user or host."""
    try:
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    except (OSError, KeyError):
        system = f"{platform.system()} {platform.release()}"
    container = os.environ.get("NVIDIA_PRODUCT_NAME", "") if os.path.exists("/.dockerenv") else None
    return {
        "os": system,
        "architecture": platform.machine(),
        "python": platform.python_version(),
        "container": container,
        "driver": next(iter(query_gpus("driver_version")), None) if with_gpu else None,
    }


def query_gpus(fields: str) -> list[str]:
    """One line of nvidia-smi's answer per GPU; none where that tool is absent."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return answer.stdout.strip().splitlines()
