"""ONNX's own backend node tests, through `check` and through carving.

    python -m benchmarks.backend_nodes [--target T] [--build-only] [--sample N] [--match TEXT]

They use every operator, type and attribute. Runtimes fail some of them; onnxreduce must not add a
failure of its own, nor raise anything but an error that names its cause. Exits with 1 if it does.
"""

import argparse
import functools
import importlib
import itertools
import pkgutil
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.case import node as node_tests

from onnxreduce._check.check import check_session
from onnxreduce._core.budget import Budget
from onnxreduce._core.errors import OnnxReduceError
from onnxreduce._core.options import Options
from onnxreduce._core.request import Request
from onnxreduce._graph import ops, protos, weights
from onnxreduce._graph.case import Case
from onnxreduce._graph.randomness import random_tensors
from onnxreduce._graph.rewrites import REWRITES
from onnxreduce._graph.source import Uncarvable
from onnxreduce._graph.space import OnnxSpace, case_of
from onnxreduce._judge.verdict import Job
from onnxreduce._run.sides import runner_settings
from onnxreduce._run.workers import Workers
from onnxreduce._session.session import Session

_DELETIONS = 3
_EDITS_PER_REWRITE = 2


class OurFault(Exception):
    pass


class _SharedWorkers(Workers):
    """Tests each runtime once, and not once for each model."""

    def __init__(self, folder):
        super().__init__(folder, Budget())
        self.describe = functools.cache(super().describe)


def node_cases(operators=None, seed=0):
    """All of them, or those of a seeded sample of operators. Importing a module generates its."""
    names = sorted(each.name for each in pkgutil.walk_packages(node_tests.__path__, "."))
    if operators:
        names = random.Random(seed).sample(names, operators)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in names:
            importlib.import_module(name, node_tests.__name__)
    return list(node_tests._NodeTestCases)


def survey(tests, options, say=lambda line: None):
    """What came of the tests, counted, and our own faults by the test's name."""
    counts, faults = Counter(), {}
    with (
        tempfile.TemporaryDirectory(prefix="onnxreduce-") as home,
        closing(_SharedWorkers(Path(home))) as workers,
    ):
        for done, test in enumerate(tests):
            if done % 200 == 0:
                say(f"{done:,} of {len(tests):,} done")
            with tempfile.TemporaryDirectory(dir=home) as folder:
                try:
                    counts.update(_outcomes(test, options, Path(folder), workers))
                except Exception as error:
                    is_known = isinstance(error, OurFault)
                    faults[test.name] = str(error) if is_known else traceback.format_exc(-4)
                    say(f"{test.name}: {faults[test.name]}")
    return counts, faults


def feeds_of(test):
    names = [each.name for each in test.model.graph.input]
    return dict(zip(names, map(_plain, test.data_sets[0][0]), strict=False))


def _outcomes(test, options, folder, workers):
    feeds = feeds_of(test)
    try:
        session = Session(test.model, feeds, options, workers, "check")
    except OnnxReduceError as error:
        if all(each.type.HasField("tensor_type") for each in test.model.graph.input):
            raise OurFault(f"refused: {error}") from error
        yield "refused: an input is no tensor"
        return
    sides = session.sides

    def untouched(side):
        path = folder / "untouched.onnx"
        path.write_bytes(test.model.SerializeToString())
        request = Request(side.action, runner_settings(session.cases[0], side), str(path), feeds)
        return workers.run(side, request, lambda: sides.time_limit.seconds)

    try:
        failures = check_session(session).failures
    except OnnxReduceError as error:
        both = (sides.baseline, sides.target)
        if "Nothing can be compared" in str(error) and _has_no_fixed_value(test):
            yield "refused: every output is empty or random"
        elif "Traceback" in str(error) or not any(untouched(each).problem for each in both):
            raise OurFault(f"refused, though both runtimes run it: {error}") from error
        else:
            yield "refused: the reference or a runtime's Python API cannot run it"
    else:
        if failures:
            _require_same(untouched(sides.target), failures[0], session)
        yield "fails, as the untouched file does" if failures else "passes"
    if _has_wrong_shapes(sides.record(session.cases[0]), test):
        yield "not carved: the reference gives the wrong shape"
    else:
        yield from _carve(session)


def _has_no_fixed_value(test):
    is_empty = not any(np.size(_plain(each)) for each in test.data_sets[0][1])
    return is_empty or test.name.startswith("test_training_dropout")


def _has_wrong_shapes(run, test):
    pairs = zip(run.outputs.values(), map(_plain, test.data_sets[0][1]), strict=False)
    return any(isinstance(got, np.ndarray) and got.shape != np.shape(want) for got, want in pairs)


