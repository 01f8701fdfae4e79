"""Whole batches, with real runtimes and real processes."""

import contextlib
import json
import math
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest
from onnx import numpy_helper

from benchmarks import batch_soak as soak
from onnxreduce._batch import folder, night, wording
from onnxreduce._batch.local import Local
from onnxreduce._batch.manifest import from_manifest
from onnxreduce._batch.plan import from_paths
from onnxreduce._batch.record import Record
from onnxreduce._batch.summary import Summary
from onnxreduce._cli.batch import _SPELLINGS
from onnxreduce._core.errors import InputError
from onnxreduce._core.failure import Difference, Failure
from onnxreduce._core.words import strict_json
from tests.helpers import COMMAND, cli, ort_faults, parsed, report

posix = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and limits")
ODD_NAME = "<img src=x>&\x1b[2J"
ORT = {"target": "onnxruntime"}


def run(jobs, out, **settings):
    """A batch in this process: its summary, and each turn's job and state, in order."""
    turns = []
    with contextlib.closing(Local(jobs, 1, [])) as place:
        summary = night.Night(
            jobs, out, place, on_turn=lambda each: turns.append((each.name, each.state)), **settings
        ).run()
    return summary, turns


def states(out):
    return {job["name"]: job["state"] for job in soak.read_summary(out)["jobs"]}


def is_running(out):
    return folder.status(out).state == "running"


def wait_for(condition, process):
    while True:
        with contextlib.suppress(OSError):
            if condition():
                return
        assert process.poll() is None
        time.sleep(0.05)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    home = tmp_path_factory.mktemp("mixed")
    manifest = soak.mixed_models(
        home, healthy=1, faults=["transpose_matvec"], repeats=2, corrupt=1, crashing=1, hanging=0
    )
    text = manifest.read_text().replace("[defaults]", "[defaults]\ndiagnose = false")
    odd = f'[[models]]\npath = "models/corrupt0.onnx"\nname = {json.dumps(ODD_NAME)}'
    manifest.write_text(f"{text}\n{odd}")
    return manifest, home / "out", cli("batch", manifest, "-o", home / "out", "-j", 2, expect=1)


@ort_faults
class TestAMixedBatch:
    def test_repros_of_one_fault_are_grouped(self, mixed):
        _, out, done = mixed
        summary = soak.read_summary(out)
        assert summary["counts"] == {"reduced": 3, "bad-model": 1, "passes": 1}
        assert [(f["jobs"], f["repro"]["operators"]) for f in summary["faults"]] == [
            (["models/transpose_matvec0", "models/transpose_matvec1"], ["Transpose", "MatMul"]),
            (["models/crashing0"], ["Sinh"]),
        ]
        assert "3 of 5 jobs failed, from 2 faults" in done.stdout
        assert "not a readable ONNX model" in done.stdout

    def test_a_reduction_does_not_repeat_the_first_check(self, mixed):
        best = soak.read_summary(mixed[1])["faults"][0]["repro"]
        assert report(mixed[1] / best["directory"])["resumed_checks"] == 1

    def test_the_second_model_with_a_fault_gets_the_firsts_repro(self, mixed):
        _, out, _ = mixed
        _, first, second, *_ = soak.read_summary(out)["jobs"]
        (own,), (copy,) = first["repros"], second["repros"]
        assert (copy["reduced_from"], copy["fault"]) == (first["name"], own["fault"])
        bundles = [(out / each["directory"] / "bundle.zip").read_bytes() for each in (own, copy)]
        assert own["directory"] != copy["directory"] and bundles[0] == bundles[1]

    def test_the_page_links_to_real_files_and_names_stay_text(self, mixed):
        _, out, done = mixed
        page = (out / "summary.html").read_text(encoding="utf-8")
        links = re.findall(r'href="([^#"]+)"', page)
        assert sum(link.endswith("bundle.zip") for link in links) == 5
        assert all((out / link).is_file() for link in links)
        assert "&lt;img" in page and "<img" not in page
        assert "\x1b" not in done.stdout + done.stderr

    def test_junit(self, mixed):
        suite = ElementTree.parse(mixed[1] / "junit.xml").find("testsuite")
        counts = [suite.get(each) for each in ("tests", "failures", "errors", "skipped")]
        assert counts == ["5", "4", "0", "0"]
        assert suite.find("testcase/failure[@type='bad-model']/..").get("name") == ODD_NAME.replace(
            "\x1b", "?"
        )

    def test_status_repeats_the_summary(self, mixed):
        done = cli("status", mixed[1], "--json", expect=1)
        assert json.loads(done.stdout) == soak.read_summary(mixed[1])

    def test_verify_tells_fixed_from_failing(self, mixed):
        manifest, out, _ = mixed
        check = [sys.executable, manifest.with_name("check.py"), "{model}"]
        done = cli("verify", out, "--json", "--opt-level", 0, "--check", *check, expect=1)
        outcomes = [each["outcome"] for each in json.loads(done.stdout)["repros"]]
        assert outcomes == ["fixed", "fixed", "still-fails"]

    def test_verify_takes_one_bundle(self, mixed):
        bundle = mixed[1] / "jobs" / "models+transpose_matvec0" / "bundle.zip"
        assert "same failure" in cli("verify", bundle, expect=1).stdout

    def test_a_model_that_was_only_copied_keeps_its_repro(self, mixed, tmp_path):
        manifest, out, _ = mixed
        shutil.copytree(out, tmp_path / "out")
        job = from_manifest(manifest, {}, out, _SPELLINGS)[1]
        model = shutil.copy(job.model, tmp_path)
        _, turns = run([replace(job, model=Path(model))], tmp_path / "out")
        assert turns == [(job.name, "fails"), (job.name, "reduced")]
        assert not (tmp_path / "out" / job.folder / "previous").exists()

    def test_a_deleted_result_is_made_again(self, mixed, tmp_path):
        manifest, out, _ = mixed
        shutil.copytree(out, tmp_path / "out", ignore=shutil.ignore_patterns("*matvec1"))
        jobs = from_manifest(manifest, {}, out, _SPELLINGS)
        records = night.resumed_records(jobs, tmp_path / "out")
        left = [name for name, record in records.items() if not record.finished]
        assert left == ["models/transpose_matvec1", "models/crashing0", ODD_NAME]  # It has a check.

    @posix
    @pytest.mark.slow
    def test_killed_and_resumed_it_ends_the_same(self, mixed):
        manifest, unbroken, _ = mixed
        out = unbroken.with_name("broken")
        for number, moment in (
            (signal.SIGKILL, lambda: "fails" in states(out).values()),
            (signal.SIGTERM, lambda: is_running(out) and any(out.glob("jobs/*/repro.onnx"))),
            (signal.SIGKILL, lambda: "reduced" in states(out).values()),
        ):
            batch = soak.start(manifest, out, "-j", 1)
            wait_for(moment, batch)
            batch.send_signal(number)
            assert batch.wait() == (3 if number == signal.SIGTERM else -number)
            assert not soak.survivors(out)
            summary = folder.status(out)
            assert (summary.state, summary.counts["running"]) == ("unfinished", 0)
        assert soak.start(manifest, out, "-j", 2).wait() == 1
        assert soak.findings(out) == soak.findings(unbroken)
        assert not soak.survivors(out) and not soak.leftovers(out)


