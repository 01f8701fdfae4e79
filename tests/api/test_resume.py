"""Stopping, killing and resuming a run, and guarding its folder."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import onnxreduce
from benchmarks.networks import Network, fixture
from onnxreduce._setup.demo import encoder
from tests.helpers import COMMAND, cli, operators, ort_faults, report, repro

# Logs each model that it has finished with, and stalls at the call that a file names.
CHECK = """import hashlib, os, sys, time
model = open(sys.argv[1], 'rb').read()
done = open('calls.log').read().split() if os.path.exists('calls.log') else []
if os.path.exists('stall') and len(done) == int(open('stall').read()):
    os.remove('stall')
    open('stalled', 'w').close()
    time.sleep(600)
print(hashlib.sha1(model).hexdigest(), file=open('calls.log', 'a'))
sys.exit(b'layer1/attention/Softmax' in model and b'\\x07Softmax' in model)
"""
posix = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


@pytest.fixture
def job(tmp_path):
    Network(*encoder(np.float32, layers=2)).save(tmp_path)
    (tmp_path / "check.py").write_text(CHECK)
    check = f"'{sys.executable}' -S check.py {{model}}"
    return [
        "reduce",
        "model.onnx",
        "-o",
        "out",
        "--repeats",
        "1",
        "--keep-values",
        "--check",
        check,
    ]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def stalled_run(job, folder, calls):
    (folder / "stall").write_text(str(calls))
    process = psutil.Popen(
        [*COMMAND, *job], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    wait_until((folder / "stalled").exists)
    return process, process.children(recursive=True)


def all_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


@posix
def test_after_kill_9_nothing_lives_on_and_no_check_is_repeated(job, tmp_path):
    process, children = stalled_run(job, tmp_path, calls=9)
    assert "Another run is using" in cli(*job, cwd=tmp_path, expect=2).stderr
    process.kill()
    process.wait()
    wait_until(lambda: all_gone(children))
    assert report(tmp_path / "out")["status"] == "running"
    assert "Softmax" in operators(tmp_path / "out") and len(operators(tmp_path / "out")) < 50
    with (tmp_path / "out" / "journal.jsonl").open("a") as journal:
        journal.write('{"key": "torn')

    cli(*job, cwd=tmp_path, expect=0)
    *searched, _verification = (tmp_path / "calls.log").read_text().split()
    assert len(searched) == len(set(searched))
    assert operators(tmp_path / "out") == ["Softmax"]
    assert report(tmp_path / "out")["resumed_checks"] == 9


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_finishes_with_the_best_so_far(job, tmp_path, name):
    process, children = stalled_run(job, tmp_path, calls=9)
    process.send_signal(getattr(signal, name))
    assert process.wait() == 0
    wait_until(lambda: all_gone(children))
    found = report(tmp_path / "out")
    assert (found["status"], found["verified"], found["minimal"]) == ("partial", True, False)
    assert 1 < len(repro(tmp_path / "out").model.graph.node) < found["original_nodes"]


def run(net, folder, **options):
    options = {"target": "onnxruntime", "diagnose": False, **options}
    return onnxreduce.reduce(net.model, net.inputs, output_dir=folder, **options)


@ort_faults
def test_a_full_disk_costs_nothing_but_the_run(tmp_path, monkeypatch):
    real_open, writes = Path.open, []

    def filling(path, mode="r", *arguments, **keywords):
        if path.name == "journal.jsonl" and mode == "a":
            writes.append(path)
            if len(writes) > 5:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
        return real_open(path, mode, *arguments, **keywords)

    net = fixture("layernorm_pow4")
    with monkeypatch.context() as patch, pytest.raises(onnxreduce.SetupError, match="No space"):
        patch.setattr(Path, "open", filling)
        run(net, tmp_path, jobs=1)
    result = run(net, tmp_path, jobs=1)
    assert (result.resumed_checks, result.status) == (5, "reduced")


@ort_faults
def test_a_different_run_never_reuses_the_journal_and_loses_nothing(tmp_path):
    net = fixture("transpose_matvec")
    first = run(net, tmp_path)
    (tmp_path / "my notes.txt").write_text("mine")
    assert run(net, tmp_path, jobs=2).resumed_checks == first.checks
    assert run(net, tmp_path, opt_level=2).resumed_checks == 0
    net.inputs["x"] = net.inputs["x"] + 1
    assert run(net, tmp_path, opt_level=2).resumed_checks == 0
    net.model.graph.initializer[0].CopyFrom(
        fixture("skip_layernorm_axis").model.graph.initializer[0]
    )
    net.model.graph.initializer[0].name = "v"
    assert run(net, tmp_path, opt_level=2).resumed_checks == 0
    assert [operators(tmp_path / "previous" / n) for n in "123"] == [["Transpose", "MatMul"]] * 3
    assert (tmp_path / "my notes.txt").read_text() == "mine"
    with pytest.raises(onnxreduce.InputError, match="would replace"):
        onnxreduce.reduce(tmp_path / "repro.onnx", output_dir=tmp_path, target="onnxruntime")


def test_someone_elses_folder_is_refused(tmp_path):
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(onnxreduce.InputError, match="did not write"):
        run(fixture("transpose_matvec"), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["report.md"]
