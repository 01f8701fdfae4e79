"""The table of releases, added to reports that have been written already."""

import itertools
import json
import re
import zipfile
from pathlib import Path
from typing import Any

from onnxreduce._core import files
from onnxreduce._core.files import REPORTS
from onnxreduce._core.results import Releases
from onnxreduce._report import bundle, markdown, unpack
from onnxreduce._report.rendering import render

_START, _END = "<!-- releases -->", "<!-- end of releases -->"
_EARLIER = re.compile(rf"(?ms)^{_START}$.*?^{_END}\s*")
_FOOTER = re.compile(r"(?m)^(?:<footer>)?Written by onnxreduce ")


def summary(releases: Releases) -> str:
    if releases.first_bad is None:
        if all(each.fails is None for each in releases.rows):
            return "No release could be tried."
        return (
            "The failure did not occur on any release that was tried, so no fix can be identified."
        )
    start = f"{releases.runtime} {releases.first_bad} is the first bad release"
    start += f", and {releases.last_good} passes." if releases.last_good else " of those tried."
    if releases.first_fixed:
        return f"{start} {releases.first_fixed} is the first fixed one."
    return f"{start} No later release that was tried has it fixed."


def data(releases: Releases, *, with_details: bool = False) -> dict[str, Any]:
    """A detail is pip's or ssh's own message, which may name a host."""
    skipped = (e for e in releases.rows if e.fails is None and (e.version or with_details))
    return {
        "releases": [
            {"version": each.version, "fails": each.fails}
            for each in releases.rows
            if each.fails is not None
        ],
        "skipped": [
            {"version": each.version, "reason": each.reason}
            | ({"detail": each.detail} if with_details else {})
            for each in skipped
        ],
        "last_good": releases.last_good,
        "first_bad": releases.first_bad,
        "first_fixed": releases.first_fixed,
    }


def add_to(path: Path, releases: Releases) -> Path:
    """Returns where the reports are now. A bundle by itself stays as it is, and gets a copy."""
    if not path.is_dir():
        names = (f"{path.stem}-releases{f'-{n}' if n > 1 else ''}.zip" for n in itertools.count(1))
        copy = next(each for each in map(path.with_name, names) if not each.exists())
        _copy_bundle(path, copy, releases)
        return copy
    if (path / "bundle.zip").is_file():
        _copy_bundle(path / "bundle.zip", path / "bundle.zip", releases)
    for report in (path / name for name in REPORTS):
        if report.is_file() and not report.is_symlink():
            files.write_bytes(report, _with_table(report.name, report.read_bytes(), releases))
    return path


def _copy_bundle(source: Path, result: Path, releases: Releases) -> None:
    with (
        files.atomic(result) as temporary,
        unpack.archive(source) as old,
        zipfile.ZipFile(temporary, "w") as new,
    ):
        for member in old.infolist():
            if member.filename in REPORTS and member.file_size <= unpack.MOST_REPORT_BYTES:
                report = _with_table(member.filename, old.read(member), releases)
                bundle.add(new, member.filename, report)
            else:
                with old.open(member) as content:
                    bundle.add_stream(new, member.filename, member.file_size, content)


def _with_table(name: str, content: bytes, releases: Releases) -> bytes:
    """Whatever else it holds stays, a user's own edits too."""
    if name == "report.json":
        return (json.dumps(json.loads(content) | data(releases), indent=2) + "\n").encode()
    rows = [(each.version, each.outcome) for each in releases.rows if each.version]
    if name == "report.md":
        table = markdown.table(["Release", "The repro"], rows)
        table = f"\n**Other releases**: {markdown.text(summary(releases))}\n\n{table}\n"
    else:
        table = render("releases.html", summary=summary(releases), rows=rows)
    text = _EARLIER.sub("", content.decode(errors="surrogateescape"))
    at = max((each.start() for each in _FOOTER.finditer(text)), default=len(text))
    return f"{text[:at]}{_START}\n{table}\n{_END}\n\n{text[at:]}".encode(errors="surrogateescape")
