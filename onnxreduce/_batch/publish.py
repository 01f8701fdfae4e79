"""The summary as files: JSON, a page for the morning, and JUnit XML for CI."""

import re
from pathlib import Path
from xml.etree import ElementTree

from onnxreduce._batch.folder import SUMMARY
from onnxreduce._batch.summary import LABELS, Record, Summary
from onnxreduce._core import files
from onnxreduce._core.words import count, strict_json
from onnxreduce._report.rendering import render

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def publish(summary: Summary, path: Path) -> None:
    files.write_text(path / SUMMARY, strict_json(summary.to_json()) + "\n")
    page = render("batch.html", summary=summary, name=path.name, labels=LABELS)
    files.write_text(path / "summary.html", page)
    files.write_text(path / "junit.xml", _junit(summary))


def _junit(summary: Summary) -> str:
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="onnxreduce", timestamp=summary.started)
    for record in summary.records.values():
        about = {"classname": "onnxreduce", "name": record.name, "time": str(record.seconds)}
        case = ElementTree.SubElement(suite, "testcase", about)
        if record.state not in ("passes", "fixed"):
            tag = "failure" if record.is_failing else "error" if record.error else "skipped"
            message = record.detail.partition("\n")[0] or record.label
            outcome = ElementTree.SubElement(case, tag, type=record.state, message=message)
            outcome.text = _story(record)
    suite.set("tests", str(len(summary.records)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.indent(root)
    text = _NOT_XML.sub("?", ElementTree.tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'


def _story(record: Record) -> str:
    lines = [record.failure.message if record.failure else "", record.error, *record.notes]
    for each in record.repros:
        size = count(each.nodes, "node")
        lines.append(f"Fault {each.fault}, {size}: {each.directory}/bundle.zip")
    return "\n".join(filter(None, lines))
