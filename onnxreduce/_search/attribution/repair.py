"""Attribution with no values to look at: for errors, crashes, hangs and the user's own checks.

The repro's nodes are cut out of the original, with the reference's values in their place.
"""

from collections.abc import Sequence
from dataclasses import replace

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.failure import STAGES, Match
from onnxreduce._core.trial import Assessment
from onnxreduce._core.words import count
from onnxreduce._search.passes.probe import named_in
from onnxreduce._search.search import Search, Step
from onnxreduce._search.sites import Site, recurrences, site_in, without


def by_repair(search: Search, step: Step, site: Site, others: Sequence[Site]) -> Assessment:
    host, failure = step.candidate, step.failure
    if failure.kind == "error" and (named := named_in(failure.message, host)) and named[0] in site:
        return Assessment(
            "confirmed", "The original model's error message names a node of the repro."
        )

    def fails(candidate: Candidate | None) -> bool | None:
        """None if the check says nothing either way."""
        if candidate is None:
            return False
        if (trial := search.trial(candidate)) is None:
            return None
        seen = search.experiment(trial, lambda each: step.sought.find(each) is not None)
        match = step.sought.match(seen)
        if match is not Match.UNKNOWN:
            return match is Match.SAME
        stages = [each.stage for each in (failure, *seen.failures[:1]) if each.stage in STAGES]
        got_further = len(stages) == 2 and STAGES.index(stages[1]) > STAGES.index(stages[0])
        return False if got_further else None

    # A cut makes an output of any node that feeds none, so those go first.
    live = replace(host, nodes=host.feeding_outputs)
    if site <= live.nodes:
        host = live
    elif live.nodes and fails(live):
        return Assessment(
            "refuted", "These nodes feed no output, and the original model fails without them."
        )

    def fails_without(nodes: Site) -> bool | None:
        if (answer := fails(cut := without(host, nodes))) is not False or cut is None:
            return answer
        # The cut made outputs of tensors that others read too, and that alone may hide a fusion.
        read = {name for index in cut.nodes for name in host.topology.nodes[index].inputs}
        shared = [name for name in cut.outputs if name in read and name not in host.outputs]
        if not shared or fails(replace(host, outputs=(*host.outputs, *shared))):
            return False
        return fails(host.without(nodes))

    still_fails = fails_without(site)
    if still_fails is None:
        return Assessment(
            "inconclusive", "The original model could not be checked without these nodes."
        )
    if not still_fails:
        evidence = "With these nodes removed from the original model, its failure is gone."
        return Assessment("confirmed", evidence)
    rest = frozenset[int]().union(*others)
    if not others or fails_without(site | rest) is not False:
        return Assessment(
            "doubtful",
            "The original model still fails without these nodes. So its failure has another "
            "cause, and these nodes may play no part.",
        )
    if (suffices := fails_without(rest)) is None:
        evidence = (
            "The original model could not be checked with only the other copies of this pattern "
            "removed."
        )
        return Assessment("inconclusive", evidence)
    if not suffices:
        return Assessment(
            "refuted", "The original model fails only because of the same pattern elsewhere."
        )
    return Assessment(
        "confirmed",
        "The original model still fails with this pattern removed from "
        f"{count(len(others), 'other place')}. The failure is gone once these nodes are removed "
        "too.",
    )


def failing_sites(search: Search, host: Candidate) -> list[Site]:
    """The nodes to blame in the host: the repro's, and then each recurrence that fails by itself.

    Where the error names one of the repro's nodes, the others only lead up to that.
    """
    topology, site = host.topology, site_in(host, search.best)
    named = [i for i in named_in(search.steps[0].failure.message, host)[:1] if i in site]
    kinds = {topology.nodes[index].kind for index in named}

    def fails(nodes: Site) -> bool:
        windows = dict.fromkeys([nodes, frozenset(topology.with_support(nodes, host.nodes))])
        cuts = (host.keeping(each, idle_support=True) for each in windows)
        return any(cut and search.match(cut) is Match.SAME for cut in cuts)

    others = filter(fails, recurrences(host, site))
    blamed = (
        frozenset(i for i in e if not kinds or topology.nodes[i].kind in kinds) for e in others
    )
    return [frozenset(named) or site, *filter(None, blamed)]
