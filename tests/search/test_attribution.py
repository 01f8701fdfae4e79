"""With nothing but a check to go by, the repro is one whose removal changes the original."""

from dataclasses import replace

import pytest

from onnxreduce._core.failure import Failure
from onnxreduce._core.trial import Observation, Size, Trial
from onnxreduce._search.attribution.hunt import Hunt
from onnxreduce._search.passes.delete import unchecked_removals
from onnxreduce._search.sites import recurrences, site_in
from tests.search.memory import graph, kept, model_of, network, searching


def with_kinds(model):
    """A node's kind is the first letter of its name."""
    return replace(model, nodes=tuple(replace(n, kind=(n.name[0],)) for n in model.nodes))


def hunted(model, check):
    with searching(model, check) as search:
        status, found = Hunt().run(search)
    assert status == "reduced"
    return search, found


def test_a_fault_that_a_later_node_masks_is_set_aside():
    search, found = hunted(
        network(60), lambda m: m.has("n50") or (m.has("n8") and not m.has("n20"))
    )
    assert (kept(search), found.assessment.standing) == ({"n50"}, "confirmed")
    assert [model_of(each).names for _, each in search.others] == [{"n8"}]


def test_a_node_that_feeds_no_output_is_not_the_answer():
    model = replace(graph("a:x b:a dead:x"), outputs=("b",))
    search, found = hunted(model, lambda model: model.has("b") or "dead" in model.outputs)
    assert (kept(search), found.assessment.standing) == ({"b"}, "confirmed")


def test_of_two_faults_that_each_suffice_neither_is_confirmed():
    search, found = hunted(network(40), lambda model: model.has("n9") or model.has("n30"))
    assert len(kept(search)) == 1 and found.assessment.standing == "doubtful"


def test_a_fault_in_every_block_is_confirmed_with_its_other_sites():
    model = with_kinds(graph("p1:x q1:p1 r1:q1 p2:r1 q2:p2 r2:q2 p3:r2 q3:p3 r3:q3"))
    _, found = hunted(model, lambda model: any(model.feeds(f"p{n}", f"q{n}") for n in "123"))
    assert found.assessment.standing == "confirmed" and len(found.others) == 2


def test_a_repair_that_cannot_be_checked_is_no_evidence():
    def check(model):
        return model.has("a") or Observation(unresolved="memory: none left")

    _, found = hunted(graph("a:x b:a c:b"), check)
    assert found.assessment.standing == "inconclusive"


def test_an_error_that_names_the_node_needs_no_build():
    built = []

    def check(model):
        built.append(model)
        return model.has("n7") and Observation((Failure("error", "no", "not 'n7'", "parse"),))

    _, found = hunted(network(40), check)
    assert found.assessment.standing == "confirmed" and all(each.has("n7") for each in built)


@pytest.mark.parametrize(
    ("seen", "unchecked"), [(Observation(), 0), (Observation(unresolved="x"), 2)]
)
def test_removals_that_got_no_answer_are_counted(seen, unchecked):
    search, _ = hunted(graph("a:x b:a"), lambda model: model.has("a", "b") or seen)
    assert unchecked_removals(search) == unchecked


def test_a_site_holds_what_was_bypassed_but_no_other_path():
    host = graph("a:x b:a side:b c:b d:c,side")
    bypassed = replace(host, nodes=(host.nodes[0], replace(host.nodes[3], inputs=("a",))))
    assert site_in(host.whole, bypassed.whole) == {0, 1, 3}
    assert site_in(host.whole, host.whole.keeping([1, 3, 4])) == {1, 3, 4}


def test_a_pattern_recurs_only_with_the_same_connections():
    host = with_kinds(graph("p1:x q1:p1 q2:q1 p2:q2 r1:p2 p3:r1 q3:p3")).whole
    assert recurrences(host, frozenset({0, 1})) == [{5, 6}]


def twins(kind, loses_the_first=lambda model: False):
    """A runtime that writes only one of two outputs if a copy, a node called c-, joins them."""

    def check(model):
        copies = (node for node in model.nodes if node.name[0] == "c")
        pairs = ((node.inputs[0], node.name) for node in copies)
        lost = (e[not loses_the_first(model)] for e in pairs if set(e) <= set(model.outputs))
        return Observation(tuple(Failure(kind, kind, "", output=name) for name in lost))

    return check


def with_twins():
    """Any cut at one of its many copies makes twins too. The model's own are `p` and `c`."""
    blocks = " ".join(f"a{n}:b{n - 1} c{n}:a{n} b{n}:c{n},a{n}" for n in range(1, 16))
    return replace(graph(f"{blocks} p:b7 c:p"), outputs=("b15", "p", "c"))


def in_place(host, sites, sought, tries):
    is_own = {"p", "c"} <= {host.topology.nodes[index].name for index in sites[0]}
    reading = {"standing": "confirmed" if is_own else "refuted", "evidence": ""}
    return Trial(repr(sorted(sites[0])), Size(), lambda: Observation(reading=reading))


@pytest.mark.parametrize("loses_the_first", [lambda _: False, lambda model: len(model.nodes) < 9])
def test_an_unwritten_output_is_shrunk_to_the_originals_own_twins(loses_the_first):
    with searching(with_twins(), twins("unwritten", loses_the_first)) as search:
        status, found = Hunt(in_place).run(search)
    assert (status, kept(search), found.assessment.standing) == ("reduced", {"p", "c"}, "confirmed")


def test_if_all_else_is_refuted_the_repro_is_the_least_that_gives_the_same_wrong_values():
    def refutes(host, sites, sought, tries):
        reading = {"standing": "refuted", "evidence": ""}
        return Trial(repr(sorted(sites[0])), Size(), lambda: Observation(reading=reading))

    def same_error(host, sought, cut):
        names = model_of(cut).names
        return Trial(f"same {sorted(names)}", Size(), lambda: Observation(reading="b7" in names))

    with searching(with_twins(), twins("values")) as search:
        hunt = Hunt(refutes, same_error)
        status, found = hunt.run(search)
    assert (status, found.assessment.standing) == ("reduced", "confirmed")
    assert kept(search) == {"b7", "p", "c"} and not (hunt.is_stuck or hunt.is_minimal)
