"""report.md: an issue, laid out like the template of the target's tracker.

Every part has a budget, and together they stay below GitHub's 65,536 characters.
"""

import re
from collections.abc import Iterable

from onnxreduce._core.results import FixResult, Result
from onnxreduce._report import wording
from onnxreduce._report.commands import ReproCommand
from onnxreduce._report.finding import Finding
from onnxreduce._report.listing import listing

_MESSAGE = 4000
_GRAPH = 15_000
_COMMAND = 3000
_LIST = 4000
_PARAGRAPH = 2500
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]")
# GitHub would notify @someone, and link #123 and addresses.
_LINK = re.compile(r"[@#](?=\w)|:(?=//)|(?<=www)\.|(?<=GH)-")
_UNKNOWN = "not queried (no GPU was used)"


def issue(finding: Finding, commands: list[ReproCommand], files: dict[str, str]) -> str:
    runtime = finding.side.runtime if finding.side else ""
    layout = {"tensorrt": _tensorrt, "onnxruntime": _onnxruntime}.get(runtime, _plain)
    layout = _plain if finding.result.blames_conversion else _rtx if finding.is_rtx else layout
    prefix = "[BUG] " if layout is _rtx else ""
    attached = _paragraphs(
        "The attached `bundle.zip` holds:",
        "\n".join(f"- `{name}`: {about}" for name, about in files.items()),
    )
    return _document(
        finding.result,
        prefix + _text(wording.title(finding.result)),
        layout(finding, _steps(commands), attached),
    )


def summary(result: Result) -> str:
    """For a result with no repro."""
    checked = f"It was checked with {wording.runtime(result)}, so there is nothing to report."
    parts = [
        _verdict(result),
        _text(checked) if result.failure is None else _block(result.failure.message, _MESSAGE),
        _fields(wording.environment(result)),
        _context(result),
    ]
    return _document(result, f"No repro for {_text(result.model)}", parts)


def fix(
    result: FixResult,
    headline: str,
    summary: list[str],
    figures: wording.Rows,
    blocker_titles: list[str],
    blockers: list[list[str]],
    completeness: str,
) -> str:
    """The report of `fix`. It is for the user, so a reason stands in full."""
    rows = [blocker_titles, ["---"] * len(blocker_titles)]
    rows += [[_text(cell, _MESSAGE) for cell in row] for row in blockers]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    changes = (f"- {_text(e.description)}\n  - Why: {_text(e.why)}" for e in result.changes)
    repros = (
        f"- [{_text(wording.title(each))}](faults/{each.directory.name}/report.md)"
        for each in result.faults
    )
    sections = {
        "What is left": _paragraphs(table, completeness) * bool(blockers),
        "Changes": "\n".join(changes),
        "Repros": "\n".join(repros),
        "Notes": _bullets(result.notes),
        "Environment": _fields(wording.environment(result)),
    }
    parts = [f"# {headline}: {_text(result.model)}", _text(" ".join(summary)), _fields(figures)]
    parts += [f"## {title}\n\n{text}" for title, text in sections.items() if text]
    return _paragraphs(*parts) + "\n"


def releases(summary: str, rows: wording.Rows) -> str:
    table = _table(["Release", "The repro"], (map(_cell, row) for row in rows))
    return f"\n**Other releases**: {_text(summary)}\n\n{table}\n"


def _tensorrt(finding: Finding, steps: str, attached: str) -> list[str]:
    result, target = finding.result, finding.target
    found = result.environment
    return [
        "## Description",
        _description(finding),
        _context(result),
        "## Environment",
        _fields(
            [
                ("TensorRT Version", target["version"]),
                ("NVIDIA GPU", target.get("gpu", _UNKNOWN)),
                ("NVIDIA Driver Version", found["driver"] or "unknown"),
                ("CUDA Version", _cuda(finding)),
                ("CUDNN Version", "not queried"),
                ("Operating System", f"{found['os']}, {found['architecture']}"),
                ("Python Version (if applicable)", found["python"]),
                ("Tensorflow Version (if applicable)", "not used"),
                ("PyTorch Version (if applicable)", "not used"),
                ("Baremetal or Container (if so, version)", wording.container(result)),
            ]
        ),
        "## Relevant Files",
        f"**Model link**: {attached}",
        "## Steps To Reproduce",
        f"**Commands or scripts**: {steps}",
        "**Have you tried [the latest release](https://developer.nvidia.com/tensorrt)?**: "
        f"This was seen on {_text(target['version'])}.",
        f"**Can this model run on other frameworks?** {wording.on_the_reference(finding)}",
    ]


def _rtx(finding: Finding, steps: str, attached: str) -> list[str]:
    result, target = finding.result, finding.target
    found = result.environment
    return [
        "**Describe the bug**",
        _description(finding),
        "**Steps to reproduce**",
        steps,
        "**Expected behavior**",
        wording.expectation(finding),
        "**Environment**",
        _fields(
            [
                ("TensorRT-RTX version", target["version"]),
                ("GPU", target.get("gpu", _UNKNOWN)),
                ("Operating system", found["os"]),
                ("CUDA version", _cuda(finding)),
                ("CPU architecture", found["architecture"]),
                ("Driver", found["driver"] or _UNKNOWN),
                ("Python", found["python"]),
            ]
        ),
        "**Additional context**",
        f"Does it run on ONNX Runtime? {wording.on_the_reference(finding)}",
        _context(result),
        attached,
    ]


