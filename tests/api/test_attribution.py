"""A wrong output is attributed in the user's own model, by its values."""

import threading

import pytest

import onnxreduce
from benchmarks import two_faults
from benchmarks.hidden_faults import generate
from onnxreduce._core.request import Run
from onnxreduce._oracle.sides import Sides
from tests.helpers import ort_faults, parsed

pytestmark = ort_faults


def reduced(net, folder, **options):
    options = {"target": "onnxruntime", "diagnose": False, "keep_values": True, **options}
    return onnxreduce.reduce(net.model, net.inputs, output_dir=folder, **options)


# Without attribution, each of these ends on the hidden fault.
@pytest.mark.parametrize("seed", [2, 7, 12, 23, 44], ids=lambda seed: generate(seed).hiding)
def test_a_sample_of_the_two_fault_models(tmp_path, seed):
    outcome = two_faults.trial(seed, tmp_path)
    assert (outcome.verdict, outcome.attribution) == ("right", "confirmed")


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
        if now.nodes < 10:
            stop.set()

    options = {"progress": progress, "stop": stop, "all_faults": True, "diagnose": True}
    result = reduced(THREE_SITES, tmp_path, **options)
    assert (result.status, result.attribution) == ("partial", "confirmed")
    assert result.unfinished == ("search", "further-faults", "diagnosis")
    assert (
        "Not finished: the search, the search for further faults, the diagnosis" in result.notes[-1]
    )
