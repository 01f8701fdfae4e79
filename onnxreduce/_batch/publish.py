"""The summary as files: JSON, a page for the morning, and JUnit XML for CI."""

import base64
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

from onnxreduce._batch import wording
from onnxreduce._batch.folder import SUMMARY
from onnxreduce._batch.record import LABELS, Record
from onnxreduce._batch.summary import FOLDED, KINDS, Summary
from onnxreduce._core import files
from onnxreduce._core.words import count, strict_json
from onnxreduce._report.rendering import render

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def publish(summary: Summary, path: Path) -> None:
    files.write_text(path / SUMMARY, strict_json(summary.to_json()) + "\n")
    files.write_text(path / "summary.html", _page(summary, path.name))
    files.write_text(path / "junit.xml", _junit(summary))


def _page(summary: Summary, name: str) -> str:
    # The page allows no script but this one, so nothing that a model brings could ever run.
    script = render("batch.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    tables = {"labels": LABELS, "kinds": KINDS, "folded": FOLDED, "wording": wording}
    return render("batch.html", summary=summary, name=name, script=script, digest=digest, **tables)


def _junit(summary: Summary) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="onnxreduce", timestamp=summary.started)
    if summary.baseline:
        _add_changes(suite, summary)
    notes = {each.best.fault: each.note for each in summary.faults}
    for record in summary.records.values():
        about = {"classname": "onnxreduce", "name": record.name, "time": str(record.seconds)}
        case, change = ElementTree.SubElement(suite, "testcase", about), summary.change_of(record)
        if record.state not in ("passes", "fixed"):
            message = record.detail.partition("\n")[0] or record.label
            message = f"{change}: {message}" if change else message
            tag = "skipped" if change == "known" else _outcome(record)
            outcome = ElementTree.SubElement(case, tag, type=record.state, message=message)
            outcome.text = _story(record, notes)
        elif change:
            ElementTree.SubElement(case, "system-out").text = "fixed: it failed in the baseline"
    suite.set("tests", str(len(summary.records)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    text = _NOT_XML.sub("?", ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'


def _add_changes(suite: ElementTree.Element, summary: Summary) -> None:
    entries = [("against the baseline", wording.headline(summary))]
    entries += (("environment", each) for each in wording.environment(summary))
    entries += ((f"fixed {each.fault}", each.title) for each in summary.fixed_faults)
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in entries:
        ElementTree.SubElement(properties, "property", name=name, value=value)


def _outcome(record: Record) -> str:
    if record.is_failing or record.state == "bad-model":
        return "failure"
    return "error" if record.error else "skipped"


def _story(record: Record, notes: Mapping[str, str]) -> str:
    lines = [record.failure.message if record.failure else "", record.error, *record.notes]
    for each in record.repros:
        size = count(each.nodes, "node")
        lines += [f"Fault {each.fault}, {size}: {each.file}", notes[each.fault]]
    return "\n".join(filter(None, lines))
