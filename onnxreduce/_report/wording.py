"""The sentences and figures that the Markdown and the HTML report share, as plain text."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from onnxreduce._core import routes
from onnxreduce._core.files import TWIN
from onnxreduce._core.reasons import reason
from onnxreduce._core.results import (
    CheckResult,
    Conversion,
    Diagnosis,
    Experiment,
    FixResult,
    Result,
)
from onnxreduce._core.settings import DEFAULTS, ORT, ROWS, TRT, flag_of
from onnxreduce._core.words import count
from onnxreduce._report.finding import Finding

Rows = list[tuple[str, str]]

OUTCOMES = {
    "confirmed": "Confirmed",
    "ruled-out": "Ruled out",
    "untested": "Could not be tested here",
}
WORKAROUND_STATES = {
    True: "Verified on the original model",
    False: "Mends the repro, but the original model still fails",
    None: "Not tried on the original model",
}
PLACE_TITLES = ["Error at the output", "Error at these nodes", "Float tensor", "Nodes"]
_STAGES = {
    "search": "the search",
    "anonymize": "anonymising",
    "further-faults": "the search for further faults",
    "diagnosis": "the diagnosis",
}
_ODD = re.compile(r"[^ -~\n]")
_TITLE_OPERATORS = 4
_TITLE_REASON = 100


def visible(text: str, most: int = 2000) -> str:
    """At most about `most` characters, none of which steers a terminal or reorders a line."""

    def spelled(match: re.Match[str]) -> str:
        return match[0] if match[0].isprintable() else ascii(match[0])[1:-1]

    shown = _ODD.sub(spelled, text[: most + 1].replace("\r\n", "\n").replace("\t", " "))
    return shown if len(shown) <= most else f"{shown[:most]}…"


def line(text: str, most: int = 200) -> str:
    return visible(text, most).replace("\n", " ")


def runtime(result: Result | CheckResult | FixResult, side: str = "target") -> str:
    return runtime_name(result.environment[side])


def runtime_and_gpu(details: Mapping[str, Any]) -> str:
    name = runtime_name(details)
    return f"{name} on {details['gpu']}" if "gpu" in details else name


def runtime_name(details: Mapping[str, Any]) -> str:
    return f"{details['runtime']} {details['version']}".strip()


def title(result: Result) -> str:
    assert result.failure is not None
    failure = result.failure
    what = {
        "values": "Wrong values",
        "nonfinite": failure.signature,
        "shape": "Wrong output shape",
        "unwritten": "An output is never written",
        "check": "A check fails",
    }.get(failure.kind, f"{failure.stage} {failure.kind}".strip().capitalize())
    operators = [line(each, 30) for each in dict.fromkeys(n.op_type for n in result.nodes)]
    where = " + ".join(operators)
    if not 0 < len(operators) <= _TITLE_OPERATORS:
        where = f"{count(len(result.nodes), 'node')} ({', '.join([*operators[:3], '...'])})"
    if result.blames_conversion:
        return f"The conversion loses accuracy at {where}"
    if "check" in result.options:
        return f"{what} for {where}"
    # People search a tracker for an error's words.
    words = reason(failure.message).partition(". ")[0].rstrip(".")
    words += ")" * (words.count("(") - words.count(")"))
    is_quotable = failure.kind == "error" and 0 < len(words) <= _TITLE_REASON
    because = f": {line(words)}" if is_quotable else ""
    if result.diagnosis and result.diagnosis.verdict == "unsupported":
        return f"{runtime(result)} does not support this {where}{because}"
    gpu = result.environment["target"].get("gpu")
    where += f" on {gpu}" if gpu else ""
    if result.diagnosis and result.diagnosis.switches:
        where += f" ({line(routes.passes_of(result.diagnosis.switches))})"
    return f"{what} in {runtime(result)} for {where}{because}"


def verdict(result: Result) -> tuple[str, str]:
    """The headline, and the sentences behind it."""
    if result.diagnosis is not None:
        return result.diagnosis.headline, visible(result.diagnosis.summary, 1500)
    if result.status == "flaky":
        return "The model fails, but too rarely to reduce", "A higher --repeats may help."
    if result.failure is None:
        return "The model does not fail", ""
    return "Cause not established", "No experiments were run to find the cause."


def symptom(finding: Finding) -> str:
    """A sentence on what goes wrong. Unless it is a mismatch, the message should follow it."""
    failure, result = finding.failure, finding.result
    if failure.kind == "check":
        return f"The {finding.target['runtime']} fails on this model:"
    if failure.kind == "crash":
        return f"{runtime(result)} crashes in the {failure.stage} stage. Its process ends with:"
    if failure.output is None:
        verb = {"error": "reports an error", "hang": "hangs"}[failure.kind]
        return f"{runtime(result)} {verb} in the {failure.stage} stage:"
    if failure.kind == "unwritten":
        output = line(finding.legend[failure.output])
        return f"{runtime(result)} never writes the output '{output}': {failure.message}."
    rounding = (
        " Rounding at the precisions in use explains the difference." if failure.rounding else ""
    )
    subject = "it " if failure.message.startswith(("has ", "should ")) else ""
    return (
        f"{runtime(result)} disagrees with {reference(result)} on the output "
        f"'{line(finding.legend[failure.output])}': {subject}{line(failure.message, 500)}."
        f"{rounding}"
    )


def cure(result: Result) -> str:
    """A sentence for the top of a report, if switches of the compiler cure the failure."""
    switches = result.diagnosis.switches if result.diagnosis else ()
    return f"The repro passes with the build route {' '.join(switches)}." if switches else ""


def reference(result: Result | FixResult) -> str:
    if isinstance(result, Result) and result.blames_conversion:
        return "the float model"
    if isinstance(result, Result) and result.stand_in:
        return result.stand_in
    forms = {ORT: "unoptimised {}", TRT: "{} in FP32"}
    form = forms.get(result.options.get("reference", ORT), "{}")
    return form.format(runtime(result, "reference"))


def extent(result: Result) -> str:
    """How far the reduction got, and how reliably the repro fails."""
    size = f"{len(result.nodes):,} of the original model's {count(result.original_nodes, 'node')}"
    if result.blames_conversion:
        is_a_place = result.status == "reduced"
        worst = (
            "is where the conversion loses the most accuracy"
            if is_a_place
            else "was not reduced, because no part fails by itself"
        )
        state = f"The repro has {size}, and {worst}. {TWIN} is the same part of the float model."
    elif result.status == "no-local-culprit":
        state = f"Rounding explains the error, so no small part is to blame. The repro has {size}."
    elif result.minimal:
        state = f"The repro has {size}. Removing any one node makes this failure go away."
    elif result.status == "reduced":
        state = f"The repro has {size}. Some of them may not be needed."
    else:
        state = f"The repro has {size}. The reduction stopped early, so a smaller one may exist."
    state += f" The repro failed in {result.failed_builds} of {count(result.builds, 'build')}."
    first = result.original_failure
    if first and first.kind == "values" and first.difference and not first.rounding:
        where = f" in {first.part}" if first.part else ""
        state += (
            " On the original model, the relative L2 error is "
            f"{first.difference.rel_l2:.3g}{where}."
        )
    return state


def attribution(result: Result) -> str:
    """Whether the repro is the original's own failure. Empty where there is no culprit."""
    if (evidence := result.attribution_evidence) is None:
        return ""
    state = "confirmed" if result.attribution == "confirmed" else "not confirmed"
    return f"The repro is {state} as a cause of the original model's failure. {evidence.summary}"


