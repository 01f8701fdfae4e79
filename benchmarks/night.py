"""How well a batch spends its time.

    python -m benchmarks.night cpu                    300 tiny models, against one check
    python -m benchmarks.night healthy MODELS NIGHT   the loop and a batch, on what passed in NIGHT
    python -m benchmarks.night two MODELS OUT [flags of batch]   a night, and a second against it

MODELS holds NAME.onnx and NAME.npz. `cpu` needs the faults of ONNX Runtime 1.30 or 1.32, and the
others TensorRT and a GPU.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks import batch_soak as soak
from onnxreduce._runners.onnxruntime import run_onnxruntime
from onnxreduce._runners.tensorrt import run_tensorrt

LOOP_PROCESSES = 15
ON_THE_CPU = ("--target", "onnxruntime")


def timed(*words):
    """The seconds that a whole command takes, and its exit code."""
    started = time.monotonic()
    command = [sys.executable, "-m", "onnxreduce", *map(str, words), "--quiet"]
    code = subprocess.run(command).returncode
    return time.monotonic() - started, code


def describe(label, out, seconds, code):
    summary = soak.read_summary(out)
    jobs, faults = summary["jobs"], summary["faults"]
    copies = sum("reduced_from" in each for job in jobs for each in job["repros"])
    print(f"{label}: {seconds:.1f} s, exit {code}, {summary['counts']}")
    verdicts = Counter(each["repro"]["verdict"] or "none" for each in faults)
    print(f"  {len(faults)} faults {dict(verdicts)}; {copies} jobs took a known repro")
    left = [job["failure"] for job in jobs if job["state"] == "fails"]
    known = {each["repro"]["failure"]["signature"] for each in faults}
    unknown = [
        e for e in left if not (e["rounding"] or (e["kind"] == "error" and e["signature"] in known))
    ]
    if left:
        print(f"  Of those not yet reduced, {len(unknown)} are neither rounding nor a known error")
    if "changes" in summary:
        print("  faults:", {name: len(each) for name, each in summary["changes"].items()})
        print("  jobs:", dict(Counter(job["change"] for job in jobs if "change" in job)))


def cpu(home):
    healthy, mixed = home / "healthy", home / "mixed"
    for folder in (healthy, mixed):
        folder.mkdir()
    for number in range(300):
        network = soak.chain("Relu", *["Tanh"] * (number % 5))
        network.save(healthy, f"model{number:03}")
        if number % 25 == 12:
            network = soak.padded(soak.FAULTS[number // 25 % 4], 1 + number // 100)
        network.save(mixed, f"model{number:03}")
    one = ("check", healthy / "model000.onnx", "--inputs", healthy / "model000.npz", *ON_THE_CPU)
    check = statistics.median(timed(*one)[0] for _ in range(5))
    seconds, code = timed("batch", healthy, "-o", home / "a", *ON_THE_CPU)
    describe("300 healthy", home / "a", seconds, code)
    print(f"  One check takes {check:.2f} s, so that is {seconds / check:.1f} checks")
    seconds, code = timed("batch", mixed, "-o", home / "b", *ON_THE_CPU)
    describe("12 of 300 failing", home / "b", seconds, code)
    half = timed("batch", mixed, "-o", home / "c", *ON_THE_CPU, "--max-time", f"{seconds / 2}s")
    describe("In half that time", home / "c", *half)


def agrees(model):
    """What a user's own loop would do: one build, one run and one comparison."""
    feeds = dict(np.load(model.with_suffix(".npz")))
    settings = {"level": "ORT_DISABLE_ALL", "threads": 1}
    found = run_tensorrt(str(model), feeds, {}, contextlib.nullcontext)
    right = run_onnxruntime(str(model), feeds, settings, contextlib.nullcontext)
    return all(np.allclose(found[name], each, 1e-2, 1e-2) for name, each in right.items())


def loop(models):
    started = time.monotonic()
    with multiprocessing.get_context("spawn").Pool(LOOP_PROCESSES) as pool:
        agreeing = sum(pool.imap_unordered(agrees, models))
    seconds = time.monotonic() - started
    print(f"Plain loop: {len(models)} models in {seconds:.1f} s, of which {agreeing} agree")
    return seconds


def healthy(home, models, night, most):
    jobs = json.loads((night / "summary.json").read_text("utf-8"))["jobs"]
    # A note may say that ONNX Runtime lacks a kernel, which the loop has no answer to.
    names = [job["name"] for job in jobs if job["state"] == "passes" and not job["notes"]]
    passed = [models / f"{name}.onnx" for name in names[:most]]
    # Neither may find kernels that the other has compiled.
    os.environ["CUDA_CACHE_PATH"] = str(home / "for the loop")
    plain = loop(passed)
    os.environ["CUDA_CACHE_PATH"] = str(home / "for the batch")
    seconds, code = timed("batch", *passed, "-o", home / "out")
    describe("Batch", home / "out", seconds, code)
    print(f"  That is {seconds / plain:.2f} times the loop")


def two(models, out, flags):
    first = timed("batch", models, "-o", out / "first", *flags)
    describe("First night", out / "first", *first)
    second = timed("batch", models, "-o", out / "second", "--baseline", out / "first", *flags)
    describe("Second night", out / "second", *second)
    print(f"  That is {second[0] / first[0]:.2f} of the first")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmark", choices=["cpu", "healthy", "two"])
    parser.add_argument("folders", type=Path, nargs="*")
    parser.add_argument("--most", type=int, help="For healthy: only this many models.")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        if arguments.benchmark == "cpu":
            cpu(Path(temporary))
        elif arguments.benchmark == "healthy":
            healthy(Path(temporary), *arguments.folders, arguments.most)
        else:
            two(*arguments.folders, flags)


if __name__ == "__main__":
    main()
