"""The files that `fix` writes beside the model, and its report as plain sentences and rows."""

import json
import shlex
import sys
from collections.abc import Set
from pathlib import Path

from rich.filesize import decimal

from onnxreduce._core import files
from onnxreduce._core.files import FP32_NODES, TRTEXEC_FLAGS
from onnxreduce._core.results import AppliedChange, Blocker, FixResult
from onnxreduce._core.words import count
from onnxreduce._fix.plan import LAST_RESORT
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._report import markdown, record, wording
from onnxreduce._report.privacy import Scrubber
from onnxreduce._report.rendering import render

BLOCKER_TITLES = ["Operator", "Count", "Reason", "For example", "What to do"]
_EXAMPLES = 3
_PRIVATE = "This report has your model's own names. Only the repros in faults/ are anonymous."

AS_TESTED = "This command has the settings and the profile that the model was tested with."
NEVER_COMPARED = (
    "The reference cannot run the original model, so no output of the changed one was compared."
)


def write(
    directory: Path, result: FixResult, original: Case, block_list: Set[str], flags: list[str]
) -> None:
    """`block_list` names what another converter has to keep in FP32, and `flags` tell trtexec."""
    if nodes := [node.name for node in original.model.graph.node if node.name in block_list]:
        files.write_text(directory / FP32_NODES, json.dumps(nodes, indent=0) + "\n")
    if flags:
        files.write_text(directory / TRTEXEC_FLAGS, shlex.join(flags) + "\n")
    shown = scrubbed(result, protos.all_names(original.model))
    page = render("fix.html", result=shown, wording=wording, report=sys.modules[__name__])
    files.write_text(directory / "report.html", page)
    files.write_text(directory / "report.md", _markdown(shown))
    files.write_text(directory / "report.json", record.text(shown))


def scrubbed(result: FixResult, names: Set[str] = frozenset()) -> FixResult:
    nodes = [name for each in result.changes for name in each.nodes]
    nodes += [name for each in result.blockers for name in each.nodes]
    return Scrubber({*names, *nodes}, [result.directory]).result(result)


def _markdown(result: FixResult) -> str:
    """It is for the user, so names and reasons stand in full."""
    text = markdown.text
    table = markdown.table(BLOCKER_TITLES, blocker_rows(result), markdown.MESSAGE)
    changes = (
        "\n  - ".join([f"- {text(each.description)}", *map(text, remarks(each))])
        for each in result.changes
    )
    repros = (
        f"- [{text(wording.title(each))}](faults/{each.directory.name}/report.md)"
        for each in result.faults
    )
    command = result.build_command
    whole_command = markdown.block(command, len(command))
    sections = {
        "What still fails": table and markdown.paragraphs(table, completeness(result)),
        "Build it": command and markdown.paragraphs(AS_TESTED, whole_command),
        "Tests on other inputs": markdown.bullets(further_inputs(result)),
        "Changes": "\n".join(changes),
        "Repros": "\n".join(repros),
        "Notes": markdown.bullets(result.notes),
        "Environment": markdown.fields(wording.environment(result)),
    }
    title = f"# {text(headline(result))}: {text(result.model)}"
    bodies = (f"## {name}\n\n{body}" for name, body in sections.items() if body)
    opening = text(lead(result)), markdown.fields(figures(result))
    return markdown.paragraphs(title, *opening, *bodies) + "\n"


def lead(result: FixResult) -> str:
    sentences = summary(result)
    return " ".join([*sentences, _PRIVATE] if "anonymize" in result.options else sentences)


def headline(result: FixResult) -> str:
    if result.status == "passes":
        return "Nothing to fix"
    if result.status == "not-fixed":
        return "Not fixed yet" if result.is_cut_short else "Not fixed"
    if result.status == "extra-outputs":
        return "Passes only with extra outputs"
    if result.needs_settings:
        steps = [
            e.description.removeprefix(LAST_RESORT) for e in result.changes if e.is_last_resort
        ]
        steps += ["Set the layer precisions."] if "layer_precisions" in result.settings else []
        return " ".join(["Passes only if your build changes.", *steps]).removesuffix(".")
    kind = result.options.get("convert")
    return f"Converted to {kind.upper()}" if kind else "Fixed"


def summary(result: FixResult) -> list[str]:
    """What the user has now, and what that rests on."""
    target, options = wording.runtime(result), result.options
    samples = "the sample" if result.samples == 1 else f"all {result.samples:,} samples"
    if result.status == "passes":
        return [f"The model {'builds' if 'build_only' in options else 'passes'} with {target}."]
    again = (
        ["The run stopped early. Run the same command to resume."] if result.is_cut_short else []
    )
    if result.file is None or result.status == "not-fixed":
        best = f"{result.file.name} has the changes so far, and still fails." if result.file else ""
        return [best or f"No change was found that makes the model work with {target}.", *again]
    name, reference = result.file.name, wording.reference(result)
    if "build_only" in options and "convert" in options:
        sentences = [
            f"{name} builds with {target}, but was not run on it. The model passes on {samples} "
            f"on {reference}, with each node's result rounded."
        ]
    elif "build_only" in options or "check" in options:
        builds = f"builds with {target}, but was not run on it"
        does = "passes your check" if "check" in options else builds
        sentences = [f"{name} {does}."]
        if NEVER_COMPARED not in result.notes:
            sentences.append(f"On {reference}, it gives the original model's outputs.")
    else:
        against = "the float model" if "reference_model" in options else "the original"
        target += " and those settings" * result.needs_settings
        sentences = [
            f"{name} passes with {target} on {samples}, compared with {against} on {reference}."
        ]
    if metric := options.get("metric"):
        sentences.append(f"Accuracy was judged by --metric {metric}, not by a tolerance.")
    if compared := options.get("outputs"):
        names = ", ".join(map(repr, compared))
        sentences.append(f"Only {names} was compared: any other output may be wrong.")
    if result.status == "extra-outputs":
        sentences.append(
            "This model has more outputs than the original, so your application must change."
        )
    else:
        sentences.append("Its inputs and outputs are the same as the original's.")
    if "layer_precisions" in result.settings:
        sentences.append(
            "You must set layer precisions when you build it. report.json lists them by node, "
            f"and {TRTEXEC_FLAGS} by layer."
        )
    if not (result.minimal or result.is_cut_short):
        sentences.append("Some of the changes may not be needed.")
    if offer := result.build_route:
        sentences += [
            "The unchanged model also passes if you set a compiler switch.",
            offer.description,
        ]
    return [*sentences, *again]


