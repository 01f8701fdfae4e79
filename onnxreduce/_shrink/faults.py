"""Each fault of a model in turn, for `--all` and for `fix`.

A fault that has been dealt with is cut out, with the reference's values in its place, or else the
model has been changed. Either way, the next look finds the next one.
"""

import re
import shutil
from collections.abc import Iterable, Iterator

from onnxreduce._core.candidate import Candidate
from onnxreduce._core.failure import Failure
from onnxreduce._core.words import quoted
from onnxreduce._explain.lab import Workarounds
from onnxreduce._graph import ops
from onnxreduce._graph.source import Source
from onnxreduce._judge.verdict import Job, Verdict
from onnxreduce._search.attribution.repair import failing_sites
from onnxreduce._search.passes.probe import mentions, named_in
from onnxreduce._search.sites import Site
from onnxreduce._session.first_check import counts, first_failure
from onnxreduce._session.run import RunSession
from onnxreduce._shrink.fault import Fault
from onnxreduce._shrink.publish import publish
from onnxreduce._shrink.reduction import shrink

_ABOUT_THE_INTERFACE = re.compile(r"\b(input|output)\b", re.I)
_NOT_CHECKED = (
    "The search for further faults left out nodes next to a fault, because the target refuses an "
    "input or output that cutting the fault out gave them."
)


def samples_of(session: RunSession, own: Source) -> Iterator[Source]:
    """Each of the session's cases. `own` is one whose values may be recorded already."""
    return (own if case is own.case else session.sides.source(case) for case in session.cases)


def _at_a_refused_cut(source: Source, rest: Candidate, failure: Failure) -> set[int]:
    """The nodes at an input or output that the error is about, if only cutting has made it one.

    A runtime has rules for those that say nothing of the user's model. If the error names neither
    a tensor nor a node, it is taken to be about those that are not floats.
    """
    if failure.kind != "error" or not _ABOUT_THE_INTERFACE.search(failure.message):
        return set()
    topology, suspects = source.topology, set(mentions(failure.message))
    inputs, outputs = topology.cuts(rest.nodes), set(rest.outputs).difference(source.whole.outputs)
    if not named_in(failure.message, source.whole):
        types = {name: source.case.element_type(name) for name in (inputs | outputs) - source.fixed}
        suspects = {name for name, element in types.items() if element not in ops.SIGNIFICANT_BITS}
    readers = {index for name in suspects & inputs for index in topology.consumers[name]}
    return (readers & rest.nodes).union(topology.producer[name] for name in suspects & outputs)


class Faults:
    """The distinct faults so far, and the nodes that are cut out."""

    def __init__(self, workarounds: Workarounds | None = None) -> None:
        self.distinct: dict[str, Fault] = {}
        self._workarounds = workarounds
        self._cut_out: set[str] = set()

    def each(self, session: RunSession, source: Source) -> Iterator[Fault]:
        """Shrink what fails in the model, again and again. Cut each out before you ask for more."""
        while left := self.failure_left(session, source):
            directory = session.folder.path / "faults" / str(len(self.distinct) + 1)
            yield shrink(session, *left, directory)

    def failure_left(self, session: RunSession, source: Source) -> tuple[Verdict, Candidate] | None:
        """The check in which the model fails without those nodes, and that rest of the model."""
        while (rest := self._rest(source)) is not None:
            case, judge = source.carve(rest), session.judge
            history = session.cursor.history(judge.trial(Job(case)))
            known = (Verdict(case, seen) for seen in history)
            verdict = next((each for each in known if counts(session, each)), None)
            verdict = verdict or first_failure(session, [case])
            if not verdict.fails:
                break
            if not (nodes := _at_a_refused_cut(source, rest, verdict.seen.failures[0])):
                return verdict, rest
            names = [source.topology.nodes[index].name for index in sorted(nodes)]
            self.cut_out_nodes(names)
            listed = "" if session.options.anonymize else f" They are: {quoted(names)}."
            session.note(_NOT_CHECKED + listed)
        return None

    def taken_along(self, source: Source) -> set[str]:
        """The nodes that are not cut out, but could not stay without those that are."""
        rest, topology = self._rest(source), source.topology
        gone = (topology.nodes[i] for i in source.whole.nodes - (rest.nodes if rest else set()))
        tied = (node for node in gone if not topology.uncuttable.isdisjoint(node.inputs))
        return {node.name for node in tied} - self._cut_out

    def _rest(self, source: Source) -> Candidate | None:
        nodes = source.topology.nodes
        cut_out = [index for index in source.whole.nodes if nodes[index].name in self._cut_out]
        return source.whole.without(cut_out) if cut_out else source.whole

    def keep(self, fault: Fault) -> Fault:
        """Publish the fault if it is new. Returns the first one of its kind."""
        if fault.likeness in self.distinct:
            shutil.rmtree(fault.draft)
        else:
            fault.result = publish(fault, self._workarounds)
        return self.distinct.setdefault(fault.likeness, fault)

    def cut_out(self, fault: Fault, *, everywhere: bool) -> list[Site]:
        """Cut out the repro's nodes; `everywhere` adds each like place that fails by itself."""
        own = frozenset(origin[0] for origin in fault.search.best.origins)
        sites = failing_sites(fault.search, fault.start) if everywhere else [own]
        self.cut_out_nodes(fault.source.topology.nodes[i].name for site in sites for i in site)
        return sites

    def cut_out_nodes(self, names: Iterable[str]) -> None:
        self._cut_out.update(names)
