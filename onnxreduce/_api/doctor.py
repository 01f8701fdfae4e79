"""Which runtimes and GPUs work here, and how to mend those that do not."""

import importlib.util
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxreduce._core import machine
from onnxreduce._core.budget import Budget
from onnxreduce._core.errors import SetupError
from onnxreduce._core.settings import TENSORRT_PACKAGES, Settings
from onnxreduce._core.side import TARGETS, Side
from onnxreduce._oracle.workers import Workers


@dataclass(frozen=True)
class Availability:
    subject: str
    works: bool
    detail: str


def doctor() -> list[Availability]:
    """Try each runtime and list the GPUs. The reference comes first, as every run needs it."""
    probes = {
        "ONNX Runtime on the CPU": Side("onnxruntime"),
        "ONNX Runtime on CUDA": Side("onnxruntime", Settings(provider="cuda")),
        **{name: Side(name) for name in TARGETS if name not in ("onnxruntime", "tensorrt")},
    }
    installed: list[str | None] = [*filter(importlib.util.find_spec, TENSORRT_PACKAGES)]
    for package in installed or [None]:
        label = package or "TensorRT"
        probes[label] = Side("tensorrt", Settings(tensorrt_package=package))
        if package == "tensorrt_rtx":
            probes[f"{label} --build-only"] = probes[label].having(build_only=True)
    findings = [probe(subject, side) for subject, side in probes.items()]
    gpus = machine.query_gpus("name,memory.total,driver_version")
    findings += [Availability(f"GPU {number}", True, line) for number, line in enumerate(gpus)]
    if not gpus:
        findings.append(
            Availability("GPU", False, "nvidia-smi lists none. Install NVIDIA's driver.")
        )
    return findings


def advice(findings: Sequence[Availability]) -> str:
    """What the findings come to, since few jobs need all of them."""
    working = {each.subject for each in findings if each.works}
    if not findings[0].works:
        return "Nothing can run until ONNX Runtime does."
    if not working.isdisjoint(TENSORRT_PACKAGES):
        return "Ready: TensorRT and ONNX Runtime on the CPU are all that a run needs."
    build_only = "--build-only and " if "tensorrt_rtx --build-only" in working else ""
    return f"TensorRT cannot run a model here. You can use {build_only}--target onnxruntime."


def describe(side: Side) -> dict[str, Any]:
    """What a new worker says of its runtime. Raises `SetupError` if that cannot run."""
    with tempfile.TemporaryDirectory(prefix="onnxreduce-") as folder:
        workers = Workers(Path(folder), Budget())
        try:
            return workers.describe(side)
        finally:
            workers.close()


def probe(subject: str, side: Side) -> Availability:
    try:
        details = describe(side)
    except SetupError as error:
        return Availability(subject, False, str(error))
    detail = details["version"] + (f" on {details['gpu']}" if "gpu" in details else "")
    if len(details.get("distributions", ())) > 1:
        detail += (
            ". Both onnxruntime and onnxruntime-gpu are installed and overwrite each other: "
            "uninstall both, then install one."
        )
    return Availability(subject, True, detail)