def _plain(value):
    if isinstance(value, np.generic):
        return np.asarray(value)
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _require_same(untouched, failure, session):
    if failure.output is None or untouched.problem:
        same = untouched.problem == failure.kind
    else:
        ours = session.sides.run(session.cases[0], session.sides.target).outputs
        same = repr(ours) == repr(untouched.outputs)
    if not same:
        raise OurFault(f"the untouched file does not fail like this: {failure.message}")


def _carve(session):
    sides = session.sides
    original = session.cases[0]
    source = session.sides.source(_padded(original))
    whole = source.whole
    space = OnnxSpace(lambda case: session.judge.trial(Job(case)), False, lambda: True)
    before = sides.record(source.case)
    is_valid = _invalidity(source.case, session) is None
    core = [i for i, node in enumerate(source.topology.nodes) if not node.name.startswith("pad:")]
    deleted = random.Random(0).sample(sorted(whole.nodes), min(_DELETIONS, len(whole.nodes)))
    cuts = [whole.keeping(core), *(whole.without([index]) for index in deleted)]
    rewritten = [
        build()
        for kind in REWRITES
        for _, build, _ in itertools.islice(space.rewrites(whole, kind), _EDITS_PER_REWRITE)
    ]
    for candidate in filter(None, cuts + rewritten):
        is_cut = candidate.source is source
        try:
            case = case_of(candidate)
        except Uncarvable:
            yield "cuts with no known value"
            continue
        if is_valid and (reason := _invalidity(case, session)):
            raise OurFault(f"{'a cut' if is_cut else 'a rewrite'} is invalid: {reason}")
        if is_cut and not before.problem:
            _require_recorded_values(source, sides.record(case))
        # Carving is the same for every target, and TensorRT's builds are slow.
        if not sides.target.uses_gpu:
            observation = session.judge.examine(Job(case)).observation
            if "Traceback" in observation.unresolved:
                raise OurFault(observation.unresolved)
        yield "cuts" if is_cut else "rewrites"


def _padded(case):
    """With an Identity at each end, so that even a test of one node has something to cut."""
    model = protos.copy(case.model)
    graph = model.graph
    nodes, feeds = list(graph.node), dict(case.feeds)
    # Identity takes the newest types only in the newest opsets.
    for each in (each for each in graph.input if ops.is_cuttable(each.type)):
        inner, each.name = each.name, f"pad:{each.name}"
        feeds[each.name] = feeds.pop(inner)
        nodes.insert(0, helper.make_node("Identity", [each.name], [inner], each.name))
    for each in (each for each in graph.output if ops.is_cuttable(each.type)):
        inner, each.name = each.name, f"pad:out:{each.name}"
        nodes.append(helper.make_node("Identity", [inner], [each.name], each.name))
    protos.assign(graph.node, nodes)
    if not protos.opset(model):
        model.opset_import.add(version=17)
    return Case(model, feeds)


def _invalidity(case, session):
    try:
        model = weights.inlined(case.model, session.sides.scratch.folder)
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return str(error)
    return None


def _require_recorded_values(source, run):
    if run.problem:
        raise OurFault(f"the reference runs the whole, but not a cut: {run.message}")
    random_values = random_tensors(source)
    for name, value in run.outputs.items():
        recorded = source.recording.value(name)
        if name in random_values or recorded is None or not isinstance(value, np.ndarray):
            continue
        is_float = "float" in value.dtype.name
        same = value.shape == recorded.shape and (
            np.allclose(value.astype(float), recorded.astype(float), 0.03, 0.02, equal_nan=True)
            if is_float
            else np.array_equal(value, recorded)
        )
        if not same:
            raise OurFault(f"a cut changes the value of {name!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="onnxruntime")
    parser.add_argument("--build-only", action="store_true", help="TensorRT, with no GPU")
    parser.add_argument("--sample", type=int, help="only so many operators")
    parser.add_argument("--match", default="", help="only tests with this in their name")
    arguments = parser.parse_args()
    target = "tensorrt" if arguments.build_only else arguments.target
    options = Options(target=target, build_only=arguments.build_only, repeats=1, timeout=60)
    tests = [each for each in node_cases(arguments.sample) if arguments.match in each.name]
    counts, faults = survey(tests, options, functools.partial(print, flush=True))
    for outcome, count in [("tests", len(tests)), *sorted(counts.items())]:
        print(f"{count:7,}  {outcome}")
    print(f"{len(faults):7,}  faults of our own")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
