"""What a machine is, and what it has to work with."""

from __future__ import annotations

import functools
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any


def cores() -> int:
    """The cores that this process may use; OMP_NUM_THREADS lowers that."""
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(available or 1, int(limit) if limit.isdecimal() else 1 << 20))


def describe(*, with_gpu: bool) -> dict[str, Any]:
    """The system, Python and driver. It is for a public report, so it names no user or host."""
    name = _found_in("/etc/os-release", r"""^PRETTY_NAME=["']?(.*?)["']?$""")
    container = os.environ.get("NVIDIA_PRODUCT_NAME", "") if os.path.exists("/.dockerenv") else None
    return {
        "os": name or f"{platform.system()} {platform.release()}",
        "architecture": platform.machine(),
        "python": platform.python_version(),
        "container": container,
        "driver": _driver() if with_gpu else None,
    }


def available_memory() -> int:
    """For where there is no psutil. It is 0 on any system but Linux."""
    return int(_found_in("/proc/meminfo", r"^MemAvailable: *(\d+)") or 0) << 10


def query_gpus(fields: str) -> list[str]:
    """One line of nvidia-smi's answer per GPU; none where that tool is absent."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return answer.stdout.strip().splitlines()


@functools.lru_cache(maxsize=None)
def _driver() -> str | None:
    """Asking takes as long as a small model's check."""
    return next(iter(query_gpus("driver_version")), None)


def _found_in(path: str, pattern: str) -> str:
    found = os.path.isfile(path) and re.search(pattern, Path(path).read_text("utf-8"), re.M)
    return found[1] if found else ""
