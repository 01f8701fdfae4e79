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
from benchmarks.networks import load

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
    flags = [
        *flags,
        *case.flags,
        *(["--check", shlex.join(check)] if check else ["--target", case.target]),
    ]
    run, report = run_onnxreduce(folder, "model.onnx", "model.npz", *flags)
    if not report["minimal"]:
        raise RuntimeError(f"{case.name}: {report['status']}, {report['notes']}")
    row = Row(
        len(report["nodes"]),
        report["repro_bytes"],
        report["checks"],
        report["all_work"],
        run.seconds,
        run.peak_bytes,
    )
    # The diagnosis comes after the verified repro, and Polygraphy has none.
    to_repro = run.seconds - (report["seconds"] - report["seconds_to_repro"])
    return row, to_repro, report


def theirs(case, folder, check, total, limit):
    real = ["check", case.target, *["error"] * case.is_error, *case.flags]
    check = ["planted", *check] if check else real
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
    parser.add_argument("--gpu", action="store_true", help="TensorRT-RTX's cases; needs PyTorch")
    parser.add_argument("--classic", action="store_true", help="TensorRT 8.5's; needs PyTorch")
    parser.add_argument("--models", type=Path, help="keep the models here, and use those it has")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs")
    parser.add_argument("--only", default="", help="cases whose name holds this")
    parser.add_argument("--limit", type=float, default=900, help="seconds for Polygraphy per case")
    parser.add_argument("--at-once", type=int, default=1, help="Polygraphy runs side by side")
    parser.add_argument("--alone", action="store_true", help="leave Polygraphy out")
    arguments, flags = parser.parse_known_args()
    suite = cases.CLASSIC if arguments.classic else cases.GPU if arguments.gpu else cases.CPU
    chosen = [each for each in suite if arguments.only in each.name]
    with tempfile.TemporaryDirectory() as scratch:
        home = (arguments.keep or Path(scratch)).absolute()
        prepared = [_prepare(e, home / str(i), arguments.models) for i, e in enumerate(chosen)]
        mine = [ours(case, folder, check, flags) for case, folder, check, _ in prepared]
        with ThreadPoolExecutor(arguments.at_once) as pool:
            others = pool.map(
                lambda each: None if arguments.alone else theirs(*each, arguments.limit), prepared
            )
            _print_table(prepared, mine, others)


def _prepare(case, folder, models):
    folder.mkdir(parents=True)
    name = case.name.replace(" ", "_")
    if models and not (models / f"{name}.npz").exists():
        models.mkdir(exist_ok=True)
        case.build().save(models, name)
    net = load(models / f"{name}.onnx") if models else case.build()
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
        "first check",
        "speed-up",
        "whole command",
        "own time",
        "attribution",
    )
    speedups = {"real": [], "planted": []}
    for (case, _, _, total), (row, to_repro, report), other in zip(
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
        ratios = [other.seconds / each for each in (to_repro, row.seconds)] if other else []
        cells = (" / ".join(pair) for pair in zip(*figures, strict=True))
        times = (f"{each:.1f}" for each in (to_repro, report["first_check"]))
        shown = [f"{each:.1f}x" for each in ratios] or ["", ""]
        print_row(
            case.name,
            total,
            *cells,
            *times,
            *shown,
            f"{report['own_share']:.0%}",
            report["attribution"],
        )
        speedups["planted" if case.planted else "real"] += [ratios] * bool(other)
    for kind, found in speedups.items():
        if found:
            to_repro, whole = map(statistics.geometric_mean, zip(*found, strict=True))
            print(f"\nGeometric mean, {kind} faults: {to_repro:.1f}x; whole command {whole:.1f}x")


if __name__ == "__main__":
    main()
