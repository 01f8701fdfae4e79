"""The files of a run folder."""

import errno
import os
import shutil
import zipfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxreduce._core import files
from onnxreduce._core.files import CALIBRATION_CACHE, TIMING_CACHE
from onnxreduce._core.request import Tensors
from onnxreduce._core.results import Result
from onnxreduce._graph import protos, weights
from onnxreduce._graph.case import Case
from onnxreduce._report import bundle, issue, record
from onnxreduce._report.command_line import ReproCommand
from onnxreduce._report.commands import commands
from onnxreduce._report.finding import Finding
from onnxreduce._report.page import pages
from onnxreduce._report.privacy import Scrubber
from onnxreduce._report.script import script

# The reports go in last, as they state the bundle's size. They compress to less than this.
_REPORT_BYTES = 200_000
_LARGE_BYTES = 16 << 20
_STAYS_WHOLE = (
    "The model stays whole, so there is no bundle.zip. The files here hold your own model and "
    "inputs. Open report.html for what was found."
)


def is_large(case: Case) -> bool:
    """Whether its weights are too large to copy for a file that is only a convenience."""
    return weights.external_bytes(case.model) > _LARGE_BYTES


def repro(draft: Path, case: Case, scratch: Path, *, linked: bool = False) -> None:
    """Write the model and its inputs. A `linked` one only points at the weights in scratch."""
    files.write_npz(draft / "inputs.npz", case.feeds)
    if linked:
        weights.save_linked(case.model, draft / "repro.onnx")
    else:
        weights.save(case.model, scratch, draft / "repro.onnx")


def repro_bytes(draft: Path) -> int:
    return sum(path.stat().st_size for path in draft.glob("repro.onnx*"))


def read_inputs(draft: Path, case: Case) -> Tensors:
    with np.load(draft / "inputs.npz") as archive:
        return {name: archive[f"{name}.npy"].astype(e.dtype) for name, e in case.feeds.items()}


def reports(finding: Finding) -> Result:
    """Write all that goes with the verified repro.onnx and inputs.npz in the finding's draft.

    Returns the result with any note about the bundle.
    """
    result, draft, evidence = finding.result, finding.draft, finding.evidence
    scrubber = Scrubber(protos.all_names(finding.case.model), [result.directory, finding.scratch])
    finding = replace(finding, result=scrubber.result(result))
    steps, log = commands(finding), scrubber.text(evidence.log)
    for name, values in (("expected.npz", evidence.expected), ("actual.npz", evidence.actual)):
        if arrays := {k: v for k, v in values.items() if isinstance(v, np.ndarray)}:
            files.write_npz(draft / name, arrays)
    if finding.spare_timings:
        files.write_bytes(draft / TIMING_CACHE, finding.spare_timings)
    if finding.side and (calibration := finding.side.settings.calibration):
        files.write_text(draft / CALIBRATION_CACHE, calibration.text)
    if result.stays_whole:
        # The other tools' commands read files that only a bundle has.
        page, text = pages(finding, steps[:1], {})[1], _nothing_to_post(_STAYS_WHOLE)
        for name, content in (_local_texts(finding, page, log) | {"report.md": text}).items():
            files.write_text(draft / name, content)
        return result
    opened = zipfile.ZipFile(draft / "bundle.zip", "w") if _has_room(finding) else nullcontext()
    with opened as archive:
        if archive:
            bundle.add_data(archive, finding, steps, log)
        if note := _bundle_note(archive):
            result = replace(result, notes=(*result.notes, note))
            finding = replace(finding, result=scrubber.result(result))
        shared, local = _texts(finding, steps, log)
        for name, text in (shared | local).items():
            files.write_text(draft / name, text)
        if archive:
            for name, text in shared.items():
                bundle.add(archive, name, text.encode(errors="replace"))
    return result


def _texts(
    finding: Finding, steps: list[ReproCommand], log: str
) -> tuple[dict[str, str], dict[str, str]]:
    """The files for the bundle, and those that the folder has beside them or in their place."""
    contents = bundle.contents(finding, steps, log)
    shared_page, local_page = pages(finding, steps, contents)
    shared = _local_texts(finding, shared_page) | {
        "report.md": issue.issue(finding, steps, contents)
    }
    return shared, {"report.html": local_page} | ({"build.log": log} if log else {})


def _local_texts(finding: Finding, page: str, log: str = "") -> dict[str, str]:
    """What a repro has even if it is not to be posted."""
    texts = {"repro.py": script(finding), "report.html": page}
    texts["report.json"] = record.text(finding.result, finding.criterion)
    return texts | ({"build.log": log} if log else {})


def _nothing_to_post(reason: str) -> str:
    return f"# Nothing to post\n\n{reason}\n"


def _has_room(finding: Finding) -> bool:
    """For the bundle. Results without one must not take the place of those that have one."""
    draft, earlier = finding.draft, finding.result.directory / "bundle.zip"
    # Inputs and outputs go in again, in the forms that other tools read.
    sizes = (p.stat().st_size * (4 if p.suffix == ".npz" else 1) for p in bundle.copied(draft))
    has_room = sum(sizes) + _REPORT_BYTES < shutil.disk_usage(draft).free
    if not has_room and earlier.exists():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(earlier))
    return has_room


def _bundle_note(archive: zipfile.ZipFile | None) -> str:
    if archive is None:
        return "The disk had no room for bundle.zip. Free some, and run the same command again."
    size = sum(each.compress_size for each in archive.infolist())
    if size + _REPORT_BYTES <= bundle.GITHUB_BYTES:
        return ""
    return (
        f"bundle.zip has {size / 1e6:,.0f} MB, and GitHub takes attachments of up to "
        f"{bundle.GITHUB_BYTES / 1e6:.0f} MB. Share it by a link."
    )


def to_json(result: Result) -> dict[str, Any]:
    """The result as report.json holds it, but for the criterion."""
    return record.data(_scrubbed(result))


def json_report(draft: Path, result: Result) -> None:
    files.write_text(draft / "report.json", record.text(_scrubbed(result)))


def summary(draft: Path, result: Result, withheld: str = "") -> None:
    """The reports of a result that has no repro, or one that is `withheld` for this reason."""
    text = _nothing_to_post(withheld) if withheld else issue.summary(_scrubbed(result))
    files.write_text(draft / "report.md", text)
    json_report(draft, result)


def _scrubbed(result: Result) -> Result:
    return Scrubber((node.name for node in result.nodes), [result.directory]).result(result)
