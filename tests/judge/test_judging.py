"""From two runs' outputs to a verdict: parts, padding, chosen outputs, and rounding."""

import json
import threading

import numpy as np
import pytest

import onnxreduce
from onnxreduce._core.failure import Match
from onnxreduce._core.options import Options
from onnxreduce._core.request import Run
from onnxreduce._core.thresholds import FP32_BITS, TF32_BITS
from onnxreduce._core.trial import Observation, Size, Sought, Trial
from onnxreduce._graph import protos, provenance
from onnxreduce._graph.case import Case
from onnxreduce._graph.randomness import random_tensors
from onnxreduce._graph.rounding import Noise, Precision, with_noise
from onnxreduce._judge.criterion import Criterion
from onnxreduce._judge.metric import Metric
from onnxreduce._judge.parts import parts
from onnxreduce._run.journal import Journal
from onnxreduce._session.opening import open_session
from tests.helpers import ort_faults, parsed
from tests.report.reports import run_script

RANDOM = np.random.default_rng(0)
TF32 = Precision(FP32_BITS, TF32_BITS)


@pytest.fixture(scope="module")
def sides():
    net = parsed("g (float[1] x) => (y) { y = Neg(x) }")
    with open_session(net.model, None, Options(target="onnxruntime")) as session:
        vars(session.sides)["precision"] = TF32
        yield session.sides


@pytest.fixture
def judged(sides):
    """What is said of a target that rounds like a GPU, and whose outputs `spoil` then changes."""

    def judge(net, spoil=lambda outputs: None, **options):
        model = protos.copy(net.model)
        for number, node in enumerate(model.graph.node):
            node.name = f"n{number}"
        provenance.mark_all(model)
        case = Case(model, net.inputs)
        metric = Metric(Options(**options), sides, set(protos.names(model.graph.output)))
        metric.admit(case)
        target = sides.record(with_noise(case, TF32, Noise(seed=99, coarser=0)))
        spoil(target.outputs)
        return metric.compare(case, sides.record(case).outputs, target.outputs).observation

    return judge


def scaled(name, where, factor):
    def spoil(outputs):
        outputs[name][where] *= factor

    return spoil


def head(ending, **inputs):
    text = "g (float[64,32] x, float[32,16] w, float[64,16] k) => (y) { l = MatMul(x, w) %s }"
    return parsed(text % ending, **inputs)


MASK = np.where(np.arange(16) < 3, 0, 1) * np.ones((64, 1))
COLUMNS = np.where(np.arange(16) < 15, 600, 0.01) * np.ones((64, 1))


@pytest.mark.parametrize(
    ("net", "small"),
    [
        *((head("y = Add(l, k)", k=MASK * -fill), np.s_[5, 1]) for fill in (1e5, 1e9, 3e38)),
        (head("y = Mul(l, k)", k=COLUMNS), np.s_[:, 15]),
        (head("y = Mul(l, k)", k=COLUMNS.T.reshape(64, 16)), np.s_[60:]),
    ],
    ids=["mask 1e5", "mask 1e9", "mask 3e38", "a column", "rows"],
)
def test_small_values_are_judged_by_their_own_scale(judged, net, small):
    assert judged(net).passed
    (failure,) = judged(net, scaled("y", small, -1)).failures
    assert failure.part and not failure.rounding


@pytest.mark.parametrize(
    "ending", ["Softmax(l)", "Relu(l)", "Sigmoid(l)", "Exp(l)", "Softplus(l)", "Mul(l, l)"]
)
@pytest.mark.parametrize("seed", range(2))
def test_rounding_in_the_small_values_is_no_failure(judged, ending, seed):
    x = np.random.default_rng(seed).standard_normal((1 + 63 * seed, 32)) * np.ones((64, 1))
    assert judged(head(f"y = {ending}", x=x)).passed


@pytest.mark.parametrize("points", [30, 400])
@pytest.mark.parametrize("slope", [0, 1])
def test_what_a_transform_leaves_of_zero_is_no_failure(points, slope):
    x = 3 + slope * np.arange(32 * points).reshape(32, points, 1)
    net = parsed(f"g (float[32,{points},1] x) => (float[32,{points},2] y) {{ y = DFT(x) }}", x=x)
    assert not onnxreduce.check(net.model, net.inputs, target="onnx-reference").fails


