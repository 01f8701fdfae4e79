"""report.md, report.json and the bundle."""

import getpass
import json
import math
import os
import re
import shutil
import socket
import tracemalloc
import zipfile
from dataclasses import fields, replace

import numpy as np
import pytest
from markdown_it import MarkdownIt

import onnxreduce
from onnxreduce._core.failure import Failure
from onnxreduce._core.files import OF_A_REPRO, REPORTS
from onnxreduce._core.results import Diagnosis, Experiment, Result, Workaround
from onnxreduce._report import bundle, write
from onnxreduce._report.privacy import Scrubber
from tests.helpers import ROOT, parsed, report
from tests.report.reports import ORT, RTX, chain, hostile, publish, read, tensorrt

TEMPLATES = {
    "TensorRT": (
        tensorrt("10.16.0.72"),
        "## Description|## Environment|**TensorRT Version**: 10.16.0.72|**NVIDIA GPU**: NVIDIA L4"
        "|**NVIDIA Driver Version**: 570.86|**CUDA Version**: 12.8|**CUDNN Version**"
        "|Operating System|Baremetal or Container|## Relevant Files|**Model link**"
        "|## Steps To Reproduce|**Commands or scripts**|Have you tried|other frameworks?** Yes",
    ),
    "TensorRT-RTX": (
        RTX,
        "# [BUG] |**Describe the bug**|**Steps to reproduce**|**Expected behavior**"
        "|**Environment**|TensorRT-RTX version**: 1.4.0.76|GPU**: NVIDIA L4|Operating system"
        "|CUDA version|CPU architecture**: x86_64|**Additional context**",
    ),
    "ONNX Runtime": (
        ORT,
        "### Describe the issue|### To reproduce|### Platform\n\nLinux|### OS Version"
        "|### ONNX Runtime Installation|Commit ID\n\n1.32.0|### ONNX Runtime API"
        "|### Architecture\n\nX64|### Execution Provider\n\nDefault CPU",
    ),
}


