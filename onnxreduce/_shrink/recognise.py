"""Whether a failure is a fault that has a repro already. That takes a few checks, not a search."""

from collections.abc import Mapping, Sequence, Set

from onnxreduce._core import routes
from onnxreduce._core.candidate import Candidate
from onnxreduce._core.errors import InputError, SetupError
from onnxreduce._core.failure import Match
from onnxreduce._core.repro_pattern import Pattern
from onnxreduce._graph.source import Source, Uncarvable
from onnxreduce._graph.space import case_of, source_of
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.verdict import Job, Verdict
from onnxreduce._run.cursor import JournalCursor
from onnxreduce._search.attribution.hunt import Hunt
from onnxreduce._search.attribution.repair import failing_sites
from onnxreduce._search.passes.probe import known_places
from onnxreduce._search.search import Search
from onnxreduce._search.sites import Site
from onnxreduce._session.run import RunSession
from onnxreduce._shrink.fault import use_own_timings
from onnxreduce._shrink.faults import Faults, samples_of
from onnxreduce._shrink.in_place import InPlace

Switches = Sequence[str]


def recognised(
    session: RunSession, first: Verdict, source: Source, known: Mapping[Pattern, Switches]
) -> dict[Pattern, list[str]] | None:
    """The known repros that account for all of this model's failures, each with its nodes here.

    Each pattern comes with the compiler's switches that cure it. Where anything is in doubt, or
    another fault lies behind them, the answer is None, and the model gets a search of its own.
    """
    faults, found = Faults(), dict[Pattern, list[str]]()

    def cuts_out(verdict: Verdict, start: Candidate) -> bool:
        if (match := _first_known(session, verdict, start, known, found.keys())) is None:
            return False
        pattern, names = match
        faults.cut_out_nodes(names)
        found.setdefault(pattern, []).extend(names)
        return True

    if not cuts_out(first, source.whole):
        return None
    try:
        for sample in samples_of(session, source):
            while left := faults.failure_left(session, sample):
                if not cuts_out(*left):
                    return None
    except (InputError, SetupError, Uncarvable):
        return None  # The search for further faults says what went wrong.
    return found


def _first_known(
    session: RunSession,
    first: Verdict,
    start: Candidate,
    known: Mapping[Pattern, Switches],
    seen: Set[Pattern],
) -> tuple[Pattern, list[str]] | None:
    """The known repro that this failure repeats, and the names of its nodes here."""
    if first.seen.failures[0].rounding or first.seen.reference_error:
        return None
    # With a cursor of its own, so that a search which follows takes its usual course.
    judge, cursor, source = session.judge, JournalCursor(session.scheduler), source_of(start)
    search = Search(cursor, session.space(source), start, first.seen, judge.repeats, [*known])
    use_own_timings(session, search)
    search.stop_builds_early()
    in_place = None if judge.check else InPlace(judge)
    for pattern, site, window in known_places(search):
        with search.fork() as fork:
            shows_it = window == fork.best or fork.adopt_first([window]) is not None
            if not (shows_it and _is_that_fault(judge, fork, site, known[pattern])):
                continue
            is_an_error = fork.failure.kind == "error"
            # A fault that the uncut model was seen to have need only explain what is left.
            uncut = None if start == source.whole or pattern in seen else source.whole
            if is_an_error or Hunt(in_place, uncut=uncut).is_confirmed(fork):
                # One place at a time, a fault in every layer would cost a whole build for each.
                is_common = is_an_error or pattern in seen
                nodes = site.union(*failing_sites(fork, start)[1:]) if is_common else site
                return pattern, [source.topology.nodes[index].name for index in sorted(nodes)]
    return None


def _is_that_fault(judge: Judge, search: Search, site: Site, switches: Switches) -> bool:
    """Whether what the search's best shows would get the known repro's id."""
    if search.failure.kind == "error":
        return True  # An error's id is its message, which the whole model gives too.
    best = search.best
    fewer = filter(None, (best.without([each]) for each in best.topology.main_nodes(site)))
    if any(search.match(each) is Match.SAME for each in fewer):
        return False
    if not switches:
        return True
    route = routes.extended(judge.sides.target.settings.build_route, switches)
    cured = Job(case_of(best), {"build_route": route, "retime": True}, is_experiment=True)
    return judge.ask([cured], search.tries, search.sought).passes
