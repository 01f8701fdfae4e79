"""A wrong output is attributed in the user's own model, by its values."""

import threading
from contextlib import nullcontext

import numpy as np
import pytest

import onnxreduce
from benchmarks import two_faults
from benchmarks.hidden_faults import generate
from onnxreduce._core.request import Run
from onnxreduce._run.sides import Sides
from onnxreduce._runners.onnxruntime import run_onnxruntime
from onnxreduce._shrink.taps import Taps
from tests.helpers import operators, ort_faults, parsed, slow

pytestmark = ort_faults


def reduced(net, folder, **options):
    options = {"target": "onnxruntime", "diagnose": False, "keep_values": True, **options}
    return onnxreduce.reduce(net.model, net.inputs, output_dir=folder, **options)


# Without attribution, each of these ends on the hidden fault.
@pytest.mark.parametrize("seed", [2, 12, 23, 44, slow(90997), slow(7), slow(70258)])
def test_a_sample_of_the_two_fault_models(tmp_path, seed):
    outcome = two_faults.trial(seed, tmp_path)
    assert (outcome.verdict, outcome.attribution) == ("right", "confirmed")


@pytest.mark.parametrize("seed", [20508, 20755, 90138, 92641])
def test_a_fault_in_a_quantised_model_is_not_taken_for_rounding(tmp_path, seed):
    assert two_faults.trial(seed, tmp_path).verdict == "right"


def test_small_faults_that_only_the_extra_outputs_set_off_are_not_confirmed(tmp_path):
    # Two of them, with the real fault between, and by chance in line with its error.
    outcome = two_faults.trial(489, tmp_path)
    assert (outcome.verdict, outcome.attribution) == ("right", "confirmed")


@pytest.mark.parametrize("seed", [3372, 5852], ids=["alone", "among like sites"])
def test_a_fault_of_the_extra_outputs_that_the_real_one_wipes_out_is_refuted(tmp_path, seed):
    outcome = two_faults.trial(seed, tmp_path)
    assert (outcome.verdict, outcome.attribution) == ("right", "confirmed")


def test_a_partial_explanation_that_cannot_be_tested_is_inconclusive(tmp_path, monkeypatch):
    monkeypatch.setattr(Taps, "rest_on_target", lambda *_: {})
    result = reduced(generate(3372).network, tmp_path)
    assert result.attribution == "inconclusive"
    assert "did not run with their values corrected" in result.attribution_evidence.summary


THREE_SITES = parsed(
    """g (float[2,8,8] x, float[2,8,8] z, float[8] v, float[8,8] w) => (float[2,8] y) {
      [t1] a = Transpose<perm=[0,2,1]>(x) [m1] b = MatMul(a, v)
      [t2] c = Transpose<perm=[0,2,1]>(z) [m2] d = MatMul(c, v) s = Add(b, d)
      k = Cos(z) [t3] e = Transpose<perm=[0,2,1]>(k) [m3] f = MatMul(e, w)
      g = ReduceMax<axes=[1], keepdims=0>(f) y = Add(s, g) }"""
)


def test_the_other_sites_are_listed_with_whether_they_are_wrong(tmp_path, monkeypatch):
    whole_builds, real = [], Sides.run

    def run(self, case, side, **more):
        whole_builds.extend([case] * (side.role == "target" and case.size.nodes == 10))
        return real(self, case, side, **more)

    monkeypatch.setattr(Sides, "run", run)
    found = reduced(THREE_SITES, tmp_path).attribution_evidence
    assert {each.nodes: each.wrong for each in found.other_sites} == {
        ("t2", "m2"): True,
        ("t3", "m3"): False,
    }
    assert found.explained_share == 1 and len(whole_builds) == 2


def test_evidence_that_cannot_be_had_is_inconclusive(tmp_path, monkeypatch):
    real = Sides.run_or_widen

    def run(self, case, side, store=None):
        is_injected = any(name.endswith("_given") for name in case.feeds)
        return Run(problem="memory") if is_injected else real(self, case, side, store)

    monkeypatch.setattr(Sides, "run_or_widen", run)
    result = reduced(THREE_SITES, tmp_path)
    assert (len(result.nodes), result.attribution) == (2, "inconclusive")


def test_a_partial_repro_is_attributed_and_says_what_is_left(tmp_path):
    stop = threading.Event()

    def progress(now):
        if now.nodes < now.original_nodes:
            stop.set()

    options = {"progress": progress, "stop": stop, "all_faults": True, "diagnose": True}
    net = parsed(f"g ({INPUTS}) => (float[2,8] y) {{ {MATVEC} s = Sin(m) e = Exp(s) y = Neg(e) }}")
    result = reduced(net, tmp_path, **options)
    assert (result.status, result.attribution) == ("partial", "confirmed")
    assert result.unfinished == ("search", "diagnosis", "further-faults")
    assert (
        "Not finished: the search, the diagnosis, the search for further faults" in result.notes[-1]
    )


MATVEC = "t = Transpose<perm=[0,2,1]>(x) m = MatMul(t, v)"
INPUTS = "float[2,8,8] x, float[8] v, float[8] w"
# The second fault reads `t` too, and its result is thrown away.
SHARED = parsed(
    f"""g ({INPUTS}) => (float[2,8] y) <float zero = {{0}}> {{
      c = Cos(x) t = Transpose<perm=[0,2,1]>(x) s = Add(t, c)
      l = LayerNormalization<axis=1>(s, w, w)
      r = ReduceMax<axes=[1], keepdims=0>(l) z = Mul(r, zero) m = MatMul(t, v) y = Add(m, z) }}"""
)


def differs_when_optimised(model, inputs):
    runs = (
        run_onnxruntime(model.SerializeToString(), inputs, {"level": level}, nullcontext)
        for level in ("ORT_DISABLE_ALL", "ORT_ENABLE_ALL")
    )
    plain, optimised = runs
    return any(not np.allclose(plain[name], optimised[name], atol=1e-3) for name in plain)


@pytest.mark.parametrize(
    "options", [{}, {"check": differs_when_optimised}], ids=["values", "check"]
)
def test_a_fault_is_confirmed_though_an_output_at_its_shared_tensor_hides_it(tmp_path, options):
    result = reduced(SHARED, tmp_path, **options)
    assert (operators(tmp_path), result.attribution) == (["Transpose", "MatMul"], "confirmed")


def test_all_lists_no_fault_that_only_cutting_out_the_first_brings_to_light(tmp_path):
    result = reduced(SHARED, tmp_path, all_faults=True)
    assert (result.further, result.unfinished) == ((), ())


def test_a_further_fault_is_confirmed_though_the_first_dwarfs_it(tmp_path):
    net = parsed(
        f"""g ({INPUTS}) => (float[2,8] y) <float small = {{0.02}}> {{ {MATVEC}
          c = Cos(x) s = Add(x, c) l = LayerNormalization<axis=1>(s, w, w)
          r = ReduceMax<axes=[1], keepdims=0>(l) z = Mul(r, small) y = Add(m, z) }}"""
    )
    (second,) = reduced(net, tmp_path, all_faults=True).further
    assert (second.nodes[-1].op_type, second.attribution) == ("LayerNormalization", "confirmed")


def test_nan_behind_a_real_fault_does_not_excuse_it(tmp_path):
    net = parsed(f"g ({INPUTS}) => (float[2,8] y) {{ {MATVEC} y = Sqrt(m) }}")
    assert reduced(net, tmp_path, diagnose=True).diagnosis.verdict == "runtime-bug"
