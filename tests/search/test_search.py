"""What `Search` promises to passes and guards."""

from dataclasses import replace

import pytest

from onnxreduce._core.failure import Match
from onnxreduce._core.trial import Observation
from onnxreduce._search.search import Guard, Proposal
from tests.search.memory import failing, graph, kept, searching

CHAIN = graph("a:x b:a c:b d:c")


def has_b(model):
    return model.has("b")


def test_the_first_candidate_that_fails_is_adopted():
    with searching(CHAIN, has_b) as search:
        whole = search.best
        assert search.adopt_first([None, whole.keeping([2, 3]), whole.keeping([0, 1])]) == 2
        assert kept(search) == {"a", "b"} and [step.nodes for step in search.steps] == [4, 2]


def test_a_forks_steps_are_lost_unless_they_are_taken_over():
    with searching(CHAIN, has_b) as search:
        with search.fork() as fork:
            fork.adopt_first([fork.best.keeping([1])])
            assert search.activity[1] == 1 and len(search.steps) == 1
        assert search.activity[1] == 4 and kept(fork) == {"b"}
        with search.fork() as fork:
            fork.adopt_first([fork.best.keeping([1, 2])])
            search.take_over(fork)
        assert kept(search) == {"b", "c"}
        search.rewind(1)
        assert kept(search) == CHAIN.names


def test_steps_that_a_fork_undid_are_gone_once_it_is_taken_over():
    with searching(CHAIN, has_b) as search:
        search.adopt_first([CHAIN.whole.keeping([0, 1])])
        with search.fork() as fork:
            fork.rewind(1)
            fork.adopt_first([CHAIN.whole.keeping([1, 2])])
            search.take_over(fork)
        assert kept(search) == {"b", "c"} and len(search.steps) == 2


def test_flakiness_and_other_failures_that_a_fork_meets_are_not_lost():
    answers = iter([Observation(), failing()])

    def check(model):
        if model.names == {"d"}:
            return failing("another")
        return next(answers, failing()) if model.names == {"b"} else has_b(model)

    with searching(CHAIN, check, repeats=4) as search:
        with search.fork() as fork, fork.patiently():
            fork.adopt_first([fork.best.keeping([3]), fork.best.keeping([1])])
        assert search.flaky and [failure.signature for failure, _ in search.others] == ["another"]


def test_a_pass_that_proposes_a_larger_model_is_a_bug():
    with searching(CHAIN, has_b) as search, pytest.raises(AssertionError, match="grew"):
        search.adopt_first([replace(CHAIN, values=65).whole])


def test_a_model_of_an_earlier_step_is_never_adopted_again():
    other = graph("a:x b:a d:b c:d")
    with searching(CHAIN, has_b) as search:
        assert search.adopt_first([CHAIN.whole, other.whole]) == 1
        assert search.adopt_first([CHAIN.whole, other.whole]) is None


def test_a_guard_amends_and_vetoes_for_as_long_as_it_is_listed():
    class KeepsC(Guard):
        def amend(self, search, candidate):
            return replace(candidate, nodes=candidate.nodes | {2})

        def vetoes(self, search, proposal):
            return 3 in proposal.candidate.nodes

    with searching(CHAIN, has_b) as search:
        with search.guarded(KeepsC()):
            assert search.adopt_first([CHAIN.whole.keeping([1, 3]), CHAIN.whole.keeping([1])]) == 1
        assert kept(search) == {"b", "c"}
        assert search.adopt_first([CHAIN.whole.keeping([1])]) == 0


@pytest.mark.parametrize(
    "seen",
    [Observation(unresolved="memory"), Observation(reference_error="no"), failing("another")],
    ids=["unresolved", "refused", "another error"],
)
def test_a_check_that_says_nothing_is_no_evidence_either_way(seen):
    with searching(CHAIN, lambda model: model == CHAIN or seen) as search:
        part = CHAIN.whole.keeping([1])
        assert search.match(part) is Match.UNKNOWN and not search.spares(part, part.outputs)
        assert search.adopt_first([part]) is None and search.neighbour is None


def test_a_control_that_cannot_be_built_or_checked_vetoes():
    unchecked = graph("a:x b:a").whole
    with searching(
        CHAIN, lambda m: Observation(unresolved="x") if m.names == {"a", "b"} else has_b(m)
    ) as search:
        part = CHAIN.whole.keeping([1])
        assert (
            search.adopt_first(Proposal(part, lambda c=c: [c]) for c in (None, unchecked, part))
            == 2
        )