def test_a_wrong_transform_is_not_taken_for_rounding(judged):
    net = parsed("g (float[4,400,1] x) => (float[4,400,2] y) { y = DFT(x) }")
    (failure,) = judged(net, scaled("y", np.s_[0, 7], -1)).failures
    assert not failure.rounding


@pytest.mark.parametrize("shape", [(1000,), (4, 1000), (2, 64, 28, 28)])
def test_a_bell_curve_has_no_part_of_single_values(shape):
    found = parts(RANDOM.standard_normal(shape), Criterion(0.005, 0.02))
    assert [part for part in found if part.axis is None] == []


@pytest.mark.parametrize(
    ("ending", "options"),
    [
        ("y = Add(l, k)", {"atol": 0.5}),
        ("y = Add(l, k)", {"min_cosine": 0.99}),
        ("a = Add(l, k) y = Cast<to=7>(a)", {}),
        ("a = Add(l, k) y = SequenceConstruct(a)", {}),
    ],
)
def test_a_mask_excuses_nothing_whatever_the_type_or_the_tolerance(judged, ending, options):
    def spoil(outputs):
        np.reshape(outputs["y"][0] if "Seq" in ending else outputs["y"], (64, 16))[:, :3] *= -1

    (failure,) = judged(head(ending, k=MASK * -1e9), spoil, **options).failures
    assert not failure.rounding


@pytest.mark.parametrize("ending", ["n = Sub(l, l) y = Div(n, n)", "g = IsNaN(l) y = NonZero(g)"])
def test_outputs_that_are_all_nan_or_empty_compare_nothing(judged, ending):
    assert judged(head(ending)).void


def test_padded_positions_and_other_outputs_can_be_left_out(judged):
    net = parsed(
        "g (float[2,4,3] x, int64[2,4] mask) => (y, z) { y = Neg(x) z = Abs(x) }",
        mask=[[1, 1, 1, 1], [1, 1, 0, 0]],
    )
    padded, real = scaled("y", np.s_[1, 2:], np.nan), scaled("y", np.s_[1, 1], 2)
    assert judged(net, padded).failures and judged(net, padded, ignore_padding="mask").passed
    assert judged(net, real, ignore_padding="mask").failures
    assert judged(net, real, outputs=["z"]).passed and judged(net, real, outputs=["y"]).failures
    net.inputs["mask"] *= 0
    assert judged(net, ignore_padding="mask").void == "every position is padding"
    for options in ({"outputs": ["x"]}, {"ignore_padding": "y"}):
        with pytest.raises(onnxreduce.InputError, match="names"):
            judged(net, **options)


@ort_faults
def test_a_replay_leaves_out_the_same_padding_and_judges_the_same_part(tmp_path):
    net = parsed(
        """g (float[2,8,8] x, float[8] v, int64[2,8] mask) => (float[2,8] y)
        { t = Transpose<perm=[0,2,1]>(x) m = MatMul(t, v) k = Cast<to=1>(mask) y = Add(m, k) }""",
        mask=[[1, 1, 1, 1, 0, 0, 10**9, 10**9]] * 2,
    )
    stop = threading.Event()
    options = {"target": "onnxruntime", "ignore_padding": "mask", "stop": stop}

    def progress(now):
        if now.failure:
            stop.set()  # So the repro keeps the mask.

    result = onnxreduce.reduce(
        net.model, net.inputs, output_dir=tmp_path, progress=progress, **options
    )
    done = run_script(tmp_path)
    assert done.returncode == 1 and result.failure.message.partition(", ")[2] in done.stdout
    assert onnxreduce.verify(tmp_path).failures == (result.failure,)


def test_a_nan_or_a_shape_that_no_rounding_gives_is_a_fault(judged):
    net = head("a = Abs(l) y = Sqrt(a)")
    assert [each.rounding for each in judged(net, scaled("y", 3, np.nan)).failures] == [False]
    net = head("g = Greater(l, k) y = NonZero(g)")
    (failure,) = judged(net, lambda outputs: outputs.update(y=outputs["y"][:, :100])).failures
    assert (failure.kind, failure.rounding) == ("shape", False)


