import contextlib
import functools
import gc
import json
import os

import pytest

from benchmarks.networks import fixture
from onnxreduce._core.errors import SetupError
from onnxreduce._core.options import Options
from onnxreduce._core.side import Side
from onnxreduce._graph import protos, provenance
from onnxreduce._graph.case import Case
from onnxreduce._session.opening import open_session
from onnxreduce._setup.doctor import describe
from tests.helpers import ROOT
from tests.runners import bindings
from tests.warm_workers import WarmWorkers


@functools.cache
def _tensorrt():
    with contextlib.suppress(SetupError):
        return describe(Side("tensorrt"))


def pytest_collection_finish():
    # Else every full collection walks all modules and test cases again.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _tensorrt():
        pytest.skip("needs TensorRT and a GPU")


@pytest.fixture(scope="session")
def warm_workers(tmp_path_factory):
    with contextlib.closing(WarmWorkers(tmp_path_factory.mktemp("workers"))) as workers:
        yield workers


@pytest.fixture(autouse=True)
def share_workers(request, monkeypatch, warm_workers):
    if request.path.name != "test_workers.py":
        monkeypatch.setattr("onnxreduce._run.workers.Worker", warm_workers.start)


@pytest.fixture(autouse=True)
def time_briefly(request, monkeypatch):
    """Steady latencies would be most of what a test of `fix` costs, on every core."""
    if request.path.name != "test_latency.py":
        monkeypatch.setattr("onnxreduce._fix.latency._SECONDS", 0)


@pytest.fixture(scope="session")
def source_of():
    """Turns a network into a source to carve, with one warm reference for all tests."""
    first = fixture("transpose_matvec")
    with open_session(first.model, None, Options(target="onnxruntime")) as session:

        def source(net, **more):
            model = protos.copy(net.model)
            provenance.mark_all(model)
            return session.sides.source(Case(model, net.inputs, **more))

        yield source


@pytest.fixture
def classic(tmp_path, monkeypatch):
    """Makes a release's stand-in the `tensorrt` of new processes. Returns a reader of its log."""

    def install(release, **variables):
        if not (folder := bindings.folder_of(release)):
            pytest.skip("needs TensorRT's bindings: python -m tests.runners.bindings")
        log, stand_in = tmp_path / "builds.log", ROOT / "tests" / "runners" / "classic_stand_in"
        monkeypatch.setenv("PYTHONPATH", f"{stand_in}{os.pathsep}{folder}", os.pathsep)
        for name, value in {"LOG": str(log), **variables}.items():
            monkeypatch.setenv(f"STAND_IN_{name}", value)
        return lambda: [json.loads(line) for line in log.read_text().splitlines()]

    return install
