"""The files of a run folder."""

import shutil
import zipfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxreduce._core import files
from onnxreduce._core.file_names import CALIBRATION_CACHE
from onnxreduce._core.request import Tensors
from onnxreduce._core.results import Result
from onnxreduce._graph import protos, weights
from onnxreduce._graph.case import Case
from onnxreduce._oracle.oracle import Evidence
from onnxreduce._report import bundle, issue, record
from onnxreduce._report.commands import ReproCommand, commands
from onnxreduce._report.finding import Finding
from onnxreduce._report.page import pages
from onnxreduce._report.privacy import Scrubber
from onnxreduce._report.script import script

# The reports go in last, as they state the bundle's size. They compress to less than this.
_REPORT_BYTES = 200_000


def repro(directory: Path, case: Case, scratch: Path, *, linked: bool = False) -> None:
    model_and_inputs(
        directory / "repro.onnx", directory / "inputs.npz", case, scratch, linked=linked
    )


def repro_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.glob("repro.onnx*"))


def model_and_inputs(
    model: Path, inputs: Path, case: Case, scratch: Path, *, linked: bool = False
) -> None:
    """Write a model and its inputs, both in full before either replaces an older file."""
    with files.atomic(inputs) as temporary:
        files.write_npz(temporary, case.feeds)
        (weights.save_linked if linked else weights.save)(case.model, scratch, model)


def read_inputs(directory: Path, case: Case) -> Tensors:
    with np.load(directory / "inputs.npz") as archive:
        return {
            name: archive[f"{name}.npy"].astype(value.dtype) for name, value in case.feeds.items()
        }


def publish(found: Finding) -> Result:
    """Write all that goes with a verified repro.onnx and inputs.npz, which are in place.

    Returns the result with any note about the bundle.
    """
    result, directory = found.result, found.result.directory
    scrubber = Scrubber(protos.all_names(found.case.model), [directory, found.scratch])
    finding = replace(found, result=scrubber.result(result))
    steps = commands(finding)
    log = scrubber.text(found.evidence.log)
    _outputs(directory, found.evidence)
    if finding.side and (calibration := finding.side.settings.calibration):
        files.write_text(directory / CALIBRATION_CACHE, calibration.text)
    # Nothing replaces its predecessor until everything is written. report.json is then the last.
    with ExitStack() as stack:

        def stage(name: str) -> Path:
            return stack.enter_context(files.atomic(directory / name))

        json_path = stage("report.json")
        archive = None
        if _has_room(finding):
            archive = stack.enter_context(zipfile.ZipFile(stage("bundle.zip"), "w"))
            bundle.add_data(archive, finding, steps, log)
        if note := _bundle_note(archive):
            result = replace(result, notes=(*result.notes, note))
            finding = replace(found, result=scrubber.result(result))
        shared, local = _texts(finding, steps, log)
        for name, text in (shared | local).items():
            path = json_path if name == "report.json" else stage(name)
            path.write_bytes(text.encode(errors="replace"))
        if archive is not None:
            for name, text in shared.items():
                bundle.add(archive, name, text.encode(errors="replace"))
            archive.close()  # It may fail, so it comes before any file is replaced.
    return result


def _texts(
    finding: Finding, steps: list[ReproCommand], log: str
) -> tuple[dict[str, str], dict[str, str]]:
    """The files for the bundle, and those that the folder has beside them or in their place."""
    contents = bundle.contents(finding, steps, log)
    shared_page, local_page = pages(finding, steps, contents)
    shared = {
        "repro.py": script(finding),
        "report.md": issue.issue(finding, steps, contents),
        "report.html": shared_page,
        "report.json": record.text(finding.result, finding.criterion),
    }
    return shared, {"report.html": local_page} | ({"build.log": log} if log else {})


def _has_room(finding: Finding) -> bool:
    directory = finding.result.directory
    # Inputs and outputs go in again, in the forms that other tools read.
    sizes = (p.stat().st_size * (4 if p.suffix == ".npz" else 1) for p in bundle.copied(directory))
    return sum(sizes) + _REPORT_BYTES < shutil.disk_usage(directory).free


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


def _outputs(directory: Path, evidence: Evidence) -> None:
    for name, values in (("expected.npz", evidence.expected), ("actual.npz", evidence.actual)):
        if arrays := {k: v for k, v in values.items() if isinstance(v, np.ndarray)}:
            with files.atomic(directory / name) as temporary:
                files.write_npz(temporary, arrays)


def to_json(result: Result) -> dict[str, Any]:
    """The result as report.json holds it, but for the criterion."""
    return record.data(_scrubbed(result))


def json_report(result: Result) -> None:
    files.write_text(result.directory / "report.json", record.text(_scrubbed(result)))


def summary(result: Result) -> None:
    """The reports of a result that has no repro."""
    files.write_text(result.directory / "report.md", issue.summary(_scrubbed(result)))
    json_report(result)


def withheld(result: Result, reason: str) -> None:
    """The reports of a repro that may not be shown."""
    files.write_text(result.directory / "report.md", f"# Nothing to post\n\n{reason}\n")
    json_report(result)


def _scrubbed(result: Result) -> Result:
    return Scrubber((node.name for node in result.nodes), [result.directory]).result(result)
