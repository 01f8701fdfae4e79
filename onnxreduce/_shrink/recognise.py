"""Whether a failure is a fault that has a repro already. That takes a few checks, not a search."""

from collections.abc import Mapping, Sequence

from onnxreduce._core import routes
from onnxreduce._core.failure import Match
from onnxreduce._core.repro_pattern import Pattern
from onnxreduce._graph.source import Source
from onnxreduce._graph.space import case_of
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.verdict import Job, Verdict
from onnxreduce._run.cursor import JournalCursor
from onnxreduce._search.attribution.hunt import Hunt
from onnxreduce._search.passes.probe import known_places
from onnxreduce._search.search import Search
from onnxreduce._search.sites import Site
from onnxreduce._session.run import RunSession
from onnxreduce._shrink.fault import use_own_timings
from onnxreduce._shrink.in_place import InPlace

Switches = Sequence[str]


def recognised(
    session: RunSession, first: Verdict, source: Source, known: Mapping[Pattern, Switches]
) -> tuple[Pattern, list[str]] | None:
    """The known repro that this model's failure repeats, and the names of its nodes here.

    Each pattern comes with the compiler's switches that cure it. Where anything is in doubt the
    answer is None, and the model gets a search and a diagnosis of its own.
    """
    if first.seen.failures[0].rounding or first.seen.reference_error:
        return None
    # With a cursor of its own, so that a search which follows takes its usual course.
    judge, cursor = session.judge, JournalCursor(session.scheduler)
    search = Search(
        cursor, session.space(source), source.whole, first.seen, judge.repeats, [*known]
    )
    use_own_timings(session, search)
    search.stop_builds_early()
    for pattern, site, window in known_places(search):
        with search.fork() as fork:
            shows_it = window == fork.best or fork.adopt_first([window]) is not None
            if shows_it and _is_that_fault(judge, fork, site, known[pattern]):
                return pattern, [source.topology.nodes[index].name for index in sorted(site)]
    return None


def _is_that_fault(judge: Judge, search: Search, site: Site, switches: Switches) -> bool:
    """Whether what the search's best shows would get the known repro's id, and is to blame."""
    if search.failure.kind == "error":
        return True  # An error's id is its message, which the whole model gives too.
    best = search.best
    fewer = filter(None, (best.without([each]) for each in best.topology.main_nodes(site)))
    if any(search.match(each) is Match.SAME for each in fewer):
        return False
    if switches:
        route = routes.extended(judge.sides.target.settings.build_route, switches)
        cured = Job(case_of(best), {"build_route": route, "retime": True}, is_experiment=True)
        if not judge.ask([cured], search.tries, search.sought).passes:
            return False
    return Hunt(None if judge.check else InPlace(judge)).is_confirmed(search)
