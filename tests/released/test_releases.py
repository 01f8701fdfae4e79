"""What was written with an earlier release, or against it, still works.

Each archive in `released/` is from that release's `archive.py`. Those before 0.2.0 have no fix and
no bisection.
"""

import json
import sys
import zipfile

import pytest

import onnxreduce
from onnxreduce._run.journal import _RULES
from onnxreduce._session.session import Session
from tests.helpers import ROOT, cli, operators, ort_faults, report
from tests.released.interface import interface

ARCHIVES = sorted((ROOT / "tests" / "released").glob("*.zip"))
SINCE_0_2 = [path for path in ARCHIVES if not path.stem.startswith("0.1.")]


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def old(request, tmp_path):
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(tmp_path)
    return tmp_path


def test_every_flag_argument_and_field_is_still_there(old):
    assert set((old / "interface.txt").read_text().splitlines()) - set(interface()) == set()


@pytest.mark.parametrize("path", ["run", "run/bundle.zip"])
def test_a_repro_replays(old, path):
    assert "the same failure" in onnxreduce.verify(old / path).notes[0]


def on_the_machine_of(before, monkeypatch):
    machine = {**before["environment"], "onnxreduce": onnxreduce.__version__}
    monkeypatch.setattr(Session, "environment", machine)


def test_a_run_goes_on_from_its_journal(old, monkeypatch):
    before, nodes = report(old / "run"), operators(old / "run")
    on_the_machine_of(before, monkeypatch)
    model, inputs = old / "fp16_layernorm.onnx", old / "fp16_layernorm.npz"
    result = onnxreduce.reduce(model, inputs, output_dir=old / "run", target="onnx-reference")
    assert result.resumed_checks == before["checks"] and operators(old / "run") == nodes
    assert set(before) <= set(report(old / "run"))
    # The search may change, but a cut with other bytes would find no answer in the journal.
    assert result.checks < 1.5 * before["checks"]


@pytest.mark.parametrize("old", SINCE_0_2, ids=lambda path: path.stem, indirect=True)
def test_a_fix_goes_on_from_its_journal(old, monkeypatch):
    before = report(old / "fix")
    first_check = json.loads((old / "fix" / "journal.jsonl").read_text().splitlines()[0])
    on_the_machine_of(before, monkeypatch)
    model, inputs = old / "fp16_layernorm.onnx", old / "fp16_layernorm.npz"
    result = onnxreduce.fix(model, inputs, output_dir=old / "fix", target="onnx-reference")
    assert result.status == "fixed" and not (old / "fix" / "previous").exists()
    checks = before["checks"]
    if first_check.get("rules") != _RULES:
        # All of its checks were of the whole model, and newer rules make each of those once more.
        checks += before["checks"] + len(result.further_inputs)
    assert set(before) <= set(report(old / "fix")) and result.checks == checks


@ort_faults
@pytest.mark.parametrize("old", SINCE_0_2, ids=lambda path: path.stem, indirect=True)
def test_a_bisected_bundle_replays_and_takes_a_new_table(old):
    assert onnxreduce.verify(old / "bisected" / "bundle.zip").fails
    cli("bisect", old / "bisected", "--python", sys.executable, expect=0)
    assert (old / "bisected" / "report.md").read_text("utf-8").count("Other releases") == 1


def test_this_release_has_an_archive():
    assert onnxreduce.__version__ in [path.stem for path in ARCHIVES]


def test_a_batch_opens_replays_and_goes_on(old):
    night = old / "night"
    stored = json.loads((night / "summary.json").read_text(encoding="utf-8"))
    assert json.loads(cli("status", night, "--json", expect=1).stdout) == stored
    replays = json.loads(cli("verify", night, "--json", expect=1).stdout)["repros"]
    assert [each["outcome"] for each in replays] == ["still-fails"]
    again = json.loads(cli("batch", old / "nightly.toml", "-o", night, "--json", expect=1).stdout)
    assert [each["fault"] for each in again["faults"]] == [stored["faults"][0]["fault"]]