def members(folder):
    with zipfile.ZipFile(folder / "bundle.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def wordy(text, times=1):
    """Fields of a result that say `text` wherever they can."""
    experiment = Experiment(
        name="x", question=text, outcome="confirmed", evidence=text, data={"log": [text]}
    )
    diagnosis = Diagnosis(
        verdict="runtime-bug",
        summary=text,
        experiments=(experiment,) * times,
        workarounds=(Workaround(description=text, verified=True),) * times,
    )
    return {
        "failure": Failure("error", "run error: #", text, "run"),
        "diagnosis": diagnosis,
        "notes": (text,) * times,
        "anonymization": {"replaced": [text] * times, "remains": [text] * times},
    }


@pytest.mark.parametrize("tracker", TEMPLATES)
def test_issue_has_the_fields_of_its_tracker_in_order(tmp_path, tracker):
    target, parts = TEMPLATES[tracker]
    publish(tmp_path, target=target, diagnosis=Diagnosis(verdict="runtime-bug", summary="Why."))
    text = read(tmp_path)
    what, graph, _, command, verdict, values = text.split("\n\n")[2:8]
    assert "disagrees with unoptimised ONNX Runtime 1.32.0 on the output 'y'" in what
    assert "y: float[N,3] = Neg(x)  # neg" in graph and command == "```sh\npython repro.py\n```"
    assert verdict == "**Likely a runtime bug.** Why." and len(values.splitlines()) == 2 + 6
    assert "Removing any one node" in text and "2 of 2 builds" in text
    for part in parts.split("|"):
        assert part in text
        text = text[text.index(part) :]


@pytest.mark.parametrize(
    ("verdict", "target", "title", "heading"),
    [
        ("unsupported", RTX, "[Feature Request] TensorRT-RTX 1.4.0.76 does not", "## Description"),
        ("unsupported", tensorrt("10.16.0"), "[Feature Request] ", "## Description"),
        ("unsupported", ORT, "[Feature Request] ", "### Describe the feature request"),
        ("precision-loss", RTX, "Parse error in", "## Description"),
        ("model-problem", RTX, "Parse error in", "## Description"),
        ("unknown", RTX, "Parse error in", "**Describe the bug**"),
    ],
)
def test_only_a_bug_is_called_one(tmp_path, verdict, target, title, heading):
    failure = Failure("error", "", "INVALID_NODE in f: Zero points are not supported. So.", "parse")
    publish(
        tmp_path, target=target, failure=failure, diagnosis=Diagnosis(verdict=verdict, summary="")
    )
    first, second, _ = read(tmp_path).split("\n\n", 2)
    assert first.startswith(f"# {title}") and first.endswith(": Zero points are not supported")
    assert second == heading


def test_a_title_has_no_escapes_as_an_issue_would_show_them(tmp_path):
    failure = Failure("error", "", "INVALID_NODE in f: dims[0] > 0 for @me and `<b>`", "parse")
    publish(tmp_path, target=RTX, failure=failure)
    assert read(tmp_path).splitlines()[0].endswith(": `dims[0] >` 0 for `@me` and `'<b>'`")


def test_an_errors_title_closes_its_bracket_and_the_originals_message_is_given(tmp_path):
    failure = Failure("error", "", "Internal Error (Assertion was not met. Input t1)", "build")
    own = Failure("error", "", "Internal Error (Assertion was not met. Input scales)", "build")
    publish(tmp_path, target=RTX, failure=failure, original_failure=own)
    assert read(tmp_path).splitlines()[0].endswith("(Assertion was not met)")
    assert own.message in read(tmp_path)


def test_many_values_get_figures(tmp_path):
    right = np.ones((20, 3))
    publish(tmp_path, expected={"y": right}, actual={"y": -right})
    assert "| 2 | -1.000000 | 100% |" in read(tmp_path)


def test_what_was_ruled_out_and_the_files_are_folded(tmp_path):
    experiments = tuple(
        Experiment(name="x", question="?", outcome=outcome, evidence=f"It is {outcome}.")
        for outcome in ("ruled-out", "confirmed", "untested")
    )
    publish(tmp_path, diagnosis=Diagnosis(verdict="unknown", summary="", experiments=experiments))
    for name in ("report.md", "report.html"):
        whole = read(tmp_path, name)
        unfolded = re.sub("(?s)<details.*?</details>", "", whole)
        assert "It is confirmed." in unfolded
        for hidden in ("It is ruled-out.", "It is untested.", "expected.npz"):
            assert hidden in whole and hidden not in unfolded


def test_the_local_page_links_to_each_further_fault(tmp_path):
    second = replace(publish(tmp_path), directory=tmp_path / "faults" / "2")
    publish(tmp_path, further=(second,))
    assert '<a href="faults/2/report.html">Wrong values' in read(tmp_path, "report.html")
    assert b"href" not in members(tmp_path)["report.html"]


def test_partial_result_does_not_claim_to_be_minimal(tmp_path):
    publish(tmp_path, status="partial", minimal=False, failed_builds=3, builds=8)
    for name in ("report.md", "report.html"):
        text = read(tmp_path, name)
        assert (
            "stopped early" in text
            and "3 of 8 builds" in text
            and "Removing any one node" not in text
        )


@pytest.mark.parametrize("filler", ["word ", "@a*", "```\n", "\x1b"])
def test_issue_fits_github_whatever_goes_in(tmp_path, filler):
    parts = wordy(filler * 3000, times=12)
    parts["diagnosis"] = replace(parts["diagnosis"], fusions=((filler * 50,) * 20,) * 50)
    publish(tmp_path, chain(3000, inputs=60), target=tensorrt("10.16.0"), **parts)
    text = read(tmp_path)
    assert len(text) <= 65_536
    assert "lines more in repro.onnx" in text and "output y" in text
    assert "## Steps To Reproduce" in text


def test_text_from_a_model_stays_text(tmp_path):
    attack = "\n```\n# H <img src=x> [a](http://e.test) @someone #12 *b* \x1b[2J\u202e"
    network = hostile(attack)
    for parts in (wordy(attack), {"expected": {f"y{attack}": np.zeros((2, 3))}}):
        actual = {f"y{attack}": np.ones((2, 3))}
        publish(tmp_path, network, target=RTX, actual=actual, **parts)
        text = read(tmp_path)
        tokens = MarkdownIt().enable("table").parse(text)
        inline = [child for token in tokens for child in token.children or ()]
        assert [token.tag for token in tokens if token.type == "heading_open"] == ["h1"]
        assert not {"html_inline", "link_open", "em_open"} & {token.type for token in inline}
        for fold in (token.content for token in tokens if token.type == "html_block"):
            assert re.fullmatch(r"<details><summary>[\w ,.']+</summary>\s|</details>\s", fold)
        prose = "".join(token.content for token in inline)
        # A long name stands in the legend, which is a code block.
        blocks = "".join(token.content for token in tokens if token.type == "fence")
        assert "<img src=x>" in (blocks if "expected" in parts else prose)
        # Only the title may keep these in a code span, as it can have no escapes.
        spans = [token for token in tokens[1].children if token.type == "code_inline"]
        linked = "".join(e.content for e in inline if not any(e is span for span in spans))
        assert not any(x in linked for x in ("@some", "#12", "://"))
        assert "\x1b" not in text and "\u202e" not in text
        compile(read(tmp_path, "repro.py"), "repro.py", "exec")


def test_json_is_strict_and_documented(tmp_path):
    data = {"ratio": math.nan, "range": np.array([-np.inf, 1]), "count": np.int64(2)}
    experiment = Experiment(name="x", question="?", outcome="untested", evidence="", data=data)
    first = publish(tmp_path)
    publish(
        tmp_path,
        diagnosis=Diagnosis(verdict="unknown", summary="", experiments=(experiment,)),
        further=(replace(first, directory=tmp_path / "faults" / "2"),),
    )
    found = json.loads(read(tmp_path, "report.json"), parse_constant=pytest.fail)
    assert (found["format"], found["version"]) == ("onnxreduce-report", 1)
    assert (found["directory"], found["further"][0]["directory"]) == (".", "faults/2")
    assert found["criterion"]["rel_l2"] == 0.005
    assert found["diagnosis"]["experiments"][0]["data"] == {
        "ratio": "NaN",
        "range": ["-Infinity", 1],
        "count": 2,
    }
    manual = read(ROOT / "docs", "formats.md")
    nested = [*found["failure"], *found["failure"]["difference"], *found["criterion"]]
    keys = [*found, *nested, *(each.name for each in fields(Result))]
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_bundle_holds_what_the_commands_read_and_never_the_whole_model(tmp_path):
    for name in ("workaround.onnx", "timing.cache", "passing.onnx", "passing.npz"):
        (tmp_path / name).write_bytes(b"x")
    publish(tmp_path, target=tensorrt("10.16.0"), log="verbose")
    assert set(members(tmp_path)) == {
        *("repro.onnx", "inputs.npz", "expected.npz", "actual.npz", "inputs.json", "input_0.bin"),
        *("passing.onnx", "passing.npz", "timing.cache", "build.log", "commands.txt", "repro.py"),
        *("report.md", "report.html", "report.json"),
    }
    assert set(os.listdir(tmp_path)) <= {*OF_A_REPRO, *REPORTS}


def test_bundle_names_no_user_host_or_local_path(tmp_path, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "jdoe")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpubox7.corp.test")
    secret = tmp_path / "secret project" / "inner"
    secret.mkdir(parents=True)
    text = (
        f"jdoe@gpubox7 read '{secret}/m.onnx', {secret} and C:\\Users\\x\\secret\\m.onnx "
        "at /onnxruntime_src/graph.cc:12"
    )
    options = {"check": ["python", f"--config={secret}/a b.toml", "{model}"]}
    result = publish(tmp_path / "out", log=text, options=options, **wordy(text))
    found = members(tmp_path / "out")
    for name, data in found.items():
        for private in ("jdoe", "gpubox7", "secret", "project", str(tmp_path)):
            assert private.encode() not in data, (name, private)
    assert found["build.log"].decode() == (
        "<user>@<host> read '<path>/m.onnx', <path> and <path>/m.onnx "
        "at /onnxruntime_src/graph.cc:12"
    )
    assert result.notes == (text,), "the caller's own result keeps its paths"


def test_names_that_look_like_local_paths_are_kept():
    text = "node /usr/Conv: cannot read /usr/lib/x.so"
    assert Scrubber(["/usr/Conv"], []).text(text) == "node /usr/Conv: cannot read <path>/x.so"


def test_large_bundle_gets_a_note_and_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "_DEFLATED_BYTES", 1 << 20)
    monkeypatch.setattr(write, "repro", lambda *_: None)
    with (tmp_path / "repro.onnx.data").open("wb") as file:
        file.truncate(60_000_000)
    tracemalloc.start()
    result = publish(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000_000
    assert "60 MB" in result.notes[-1] and "25 MB" in result.notes[-1]
    assert report(tmp_path)["notes"] == list(result.notes)
    assert result.notes[-1] in read(tmp_path)


def test_full_disk_costs_only_the_bundle(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    assert "no room for bundle.zip" in publish(tmp_path).notes[0]
    assert report(tmp_path)["verified"] and not (tmp_path / "bundle.zip").exists()


def test_healthy_model_gets_a_summary_and_no_bundle(tmp_path):
    healthy = parsed("g (float[2] x) => (float[2] y) { y = Relu(x) }")
    onnxreduce.reduce(healthy.model, healthy.inputs, output_dir=tmp_path, target="onnxruntime")
    assert "The model does not fail" in read(tmp_path)
    assert report(tmp_path)["status"] == "passes" and not (tmp_path / "bundle.zip").exists()
