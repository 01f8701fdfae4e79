"""`--all`: cut each fault's nodes out, put the reference's values there, and look again."""

from collections.abc import Callable
from dataclasses import replace

from onnxreduce._api.reduction import Reduction
from onnxreduce._api.session import Session
from onnxreduce._core.errors import OnnxReduceError, Stopped
from onnxreduce._core.results import Progress, Result
from onnxreduce._core.words import quoted
from onnxreduce._graph.case import Case
from onnxreduce._graph.source import Uncarvable
from onnxreduce._search.cursor import JournalCursor


class FurtherFaults:
    """Finds the distinct faults that are left on any sample, once the first has a repro."""

    def __init__(
        self,
        session: Session,
        cursor: JournalCursor,
        first: Reduction,
        progress: Callable[[Progress], None],
    ) -> None:
        self._session = session
        self._cursor = cursor
        self._first = first
        self._progress = progress
        self._culprits: set[int] = set()
        self._results: list[Result] = []

    def find(self) -> list[Result]:
        """Also adds to the first fault's result what was noted, and what was left unfinished."""
        session, first = self._session, self._first
        try:
            self._cut_out(first)
            is_finished = first.result.status != "partial" and all(
                map(self._exhaust, session.cases)
            )
        except Stopped:
            is_finished = False
        except (OnnxReduceError, Uncarvable) as error:
            session.note(f"The search for further faults ended early: {error}")
            is_finished = False
        first.result = replace(
            first.result,
            notes=tuple(dict.fromkeys((*first.result.notes, *session.notes))),
            unfinished=first.result.unfinished + ("further-faults",) * (not is_finished),
        )
        return self._results

    def _exhaust(self, case: Case) -> bool:
        """Reduce this sample's faults, and return whether that went on until none was left."""
        session, first = self._session, self._first
        source = first.source if case is first.source.case else session.source(case)
        while rest := source.whole.without(self._culprits) if self._culprits else source.whole:
            found = session.first_failure(self._cursor, [source.carve(rest)])
            if found is None:
                break
            path = first.result.directory / "faults" / str(len(self._results) + 2)
            latest = Reduction(
                session, self._cursor, first.space, rest, found[1], path, self._progress
            )
            latest.search_and_verify()
            if "anonymize" in latest.result.unfinished:
                latest.discard()  # The first fault's report would list it, names and all.
                return False
            if not latest.has_a_culprit:
                latest.discard()
                return "search" not in latest.result.unfinished
            self._keep_if_new(latest, case)
            if latest.result.status != "reduced":
                return False
            self._cut_out(latest)
        return True

    def _cut_out(self, reduction: Reduction) -> None:
        """An error's other sites go at once. One at a time, each would cost a whole build."""
        self._culprits |= reduction.culprits()
        result = reduction.result
        if result.status == "reduced" and result.failure and result.failure.kind == "error":
            others = reduction.failing_sites()[1:]
            self._culprits.update(*others)
            if others:
                self._note_repeat([reduction.source.topology.nodes[max(e)].name for e in others])

    def _note_repeat(self, names: list[str]) -> None:
        where = "elsewhere" if self._session.options.anonymize else f"at: {quoted(names)}"
        self._session.note(f"A fault that already has a repro shows again {where}.")

    def _keep_if_new(self, latest: Reduction, case: Case) -> None:
        if latest.result.fault in {each.fault for each in (self._first.result, *self._results)}:
            latest.discard()
            self._note_repeat([node.name for node in latest.result.nodes])
            return
        latest.note_sample(case)
        self._results.append(latest.publish([]))
