"""Whole searches: they end at the minimum, at the model's own fault, and always the same way."""

import contextlib
import random
import threading
from dataclasses import replace

import pytest

from onnxreduce import Stopped
from onnxreduce._core.failure import Difference, Failure
from onnxreduce._core.trial import Observation
from onnxreduce._run.journal import Journal
from onnxreduce._search import strategy
from onnxreduce._search.attribution.hunt import Hunt
from tests.search.memory import failing, graph, kept, model_of, network, searching


def shrunk(model, check, **settings):
    with searching(model, check, **settings) as search:
        assert Hunt().run(search)[0] == "reduced"
    sizes = [step.trial.size for step in search.steps]
    assert sizes == sorted(sizes, reverse=True)
    return search


@pytest.mark.parametrize("culprit", ["n1", "n333", "n1000"])
def test_one_node_costs_little_work(culprit):
    journal = Journal()
    assert kept(shrunk(network(1000), lambda m: m.has(culprit), journal=journal)) == {culprit}
    assert journal.nodes_built <= 3 * 1000


@pytest.mark.parametrize("culprits", [{"n60", "n510"}, {"n30", "n300", "n570"}], ids=len)
def test_distant_nodes(culprits):
    journal = Journal()
    assert kept(shrunk(network(600), lambda m: m.has(*culprits), journal=journal)) == culprits
    assert journal.nodes_built <= 4 * len(culprits) * 600


def test_fault_masked_further_down():
    def check(model):
        return model.has("n180") and (not model.has("n198") or model.has("n540"))

    assert kept(shrunk(network(600), check)) == {"n180"}


def test_a_second_failure_is_set_aside_and_not_followed():
    def check(model):
        return model.has("n150", "n151") or (model.has("n20") and failing("another"))

    search = shrunk(network(200), check)
    ((failure, candidate),) = search.others
    assert kept(search) == {"n150", "n151"}
    assert failure.signature == "another" and model_of(candidate).has("n20")


def two_faults(seed):
    """A model with a fault, and a second that looks the same but that only shrinking sets off."""
    dice = random.Random(seed)
    blocks = [
        "s:{x} e:s {y}:e,s",  # Once `s` loses its second reader, it fuses with `e`.
        "p:{x} q:p r:q {y}:r",  # Once `q` is bypassed, `p` fuses with `r`.
        "t:{x} {y}:t",  # With less than four values, `t` fails by itself.
        *["{y}:{x}"] * dice.randint(2, 20),
    ]
    dice.shuffle(blocks)
    chained = (each.format(x=f"n{i}", y=f"n{i + 1}") for i, each in enumerate(blocks))
    model = graph(" ".join(["aside:n0", *chained]))
    hidden, needed = [
        (lambda m: m.fuses("s", "e"), {"s", "e"}),
        (lambda m: m.feeds("p", "r"), {"p", "r"}),
        (lambda m: m.has("t") and m.values < 4, {"t"}),
    ][seed % 3]
    own = {"aside", *needed, dice.choice(sorted(model.names - {"q"}))}
    assert not hidden(model)

    def is_own(model):
        # Where `q` can be bypassed, it needs `q`.
        return model.has(*own) and model.values >= 4 and (seed % 3 != 1 or model.feeds("q", "r"))

    return model, is_own, lambda model: is_own(model) or hidden(model)


@pytest.mark.parametrize("seed", range(60))
def test_of_two_competing_faults_the_models_own_is_kept(seed):
    model, is_own, check = two_faults(seed)
    assert is_own(model_of(shrunk(model, check).best))


@pytest.mark.parametrize("seed", range(9))
def test_its_nodes_are_kept_wherever_the_search_is_stopped(seed):
    model, is_own, check = two_faults(seed)
    shrunk(model, check, journal=(unbroken := Journal()))
    for last in range(2, unbroken.checks):
        stop, journal = threading.Event(), Journal()

        def stopping(model, stop=stop, journal=journal, last=last):
            if journal.checks == last:
                stop.set()
            return check(model)

        with searching(model, stopping, journal=journal, stop=stop) as search:
            with contextlib.suppress(Stopped):
                Hunt().run(search)
            stop.clear()
            stop.set = lambda: None
            Hunt().settle_for_partial(search)
        assert is_own(model_of(search.best)), last


