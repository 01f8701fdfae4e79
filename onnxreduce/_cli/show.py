"""Results as text for the terminal, or as JSON."""

from __future__ import annotations

import os
import re
import sys
import textwrap
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, TextIO

import typer

from onnxreduce._core.words import ONLY_BUILT, activity, count, crash, strict_json

if TYPE_CHECKING:
    from onnxreduce import CheckResult, Diagnosis, Failure, FixResult, Result

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MOST_NODES = 12
_MOST_OUTPUTS = 8


@dataclass(frozen=True)
class Style:
    json: bool = False
    quiet: bool = False
    verbose: bool = False
    stdout: TextIO = field(default_factory=lambda: sys.stdout)


style = Style()


def printable(text: str, stream: TextIO) -> str:
    """Names and messages come from the model, and must not steer the terminal."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return _CONTROL.sub("?", text).encode(encoding, "backslashreplace").decode(encoding)


def say(text: str, *, bold: bool = False, err: bool = False) -> None:
    if err or not (style.json or style.quiet):
        text = printable(text, sys.stderr if err else sys.stdout)
        is_bold = bold and not os.environ.get("NO_COLOR")
        typer.echo(typer.style(text, bold=True) if is_bold else text, err=err)


def emit(data: Any) -> None:
    """Under --json, the one thing on standard output."""
    if style.json:
        print(strict_json(data), file=style.stdout, flush=True)


def document(kind: str, **content: Any) -> dict[str, Any]:
    return {"format": f"onnxreduce-{kind}", "version": 1, **content}


def error(kind: str, message: str) -> None:
    say(f"Error: {message}", err=True)
    emit(document("error", error=kind, message=message))


def doing(phase: str) -> str:
    return activity(phase)


def failure_line(failure: Failure) -> str:
    if failure.output is not None:
        explained = " (rounding explains the error)" if failure.rounding else ""
        return f"{failure.signature} in {failure.output!r}: {failure.message}{explained}"
    stage = f" in {failure.stage}" if failure.stage else ""
    kind = "the check fails" if failure.kind == "check" else failure.kind
    message = failure.message.strip()
    return f"{kind}{stage}: {crash(message) if failure.kind == 'crash' else message}"


def check_result(result: CheckResult) -> None:
    from onnxreduce._report import wording

    emit(document("check", fails=result.fails, **asdict(result)))
    name = wording.runtime(result)
    tries = f" ({result.attempts} tries)" if result.attempts > 1 else ""
    is_harmed = result.conversion and result.conversion.is_harmful
    against = ", against the float model" if is_harmed else ""
    outcome = "fails" if result.fails else "builds" if ONLY_BUILT in result.notes else "passes"
    say(f"The model {outcome} with {name}{against}{tries}.", bold=True)
    for failure in result.failures:
        say(f"  {failure_line(failure)}")
    worst = sorted(result.differences.items(), key=lambda item: -item[1].severity)
    shown = worst if style.verbose else worst[:_MOST_OUTPUTS]
    for output, each in shown:
        say(
            f"  {output!r}: max error {each.max_abs:.3g}, mean {each.mean_abs:.3g}, relative L2 "
            f"{each.rel_l2:.3g}, cosine {each.cosine:.6f}, wrong {each.wrong_share:.1%}"
        )
    if rest := len(worst) - len(shown):
        say(f"  {rest} more outputs have no larger error. --verbose lists them.")
    _footer(result.notes, result.environment)


def reduce_result(result: Result) -> None:
    from onnxreduce._report.write import to_json

    data = to_json(result)
    # Only report.json knows the criterion, and only we may say where that file is.
    data.pop("criterion", None)
    emit({**data, "directory": result.directory})
    _reduction(result)


def fix_result(result: FixResult) -> None:
    from onnxreduce._fix import report as fix
    from onnxreduce._report import record

    emit({**record.data(fix.scrubbed(result)), "directory": result.directory})
    say(f"{fix.headline(result)} ({_effort(result)}).", bold=True)
    say(f"  {' '.join(fix.summary(result))}")
    for label, value in fix.figures(result):
        say(f"  {label}: {value}")
    for sentence in fix.further_inputs(result):
        say(f"  {sentence}")
    for change in result.changes:
        say("\n  ".join([f"Change: {change.description}", *fix.remarks(change)]))
    for operator, number, reason, examples, hint in fix.blocker_rows(result):
        say(
            f"Still failing: {number} {operator}" + (f", at {examples}" if examples else ""),
            bold=True,
        )
        say(textwrap.indent(f"{reason}\n{hint}", "  "))
    if result.blockers:
        say(fix.completeness(result))
    _footer(result.notes, result.environment)
    if result.status != "passes":
        say(f"Report: {result.directory / 'report.html'}")
    if result.status in ("fixed", "extra-outputs"):
        say(f"Model: {result.file}")
    if result.build_command:
        say(f"To build it as tested, run this in its folder: {result.build_command}")


def diagnose_result(result: Diagnosis) -> None:
    emit(document("diagnosis", headline=result.headline, **asdict(result)))
    diagnosis(result)


def _footer(notes: tuple[str, ...], environment: dict[str, Any]) -> None:
    for note in notes:
        say(f"Note: {note}")
    for subject, value in environment.items() if style.verbose else ():
        parts = (f"{k} {v}" for k, v in value.items()) if isinstance(value, dict) else [str(value)]
        if value is not None:
            say(f"{subject}: {', '.join(parts)}")


def _reduction(result: Result) -> None:
    from onnxreduce._report import wording

    say(_headline(result), bold=True)
    if result.failure is not None:
        say(f"  {failure_line(result.failure)}")
        if result.appearance:
            say(f"  {result.appearance}")
        _nodes(result)
        rate = f"{result.failed_builds} of {count(result.builds, 'build')}"
        say(f"  The repro failed in {rate}. The last used the saved files in a new process.")
    elif result.original_failure is not None:
        say(f"  {failure_line(result.original_failure)}")
    if result.attribution:
        say(f"  {wording.attribution(result)}")
        if sites := wording.other_sites(result):
            say(
                f"  The same pattern is in {count(len(sites), 'other place')} of the model. See "
                "the report."
            )
    if result.diagnosis is not None:
        diagnosis(result.diagnosis, brief=not style.verbose)
        is_not_enough = {each.verified for each in result.diagnosis.workarounds} == {False}
        if is_not_enough and "all_faults" not in result.options:
            say("  The model may have other faults too. To look for them, add --all.")
    for number, (effect, own, tensor, _) in enumerate(wording.places(result), 1):
        say(f"  {number}. An error of {own} in {tensor!r} causes {effect} at the output")
    _footer(result.notes, result.environment)
    if "anonymize" in result.options and result.verified and result.anonymization is None:
        say(f"Warning: {result.directory} is not anonymised. Do not post its files.", err=True)
    elif result.repro is not None:
        say(f"Repro and reports: {result.directory}")
        _say_what_the_bundle_holds(result)
        say(_next_step(result))
    for further in result.further:
        say("")
        _reduction(further)


def _nodes(result: Result) -> None:
    """Of a long repro the last ones, where the failure comes out."""
    nodes = result.nodes if style.verbose else result.nodes[-_MOST_NODES:]
    width, place = max((len(node.op_type) for node in nodes), default=0), ""
    if len(nodes) < len(result.nodes):
        say(f"    ... {count(len(result.nodes) - len(nodes), 'node')}, then")
    for node in nodes:
        say(f"    {node.op_type:{width}}  {node.name}")
        if node.exported_from not in ("", place):
            say(f"    {'':{width}}    from {node.exported_from}")
        place = node.exported_from


def diagnosis(result: Diagnosis, *, brief: bool = False) -> None:
    from onnxreduce._report import wording

    say(f"{result.headline}. {result.summary}".strip(), bold=True)
    for each in result.experiments if not brief else ():
        say(f"  {each.question} {wording.OUTCOMES[each.outcome]}. {each.evidence}")
    for workaround in result.workarounds:
        state = wording.WORKAROUND_STATES[workaround.verified].lower()
        file = f" See {workaround.file}." if workaround.file else ""
        say(f"  Workaround ({state}): {workaround.description}{file}")


def _next_step(result: Result) -> str:
    verdict = result.diagnosis.verdict if result.diagnosis else None
    is_no_bug = result.blames_conversion or result.status == "no-local-culprit"
    if verdict in ("precision-loss", "model-problem") or is_no_bug:
        return "Next: open report.html. This is not a runtime bug, so there is nothing to file."
    if result.stays_whole:
        return "Next: open report.html. The repro is still your whole model, so there is no bundle."
    if verdict == "reference-bug":
        return "Next: open report.html. The reference is wrong, so report this to ONNX Runtime."
    post = "post report.md and attach bundle.zip"
    if verdict == "unsupported":
        return (
            f"Next: open report.html. This is not a bug. To request the feature, {post}. To get "
            "the model building now, try onnxreduce fix."
        )
    if verdict != "runtime-bug":
        return f"Next: open report.html. This is not known to be a bug. To ask about it, {post}."
    return f"Next: open report.html. To file it, {post}."


def _say_what_the_bundle_holds(result: Result) -> None:
    if result.stays_whole:
        return
    if result.anonymization is None:
        is_whole = len(result.nodes) >= result.original_nodes
        parts = "names, weights and values from your model"
        what = "your whole model and its inputs" if is_whole else parts
        say(
            f"bundle.zip contains {what}. --anonymize replaces all that the failure can do without."
        )
    elif warning := result.anonymization["warning"]:
        say(f"Warning: {warning}", err=True)


def _effort(result: Result | FixResult) -> str:
    return f"{count(result.checks, 'check')}, {result.seconds:.1f} s"


def _headline(result: Result) -> str:
    effort = _effort(result)
    sizes = f"{count(result.original_nodes, 'node')} to {len(result.nodes):,}"
    if result.status == "reduced":
        minimal = " No single node can be removed." if result.minimal else ""
        return f"Reduced {sizes}, {result.repro_bytes:,} bytes ({effort}).{minimal}"
    if result.status == "partial":
        return f"Partly reduced: {sizes}. A smaller repro may exist ({effort})."
    if result.status == "no-local-culprit":
        why = (
            "no part of the model fails by itself"
            if result.blames_conversion
            else "rounding explains the error"
        )
        return f"Not reduced: {why}, so the repro is the whole model ({effort})."
    if result.status == "flaky":
        return f"The model fails, but too rarely to reduce, so there is no repro ({effort})."
    return f"The model does not fail, so there is no repro ({effort})."
