"""What a batch makes of models that nobody here wrote: its repros, verdicts and distinct faults.

    python -m benchmarks.generated MODELS OUT [flags of batch]

MODELS holds NAME.onnx and NAME.npz, as a generator such as NNSmith gives them. A batch in OUT goes
on from where it stopped. Exits with 1 if over 5% of the real faults are left large.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.measure import print_header, print_row
from onnxreduce._core.results import NO_FAULT_OF_THE_TARGET

SMALL = 8


def is_real(repro):
    """Whether the runtime may be to blame. What has no verdict counts, so that none is hidden."""
    return repro["verdict"] not in (*NO_FAULT_OF_THE_TARGET, "unsupported")


def report(summary):
    """Print the tables, and return the share of the real faults that end small."""
    jobs = summary["jobs"]
    repros = [repro for job in jobs for repro in job["repros"][:1]]
    print(f"{len(jobs)} models: " + ", ".join(f"{n} {s}" for s, n in summary["counts"].items()))
    print_header("verdict", "models", f"at most {SMALL} nodes", "left large", "distinct faults")
    for verdict, number in Counter(each["verdict"] for each in repros).most_common():
        own = [each for each in repros if each["verdict"] == verdict]
        small = sum(each["nodes"] <= SMALL for each in own)
        print_row(verdict or "none", number, small, number - small, len({e["fault"] for e in own}))
    print()
    print_header("fault", "models", "verdict", "failure", "smallest repro")
    for fault in (each for each in summary["faults"] if is_real(each["repro"])):
        best = fault["repro"]
        what = f"{best['job']}: {' '.join(best['operators'][:SMALL])}"
        signature = best["failure"]["signature"][:60]
        print_row(fault["fault"], len(fault["jobs"]), best["verdict"], signature, what)
    # A failure that got no repro, and is not mere rounding, is a real fault that was left whole.
    failing = (job for job in jobs if job["failure"] and job["state"] != "no-local-culprit")
    sizes = [job["original_nodes"] or SMALL + 1 for job in failing if not job["repros"]]
    sizes += [each["nodes"] for each in repros if is_real(each)]
    small = sum(size <= SMALL for size in sizes)
    print(f"\n{small} of {len(sizes)} real faults end at {SMALL} nodes or fewer.")
    return small / len(sizes) if sizes else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("out", type=Path)
    arguments, flags = parser.parse_known_args()
    batch = [sys.executable, "-m", "onnxreduce", "batch", arguments.models, "-o", arguments.out]
    if subprocess.run([*batch, "--quiet", *flags]).returncode == 2:
        return 2
    summary = json.loads((arguments.out / "summary.json").read_text(encoding="utf-8"))
    return int(report(summary) < 0.95)


if __name__ == "__main__":
    sys.exit(main())
