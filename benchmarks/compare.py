"""onnxreduce and `polygraphy debug reduce`, side by side: python -m benchmarks.compare [--gpu]"""

import argparse
import shlex
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import onnx

from benchmarks import cases
from benchmarks.measure import measure, print_header, print_row, run_onnxreduce

SIDE = Path(__file__).with_name("polygraphy_side.py")
POLYGRAPHY = shutil.which("polygraphy", path=Path(sys.executable).parent) or "polygraphy"
# Linear mode takes a check per node, which is hopeless on a large result.
LINEAR_NODES = 60


@dataclass
class Row:
    nodes: int
    size: int
    checks: int
    work: float
    seconds: float
    peak_bytes: int
    ending: str = ""
    """Why it did not finish, if it did not."""


def ours(case, folder, check, flags):
    flags = [*flags, *(["--check", shlex.join(check)] if check else ["--target", case.target])]
    run, report = run_onnxreduce(folder, "model.onnx", "model.npz", *flags)
    if not report["minimal"]:
        raise RuntimeError(f"{case.name}: {report['status']}")
    row = Row(
        len(report["nodes"]),
        report["repro_bytes"],
        report["checks"],
        report["work"],
        run.seconds,
        run.peak_bytes,
    )
    # The diagnosis comes after the verified repro, and Polygraphy has none.
    to_repro = run.seconds - (report["seconds"] - report["seconds_to_repro"])
    return row, to_repro, report["own_share"]


def theirs(case, folder, check, total, limit):
    check = ["planted", *check] if check else ["check", case.target, *["error"] * case.is_error]
    runs = [measure([sys.executable, SIDE, "record"], folder)]
    best = folder / "model.onnx"
    for mode in ("bisect", "linear"):
        if runs[-1].code != 0 or (mode == "linear" and _count(best) > LINEAR_NODES):
            break
        (folder / "reducing").write_text(str(best))
        reduced = folder / f"{mode}.onnx"
        command = [POLYGRAPHY, "debug", "reduce", best, "-o", reduced, "--mode", mode]
        command += ["--data-loader-script", SIDE, "--fail-code", 3, "--check", sys.executable, SIDE]
        runs.append(measure([*command, *check], folder, limit - sum(run.seconds for run in runs)))
        best = reduced if reduced.exists() else best
    log = folder / "checks.txt"
    built = [int(line) for line in log.read_text().split()] if log.exists() else []
    seconds, peak = sum(run.seconds for run in runs), max(run.peak_bytes for run in runs)
    return Row(
        _count(best),
        best.stat().st_size,
        len(built),
        sum(built) / total,
        seconds,
        peak,
        {0: "", None: " (cut off)"}.get(runs[-1].code, " (error)"),
    )


def _count(path):
    return len(onnx.load(path).graph.node)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="the TensorRT cases; needs PyTorch")
    parser.add_argument("--only", default="", help="cases whose name holds this")
    parser.add_argument("--limit", type=float, default=900, help="seconds for Polygraphy per case")
    parser.add_argument("--at-once", type=int, default=1, help="Polygraphy runs side by side")
    parser.add_argument("--alone", action="store_true", help="leave Polygraphy out")
    arguments, flags = parser.parse_known_args()
    chosen = [
        each for each in (cases.GPU if arguments.gpu else cases.CPU) if arguments.only in each.name
    ]
    with tempfile.TemporaryDirectory() as scratch:
        prepared = [_prepare(case, Path(scratch) / str(i)) for i, case in enumerate(chosen)]
        mine = [ours(case, folder, check, flags) for case, folder, check, _ in prepared]
        with ThreadPoolExecutor(arguments.at_once) as pool:
            others = pool.map(
                lambda each: None if arguments.alone else theirs(*each, arguments.limit), prepared
            )
            _print_table(prepared, mine, others)


def _prepare(case, folder):
    folder.mkdir()
    net = case.build()
    net.save(folder)
    check = case.check_command(net, "{model}", "{inputs}") if case.planted else None
    return case, folder, check, len(net.model.graph.node)


def _print_table(prepared, mine, others):
    print("Each cell is onnxreduce / Polygraphy.\n")
    print_header(
        "case",
        "nodes",
        "left",
        "bytes",
        "checks",
        "work",
        "peak MiB",
        "seconds",
        "to repro",
        "speed-up",
        "own time",
    )
    speedups = {"real": [], "planted": []}
    for (case, _, _, total), (row, to_repro, own), other in zip(
        prepared, mine, others, strict=True
    ):
        rows = [row, other] if other else [row]
        figures = [
            (
                f"{r.nodes}",
                f"{r.size:,}",
                f"{r.checks}",
                f"{r.work:.1f}",
                f"{r.peak_bytes >> 20}",
                f"{r.seconds:.1f}{r.ending}",
            )
            for r in rows
        ]
        speedup = f"{other.seconds / to_repro:.1f}x" if other else ""
        cells = (" / ".join(pair) for pair in zip(*figures, strict=True))
        print_row(case.name, total, *cells, f"{to_repro:.1f}", speedup, f"{own:.0%}")
        speedups["planted" if case.planted else "real"] += (
            [other.seconds / to_repro] if other else []
        )
    for kind, ratios in speedups.items():
        if ratios:
            print(f"\nGeometric mean, {kind} faults: {statistics.geometric_mean(ratios):.1f}x")


if __name__ == "__main__":
    main()