def test_a_probe_that_cannot_run_is_no_evidence(judged, sides, monkeypatch):
    net, spoil = head("y = Neg(l)"), scaled("y", 3, 2)
    with monkeypatch.context() as patch:
        with_no_feeds = "onnxreduce._judge.rounding.with_mirrored_noise"
        patch.setattr(with_no_feeds, lambda case, *_: [Case(case.model, {})] * 2)
        untested = judged(net, spoil)
    tested = judged(net, spoil)
    assert untested.failures[0].rounding_untested and not tested.failures[0].rounding_untested
    assert Sought.leading(tested).match(untested) is Match.UNKNOWN


@pytest.mark.parametrize(
    ("nodes", "inputs", "is_random"),
    [
        ("y = Dropout(x, r, t)", {"t": False, "r": 0.5}, False),
        ("y = Dropout(x, r, t)", {"t": True, "r": 0}, False),
        ("n = Not(t) y = Dropout(x, r, n)", {"t": True, "r": 0.5}, False),
        ("y = Dropout(x, r, t)", {"t": True, "r": 0.5}, True),
    ],
)
def test_dropout_is_random_only_while_it_drops(source_of, nodes, inputs, is_random):
    net = parsed(f"g (float[4] x, float r, bool t) => (float[4] y) {{ {nodes} }}", **inputs)
    assert ("y" in random_tensors(source_of(net))) == is_random


def test_a_pass_under_older_rules_is_checked_again_once(tmp_path):
    path, trial = tmp_path / "journal.jsonl", Trial("whole", Size(), Run)
    path.write_text(
        json.dumps({"key": "whole", "nodes": 1, "observation": {"failures": []}}) + "\n"
    )
    journal = Journal(path)
    journal.forget_outdated(["whole"])
    assert journal.get("whole", 0) is None
    journal.add(trial, Observation(seconds=5))
    journal = Journal(path)
    journal.forget_outdated(["whole"])
    assert journal.get("whole", 0).seconds == 5


@pytest.mark.parametrize(
    ("large", "lost", "is_rounding"), [(6e4, 2, True), (6e4, slice(1, 3), False), (2, 2, False)]
)
def test_nan_beside_an_overflow_of_the_reference_is_rounding_but_not_beside_a_mask(
    judged, large, lost, is_rounding
):
    net = parsed("g (float16[3] x) => (float16[3] y) { y = Neg(x) }", x=[np.inf, large, 1])
    (failure,) = judged(net, scaled("y", lost, np.nan)).failures
    assert (failure.kind, failure.rounding) == ("nonfinite", is_rounding)


BRANCH = "t () => (float[2] o) { h = Cast<to=10>(x) o = Cast<to=1>(h) }"
ROUNDED = """<domain: "local", opset_import: ["": 17]>
    F (a) => (b) { h = Cast<to=16>(a) b = Cast<to=1>(h) }"""


@pytest.mark.parametrize(
    ("nodes", "bits"),
    [
        ("z = Cast<to=1>(w)", 11),
        ("h = Cast<to=16>(y) z = Cast<to=1>(h)", 8),
        (f"z = If(c) <then_branch = {BRANCH}, else_branch = {BRANCH}>", 11),
        ("z = local.F(x)", 8),
    ],
)
def test_a_narrow_type_counts_only_for_the_outputs_that_depend_on_it(nodes, bits):
    inputs = "float[2] x, float16[2] w, bool c"
    net = parsed(f"g ({inputs}) => (float[2] y, float[2] z) {{ y = Neg(x) {nodes} }} {ROUNDED}")
    case = Case(net.model, net.inputs)
    assert [Precision().lowest(case, name) for name in "yz"] == [FP32_BITS, bits]
    assert TF32.lowest(case, "y") == TF32_BITS


def test_a_bf16_output_does_not_loosen_the_limit_of_another(judged):
    net = parsed("g (float[64] x) => (y, z) { y = Neg(x) h = Cast<to=16>(x) z = Cast<to=1>(h) }")
    assert [each.output for each in judged(net, scaled("y", slice(None), 1.02)).failures] == ["y"]