def remarks(change: AppliedChange) -> list[str]:
    """Why it was made, and for a lowering what it costs."""
    if (cost := change.cost) is None:
        return [f"Why: {change.why}"]
    parts = [f"{count(cost.nodes_after, 'node')} in place of {cost.nodes_before:,}"]
    for what, before, after in (
        ("their weights", cost.weight_bytes_before, cost.weight_bytes_after),
        ("largest tensor", cost.tensor_bytes_before, cost.tensor_bytes_after),
    ):
        if before is not None and after:
            parts.append(f"{what} {decimal(before)} before and {decimal(after)} after")
    return [f"Why: {change.why}", f"Cost: {'; '.join(parts)}."]


def further_inputs(result: FixResult) -> list[str]:
    """Sentences on the inputs that were derived from the first sample."""
    inputs = result.further_inputs
    passing = "; ".join(e.description for e in inputs if e.outcome in ("passes", "mended"))
    mended = "; ".join(each.description for each in inputs if each.outcome == "mended")
    # With no run on the target, only the reference has seen them.
    does = "keeps its function" if {"build_only", "check"} & result.options.keys() else "passes"
    does = "passes" if "convert" in result.options else does
    sentences = (
        [f"The model also {does} on inputs derived from the first sample: {passing}."]
        if passing
        else []
    )
    sentences += (
        [f"These inputs failed at first, and pass after more changes: {mended}."] if mended else []
    )
    leads = {"set-aside": "Inconclusive on", "not-tried": "Not tried on"}
    others = (each for each in inputs if each.outcome in leads)
    return sentences + [f"{leads[e.outcome]} {e.description}, because {e.reason}." for e in others]


def figures(result: FixResult) -> wording.Rows:
    rows, held = [], result.held_back
    label = "Error of a plain conversion" if "convert" in result.options else "Error before"
    if result.error_before is not None:
        rows.append((label, f"{result.error_before:.2g}"))
    elif failure := result.failure:
        brief = failure.signature if failure.output else f"{failure.stage} {failure.kind}".strip()
        rows.append((label if "convert" in result.options else "Failure before", brief))
    if result.error_after is not None:
        rows.append(("Error after", f"{result.error_after:.2g}"))
    scores = {"Score before": result.score_before, "Score after": result.score_after}
    rows += [(label, f"{score:.5g}") for label, score in scores.items() if score is not None]
    if held and held.error is not None:
        label = f"On {count(len(held.samples), 'sample')} not used to find the fix"
        score = "" if held.score is None else f", and a score of {held.score:.5g}"
        rows.append((label, f"{held.error:.2g}{score}"))
    if held and held.failed:
        rows.append(
            (
                "Held-back samples that failed, and were then used to find the fix",
                str(len(held.failed)),
            )
        )
    if result.fixed_ms is not None:
        original = result.original_ms
        rows.append(("Latency before", f"{original:.3g} ms" if original else "it does not run"))
        rows.append(("Latency after", _latency(result.fixed_ms, original)))
    if result.build_route and result.build_route.ms is not None:
        label = f"Latency of the original with {result.build_route.route}"
        rows.append((label, _latency(result.build_route.ms, result.original_ms)))
    if (before := result.quantised_before) is not None:
        rows.append(("Quantised work", f"{before:.0%} before, {result.quantised_after:.0%} after"))
    if result.fp32_nodes or "convert" in result.options:
        rows.append(("Nodes in FP32", f"{len(result.fp32_nodes):,}"))
    return rows


def _latency(own: float, original: float | None) -> str:
    return f"{own:.3g} ms" + (f" ({own / original - 1:+.1%})" if original else "")


def blocker_rows(result: FixResult) -> list[list[str]]:
    return list(map(_blocker_row, result.blockers))


def _blocker_row(blocker: Blocker) -> list[str]:
    examples = ", ".join(blocker.nodes[:_EXAMPLES]) + (", ..." if blocker.count > _EXAMPLES else "")
    advice = blocker.hint + "".join(f" Not fixed by {reason}." for reason in blocker.declined)
    advice += f" Repro: faults/{blocker.repro.name}." if blocker.repro else ""
    operator = blocker.operator or "(none found)"
    return [operator, f"{blocker.count:,}", blocker.reason, examples, advice]


def completeness(result: FixResult) -> str:
    if not result.complete:
        return "The list may not be complete: the rest of the model has not been shown to pass."
    rest = "builds" if "build_only" in result.options else "passes"
    return f"The list is complete: without these nodes, the rest of the model {rest}."
