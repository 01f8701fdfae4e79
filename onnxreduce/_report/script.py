"""repro.py: a script that shows the failure without onnxreduce."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from onnxreduce._core.failure import Failure, lasting_text
from onnxreduce._core.files import TIMING_CACHE
from onnxreduce._core.side import Side
from onnxreduce._graph.case import Case
from onnxreduce._report import record, wording
from onnxreduce._report.embed import embed
from onnxreduce._report.finding import Finding, is_numeric
from onnxreduce._report.rendering import render
from onnxreduce._run.sides import FIRST_TIMEOUT, runner_settings

_PHRASE_WORDS = 10
# The script's clock starts before the runtime is imported, and the search's did not.
_STARTUP_SECONDS = 5


class _Call(NamedTuple):
    """A function in `_runners` that the script calls, with its `settings` or `limits`."""

    module: str
    function: str
    argument: dict[str, Any]


def script(finding: Finding) -> str:
    result, side = finding.result, finding.side
    timeout = float(result.options.get("timeout", FIRST_TIMEOUT))
    values = _for_a_check(finding) if side is None else _for_a_side(finding, side)
    times_tactics = finding.needs_a_run and bool(finding.traits.get("times_tactics"))
    return render(
        "check.py" if side is None else "repro.py",
        title=_as_comment(wording.title(result)),
        failure=finding.failure,
        builds=record.tries(result.failed_builds, result.builds, times_tactics=times_tactics),
        spare_cache=TIMING_CACHE if finding.spare_timings else "",
        timeout=min(timeout, 1e6) + _STARTUP_SECONDS,
        **values,
    )


def _as_comment(text: str) -> str:
    return re.sub(r"[^\w .,:+()-]", "?", text, flags=re.ASCII)


def _for_a_check(finding: Finding) -> dict[str, Any]:
    options = finding.result.options
    rules = {name: value for name, value in options.items() if "fail_" in name}
    is_command = options["check"] != "<function>"
    is_judged = is_command and finding.failure.kind != "hang"
    judge = _Call("command", "judge_command", rules) if is_judged else None
    imports = {"import re", "import subprocess"} if is_command else set()
    imports.add("from pathlib import Path")
    return {"options": options, "rules": rules, **_embedded([judge], imports)}


def _for_a_side(finding: Finding, side: Side) -> dict[str, Any]:
    case, failure = finding.case, finding.failure
    target = _call(side, "run" if finding.needs_a_run else "build", case)
    baseline = comparison = None
    if finding.limits:
        is_plain = is_numeric(finding.evidence.expected.get(failure.output or ""))
        function = "compare_numbers" if is_plain else "compare_outputs"
        limits = replace(finding.limits, unpadded=None).limits
        comparison = _Call("comparison", function, limits)
        baseline = _baseline(finding, side) if finding.has_usual_reference else None
    imports = {"import numpy as np", "import os", *([] if comparison else ["import subprocess"])}
    pinned = target._replace(argument={**target.argument, "timing_cache": TIMING_CACHE})
    return {
        "variables": finding.variables,
        "target": target,
        "baseline": baseline,
        "reference": _as_comment(wording.reference(finding.result)),
        "comparison": comparison,
        "criterion": finding.limits,
        "phrase": _phrase(failure),
        "has_halves": case.has_halves,
        **_embedded(
            [target, pinned if finding.spare_timings else None, baseline, comparison], imports
        ),
    }


def _baseline(finding: Finding, target: Side) -> _Call:
    """The call that runs the baseline, on the CPU, which every reader of the script has."""
    side = finding.baseline
    plugins = target.settings.plugins if side.settings.plugins else ()
    side = side.having(provider="cpu", tf32=True, threads=0, plugins=plugins)
    return _call(side, "run", finding.case)


def _call(side: Side, action: str, case: Case) -> _Call:
    return _Call(side.runner, f"{action}_{side.runner}", runner_settings(case, side))


def _embedded(wanted: list[_Call | None], imports: set[str]) -> dict[str, list[str]]:
    calls = list(filter(None, wanted))
    definitions: list[str] = []
    for module, function in dict.fromkeys((call.module, call.function) for call in calls):
        part = embed(module, function, [call.argument for call in calls if call.module == module])
        imports, definitions = imports | part[0], definitions + part[1]
    ordered = sorted({*imports, "import sys"}, key=lambda line: (line.startswith("from"), line))
    return {"imports": ordered, "definitions": definitions}


def _phrase(failure: Failure) -> str:
    """Words of an error that hold no name, number or path, and so outlast a release."""
    message = " ".join(failure.message.split())
    lasting = re.findall(r"[^\0]+", lasting_text(failure.message, "\0"))
    runs = (run.split() for run in failure.signature.partition(": ")[2].split("#"))
    phrases = [
        phrase
        for words in runs
        for start in range(len(words))
        for end in range(start + 1, min(len(words), start + _PHRASE_WORDS) + 1)
        if (phrase := " ".join(words[start:end])) in message
        if any(phrase in each for each in lasting)
    ]
    phrases.sort(key=lambda each: (len(re.findall(r"\b[a-z]+\b", each)), len(each)))
    # An empty phrase would match any error at all.
    return phrases[-1] if phrases and phrases[-1] else message[:200] or failure.signature
