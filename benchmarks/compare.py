"""onnxreduce against `polygraphy debug reduce`: python -m benchmarks.compare [--gpu]"""

import argparse
import re
import shlex
import shutil
import statistics
import sys
import tempfile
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
    nodes, size = len(report["nodes"]), report["repro_bytes"]
    return Row(nodes, size, report["checks"], report["work"], run.seconds, run.peak_bytes), report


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
    parser.add_argument("--only", default="", help="a pattern for the cases' names")
    parser.add_argument("--limit", type=float, default=900, help="seconds for Polygraphy per case")
    parser.add_argument("--alone", action="store_true", help="leave Polygraphy out")
    arguments, flags = parser.parse_known_args()
    suite = cases.CLASSIC if arguments.classic else cases.GPU if arguments.gpu else cases.CPU
    chosen = [each for each in suite if re.search(arguments.only, each.name)]
    with tempfile.TemporaryDirectory() as scratch:
        home = (arguments.keep or Path(scratch)).absolute()
        prepared = [_prepare(e, home / str(i), arguments.models) for i, e in enumerate(chosen)]
        _race(prepared, flags, None if arguments.alone else arguments.limit)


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


def _race(prepared, flags, limit):
    """Each tool has the machine to itself. With no `limit`, Polygraphy is left out."""
    print("Each cell is onnxreduce / Polygraphy.\n")
    figures = "left", "bytes", "checks", "work", "peak MiB", "seconds"
    print_header("case", "nodes", *figures, "speed-up", "first check", "own time", "attribution")
    races = {"real": [], "planted": []}
    for case, folder, check, total in prepared:
        row, report = ours(case, folder, check, flags)
        other = limit and theirs(case, folder, check, total, limit)
        cells = zip(*(_cells(each) for each in (row, other) if each), strict=True)
        print_row(
            case.name,
            total,
            *map(" / ".join, cells),
            _speed_up([(row, other)]) if other else "",
            f"{report['first_check']:.1f}",
            f"{report['own_share']:.0%}",
            report["attribution"],
        )
        races["planted" if case.planted else "real"] += [(row, other)] if other else []
    for kind, pairs in races.items():
        if pairs:
            print(f"\nGeometric mean, {kind} faults: {_speed_up(pairs)}")


def _cells(row):
    seconds = f"{row.seconds:.1f}{row.ending}"
    figures = row.nodes, f"{row.size:,}", row.checks, f"{row.work:.1f}", row.peak_bytes >> 20
    return *map(str, figures), seconds


def _speed_up(pairs):
    ratio = statistics.geometric_mean(other.seconds / own.seconds for own, other in pairs)
    return "at least " * any("cut off" in other.ending for _, other in pairs) + f"{ratio:.1f}x"


if __name__ == "__main__":
    main()
