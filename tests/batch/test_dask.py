"""A batch on a real Dask scheduler and workers, all on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks import batch_soak as soak
from tests.batch.test_batch import posix, states, wait_for
from tests.helpers import cli, ort_faults

pytest.importorskip("distributed")
pytestmark = posix

# Notes which worker runs it, and stalls on the first worker that comes here.
LOADER = """
import os, time, numpy as np
def load_data():
    with open(os.environ["WHO"], "a") as file:
        print(os.getppid(), file=file)
    if len(open(os.environ["WHO"]).readlines()) == 1:
        time.sleep(3600)
    return {"t0": np.ones((2, 4), np.float32)}
def kill_the_worker():
    os.kill(os.getppid(), 9)
"""


@pytest.fixture
def dask(tmp_path):
    """Starts a scheduler or a worker."""
    started = []
    environment = {
        **os.environ,
        "WHO": str(tmp_path / "who"),
        soak.MARK: str(tmp_path / "out"),
        "DASK_TEMPORARY_DIRECTORY": str(tmp_path),
        "DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1",
    }

    def start(role):
        flags = ["--port", "0"] if role == "scheduler" else ["--no-nanny", "--nthreads", "1"]
        flags += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        flags += ["--scheduler-file", tmp_path / "scheduler.json"]
        started.append(
            subprocess.Popen([sys.executable, "-m", "dask", role, *flags], env=environment)
        )
        return started[-1]

    (tmp_path / "loader.py").write_text(LOADER)
    soak.chain("Relu").save(tmp_path, "healthy")
    scheduler = start("scheduler")
    wait_for(lambda: (tmp_path / "scheduler.json").read_text().endswith("}"), scheduler)
    yield start
    for process in started:
        process.kill()
        process.wait()


@contextlib.contextmanager
def batch_of(home, manifest, scheduler):
    (home / "batch.toml").write_text(f'[defaults]\ntarget = "onnxruntime"\n{manifest}')
    batch = soak.start(home / "batch.toml", home / "out", "--scheduler", scheduler)
    try:
        yield batch
    finally:
        batch.kill()
        batch.wait()


@ort_faults
@pytest.mark.slow
def test_a_killed_workers_job_moves_to_the_other(tmp_path, dask):
    workers = {worker.pid: worker for worker in (dask("worker"), dask("worker"))}
    soak.padded("transpose_matvec", 1).save(tmp_path, "failing")
    manifest = '[[models]]\npath = "*.onnx"\n[[models]]\npath = "healthy.onnx"\n'
    manifest += 'data-loader-script = "loader.py"'
    address = json.loads((tmp_path / "scheduler.json").read_text())["address"]
    with batch_of(tmp_path, manifest, address) as batch:
        wait_for((tmp_path / "who").read_text, batch)
        victim = workers.pop(int((tmp_path / "who").read_text()))
        victim.kill()
        assert batch.wait() == 1
    assert states(tmp_path / "out") == {"failing": "reduced", "healthy": "passes"}
    assert (tmp_path / "who").read_text().split() == [str(victim.pid), *map(str, workers)]
    assert not any(
        "onnxreduce" in " ".join(each.cmdline()[1:]) for each in soak.survivors(tmp_path / "out", 0)
    )
    assert not soak.leftovers(tmp_path / "out")


@pytest.mark.slow
def test_a_job_that_kills_every_worker_is_given_up(tmp_path, dask):
    dask("worker")
    dask("worker")
    manifest = '[[models]]\npath = "healthy.onnx"\ndata-loader-script = "loader.py:kill_the_worker"'
    with batch_of(tmp_path, manifest, tmp_path / "scheduler.json") as batch:
        assert batch.wait() == 4
    assert "Dask gave up" in soak.read_summary(tmp_path / "out")["jobs"][0]["error"]


@ort_faults
@pytest.mark.slow
def test_a_worker_keeps_its_runtimes_and_a_second_night_knows_the_first(tmp_path, dask):
    worker = psutil.Process(dask("worker").pid)
    for number in range(2):
        soak.padded("transpose_matvec", number).save(tmp_path, f"failing{number}")
    for number in range(10):
        soak.chain("Neg").save(tmp_path, f"healthy{number}")
    flags = "--target", "onnxruntime", "--scheduler", tmp_path / "scheduler.json"
    batch, seen = soak.start(tmp_path, tmp_path / "out", *flags), set()
    while batch.poll() is None:
        seen.update(worker.children())
        time.sleep(0.05)
    assert (batch.returncode, len(seen), worker.children()) == (1, 1, [])
    done = cli("batch", tmp_path, "-o", tmp_path / "next", "--baseline", tmp_path / "out", *flags)
    assert done.returncode == 0 and "Nothing new; 1 known fault" in done.stdout
