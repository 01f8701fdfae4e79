"""Shrink, attribute, and go on until the repro is the model's own fault."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import get_args

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.results import Status
from onnxreduce._core.trial import Assessment, Sought, Standing, Trial
from onnxreduce._search import strategy
from onnxreduce._search.attribution import surroundings
from onnxreduce._search.attribution.own_outputs import NoNewInnerOutputs, OwnOutputs
from onnxreduce._search.attribution.repair import by_repair
from onnxreduce._search.search import Search, Step
from onnxreduce._search.sites import Site, recurrences, site_in, without

InPlace = Callable[[Candidate, Sequence[Site], Sought | None, int], Trial]
"""From a model, the repro's site and the others, its failure and a number of tries: a trial whose
reading is an `Assessment`."""
SameError = Callable[[Candidate, Sought, Candidate], Trial]
"""From a model, its failure and a cut of it: a trial whose reading is whether the cut gives the
same wrong values in the same output."""

_LEFT_OUT = "leave out"
_WITHOUT_EARLIER_FAULTS = "For that test, the nodes of the earlier faults were cut out."
_MOST_REFUTED = 12
_MOST_DOUBTED = 2
_MOST_SINGLES = 9
_NOTES = {
    "refuted": "A smaller model failed, but its fault is not what makes the original model "
    "fail. That smaller model was discarded, and the search continued. {}",
    "doubtful": "An earlier repro was discarded, because it could not be confirmed as the original "
    "model's failure. {}",
}


@dataclass(frozen=True)
class Attribution:
    """An assessment, with the model that it was made in and the sites there."""

    assessment: Assessment
    step: int
    host: Candidate
    site: Site
    others: Sequence[Site] = ()


class Hunt:
    """Runs a search to its end, and runs it again without any nodes that attribution rejects."""

    def __init__(
        self,
        in_place: InPlace | None = None,
        same_error: SameError | None = None,
        *,
        keep_values: bool = False,
        uncut: Candidate | None = None,
    ) -> None:
        """`uncut` is the user's model, if the search starts without the faults found so far."""
        self._uncut = uncut
        self._in_place, self._same_error = in_place, same_error
        self._keep_values = keep_values
        self._rejected: list[Attribution] = []
        self._is_cautious = False
        self.notes: list[str] = []
        self.is_stuck = False
        """Every smaller model that failed was refuted."""
        self.is_minimal = True
        """False if a node can go, and what then fails is not known to be the model's own fault."""

    def run(self, search: Search) -> tuple[Status, Attribution | None]:
        """There is an attribution only with "reduced"."""
        is_at_an_output = search.failure.kind == "unwritten"
        status, attribution = (self._at_own_output if is_at_an_output else self._shrink)(search)
        if self.is_stuck and search.wrong_outputs and self._same_error:
            search.rewind(1)
            status, attribution = self._at_own_output(search)
        if status != "reduced" and search.steps[0].failure.rounding and search.failure.rounding:
            search.rewind(1)
            return "no-local-culprit", None
        return status, attribution

    def rehearse(self, search: Search) -> None:
        """Start to attribute the best's nodes now. Their shapes and values make no difference."""
        if self._uncut is None:
            search.rehearse(partial(self._attribute_in, number=0))

    def is_confirmed(self, search: Search) -> bool:
        """Whether the search's best, as it stands, is the cause of the model's own failure."""
        return self._attribute(search).assessment.standing == "confirmed"

    def settle_for_partial(self, search: Search) -> Attribution:
        """Attribute a search that did not end, going back to larger models while it is refuted."""
        for factor in (2, 8, float("inf")):
            if (attribution := self._attribute(search)).assessment.standing != "refuted":
                return attribution
            self._set_aside(search, attribution)
            limit, steps = factor * search.steps[-1].nodes, search.steps[:-1]
            search.rewind(max(1, sum(step.nodes >= limit for step in steps)))
        return self._attribute(search)

    def _shrink(self, search: Search) -> tuple[Status, Attribution | None]:
        if (status := strategy.shrink(search, keep_values=self._keep_values)) != "reduced":
            return status, None
        attribution = self._attribute(search)
        if attribution.assessment.standing == "refuted":
            self._set_aside(search, attribution)
            return self._go_on(search, attribution)
        doubted = sum(each.assessment.standing == "doubtful" for each in self._rejected)
        if attribution.assessment.standing == "doubtful" and doubted < _MOST_DOUBTED:
            # In a fork, since a doubtful repro is better than none.
            with search.fork() as fork:
                better = self._shrink(fork)[1] if self._leave_out(fork, attribution) else None
                if better and better.assessment.standing == "confirmed":
                    self._set_aside(search, attribution)
                    search.take_over(fork)
                    return status, better
            self.is_stuck = False
        return status, attribution

    def _at_own_output(self, search: Search) -> tuple[Status, Attribution | None]:
        """Shrink towards the very output that is wrong, and then see whether less will do."""
        first, compares = search.steps[0], search.failure.kind != "unwritten"
        same_error = self._same_error if compares else None
        guard = OwnOutputs(same_error and partial(same_error, first.candidate, first.sought))
        with search.guarded(guard):
            status = strategy.shrink(search, keep_values=self._keep_values or compares)
        if status != "reduced":
            return status, None
        with search.fork() as fork, fork.guarded(NoNewInnerOutputs()):
            is_reduced = strategy.shrink(fork, keep_values=self._keep_values) == "reduced"
            if is_reduced and _rank(fewer := self._attribute(fork)) == 0:
                search.take_over(fork)
                self.is_stuck = False
                return status, fewer
            self.is_minimal = is_reduced and fork.steps[-1].nodes == search.steps[-1].nodes
        if not compares:
            return status, self._attribute(search)
        if search.steps[-1].nodes == first.nodes:
            return "partial", None
        self.is_stuck = False
        standing: Standing = "confirmed" if self._uncut is None else "inconclusive"
        evidence = (
            "The repro gives the same wrong values as the original model, in the same output."
        )
        site = site_in(first.candidate, search.best)
        return status, Attribution(Assessment(standing, evidence), 0, first.candidate, site)

    def _go_on(self, search: Search, refuted: Attribution) -> tuple[Status, Attribution | None]:
        if len(self._rejected) < _MOST_REFUTED and self._leave_out(search, refuted):
            return self._shrink(search)
        search.rewind(refuted.step + 1)
        if self._is_cautious:
            self.is_stuck = True
            return "partial", None
        # The model's own fault needs those nodes too, so the cuts themselves must be gentler.
        self._is_cautious = True
        with search.guarded(surroundings.GentleCuts(search, search.best)):
            status, attribution = self._shrink(search)
        if attribution is not None:
            # Fewer nodes may do without that. In a fork, as the false fault may come back.
            with search.fork() as fork:
                is_reduced = strategy.shrink(fork, keep_values=self._keep_values) == "reduced"
                if is_reduced and _rank(fewer := self._attribute(fork)) <= _rank(attribution):
                    search.take_over(fork)
                    return status, fewer
        return status, attribution

    def _leave_out(self, search: Search, attribution: Attribution) -> bool:
        """Go back to before the repro was cut, and find a model that fails without its nodes."""
        kinds = _kinds(attribution)
        is_repeat = any(_kinds(each) == kinds for each in self._rejected)
        self._rejected.append(attribution)
        suspect = replace(attribution.host, nodes=attribution.site)
        returns = ((at, step) for at, step in enumerate(search.steps) if step.phase == _LEFT_OUT)
        earlier = (at for at, step in returns if suspect.origins <= step.candidate.origins)
        search.rewind(max([attribution.step, *earlier]) + 1)
        search.enter(_LEFT_OUT)
        base = search.best
        if attribution.site <= attribution.host.feeding_outputs:
            base = replace(base, nodes=base.feeding_outputs)
        site = base.shared_with(suspect)

        def choices() -> Iterator[Site]:
            if is_repeat:
                yield site.union(*recurrences(base, site))
            yield site
            if attribution.assessment.standing == "refuted" and len(site) > 1:
                singles = base.topology.main_nodes(site)[:_MOST_SINGLES]
                yield from (frozenset([each]) for each in singles)

        cuts = (dict.fromkeys([without(base, nodes), base.without(nodes)]) for nodes in choices())
        return search.adopt_first(chain.from_iterable(cuts)) is not None

    def _set_aside(self, search: Search, attribution: Attribution) -> None:
        search.set_aside(repr(sorted(search.best.origins)))
        note = _NOTES[attribution.assessment.standing].format(attribution.assessment.evidence)
        if note not in self.notes:
            self.notes.append(note)

    def _attribute(self, search: Search) -> Attribution:
        """In the original; and nodes from a body or a function, among that one's own nodes too."""
        search.enter("attribute")
        is_further = self._uncut is not None
        attribution = self._further(search) if is_further else self._attribute_in(search, 0)
        inner = surroundings.first_step_with_its_nodes(search)
        if inner and attribution.assessment.standing != "refuted":
            within = self._attribute_in(search, inner)
            says_nothing = attribution.site == attribution.host.nodes
            if _rank(within) > _rank(attribution) or (
                says_nothing and _rank(within) == _rank(attribution)
            ):
                attribution = within
        if attribution.assessment.standing == "refuted":
            return attribution
        # Values show what the surroundings do, but only in the main graph.
        has_values = self._in_place is not None and search.failure.output is not None
        sound = surroundings.step_before_a_guilty_cut(search, bodies_only=has_values)
        if sound is not None:
            host, reason = search.steps[sound].candidate, surroundings.EVIDENCE
            site = site_in(host, search.best)
            return Attribution(Assessment("refuted", reason), sound, host, site)
        if _rank(attribution) == 0 and any(step.phase == "bodies" for step in search.steps):
            reason = (
                " That was tested for the whole If, Loop or Scan, not for the nodes that are "
                "left in it."
            )
            unsure = Assessment("inconclusive", attribution.assessment.evidence + reason)
            return replace(attribution, assessment=unsure)
        return attribution

    def _further(self, search: Search) -> Attribution:
        """Cutting earlier faults out can set off new ones, so the uncut model has the last word."""
        assert self._uncut is not None
        if self._in_place is not None and search.failure.output is not None:
            site = site_in(self._uncut, search.best)
            others = recurrences(self._uncut, site)
            # An earlier fault can dwarf wrong values, but cannot hide that there are none.
            sought = search.sought if search.failure.kind == "unwritten" else None
            trial = self._in_place(self._uncut, [site, *others], sought, search.tries)
            if reading := search.experiment(trial, lambda _: True).reading:
                return Attribution(Assessment(**reading), 0, self._uncut, site, others)
        attribution = self._attribute_in(search, 0)
        if _rank(attribution):
            return attribution
        if search.failure.kind == "error":
            evidence = f"{attribution.assessment.evidence} {_WITHOUT_EARLIER_FAULTS}"
            return replace(attribution, assessment=Assessment("confirmed", evidence))
        reason = (
            "These nodes cause the failure once the earlier faults' nodes are removed. They "
            "could not be tested in the whole model."
        )
        return replace(attribution, assessment=Assessment("inconclusive", reason))

    def _attribute_in(self, search: Search, number: int) -> Attribution:
        step = search.steps[number]
        host = step.candidate
        site = site_in(host, search.best)
        others = recurrences(host, site)
        return Attribution(self._assess(search, step, site, others), number, host, site, others)

    def _assess(self, search: Search, step: Step, site: Site, others: list[Site]) -> Assessment:
        host, has_output = step.candidate, step.failure.output is not None
        if site == host.nodes:
            share = 1.0 if has_output else None
            return Assessment("confirmed", "There is no other node to blame.", share)
        if self._in_place is None or not has_output:
            return by_repair(search, step, site, others)
        trial = self._in_place(host, [site, *others], step.sought, search.tries)
        seen = search.experiment(trial, lambda _: True)
        if seen.unresolved:
            reason = "The test inside the original model did not finish."
            return Assessment("inconclusive", reason)
        return Assessment(**seen.reading)


def _rank(attribution: Attribution) -> int:
    return get_args(Standing).index(attribution.assessment.standing)


def _kinds(attribution: Attribution) -> list[object]:
    topology = attribution.host.topology
    return [topology.nodes[index].kind for index in topology.main_nodes(attribution.site)]
