"""report.md: an issue, laid out like the template of the target's tracker.

Every part has a budget, and together they stay below GitHub's 65,536 characters.
"""

from collections.abc import Callable

from onnxreduce._core.results import NO_FAULT_OF_THE_TARGET, Experiment, Result
from onnxreduce._core.settings import ORT, TRT
from onnxreduce._core.words import count
from onnxreduce._report import values, wording
from onnxreduce._report.command_line import ReproCommand
from onnxreduce._report.finding import Finding
from onnxreduce._report.listing import listing
from onnxreduce._report.markdown import (
    block,
    bullets,
    fields,
    folded,
    paragraphs,
    table,
    text,
    title,
)

_GRAPH = 12_000
_LEGEND = 5000
_COMMAND = 3000
_ORIGINAL_ERROR = 1000
_MOST_SITES = 12
_UNKNOWN = "not queried (no GPU was used)"

_Layout = Callable[[Finding, str, str, str], list[str]]
"""From the description, the commands and the list of files to the parts of a tracker's form."""


def issue(finding: Finding, commands: list[ReproCommand], files: dict[str, str]) -> str:
    prefix, layout = _form(finding)
    listed = "\n".join(f"- `{name}`: {about}" for name, about in files.items())
    attached = folded("What is in bundle.zip", listed)
    parts = layout(finding, _description(finding, commands[0]), _steps(commands), attached)
    return _document(finding.result, prefix + title(wording.title(finding.result)), parts)


def summary(result: Result) -> str:
    """For a result with no repro."""
    checked = (
        f"The model was checked with {wording.runtime(result)}, so there is nothing to report."
    )
    failure = result.original_failure
    parts = [
        _verdict(result),
        text(checked) if failure is None else block(failure.signature),
        fields(wording.environment(result)),
        _context(result),
    ]
    return _document(result, f"No repro for {text(result.model)}", parts)


def _form(finding: Finding) -> tuple[str, _Layout]:
    """The title's prefix, and the layout. Only what is likely a bug is called one."""
    result, runtime = finding.result, finding.side.runtime if finding.side else ""
    verdict = result.diagnosis.verdict if result.diagnosis else "unknown"
    layouts: dict[str, _Layout] = {TRT: _rtx if finding.is_rtx else _tensorrt, ORT: _onnxruntime}
    if verdict == "unsupported" and runtime in layouts:
        # TensorRT-RTX has a form for bugs alone.
        layouts = {TRT: _plain if finding.is_rtx else _tensorrt, ORT: _onnxruntime_feature}
        return "[Feature Request] ", layouts[runtime]
    if result.blames_conversion or verdict in NO_FAULT_OF_THE_TARGET:
        return "", _plain
    prefix = "[BUG] " if finding.is_rtx and verdict == "runtime-bug" else ""
    return prefix, layouts.get(runtime, _plain)


def _tensorrt(finding: Finding, description: str, steps: str, attached: str) -> list[str]:
    result, target = finding.result, finding.target
    machine = result.environment
    return [
        "## Description",
        description,
        _background(finding),
        "## Environment",
        fields(
            [
                ("TensorRT Version", target["version"]),
                ("NVIDIA GPU", target.get("gpu", _UNKNOWN)),
                ("NVIDIA Driver Version", machine["driver"] or "unknown"),
                ("CUDA Version", _cuda(finding)),
                ("CUDNN Version", "not queried"),
                ("Operating System", f"{machine['os']}, {machine['architecture']}"),
                ("Python Version (if applicable)", machine["python"]),
                ("Tensorflow Version (if applicable)", "not used"),
                ("PyTorch Version (if applicable)", "not used"),
                ("Baremetal or Container (if so, version)", wording.container(result)),
            ]
        ),
        "## Relevant Files",
        "**Model link**: `repro.onnx`, in the attached `bundle.zip`.",
        attached,
        "## Steps To Reproduce",
        f"**Commands or scripts**: {steps}",
        "**Have you tried [the latest release](https://developer.nvidia.com/tensorrt)?**: "
        f"This was seen on {text(target['version'])}.",
        f"**Can this model run on other frameworks?** {wording.on_the_reference(finding)}",
    ]


def _rtx(finding: Finding, description: str, steps: str, attached: str) -> list[str]:
    result, target = finding.result, finding.target
    machine = result.environment
    return [
        "**Describe the bug**",
        description,
        "**Steps to reproduce**",
        steps,
        "**Expected behavior**",
        wording.expectation(finding),
        "**Environment**",
        fields(
            [
                ("TensorRT-RTX version", target["version"]),
                ("GPU", target.get("gpu", _UNKNOWN)),
                ("Operating system", machine["os"]),
                ("CUDA version", _cuda(finding)),
                ("CPU architecture", machine["architecture"]),
                ("Driver", machine["driver"] or _UNKNOWN),
                ("Python", machine["python"]),
            ]
        ),
        "**Additional context**",
        f"Does it run on ONNX Runtime? {wording.on_the_reference(finding)}",
        _background(finding),
        attached,
    ]