def test_finished_jobs_are_skipped_and_changed_ones_run_again(tmp_path):
    network = parsed("g (float[64] x) => (float[64] y) { y = Add(x, w) }")
    network.model.graph.initializer.append(numpy_helper.from_array(network.inputs["x"], "w"))
    onnx.save(
        network.model,
        tmp_path / "a.onnx",
        save_as_external_data=True,
        size_threshold=0,
        location="w.bin",
    )
    soak.chain("Relu").save(tmp_path, "b")

    def ran(**flags):
        jobs = from_paths([str(tmp_path)], ORT | flags, tmp_path / "out")
        summary, turns = run(jobs, tmp_path / "out")
        assert summary.exit_code == 0
        return sorted(name for name, _ in turns)

    assert ran() == ["a", "b"]
    assert ran(max_time=600) == []
    (tmp_path / "w.bin").write_bytes(bytes(256))
    assert ran() == ["a"]
    jobs = from_paths([str(tmp_path)], ORT | {"atol": 1}, tmp_path / "out")
    assert not any(each.finished for each in night.resumed_records(jobs, tmp_path / "out").values())


@posix
@pytest.mark.slow
def test_a_segfault_a_kill_and_a_hang_cost_one_job_each(tmp_path, monkeypatch):
    soak.chain("Relu").save(tmp_path)
    (tmp_path / "loaders.py").write_text(
        "import ctypes, os, time\n"
        "def segfault(): ctypes.string_at(0)\n"
        "def killed(): os.kill(os.getpid(), 9)\n"
        "def hang(): time.sleep(3600)\n"
    )
    (tmp_path / "batch.toml").write_text(
        "".join(
            f'[matrix.{f}]\ndata-loader-script = "loaders.py:{f}"\n'
            for f in ("segfault", "killed", "hang")
        )
        + 'max-time = "2s"\n[matrix.healthy]\n[[models]]\npath = "model.onnx"'
    )
    monkeypatch.setattr(night, "GRACE_SECONDS", 1)
    out = tmp_path / "out"
    summary, turns = run(from_manifest(tmp_path / "batch.toml", ORT, out, _SPELLINGS), out)
    assert [state for _, state in turns] == ["error", "error", "out-of-time", "passes"]
    assert "SIGSEGV" in summary.records["model@segfault"].error
    assert "SIGKILL" in summary.records["model@killed"].error
    assert summary.exit_code == 3
    assert not list(out.rglob(".scratch"))


