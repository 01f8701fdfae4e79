"""repro.py: a script that shows the failure without onnxreduce."""

import re
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxreduce._core.observation import Failure
from onnxreduce._graph import ops
from onnxreduce._oracle.bench import FIRST_TIMEOUT
from onnxreduce._oracle.compare import least_error
from onnxreduce._report import commands, record, wording
from onnxreduce._report.finding import Finding, is_numeric
from onnxreduce._report.rendering import render

_PHRASE_WORDS = 10
# The script's clock starts before the runtime is imported, and the search's did not.
_STARTUP_SECONDS = 5


def script(finding: Finding) -> str:
    result, settings, failure = finding.result, finding.material.settings, finding.failure
    timeout = float(result.options.get("timeout", FIRST_TIMEOUT))
    shared = {
        "title": re.sub(r"[^\w .,+()-]", "?", wording.title(result), flags=re.ASCII),
        "failure": failure,
        "builds": record.tries(result.failed_builds, result.builds),
        "timeout": min(timeout, 1e6) + _STARTUP_SECONDS,
    }
    if settings is None:
        return render("check.py", **shared, options=result.options, ending=_ending(failure))
    case = finding.material.case
    return render(
        "repro.py",
        **shared,
        **_comparison(finding),
        finding=finding,
        settings=settings,
        precisions=commands.precisions(finding, settings),
        plugins=commands.plugins(finding),
        profile={name: tuple(shapes) for name, shapes in case.profile.items()},
        ort_level=commands.ORT_LEVELS.get(settings.opt_level, "ORT_ENABLE_ALL"),
        phrase=_phrase(failure),
        has_halves=not case.element_types.isdisjoint(ops.HALF_TYPES),
        bfloat16=TensorProto.BFLOAT16 in finding.boundary_types,
        float8=TensorProto.FLOAT8E4M3FN in finding.boundary_types,
    )


def _comparison(finding: Finding) -> dict[str, Any]:
    expected = finding.material.evidence.expected.get(finding.failure.output or "")
    is_tensor = isinstance(expected, np.ndarray)
    return {
        "limits": finding.limits,
        "least_error": least_error(expected),
        "is_sequence": isinstance(expected, list),
        "is_text": is_tensor and not is_numeric(expected),
        "is_exact": is_tensor and np.asarray(expected).dtype.kind in "iub",
    }


def _phrase(failure: Failure) -> str:
    """Words of an error that hold no name, number or path, and so outlast a release."""
    message = " ".join(failure.message.split())
    pieces = (
        each.split()[-_PHRASE_WORDS:] for each in failure.signature.partition(": ")[2].split("#")
    )
    phrases = [phrase for each in pieces if (phrase := " ".join(each)) in message]
    phrases.sort(key=lambda each: (len(re.findall(r"\b[a-z]+\b", each)), len(each)))
    # An empty phrase would match any error at all.
    return phrases[-1] if phrases and phrases[-1] else message[:200] or failure.signature


def _ending(failure: Failure) -> tuple[int | None, str | None]:
    """The exit code and the Python exception that a check command failed with, where known."""
    parts = failure.signature.split(", ")[1:]
    codes = [int(part.split()[-1]) for part in parts if part.startswith("exit code ")]
    exceptions = [part for part in parts if not part.startswith(("exit code ", "SIG"))]
    return next(iter(codes), None), next(iter(exceptions), None)
