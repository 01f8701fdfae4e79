"""Models that ONNX Runtime runs and TensorRT refuses: how many build after `fix`, and after others.

    python -m benchmarks.refused [--gpu] [--others PYTHON] [--node-tests] [--jobs N]

`--others` names a Python that has onnxsim, onnxslim and Polygraphy.
"""

import argparse
import json
import subprocess
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import joblib
import numpy as np
import onnx

import onnxreduce
from benchmarks.backend_nodes import feeds_of, node_cases
from benchmarks.fix import interface
from benchmarks.measure import print_header, print_row
from benchmarks.networks import FIXTURES, Network, fixture
from onnxreduce._graph.case import Case
from onnxreduce._graph.exact_kernels import with_exact_kernels
from onnxreduce._graph.load import _name_nodes
from onnxreduce._runners.onnxruntime import run_onnxruntime
from onnxreduce._runners.tensorrt import ModelError, build_tensorrt

NAMES = sorted(each.stem for each in FIXTURES.glob("refused/*.onnx"))
PROFILES = json.loads((FIXTURES / "refused" / "profiles.json").read_text())
OTHERS = {
    "onnxsim": ["onnxsim", "{model}", "{result}"],
    "onnxslim": ["onnxslim", "{model}", "{result}"],
    "sanitize": [
        "polygraphy",
        "surgeon",
        "sanitize",
        "--fold-constants",
        "{model}",
        "-o",
        "{result}",
    ],
}
_NODE_TEST_SECONDS = 30


def exact_outputs(model, feeds):
    """ONNX Runtime's, with no optimisation and no saturating kernel."""
    _name_nodes(model := onnx.load_from_string(model.SerializeToString()))
    exact = with_exact_kernels(Case(model, feeds)).serialized
    return run_onnxruntime(exact, feeds, {"level": "ORT_DISABLE_ALL", "threads": 1}, nullcontext)


def worst_error(model, net):
    """Against the original, as a share of each output's largest value."""
    expected, actual = (exact_outputs(each, net.inputs) for each in (net.model, model))
    assert {n: e.shape for n, e in actual.items()} == {n: e.shape for n, e in expected.items()}
    return max(np.abs(actual[n] - e).max() / np.abs(e).max() for n, e in expected.items())


def _after_another_tool(words, programs, name, folder):
    model, inputs = fixture(name).save(folder)
    result = folder / f"{words[0]}.onnx"
    command = [programs / words[0], *(e.format(model=model, result=result) for e in words[1:])]
    if subprocess.run(command, capture_output=True).returncode:
        return "stops"
    try:
        check = onnxreduce.check(result, inputs, build_only=True, **PROFILES.get(name, {}))
    except onnxreduce.OnnxReduceError:
        return "cannot be checked"
    return "refused" if check.fails else "builds"


def _fixture_row(name, on_gpu, others):
    net, options = fixture(name), {"build_only": not on_gpu, **PROFILES.get(name, {})}
    with tempfile.TemporaryDirectory() as folder:
        result = onnxreduce.fix(net.model, net.inputs, output_dir=Path(folder) / "out", **options)
        cells = [name, result.status, ", ".join(dict.fromkeys(e.remedy for e in result.changes))]
        error = result.error_after
        if result.status == "fixed":
            model = onnx.load(result.file)
            assert interface(model) == interface(net.model)
            error = worst_error(model, net) if error is None else error
        cells += ["" if e is None else f"{e:.2g}" for e in (error, result.fixed_ms, result.seconds)]
        tools = OTHERS.values() if others else ()
        return cells + [_after_another_tool(e, others.parent, name, Path(folder)) for e in tools]


def _node_test(net):
    """Whether ONNX Runtime runs it, and what becomes of it."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            runs = bool(exact_outputs(net.model, net.inputs))
        except Exception:
            runs = False
        onnx.save(net.model, path := Path(folder) / "model.onnx")
        try:
            build_tensorrt(str(path), net.inputs, {}, nullcontext)
            return runs, "builds as it is"
        except (ModelError, NotImplementedError, TypeError):
            if not runs:
                return runs, "does not build"
        options = {"build_only": True, "repeats": 1, "max_time": _NODE_TEST_SECONDS}
        try:
            result = onnxreduce.fix(path, net.inputs, output_dir=Path(folder) / "out", **options)
        except onnxreduce.OnnxReduceError as error:
            return runs, "takes a GPU to build" if "takes a GPU" in str(error) else "is not taken"
    if result.status != "not-fixed":
        return runs, "builds after fix"
    if any("--freeze" in each.hint for each in result.blockers):
        return runs, "needs --freeze"
    return runs, f"is left with: {result.blockers[0].operator if result.blockers else 'no time'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", action="store_true", help="run the models too")
    parser.add_argument("--others", type=Path)
    parser.add_argument("--node-tests", action="store_true", help="ONNX's, in place of fixtures")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--match", default="", help="only those with this in their name")
    given = parser.parse_args()
    in_parallel = joblib.Parallel(given.jobs, return_as="generator")
    if given.node_tests:
        tests = [each for each in node_cases() if given.match in each.name]
        nets = (Network(each.model, feeds_of(each)) for each in tests)
        counts = Counter()
        for test, outcome in zip(
            tests, in_parallel(map(joblib.delayed(_node_test), nets)), strict=True
        ):
            counts[outcome] += 1
            print(test.name, *outcome, flush=True)
        print_header("ONNX Runtime runs it", "Outcome", "Tests")
        for (runs, outcome), count in sorted(counts.items()):
            print_row(runs, outcome, count)
        return
    print_header("Model", "fix", "Changes", "Error", "ms", "s", *(OTHERS if given.others else ()))
    names = (each for each in NAMES if given.match in each)
    for row in in_parallel(joblib.delayed(_fixture_row)(e, given.gpu, given.others) for e in names):
        print_row(*row)


if __name__ == "__main__":
    main()
