"""A worker that crashes, hangs or is killed costs one check, and each has its own signature."""

import os
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import onnxreduce
from onnxreduce._judge.signature import signature
from tests.helpers import parsed, slow

# Makes the real NumPy evaluator misbehave at a Sin, and fail in another way at a Cos.
SABOTAGE = """import ctypes, os, signal, sys, time
if "onnx-reference" in sys.orig_argv:
    from onnx.reference.ops import op_cos, op_sin
    original = op_sin.Sin._run
    def sin(self, x):
        {action}
        return original(self, x)
    op_sin.Sin._run = sin
    op_cos.Cos._run = lambda self, x: os.abort()
"""
pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals")


def sabotaged(tmp_path, monkeypatch, action, last="Cos", **options):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE.format(action=action))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    net = parsed(f"g (float[4] x) => (float[4] y) {{ a = Exp(x) b = Sin(a) y = {last}(b) }}")
    options |= {"target": "onnx-reference", "keep_values": True, "diagnose": False}
    return onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("action", "options", "expected"),
    [
        ("ctypes.string_at(0)", {}, "SIGSEGV in run"),
        slow("time.sleep(600)", {"timeout": 2}, "hang in run"),
        ("raise ValueError('bad 0x7f in a')", {}, "run error: ValueError: bad # in #"),
    ],
    ids=["segfault", "hang", "error"],
)
def test_each_way_to_stop_keeps_its_signature(tmp_path, monkeypatch, action, options, expected):
    before = set(psutil.Process().children())
    result = sabotaged(tmp_path, monkeypatch, action, **options)
    assert [node.op_type for node in result.nodes] == ["Sin"]
    assert result.failure.signature == expected
    assert set(psutil.Process().children()) <= before


def test_a_worker_killed_for_memory_is_retried_and_is_no_failure(tmp_path, monkeypatch):
    flag = str(tmp_path / "killed")
    once = f"os.path.exists({flag!r}) or (os.mkdir({flag!r}), os.kill(os.getpid(), 9))"
    assert sabotaged(tmp_path, monkeypatch, once, last="Neg").status == "passes"
    assert os.path.exists(flag)


def test_running_out_of_memory_every_time_is_a_set_up_error(tmp_path, monkeypatch):
    with pytest.raises(onnxreduce.SetupError, match="memory"):
        sabotaged(tmp_path, monkeypatch, "raise MemoryError")


def test_an_input_that_is_also_an_output_arrives_intact():
    net = parsed("g (float[N,3] x) => (int64[2] s, float[N,3] x) { s = Shape(x) }")
    result = onnxreduce.check(net.model, net.inputs, target="onnx-reference")
    assert result.differences["x"].max_abs == 0


def test_a_stop_before_any_result_says_so(tmp_path):
    stop = threading.Event()
    stop.set()
    net = parsed("g (float[4] x) => (float[4] y) { y = Exp(x) }", x=np.ones(4))
    with pytest.raises(onnxreduce.Stopped, match="before there was a result"):
        onnxreduce.reduce(net.model, output_dir=tmp_path, target="onnxruntime", stop=stop)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("node 'conv 1': rank 4 of [1,3,8,8]", "node 'fc': rank 2 of [1,10]", True),
        ("no tactic for {ForeignNode[fc...conv 1]}.", "no tactic for {ForeignNode[/a/b]}.", True),
        ("fc + /b/Relu + out failed", "out failed", True),
        ("cannot fuse fc_token_3", "cannot fuse out.quantized", True),
        ("Conv node 'fc': 'axis' is bad", "Conv node 'fc': 'pads' is bad", False),
        ("Conv node 'fc': unsupported", "Gemm node 'fc': unsupported", False),
    ],
)
def test_signatures_ignore_names_and_numbers_only(first, second, same):
    names = {"conv 1", "fc", "out"}
    assert (signature(first, names) == signature(second, names)) == same


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
def test_a_slow_signal_handler_does_not_make_a_timed_wait_endless():
    script = """if True:
        import signal, sys, time
        from onnxreduce._core.child import Child
        child = Child("onnxreduce._batch.attempt", [], {}, sys.stderr)
        signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.2))
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        sys.exit(child.receive(0.1) is not None)"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