def flaky_searches(count, missed, spurious):
    for seed in range(count):
        dice = random.Random(seed)

        def check(model, dice=dice):
            return dice.random() < (1 - missed if model.feeds("n70", "n71") else spurious)

        with searching(network(100), check, repeats=4) as search:
            strategy.shrink(search, keep_values=True)
            yield search


def test_missed_failures_still_end_minimal():
    searches = list(flaky_searches(300, missed=0.3, spurious=0))
    assert sum(kept(each) == {"n70", "n71"} for each in searches) >= 0.95 * len(searches)
    assert any(failed < total for failed, total in (each.tally() for each in searches))


def test_spurious_failures_never_lose_the_fault():
    assert all(kept(each) >= {"n70", "n71"} for each in flaky_searches(20, missed=0, spurious=0.1))


@pytest.mark.parametrize("seed", range(6))
def test_one_job_and_four_take_the_same_steps(seed):
    model, _, check = two_faults(seed)
    one, four = ([s.trial.key for s in shrunk(model, check, jobs=n).steps] for n in (1, 4))
    assert one == four


def test_a_resumed_search_retraces_its_steps_with_no_check(tmp_path):
    dice, path = random.Random(0), tmp_path / "journal.jsonl"

    def flaky(model):
        return model.has("n9", "n40") and dice.random() < 0.8

    first = shrunk(network(50), flaky, repeats=4, journal=Journal(path))
    again = shrunk(network(50), pytest.fail, repeats=4, journal=Journal(path))
    assert [step.trial.key for step in again.steps] == [step.trial.key for step in first.steps]


def test_smaller_data_keeps_a_tenth_of_the_error_that_the_few_nodes_had():
    def check(model):
        error = 0.1 if len(model.nodes) > 1 else {1: 0.02, 4: 0.5}.get(model.values, 1)
        difference = Difference(error, error, error, error, 0, 1)
        failure = Failure("values", "wrong values", "", difference=difference)
        return model.has("b") and Observation((failure,))

    with searching(graph("a:x b:a c:b"), check) as search:
        strategy.shrink(search)
    assert (kept(search), model_of(search.best).values) == ({"b"}, 4)


def test_large_tensors_shrink_before_nodes_go():
    sizes = []

    def check(model):
        sizes.append(model.values)
        return model.has("n2", "n3")

    heavy = replace(graph("n1:x n2:n1 n3:n2 n4:n3 n5:n4"), values=1 << 26)
    assert kept(shrunk(heavy, check)) == {"n2", "n3"}
    assert sizes.count(heavy.values) <= 3 < len(sizes)


def test_shapes_that_shrink_first_may_not_lead_to_another_fault():
    def check(model):
        return model.has("n2", "n3") or (model.has("n5") and model.values == 1)

    heavy = replace(graph("n1:x n2:n1 n3:n2 n4:n3 n5:n4"), values=1 << 26)
    with searching(heavy, check) as search:
        strategy.shrink(search)
    assert kept(search) == {"n2", "n3"}


def test_a_deletion_that_passed_on_two_sets_of_data_is_not_tried_again():
    tries = []

    def check(model):
        tries.append((sorted(model.names), model.values))
        return model.has("a", "b")

    shrunk(graph("a:x b:a"), check, repeats=4)
    assert [values for names, values in tries if names == ["a"]] == [64, 1]


def test_the_nodes_are_announced_before_their_data_changes():
    seen = {}
    with searching(network(40), lambda model: model.has("n20")) as search:
        search.on_milestone = lambda own, name: seen.setdefault(name, model_of(own.best))
        strategy.shrink(search)
    assert {name: (each.names, each.values) for name, each in seen.items()} == {
        "likely nodes": ({"n20"}, 64),
        "nodes": ({"n20"}, 64),
        "repro": ({"n20"}, 1),
    }
