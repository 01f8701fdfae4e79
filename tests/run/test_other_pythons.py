"""A side in a Python that has nothing of ours: another environment, and one behind a real sshd."""

import getpass
import json
import os
import shlex
import signal
import socket
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import onnxreduce
from benchmarks.networks import fixture, spliced
from onnxreduce._hosted import messages
from onnxreduce._run.link import Link
from tests.helpers import COMMAND, ROOT, cli, operators, ort_faults, parsed, report, slow
from tests.other_python import PYTHON, needs_other_python

pytestmark = needs_other_python
SSHD = "/usr/sbin/sshd"
# Makes ONNX Runtime misbehave in a worker, on any model with a Sin.
SABOTAGE = """import ctypes, os, sys, time
if "_hosted.worker" in open("/proc/self/cmdline").read():
    import onnxruntime
    real = onnxruntime.InferenceSession
    def session(model, *rest, **more):
        if isinstance(model, str) and b"Sin" in open(model, "rb").read():
            {action}
        return real(model, *rest, **more)
    onnxruntime.InferenceSession = session
"""
WITH_SIN = parsed("g (float[4] x) => (float[4] y) { a = Exp(x) b = Sin(a) y = Neg(b) }")


@pytest.fixture
def there(tmp_path_factory):
    """The other Python's temporary folder."""
    return tmp_path_factory.mktemp("there")


def python(there, action=""):
    variables = [f"TMPDIR={there}"]
    if action:
        (folder := there.with_name(f"{there.name}-site")).mkdir()
        (folder / "sitecustomize.py").write_text(SABOTAGE.format(action=action))
        variables.append(f"PYTHONPATH={folder}")
    return shlex.join(["env", *variables, str(PYTHON)])


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def workers_in(folder):
    found = psutil.process_iter(["cmdline"])
    return [
        each
        for each in found
        if "_hosted.worker" in (line := " ".join(each.info["cmdline"] or ()))
        and str(folder) in line
    ]


def assert_nothing_stays(there):
    eventually(lambda: not list(there.iterdir()) and not workers_in(there))


def reduce(net, folder, **options):
    options = {"target": "onnxruntime", "output_dir": folder / "out", **options}
    return onnxreduce.reduce(net.model, net.inputs, **options)


@pytest.mark.slow
def test_a_network_is_reduced_and_diagnosed_there_and_its_weights_go_once(
    tmp_path, there, monkeypatch
):
    sent, write = [], Link._write
    monkeypatch.setattr(Link, "_write", lambda *a: (sent.append(a[1].name), write(*a)))
    net = spliced("squeezenet", "transpose_matvec", 0.5)
    result = reduce(net, tmp_path, target_python=python(there))
    assert [node.op_type for node in result.nodes] == ["Transpose", "MatMul"]
    assert (result.attribution, result.diagnosis.verdict) == ("confirmed", "runtime-bug")
    assert sent.count("weights.bin") == 1
    version = subprocess.check_output([PYTHON, "-V"], text=True).split()[1]
    assert result.environment["target"]["version"] == "1.19.2"
    assert result.environment["python"] == version
    texts = (path.read_text() for path in (tmp_path / "out").glob("*[.][mjlh][dsot]*"))
    assert not any(str(there) in each or str(PYTHON) in each for each in texts)
    assert_nothing_stays(there)
    assert reduce(net, tmp_path, target_python=python(there)).resumed_checks == result.checks


@pytest.mark.parametrize(
    ("action", "options", "expected"),
    [
        ("ctypes.string_at(0)", {}, "SIGSEGV in build"),
        slow("ctypes.PyDLL(None).sleep(600)", {"timeout": 1}, "hang in build"),
    ],
    ids=["crash", "hang"],
)
def test_crashes_and_hangs_there_are_the_targets(tmp_path, there, action, options, expected):
    options |= {"keep_values": True, "diagnose": False}
    result = reduce(WITH_SIN, tmp_path, target_python=python(there, action), **options)
    assert (operators(tmp_path / "out"), result.failure.signature) == (["Sin"], expected)
    assert_nothing_stays(there)