def _onnxruntime(finding: Finding, description: str, steps: str, attached: str) -> list[str]:
    result, target = finding.result, finding.target
    machine = result.environment
    system = machine["os"].split()[0]
    provider = target["provider"].removesuffix("ExecutionProvider")
    machines = {"x86_64": "X64", "amd64": "X64", "aarch64": "ARM64", "arm64": "ARM64"}
    fields = {
        "Platform": {"Windows": "Windows", "Darwin": "Mac"}.get(system, "Linux"),
        "OS Version": machine["os"],
        "ONNX Runtime Installation": "Released Package"
        if target["distributions"]
        else "Other / Unknown",
        "ONNX Runtime Version or Commit ID": target["version"],
        "ONNX Runtime API": "Python",
        "Architecture": machines.get(machine["architecture"].lower(), "Other / Unknown"),
        "Execution Provider": "Default CPU" if provider == "CPU" else provider,
    }
    sections = {
        "Describe the issue": paragraphs(description, _background(finding)),
        "To reproduce": paragraphs(steps, attached),
    }
    return _headed("###", sections | {label: text(value) for label, value in fields.items()})


def _onnxruntime_feature(finding: Finding, *parts: str) -> list[str]:
    scenario = paragraphs(_background(finding), fields(wording.environment(finding.result)))
    request = paragraphs(*parts)
    return _headed(
        "###", {"Describe the feature request": request, "Describe scenario use case": scenario}
    )


def _plain(finding: Finding, description: str, steps: str, attached: str) -> list[str]:
    sections = {
        "Description": paragraphs(description, _background(finding)),
        "Environment": fields(wording.environment(finding.result)),
        "Steps to reproduce": paragraphs(steps, attached),
    }
    return _headed("##", sections)


def _headed(level: str, sections: dict[str, str]) -> list[str]:
    return [f"{level} {heading}\n\n{body}" for heading, body in sections.items()]


def _document(result: Result, heading: str, parts: list[str]) -> str:
    footer = f"Written by onnxreduce {result.environment['onnxreduce']}."
    return paragraphs(f"# {heading}", *parts, footer) + "\n"


def _cuda(finding: Finding) -> str:
    return f"{finding.target['cuda']} (driver API)" if "cuda" in finding.target else _UNKNOWN


def _verdict(result: Result) -> str:
    headline, reasons = wording.verdict(result)
    return f"**{headline}.** {text(reasons)}".strip()


def _description(finding: Finding, command: ReproCommand) -> str:
    """All that a triager needs: what is wrong, the graph, and one command."""
    result, figures = finding.shown, values.figures(finding)
    rows = finding.legend.rows
    width = max((len(short) for short, _ in rows), default=0)
    legend = "\n".join(f"{short:{width}}  {wording.line(own)}" for short, own in rows)
    opening = [wording.symptom(finding), result.appearance]
    opening.insert(len(opening) if finding.is_mismatch else 0, wording.cure(result))
    return paragraphs(
        text(" ".join(filter(None, opening))),
        "" if finding.is_mismatch else block(finding.failure.message.strip()),
        block(listing(finding.case, finding.legend, _GRAPH), _GRAPH + 500),
        "To reproduce, unzip `bundle.zip` and run:",
        f"```sh\n{command.text}\n```",
        _verdict(result),
        table(values.titles(finding), values.rows(finding)),
        table([label for label, _ in figures], [[value for _, value in figures]]),
        table(wording.PLACE_TITLES, wording.places(result)),
        folded("Names in the original model", legend and block(legend, _LEGEND)),
    )


def _background(finding: Finding) -> str:
    result = finding.shown
    settings = text(": ".join(wording.settings(finding)) + ".")
    attribution = text(wording.attribution(result))
    parts = wording.extent(result), attribution, _original_error(finding), settings
    return paragraphs(*parts, _context(result))


def _original_error(finding: Finding) -> str:
    """It may name other tensors than the repro's error does."""
    first = finding.result.original_failure
    is_another = first and first.kind == "error" and first.message != finding.failure.message
    if not (first and is_another and finding.original):
        return ""
    return folded("The error in the original model", block(first.message.strip(), _ORIGINAL_ERROR))


def _context(result: Result) -> str:
    diagnosis, sites = result.diagnosis, wording.other_sites(result)
    confirmed, rest = (wording.experiments(diagnosis, confirmed=each) for each in (True, False))
    states = wording.WORKAROUND_STATES
    workarounds = diagnosis.workarounds if diagnosis else ()
    shown = {
        "Also found": [each.evidence for each in confirmed],
        "Workarounds": [f"{states[each.verified]}: {each.description}" for each in workarounds],
        "Notes": list(result.notes),
    }
    hidden = {
        f"{count(len(rest), 'other experiment')}, ruled out or not tested": map(_answer, rest),
        "Nodes that the runtime fuses": map(" + ".join, diagnosis.fusions if diagnosis else ()),
        f"The same pattern in {count(len(sites), 'other place')}": sites[:_MOST_SITES],
        **{f"Anonymised. {label}": each for label, each in wording.anonymization(result)},
    }
    return paragraphs(
        *(f"{label}:\n\n{bullets(items)}" for label, items in shown.items() if items),
        *(folded(label, bullets(items)) for label, items in hidden.items()),
    )


def _answer(experiment: Experiment) -> str:
    return f"{experiment.question} {wording.OUTCOMES[experiment.outcome]}. {experiment.evidence}"


def _steps(commands: list[ReproCommand]) -> str:
    script, *tools = commands
    parts = []
    for command in tools:
        parts.append(f"With `{command.tool}`. {command.remark}")
        if len(command.text) > _COMMAND:
            parts[-1] += " The command is long, so it is in `commands.txt`."
        elif command.text:
            parts.append(f"```sh\n{command.text}\n```")
    label = f"The same with {' or '.join(each.tool for each in tools)}"
    how = f"Run `{script.text}` in the unzipped bundle. {script.remark}"
    return paragraphs(how, folded(label, *parts))