def other_sites(result: Result) -> list[str]:
    """A line for each place where the pattern recurs, those that are wrong too first."""
    sites = result.attribution_evidence.other_sites if result.attribution_evidence else ()
    states = {True: "also wrong", None: "not tested", False: "correct"}
    return [
        f"{state}: " + (" to ".join(map(line, _ends(each.nodes))) or "(hidden)")
        for wrong, state in states.items()
        for each in sites
        if each.wrong is wrong
    ]


def _ends(nodes: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([*nodes[:1], *nodes[-1:]]))


def error(size: float) -> str:
    return f"a relative error of {size:.2g}" if math.isfinite(size) else "NaN, Inf or another shape"


def conversion(figures: Conversion) -> str:
    matched = f"{figures.matched:,} of {count(figures.tensors, 'tensor')}"
    sentences = [f"{matched} have a counterpart in the float model."]
    for subject, size in (
        ("Compared with the float model, the target's output has", figures.error),
        ("The conversion alone, run on the reference, causes", figures.conversion_error),
        ("Compared with that run, the target has", figures.runtime_error),
    ):
        sentences += [] if size is None else [f"{subject} {error(size)}."]
    if figures.error and not figures.is_harmful:
        sentences.append("To enforce a limit, use --metric, --min-cosine or --atol.")
    return " ".join(sentences)


