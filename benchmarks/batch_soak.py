"""Soak tests of `onnxreduce batch`. They need the faults of ONNX Runtime 1.30 or 1.32.

python -m benchmarks.batch_soak kills    32 mixed models, killed at random points and resumed
python -m benchmarks.batch_soak memory   500 small models, with the batch's memory sampled
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from onnx import helper

from benchmarks.networks import Network, fixture

FAULTS = ("transpose_matvec", "double_qdq", "relu_clip_double", "skip_layernorm_axis")
# Stands in for a runtime that segfaults on Sinh and hangs on Cosh.
CHECK = """\
import ctypes, sys, time
model = open(sys.argv[1], "rb").read()
if b"Sinh" in model:
    ctypes.string_at(0)
if b"Cosh" in model:
    time.sleep(3600)
"""
MARK = "BATCH_SOAK_FOLDER"


def chain(*operators):
    names = [f"t{number}" for number in range(len(operators) + 1)]
    nodes = [helper.make_node(op, [a], [b]) for op, a, b in zip(operators, names, names[1:])]  # noqa: B905
    x, y = (helper.make_tensor_value_info(name, 1, [2, 4]) for name in (names[0], names[-1]))
    graph = helper.make_graph(nodes, "chain", [x], [y])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])
    return Network(model, {"t0": np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)})


def padded(fault, count):
    """A fixture's fault, followed by `count` harmless nodes."""
    network = fixture(fault)
    graph = network.model.graph
    for number in range(count):
        graph.node.append(helper.make_node("Neg", [graph.output[0].name], [f"padding{number}"]))
        graph.output[0].name = f"padding{number}"
    return network


def mixed_models(folder, *, healthy, faults, repeats, corrupt, crashing, hanging):
    """Write the models and their manifest, and return its path."""
    models = folder / "models"
    models.mkdir(parents=True)
    for number in range(healthy):
        chain("Relu", *["Tanh"] * number).save(models, f"healthy{number}")
    for fault in faults:
        for number in range(repeats):
            padded(fault, number).save(models, f"{fault}{number}")
    whole = fixture("layernorm_pow4").model.SerializeToString()
    for number in range(corrupt):
        (models / f"corrupt{number}.onnx").write_bytes(whole[: 101 + 50 * number])
    (folder / "check.py").write_text(CHECK)
    lines = ['[defaults]\ntarget = "onnxruntime"', '[[models]]\npath = "models"']
    check = (
        f"check = {json.dumps([sys.executable, '-I', '-S', 'check.py', '{model}'])}\nrepeats = 1"
    )
    for kind, operator, count in (("crashing", "Sinh", crashing), ("hanging", "Cosh", hanging)):
        for number in range(count):
            path, _ = chain("Relu", operator, *["Neg"] * number).save(models, f"{kind}{number}")
            timeout = 'timeout = "3s"\nkeep-values = true' if kind == "hanging" else ""
            lines.append(f'[[models]]\npath = "models/{path.name}"\n{check}\n{timeout}')
    (folder / "batch.toml").write_text("\n\n".join(lines))
    return folder / "batch.toml"