@posix
def test_a_job_that_cannot_write_costs_that_job_alone(tmp_path):
    parsed("g (float[2] x) => (float[2] y) { y = Relu(x) }").save(tmp_path, "small")
    large = parsed("g (float[1000000] x) => (float[1000000] y) { y = Add(x, w) }")
    large.model.graph.initializer.append(numpy_helper.from_array(large.inputs["x"], "w"))
    large.save(tmp_path, "large")
    out = tmp_path / "out"
    command = [*COMMAND, "batch", tmp_path, "-o", out, "--target", "onnxruntime"]
    limited = ["sh", "-c", 'ulimit -f 1000; exec "$@"', "sh", *command]
    done = subprocess.run(limited, capture_output=True, text=True)
    assert done.returncode == 4 and "1 of 2 jobs could not be checked" in done.stdout
    assert states(out) == {"large": "error", "small": "passes"}
    summary, turns = run(from_paths([str(tmp_path)], ORT, out), out)
    assert (turns, summary.exit_code) == ([("large", "passes")], 0)


@posix
@pytest.mark.slow
def test_a_running_batch_shows_its_progress_and_ends_with_a_partial_repro(tmp_path):
    model, _ = soak.chain("Relu", "Sinh", "Neg", "Relu", "Neg", "Relu").save(tmp_path)
    # Fails on any model with Sinh, and stalls on the smallest, so the reduction never ends.
    (tmp_path / "check.sh").write_text(
        'grep -q Sinh "$1" || exit 0\ngrep -q -e Relu -e Neg "$1" && exit 1\n'
        f"touch {tmp_path}/stalled; sleep 3600"
    )
    out, check = tmp_path / "out", f"sh {tmp_path}/check.sh {{model}}"
    batch = soak.start(model, out, "--repeats", 1, "--check", check)
    wait_for(
        lambda: (
            (tmp_path / "stalled").exists()
            and "nodes" in soak.read_summary(out)["jobs"][0]["progress"]
        ),
        batch,
    )
    assert "still running" in cli("status", out, expect=3).stdout
    assert "Another batch" in cli("batch", model, "-o", out, expect=2).stderr
    batch.send_signal(signal.SIGINT)
    assert batch.wait() == 3
    assert states(out) == {"model": "partial"}
    assert not soak.survivors(out)

    # However little of the next night is left, that repro stays; the deadline ends the stall.
    jobs = from_paths([str(model)], {"check": check, "repeats": 1}, out)
    for seconds in (0.5, 3):
        summary, _ = run(jobs, out, deadline=time.time() + seconds)
        (fault,) = summary.faults
        assert (summary.exit_code, fault.best.minimal) == (3, False)
        assert report(out / fault.best.directory)["verified"]


def test_status_of_something_else(tmp_path):
    assert "not the folder of a batch" in cli("status", tmp_path, expect=2).stderr


@pytest.mark.parametrize("damage", [{"seconds": "1.5"}, {"original_nodes": "3"}, {"state": "?"}])
def test_a_damaged_summary_is_called_so(tmp_path, damage):
    record = Record(name="a", model="a.onnx", directory="jobs/a", options={})
    stored = Summary(state="finished", started="", updated="", records={"a": record}).to_json()
    with folder.claim(tmp_path):
        (tmp_path / folder.SUMMARY).write_text(json.dumps(stored))
    assert folder.status(tmp_path).records == {"a": record}
    stored["jobs"][0] |= damage
    (tmp_path / folder.SUMMARY).write_text(json.dumps(stored))
    with pytest.raises(InputError, match="missing or damaged"):
        folder.status(tmp_path)


def test_a_summary_with_an_infinite_error_is_whole(tmp_path):
    difference = Difference(1.0, 1.0, math.inf, math.inf, math.nan, 1.0)
    failure = Failure("values", "wrong values", "far off", difference=difference)
    record = Record(name="a", model="a.onnx", directory="jobs/a", options={}, failure=failure)
    summary = Summary(state="finished", started="", updated="", records={"a": record})
    with folder.claim(tmp_path):
        (tmp_path / folder.SUMMARY).write_text(strict_json(summary.to_json()))
    assert float(folder.status(tmp_path).records["a"].failure.difference.rel_l2) == math.inf


@pytest.mark.parametrize("build_only", [False, True])
def test_a_summary_says_so_if_a_pass_is_only_a_build(build_only):
    options = {"build_only": build_only}
    record = Record(name="a", model="a.onnx", directory="jobs/a", options=options, state="passes")
    summary = Summary(state="finished", started="", updated="", records={"a": record})
    assert (
        wording.advice(summary)
        == "--build-only does not check values, so 1 job may still give wrong ones." * build_only
    )
