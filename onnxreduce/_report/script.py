"""repro.py: a script that shows the failure without onnxreduce."""

import re
from typing import Any, NamedTuple

from onnxreduce._core.observation import Failure
from onnxreduce._core.side import Side
from onnxreduce._graph import ops
from onnxreduce._graph.case import Case
from onnxreduce._oracle.sides import FIRST_TIMEOUT, runner_settings
from onnxreduce._report import record, wording
from onnxreduce._report.embed import embed
from onnxreduce._report.finding import Finding, is_numeric
from onnxreduce._report.rendering import render

_PHRASE_WORDS = 10
# The script's clock starts before the runtime is imported, and the search's did not.
_STARTUP_SECONDS = 5


class _Call(NamedTuple):
    """A function in `_runners` that the script calls, with its `settings` or `limits`."""

    module: str
    function: str
    argument: dict[str, Any]


def script(finding: Finding) -> str:
    result, side, failure = finding.result, finding.side, finding.failure
    timeout = float(result.options.get("timeout", FIRST_TIMEOUT))
    shared = {
        "title": re.sub(r"[^\w .,+()-]", "?", wording.title(result), flags=re.ASCII),
        "failure": failure,
        "builds": record.tries(result.failed_builds, result.builds),
        "timeout": min(timeout, 1e6) + _STARTUP_SECONDS,
    }
    if side is None:
        return render("check.py", **shared, options=result.options, ending=_ending(failure))
    case, limits = finding.material.case, finding.limits and finding.limits.limits
    target = _call(side, "run" if finding.needs_a_run else "build", case)
    baseline = comparison = None
    if limits:
        is_plain = is_numeric(finding.material.evidence.expected.get(failure.output or ""))
        comparison = _Call(
            "comparison", "compare_numbers" if is_plain else "compare_outputs", limits
        )
        # ONNX Runtime has no BF16 kernels on the CPU, so there the script reads expected.npz.
        baseline = None if finding.has_bfloat16 else _baseline(finding, side)
    imports, definitions = _embedded([each for each in (target, baseline, comparison) if each])
    imports |= {"import numpy as np", "import os", "import sys"}
    imports |= set() if limits else {"import subprocess"}
    return render(
        "repro.py",
        **shared,
        imports=sorted(imports, key=lambda line: (line.startswith("from"), line)),
        definitions=definitions,
        variables=finding.variables,
        target=target,
        baseline=baseline,
        comparison=comparison,
        phrase=_phrase(failure),
        has_halves=not case.element_types.isdisjoint(ops.HALF_TYPES),
    )


def _baseline(finding: Finding, target: Side) -> _Call:
    """On the CPU, which whoever runs the script is sure to have."""
    side = finding.material.baseline
    plugins = target.settings.plugins if side.settings.plugins else ()
    side = side.having(provider="cpu", tf32=True, threads=0, plugins=plugins)
    return _call(side, "run", finding.material.case)


def _call(side: Side, action: str, case: Case) -> _Call:
    return _Call(side.runner, f"{action}_{side.runner}", runner_settings(case, side))


def _embedded(calls: list[_Call]) -> tuple[set[str], list[str]]:
    imports: set[str] = set()
    definitions: list[str] = []
    for module, function in dict.fromkeys((call.module, call.function) for call in calls):
        passed = [call.argument for call in calls if call.module == module]
        more_imports, more_definitions = embed(module, function, passed)
        imports |= more_imports
        definitions += more_definitions
    return imports, definitions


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