def places(result: Result) -> list[tuple[str, ...]]:
    """A row for each of the conversion's worst places, under `PLACE_TITLES`."""
    return [
        (
            *(f"{size:.2g}" for size in (each.output_error, each.local_error)),
            line(each.tensor),
            ", ".join(map(line, each.nodes[-_TITLE_OPERATORS:])),
        )
        for each in (result.conversion.places if result.conversion else ())
    ]


def unfinished(stages: Sequence[str], cause: str) -> list[str]:
    """The note for a run that was stopped, if it was."""
    if not stages or not cause:
        return []
    left = ", ".join(_STAGES[each] for each in stages)
    return [f"Stopped early ({cause}). Not finished: {left}. Run the same command to resume."]


def expectation(finding: Finding) -> str:
    if finding.failure.kind == "check":
        return "The check passes."
    if finding.is_mismatch:
        return f"The outputs match those of {reference(finding.result)}."
    return "The model builds and runs."


def on_the_reference(finding: Finding) -> str:
    evidence = finding.evidence
    if evidence.observation.reference_error:
        return f"No: {runtime(finding.result, 'reference')} cannot run it either."
    if evidence.observation.stand_in:
        return f"ONNX Runtime lacks a kernel for it. It runs on {reference(finding.result)}."
    if evidence.expected and finding.baseline.runtime != ORT:
        return f"It runs on {reference(finding.result)}, which is the reference here."
    if evidence.expected:
        return f"Yes, on {reference(finding.result)}."
    return "Not tried."


def settings(finding: Finding) -> tuple[str, str]:
    side, target = finding.side, finding.target
    if side is None:
        return "Check", line(finding.result.options["check"], 1000)
    parts = [f"TF32 {'on' if target['tf32'] else 'off'}"] if side.uses_gpu else []
    parts += [target["provider"]] if "provider" in target else []
    chosen = side.having(strongly_typed=target.get("strongly_typed", False)).settings
    for name, default in DEFAULTS.items():
        row, value = ROWS[name], getattr(chosen, name)
        label = row.default_label if value == default else row.label
        if label and not row.applied.keys().isdisjoint(side.kinds):
            parts.append(label.format(_as_words(value)))
    parts += [f"{name}={value}" for name, value in finding.variables.items()]
    text = line(", ".join(parts), 1000) or "default"
    if needless := ", ".join(map(flag_of, finding.result.needless_settings)):
        text += (
            f". The original model was also built with {needless}, which the failure does not need"
        )
    return "Settings", text


def _as_words(value: Any) -> str:
    if isinstance(value, Mapping):
        return " ".join(f"{name}:{each}" for name, each in value.items())
    return " ".join(e.removeprefix("./") for e in value) if isinstance(value, tuple) else str(value)


def container(result: Result) -> str:
    name = result.environment["container"]
    return "No container detected" if name is None else f"Container {name}".strip()


def environment(result: Result | FixResult) -> Rows:
    machine, target = result.environment, result.environment["target"]
    rows = {
        "Target": runtime(result),
        "Reference": reference(result),
        "GPU": target.get("gpu"),
        "Compute capability": target.get("compute_capability"),
        "Driver": machine["driver"],
        "CUDA (driver API)": target.get("cuda"),
        "System": f"{machine['os']}, {machine['architecture']}",
        "Python": machine["python"],
        "ONNX": machine["onnx"],
    }
    return [(label, value) for label, value in rows.items() if value]


def operators(result: Result) -> str:
    tally = Counter(node.op_type for node in result.nodes).most_common()
    return line(", ".join(f"{number} {name}" for name, number in tally), 400)


def experiments(diagnosis: Diagnosis | None, *, confirmed: bool) -> list[Experiment]:
    """Those that found something which the verdict does not say yet, or all that found nothing."""
    if diagnosis is None:
        return []
    if confirmed:
        positive = (each for each in diagnosis.experiments if each.outcome == "confirmed")
        return [each for each in positive if each.evidence not in diagnosis.summary]
    rest = (each for each in diagnosis.experiments if each.outcome != "confirmed")
    return sorted(rest, key=lambda each: list(OUTCOMES).index(each.outcome))


def anonymization(result: Result) -> list[tuple[str, list[str]]]:
    changes = result.anonymization
    if changes is None:
        return []
    return [
        ("Replaced with synthetic data", list(changes["replaced"]) or ["Nothing."]),
        ("Remains from the original", list(changes["remains"]) or ["Nothing."]),
    ]
