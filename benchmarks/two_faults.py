"""How often a repro shows the fault that makes the model wrong, and not one hidden beside it.

    python -m benchmarks.two_faults [--count 1000] [--first 0] [--jobs N]

Exits with 1 if any repro is of the wrong fault.
"""

import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx

import onnxreduce
from benchmarks.hidden_faults import HIDINGS, LIVE_SITE, ROUNDING, error, generate, run
from benchmarks.measure import over_seeds, print_header, print_row
from benchmarks.networks import Network


@dataclass
class Outcome:
    seed: int
    hiding: str
    verdict: Literal["right", "wrong", "missed"]
    attribution: str | None
    nodes: tuple[str, ...]
    """The names of the repro's nodes."""
    seconds: float
    problem: str = ""
    """Why the verdict is not right."""


def trial(seed, folder):
    drawn = generate(seed)
    model, inputs = drawn.network.model, drawn.network.inputs
    out = Path(folder) / f"seed-{seed}"
    started = time.perf_counter()
    try:
        result = onnxreduce.reduce(
            model, inputs, output_dir=out, target="onnxruntime", diagnose=False, jobs=1
        )
    except Exception as problem:
        seconds = time.perf_counter() - started
        return Outcome(seed, drawn.hiding, "missed", None, (), seconds, repr(problem)[:200])
    seconds = time.perf_counter() - started
    nodes = tuple(node.name for node in result.nodes)
    if result.repro is None or result.status == "no-local-culprit":
        verdict, problem = "missed", f"no repro: {result.status}"
    else:
        problem = _objection(result.repro, nodes, drawn.live)
        verdict = "wrong" if problem else "right"
    return Outcome(seed, drawn.hiding, verdict, result.attribution, nodes, seconds, problem)


def _objection(path, nodes, live):
    """Why the written repro is not of the live fault, or nothing if it is."""
    if not any(LIVE_SITE in name for name in nodes):
        return "no node of a live site"
    try:
        with np.load(path.with_name("inputs.npz")) as inputs:
            repro = Network(onnx.load(path), dict(inputs))
        right, optimised = run(repro, optimised=False), run(repro)
        without_live = run(repro, disabled=live)
    except Exception as problem:
        return f"does not run: {problem!r:.200}"
    if error(optimised, right) < ROUNDING:
        return "right when optimised"
    if error(without_live, right) >= ROUNDING:
        return f"still wrong without {', '.join(live)}"
    return ""


def _counts(outcomes):
    verdicts = Counter(each.verdict for each in outcomes)
    confirmed = sum(each.attribution == "confirmed" for each in outcomes)
    return len(outcomes), verdicts["right"], verdicts["wrong"], verdicts["missed"], confirmed


def report(outcomes):
    print_header("hiding", "models", "right", "wrong", "missed", "confirmed")
    for hiding in HIDINGS:
        if group := [each for each in outcomes if each.hiding == hiding.label]:
            print_row(hiding.label, *_counts(group))
    print_row("total", *_counts(outcomes))
    print()
    for each in outcomes:
        if each.verdict != "right" or each.attribution != "confirmed":
            facts = [each.verdict, each.attribution or "no attribution", each.problem]
            print(f"- seed {each.seed}, {each.hiding}: {', '.join(filter(None, facts))}")


def main():
    outcomes = over_seeds(trial, __doc__, 1000)
    report(outcomes)
    return int(any(each.verdict == "wrong" for each in outcomes))


if __name__ == "__main__":
    sys.exit(main())
