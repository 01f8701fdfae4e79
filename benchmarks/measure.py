"""Running a command for its time and memory, and printing tables."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from joblib import Parallel, delayed


@dataclass
class Measured:
    seconds: float
    peak_bytes: int
    """Of the largest single process, mapped files included."""
    code: int | None
    """None if it was cut off."""


def measure(command, folder, limit=None):
    started, peak = time.perf_counter(), 0
    with (Path(folder) / "log.txt").open("ab") as log:
        process = psutil.Popen([str(word) for word in command], cwd=folder, stdout=log, stderr=log)
    while True:
        with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            code = process.wait(0.25)
            return Measured(time.perf_counter() - started, peak, code)
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, *(each.memory_info().rss for each in family))
            if limit and time.perf_counter() - started > limit:
                for each in family:
                    each.kill()
                return Measured(limit, peak, None)


def run_onnxreduce(folder, model, inputs, *flags):
    """The measurement and report.json, with more keys.

    `own_share` is the time when no runtime was at work, and `first_check` the seconds of the whole
    model's own run.
    """
    folder = Path(folder)
    launcher = [sys.executable, Path(__file__).with_name("timed_cli.py")]
    run = measure([*launcher, "reduce", model, "--inputs", inputs, "-o", "out", *flags], folder)
    if run.code not in (0, 1):
        raise RuntimeError((folder / "log.txt").read_text()[-2000:])
    report = json.loads((folder / "out" / "report.json").read_text())
    timed = json.loads((folder / "timed.json").read_text())
    report["own_share"] = 1 - timed["runtime_seconds"] / run.seconds
    checks = map(json.loads, (folder / "out" / "journal.jsonl").read_text().splitlines())
    whole = next(each for each in checks if each["nodes"] == report["original_nodes"])
    report["first_check"] = whole["observation"]["seconds"]
    return run, report


def over_seeds(trial, description, count):
    """The results of `trial(seed, folder)` for the seeds that the command line asks for."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--count", type=int, default=count, help="how many seeds")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=-1, help="default: one for each core")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    return Parallel(arguments.jobs)(delayed(_in_a_temporary_folder)(trial, e) for e in seeds)


def _in_a_temporary_folder(trial, seed):
    with tempfile.TemporaryDirectory() as folder:
        return trial(seed, folder)


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles):
    print_row(*titles)
    print_row(*["---"] * len(titles))