@pytest.mark.parametrize("how", ["ctrl-c", "kill", "kill all"])
def test_nothing_stays_there_however_we_end(tmp_path, there, monkeypatch, how):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    flag = tmp_path / "hanging"
    hang = f"open({str(flag)!r}, 'w'), ctypes.PyDLL(None).sleep(600)"
    flags = ["--target", "onnxruntime", "--target-python", python(there, hang)]
    with psutil.Popen([*COMMAND, "check", WITH_SIN.save(tmp_path)[0], *flags]) as process:
        eventually(flag.exists)
        for each in process.children() if how == "kill all" else ():
            each.kill()
        process.send_signal(signal.SIGINT if how == "ctrl-c" else signal.SIGKILL)
    assert process.returncode == (2 if how == "ctrl-c" else -signal.SIGKILL)
    assert_nothing_stays(there)


def test_a_model_that_takes_the_connection_down_each_time_is_no_crash(tmp_path, there):
    with pytest.raises(onnxreduce.SetupError, match="could not be checked: the connection"):
        reduce(WITH_SIN, tmp_path, target_python=python(there, "os.kill(os.getppid(), 9)"))
    assert_nothing_stays(there)


@ort_faults
def test_another_release_is_the_reference_and_the_bundle_replays_without_it(tmp_path, there):
    result = reduce(fixture("qgemm_bias_scale"), tmp_path, reference_python=python(there))
    assert result.environment["reference"]["version"] == "1.19.2"
    assert result.options["reference_python"] == "<command>"
    assert result.diagnosis.verdict == "runtime-bug"
    assert "regression" in {each.name for each in result.diagnosis.experiments}
    assert "the same failure" in onnxreduce.verify(tmp_path / "out" / "bundle.zip").notes[0]
    assert not onnxreduce.verify(tmp_path / "out", opt_level=0).fails


def test_doctor_and_a_batch_use_it_after_a_banner(tmp_path, there):
    command = shlex.join(["sh", "-c", f'printf "== Welcome =="; exec {python(there)} "$@"', "sh"])
    assert "as the target: 1.19.2" in cli("doctor", "--target-python", command, expect=0).stdout
    fixture("transpose_matvec").save(tmp_path)
    flags = ["--target", "onnxruntime", "--target-python", command, "--no-diagnose", "--json"]
    summary = json.loads(cli("batch", tmp_path, "-o", tmp_path / "out", *flags, expect=1).stdout)
    assert summary["faults"][0]["repro"]["runtime"] == "ONNX Runtime 1.19.2"
    assert_nothing_stays(there)


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("no-such-python", "cannot start 'no-such-python'"),
        ("sh -c 'echo Permission denied >&2'", "It said: Permission denied"),
        (f"{PYTHON} -S", "has no NumPy"),
        (str(PYTHON), "With --target-python: TensorRT is not installed"),
    ],
    ids=["missing", "refused", "no NumPy", "no runtime"],
)
def test_a_python_that_will_not_do_is_named(command, advice):
    with pytest.raises(onnxreduce.SetupError, match=advice):
        onnxreduce.check(WITH_SIN.model, target_python=command)


def test_values_cross_as_data_and_never_as_objects():
    arrays = [np.float16(2.5), np.zeros((0, 3), "i8"), np.eye(2, dtype=bool).T, [["é", ""]]]
    sent = {"outputs": [*map(np.asarray, arrays)], "map": {1: np.nan}, "cache": b"\n\0"}
    got = messages.decode(messages.encode(sent))
    assert got["cache"] == b"\n\0" and np.isnan(got["map"][1])
    for one, other in zip(sent["outputs"], got["outputs"], strict=True):
        assert one.shape == other.shape and one.tolist() == other.tolist()
    with pytest.raises(ValueError, match="OBJECT"):
        messages.decode(b'{"bytes": 8, "type": "object", "shape": [1]}\n12345678')


