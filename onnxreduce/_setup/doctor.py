"""Which runtimes and GPUs work here, and how to fix those that do not."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxreduce._core.budget import Budget
from onnxreduce._core.errors import SetupError
from onnxreduce._core.options import python_words
from onnxreduce._core.settings import TENSORRT_PACKAGES
from onnxreduce._core.side import TARGETS, Side
from onnxreduce._hosted import system
from onnxreduce._run.workers import Workers, temporary_workers


@dataclass(frozen=True)
class Availability:
    subject: str
    works: bool
    detail: str


def doctor(
    target_python: str | None = None, reference_python: str | None = None
) -> list[Availability]:
    """Try each runtime and list the GPUs. The reference comes first, as every run needs it."""
    target = Side("tensorrt", python=python_words(target_python, "--target-python"))
    python = python_words(reference_python, "--reference-python")
    reference = Side("onnxruntime", python=python, role="reference")
    probes = {
        "ONNX Runtime on the CPU": reference,
        "ONNX Runtime on CUDA": reference.having(provider="cuda"),
        **{name: Side(name) for name in TARGETS if name not in ("onnxruntime", "tensorrt")},
    }
    with temporary_workers(Budget()) as workers:
        packages, gpus = _inventory(workers, target)
        if target.python:
            probes["ONNX Runtime as the target"] = replace(target, runtime="onnxruntime")
        for package in packages or [None]:
            label = package or "TensorRT"
            probes[label] = target.having(tensorrt_package=package)
            if package == "tensorrt_rtx":
                probes[f"{label} --build-only"] = probes[label].having(build_only=True)
        for package in _inventory(workers, reference)[0] if reference.python else ():
            side = replace(reference, runtime="tensorrt").having(tensorrt_package=package)
            probes[f"{package} as the reference"] = side
        findings = [_probe(workers, subject, side) for subject, side in probes.items()]
    findings += [Availability(f"GPU {number}", True, line) for number, line in enumerate(gpus)]
    if not gpus:
        detail = "nvidia-smi lists none. Install NVIDIA's driver."
        findings.append(Availability("GPU", False, detail))
    return findings


def _inventory(workers: Workers, side: Side) -> tuple[list[str | None], list[str]]:
    """TensorRT's packages in the side's Python, and the GPUs of its machine."""
    if not side.python:
        packages: list[str | None] = [*filter(importlib.util.find_spec, TENSORRT_PACKAGES)]
        return packages, system.query_gpus("name,memory.total,driver_version")
    facts = workers.links.to(side).facts
    return [each for each in TENSORRT_PACKAGES if each in facts["packages"]], facts["gpus"]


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
    with temporary_workers(Budget()) as workers:
        return workers.describe(side)


def _probe(workers: Workers, subject: str, side: Side) -> Availability:
    try:
        details = workers.describe(side)
    except SetupError as error:
        return Availability(subject, False, str(error))
    finally:
        workers.close_idle()
    detail = details["version"] + (f" on {details['gpu']}" if "gpu" in details else "")
    if side.python:
        there = workers.links.to(side).facts["system"]
        detail += f", in Python {there['python']} on {there['os']}, {there['architecture']}"
    if len(details.get("distributions", ())) > 1:
        detail += (
            ". Both onnxruntime and onnxruntime-gpu are installed and overwrite each other: "
            "uninstall both, then install one."
        )
    return Availability(subject, True, detail)