def start(source, out, *flags):
    """A batch whose processes can be found again, and whose temporary files go to `tmp_of(out)`."""
    tmp_of(out).mkdir(exist_ok=True)
    return subprocess.Popen(
        [sys.executable, "-m", "onnxreduce", "batch", source, "-o", out, *map(str, flags)],
        env={**os.environ, MARK: str(out), "TMPDIR": str(tmp_of(out))},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def tmp_of(out):
    return out.with_name(f"{out.name}-tmp")


def survivors(out, patience=10):
    """The processes that `start` led to and that are still alive after a while."""
    deadline = time.monotonic() + patience
    while True:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                found += [process] * (process.environ().get(MARK) == str(out))
        if not found or time.monotonic() > deadline:
            return found
        time.sleep(0.1)


def leftovers(out):
    hidden = [path for path in out.rglob(".*") if path.name != ".lock"]
    # ONNX Runtime keeps one file of its own in the temporary folder.
    return hidden + [path for path in tmp_of(out).iterdir() if path.name != ".ses"]


def read_summary(out):
    return json.loads((out / "summary.json").read_text(encoding="utf-8"))


def findings(out):
    """The summary without its times, and without which of a fault's jobs was reduced first."""

    def repro(each):
        kept = ("fault", "operators", "nodes", "minimal", "runtime", "verdict")
        return {key: each[key] for key in kept}

    summary = read_summary(out)
    jobs = [{**job, "seconds": None, "check_seconds": None} for job in summary["jobs"]]
    for job in (each for each in jobs if each["repros"]):
        job.update(repros=[*map(repro, job["repros"])], notes=None)
    faults = [{**each, "repro": repro(each["repro"])} for each in summary["faults"]]
    return {**summary, "started": None, "updated": None, "jobs": jobs, "faults": faults}


def soak_kills(folder, seed):
    manifest = mixed_models(
        folder, healthy=12, faults=FAULTS, repeats=3, corrupt=3, crashing=3, hanging=2
    )
    unbroken, broken = folder / "unbroken", folder / "broken"
    started = time.monotonic()
    assert start(manifest, unbroken, "--jobs", 2).wait() == 1
    seconds = time.monotonic() - started
    summary = read_summary(unbroken)
    print(f"Unbroken: {seconds:.0f} s, {summary['counts']}, {len(summary['faults'])} faults")

    dice, sent = random.Random(seed), []
    while True:
        batch = start(manifest, broken, "--jobs", 2)
        with contextlib.suppress(subprocess.TimeoutExpired):
            # The lives grow longer, so that the slowest check fits into one in the end.
            assert batch.wait(dice.uniform(0.5, 5 + len(sent) / 2)) == 1
            break
        sent.append(dice.choice([signal.SIGKILL] * 3 + [signal.SIGTERM, signal.SIGINT]))
        batch.send_signal(sent[-1])
        batch.wait()
        assert not survivors(broken)
    print(f"Broken off {len(sent)} times: {' '.join(each.name for each in sent)}")
    assert findings(broken) == findings(unbroken)
    assert not survivors(broken)
    assert not leftovers(broken), leftovers(broken)
    print("The summaries are the same, and no process or temporary file is left.")


def soak_memory(folder, count):
    models, out = folder / "models", folder / "out"
    models.mkdir()
    for number in range(count):
        network = padded(FAULTS[number // 50 % 4], 1) if number % 50 == 25 else chain("Relu", "Neg")
        network.save(models, f"model{number:03}")
    started = time.monotonic()
    batch = start(models, out, "--target", "onnxruntime", "--jobs", 2)
    process, peaks = psutil.Process(batch.pid), {}
    while batch.poll() is None:
        time.sleep(1)
        with contextlib.suppress(psutil.Error, OSError):
            checked = sum(job["state"] != "waiting" for job in read_summary(out)["jobs"])
            sizes = [each.memory_info().rss for each in (process, *process.children())]
            own, job = peaks.get(fifth := min(4, 5 * checked // count), (0, 0))
            peaks[fifth] = max(own, sizes[0]), max([job, *sizes[1:]])
    print(f"{count} models in {time.monotonic() - started:.0f} s: {read_summary(out)['counts']}")
    for fifth, (own, job) in sorted(peaks.items()):
        print(f"Fifth {fifth + 1}: batch {own >> 20} MiB, largest job process {job >> 20} MiB")
    assert batch.returncode == 1
    assert peaks[4][0] < 1.1 * peaks[0][0]
    assert not survivors(out)
    assert not leftovers(out), leftovers(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("soak", choices=["kills", "memory"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", type=int, default=500)
    parser.add_argument(
        "--keep", type=Path, help="A new folder to work in, which is left in place."
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        home = (arguments.keep or Path(temporary)).absolute()
        home.mkdir(exist_ok=arguments.keep is None)
        if arguments.soak == "kills":
            soak_kills(home, arguments.seed)
        else:
            soak_memory(home, arguments.models)