@pytest.fixture
def sshd(tmp_path, tmp_path_factory, there):
    """A server on loopback, whose sessions see neither `tmp_path` nor our source."""
    hides = ["unshare", "--map-root-user", "--mount"]
    if not os.path.exists(SSHD) or subprocess.run([*hides, "true"]).returncode:
        pytest.skip("needs sshd, and unshare to work")
    home = tmp_path_factory.mktemp("sshd")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", home / key], check=True)
    mounts = "".join(f"mount -t tmpfs none {each}\n" for each in (tmp_path, ROOT / "onnxreduce"))
    (home / "login").write_text(f'set -e\n{mounts}exec sh -c "$SSH_ORIGINAL_COMMAND"\n')
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (home / "config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {home}/host\nAuthorizedKeysFile {home}/user.pub\n"
        f"StrictModes no\nPidFile {home}/pid\nForceCommand {' '.join(hides)} sh {home}/login\n"
    )
    (home / "known").write_text(f"[127.0.0.1]:{port} {(home / 'host.pub').read_text()}")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    ssh = (
        f"ssh -F none -p {port} -i {home}/user -o UserKnownHostsFile={home}/known "
        f"{getpass.getuser()}@127.0.0.1"
    )
    with psutil.Popen([SSHD, "-D", "-f", home / "config"]) as server:
        try:
            eventually((home / "pid").exists)
            (tmp_path / "secret").touch()
            assert subprocess.check_output([*ssh.split(), "ls", tmp_path]) == b""
            yield SimpleNamespace(server=server, python=f"{ssh} {python(there)}")
        finally:
            server.terminate()


def midway(action):
    """A progress callback that acts once, in the middle of the search."""
    done = []
    return lambda state: state.checks >= 4 and not done and done.append(action())


def sessions(sshd):
    return [each for each in sshd.server.children(recursive=True) if "sshd" in each.name()]


@pytest.mark.parametrize("how", [signal.SIGKILL, slow(signal.SIGSTOP)], ids=["cut", "silent"])
def test_a_connection_lost_midway_costs_nothing(tmp_path, there, sshd, monkeypatch, how):
    monkeypatch.setattr("onnxreduce._run.link._MOST_SILENT_BEATS", 4)
    lost = []

    def cut():
        lost.extend(sessions(sshd))
        for each in lost:
            each.send_signal(how)

    options = {"target_python": sshd.python, "diagnose": False, "timeout": 2}
    try:
        net = spliced("squeezenet", "transpose_matvec", 0.5)
        result = reduce(net, tmp_path, progress=midway(cut), **options)
    finally:
        for each in filter(psutil.Process.is_running, lost if how == signal.SIGSTOP else ()):
            each.kill()
    assert lost and result.minimal and operators(tmp_path / "out") == ["Transpose", "MatMul"]
    assert not result.other_failures and "127.0.0.1" not in json.dumps(report(tmp_path / "out"))
    assert_nothing_stays(there)


def test_a_machine_that_stays_away_is_a_set_up_error(tmp_path, there, sshd, monkeypatch):
    monkeypatch.setattr("onnxreduce._run.link._SECONDS_BEFORE_TRIES", (0,))

    def switch_off():
        for each in (*sessions(sshd), sshd.server):
            each.kill()

    net = spliced("squeezenet", "transpose_matvec", 0.5)
    with pytest.raises(onnxreduce.SetupError, match="was lost, and could not be made again"):
        reduce(net, tmp_path, target_python=sshd.python, progress=midway(switch_off))
    checks = map(json.loads, (tmp_path / "out" / "journal.jsonl").read_text().splitlines())
    assert {e["kind"] for each in checks for e in each["observation"]["failures"]} == {"values"}
    assert_nothing_stays(there)
