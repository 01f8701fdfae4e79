"""bundle.zip: all that someone else needs to see the failure, and never the original model."""

import base64
import io
import json
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxreduce._core.files import CALIBRATION_CACHE, TIMING_CACHE, TWIN
from onnxreduce._report.command_line import ReproCommand
from onnxreduce._report.finding import Finding
from onnxreduce._report.polygraphy import EXPECTED_JSON, INPUTS_JSON
from onnxreduce._report.trtexec import EXPECTED_BIN, binary_inputs, raw_type

GITHUB_BYTES = 25_000_000

# Weights hardly compress, and past this size no attachment comes of trying.
_DEFLATED_BYTES = 64 << 20
_FROM_FOLDER = {
    "repro.onnx": "the model",
    "repro.onnx.data": "its weights",
    "inputs.npz": "its inputs",
    "expected.npz": "the reference's outputs",
    "actual.npz": "the target's outputs",
    TWIN: "the same part of the float model",
    f"{TWIN}.data": "its weights",
    "passing.onnx": "a similar model that passes",
    "passing.npz": "the inputs of that model",
    TIMING_CACHE: "the timing cache of a build that failed, which the script loads",
    CALIBRATION_CACHE: "the INT8 scales of its tensors",
}


def copied(directory: Path) -> list[Path]:
    return [directory / name for name in _FROM_FOLDER if (directory / name).is_file()]


def contents(finding: Finding, steps: list[ReproCommand], log: str) -> dict[str, str]:
    """What each file is, for the reports to say."""
    about = {path.name: _FROM_FOLDER[path.name] for path in copied(finding.draft)}
    reads = {name for command in steps for name in command.reads}
    about |= {INPUTS_JSON: "the inputs, for Polygraphy"} if INPUTS_JSON in reads else {}
    if EXPECTED_JSON in reads:
        about[EXPECTED_JSON] = "the reference's outputs, for Polygraphy"
    if not reads.isdisjoint(binary_inputs(finding.case).values()):
        about["input_*.bin"] = "the inputs as raw bytes"
    about |= {EXPECTED_BIN: "the right output as raw bytes"} if EXPECTED_BIN in reads else {}
    about |= {"build.log": "the verbose log of a failing build"} if log else {}
    return about | {
        "repro.py": "a script that shows the failure",
        "commands.txt": "the commands",
        "report.*": "this report as Markdown, HTML and JSON",
    }


def add_data(
    archive: zipfile.ZipFile, finding: Finding, steps: list[ReproCommand], log: str
) -> None:
    """Everything but the script and the reports."""
    for path in copied(finding.draft):
        with path.open("rb") as source:
            add_stream(archive, path.name, path.stat().st_size, source)
    for name, data in _tool_inputs(finding, {name for each in steps for name in each.reads}):
        add(archive, name, data)
    lines = (f"# {each.tool}. {each.remark}\n{each.text}\n" for each in steps)
    add(archive, "commands.txt", "\n".join(lines).encode())
    if log:
        add(archive, "build.log", log.encode(errors="replace"))


def add(archive: zipfile.ZipFile, name: str, data: bytes) -> None:
    archive.writestr(_entry(name, len(data)), data)


def add_stream(archive: zipfile.ZipFile, name: str, size: int, source: IO[bytes]) -> None:
    with archive.open(_entry(name, size), "w") as member:
        shutil.copyfileobj(source, member, 1 << 20)


def _entry(name: str, size: int) -> zipfile.ZipInfo:
    """A member of the archive that gives away no time and no owner."""
    entry = zipfile.ZipInfo(name)
    entry.file_size = size
    entry.external_attr = 0o644 << 16
    entry.compress_type = zipfile.ZIP_DEFLATED if size <= _DEFLATED_BYTES else zipfile.ZIP_STORED
    return entry


def _tool_inputs(finding: Finding, wanted: set[str]) -> Iterator[tuple[str, bytes]]:
    case = finding.case
    if INPUTS_JSON in wanted:
        sample = {name: _for_polygraphy(value) for name, value in case.feeds.items()}
        yield INPUTS_JSON, json.dumps([sample]).encode()
    if EXPECTED_JSON in wanted:
        outputs = {
            name: {"values": _for_polygraphy(value), "polygraphy_class": "LazyArray"}
            for name, value in finding.evidence.expected.items()
        }
        run = {
            "outputs": outputs,
            "runtime": None,
            "runner_name": "reference",
            "polygraphy_class": "IterationResult",
        }
        results = {"lst": [["reference", [run]]], "polygraphy_class": "RunResults"}
        yield EXPECTED_JSON, json.dumps(results).encode()
    raw = {file: (name, case.feeds) for name, file in binary_inputs(case).items()}
    raw[EXPECTED_BIN] = finding.failure.output or "", finding.evidence.expected
    for file, (name, values) in raw.items():
        if file in wanted:
            yield file, values[name].astype(raw_type(finding, name, values[name])).tobytes()


def _for_polygraphy(value: np.ndarray) -> dict[str, Any]:
    stream = io.BytesIO()
    np.save(stream, value, allow_pickle=False)
    return {"array": base64.b64encode(stream.getbuffer()).decode(), "polygraphy_class": "ndarray"}