def _onnxruntime(finding: Finding, steps: str, attached: str) -> list[str]:
    result, target = finding.result, finding.target
    found = result.environment
    system = found["os"].split()[0]
    provider = target["provider"].removesuffix("ExecutionProvider")
    machines = {"x86_64": "X64", "amd64": "X64", "aarch64": "ARM64", "arm64": "ARM64"}
    fields = {
        "Platform": {"Windows": "Windows", "Darwin": "Mac"}.get(system, "Linux"),
        "OS Version": found["os"],
        "ONNX Runtime Installation": "Released Package"
        if target["distributions"]
        else "Other / Unknown",
        "ONNX Runtime Version or Commit ID": target["version"],
        "ONNX Runtime API": "Python",
        "Architecture": machines.get(found["architecture"].lower(), "Other / Unknown"),
        "Execution Provider": "Default CPU" if provider == "CPU" else provider,
    }
    return [
        "### Describe the issue",
        _description(finding),
        _context(result),
        "### To reproduce",
        steps,
        attached,
        *(f"### {label}\n\n{_text(value)}" for label, value in fields.items()),
    ]


def _plain(finding: Finding, steps: str, attached: str) -> list[str]:
    return [
        "## Description",
        _description(finding),
        _context(finding.result),
        "## Environment",
        _fields(wording.environment(finding.result)),
        "## Steps to reproduce",
        steps,
        attached,
    ]


def _document(result: Result, title: str, parts: list[str]) -> str:
    footer = f"Written by onnxreduce {result.environment['onnxreduce']}."
    return _paragraphs(f"# {title}", *parts, footer) + "\n"


def _cuda(finding: Finding) -> str:
    return f"{finding.target['cuda']} (driver API)" if "cuda" in finding.target else _UNKNOWN


def _verdict(result: Result) -> str:
    headline, reasons = wording.verdict(result)
    return f"**{headline}.** {_text(reasons)}".strip()


def _description(finding: Finding) -> str:
    figures = wording.figures(finding)
    return _paragraphs(
        _verdict(finding.result),
        _text(wording.symptom(finding)),
        "" if finding.is_mismatch else _block(finding.failure.message.strip(), _MESSAGE),
        wording.extent(finding.result),
        _text(wording.attribution(finding.result)),
        _block(listing(finding.case, _GRAPH), _GRAPH + 500),
        _table([label for label, _ in figures], [[value for _, value in figures]]),
        _table(["Index", "Expected", "Actual"], wording.worst_values(finding)),
        _text(": ".join(wording.settings(finding))),
        _table(wording.PLACE_TITLES, (map(_cell, row) for row in wording.places(finding.result))),
    )


def _context(result: Result) -> str:
    lists: list[tuple[str, Iterable[str]]] = []
    if found := result.diagnosis:
        outcomes, states = wording.OUTCOMES, wording.WORKAROUND_STATES
        experiments = wording.experiments(found)
        lists += [
            (
                "Experiments",
                [f"{e.question} {outcomes[e.outcome]}. {e.evidence}" for e in experiments],
            ),
            ("Workarounds", [f"{states[w.verified]}: {w.description}" for w in found.workarounds]),
            ("Fused by the runtime", [" + ".join(each) for each in found.fusions]),
        ]
    lists.append(("The same pattern elsewhere in the original", wording.other_sites(result)[:12]))
    lists += [(f"Anonymised. {label}", each) for label, each in wording.anonymization(result)]
    lists.append(("Notes", result.notes))
    return _paragraphs(*(f"{label}:\n\n{_bullets(items)}" for label, items in lists if items))


def _steps(commands: list[ReproCommand]) -> str:
    parts = ["Unzip `bundle.zip`, and run any of these in its folder."]
    for command in commands:
        parts.append(f"With `{command.tool}`. {command.remark}")
        if len(command.text) > _COMMAND:
            parts[-1] += " The command is long, and stands in `commands.txt`."
        elif command.text:
            parts.append(f"```sh\n{command.text}\n```")
    return _paragraphs(*parts)


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _text(text: str, most: int = _PARAGRAPH) -> str:
    """One line that reads as it is written."""
    escaped = _MARKUP.sub(r"\\\g<0>", wording.line(text, most).strip())
    escaped = _LINK.sub(r"\g<0>&#8203;", escaped)
    return escaped if len(escaped) <= most else escaped[:most].rstrip("\\") + "…"


def _cell(text: str) -> str:
    return _text(text, 180)


def _block(text: str, most: int) -> str:
    # Indented this far, backticks cannot close the block.
    inner = re.sub(r"(?m)^(?= {0,3}```)", "    ", wording.visible(text, most))
    return f"```text\n{inner[: most + 1]}\n```"


def _bullets(items: Iterable[str]) -> str:
    lines, room = [], _LIST
    for item in items:
        lines.append(f"- {_text(item, 800)}")
        room -= len(lines[-1]) + 1
        if room < 0:
            lines[-1] = "- … and more, in report.json."
            break
    return "\n".join(lines)


def _fields(rows: wording.Rows) -> str:
    return "\n".join(f"- **{label}**: {_text(value, 200)}" for label, value in rows)


def _table(head: list[str], rows: Iterable[Iterable[str]]) -> str:
    body = [[cell[:200] for cell in row] for row in rows]
    if not (head and body):
        return ""
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))
