"""For `fix`: each fault's repro, and the nodes that are cut out because no remedy helps them."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from onnxreduce._api.reduction import Reduction
from onnxreduce._api.run import OpenRun
from onnxreduce._api.session import Session
from onnxreduce._core.candidate import Candidate
from onnxreduce._core.observation import Failure, Observation
from onnxreduce._core.results import Blocker, Result
from onnxreduce._diagnose.diagnose import diagnose
from onnxreduce._diagnose.lab import Lab, Setting
from onnxreduce._fix import blockers, cures
from onnxreduce._fix.plan import Build
from onnxreduce._graph import protos, provenance
from onnxreduce._graph.case import Case
from onnxreduce._graph.space import case_of, source_of


@dataclass
class Fault:
    """One failure with its repro. Its methods give the remedies that work on that, by kind."""

    result: Result
    reduction: Reduction
    lab: Lab
    scope: Callable[[], contextlib.AbstractContextManager[None]]
    """Gives the target the settings that the failure was found under."""
    helpful: list[Setting] | None

    @property
    def repro(self) -> Case:
        return self.lab.case

    @property
    def is_flaky(self) -> bool:
        return self.lab.tries > 1

    @property
    def why(self) -> str:
        found = self.result.diagnosis
        is_telling = found and found.verdict != "unknown" and self.lab.is_mismatch
        if found and is_telling:
            return f"Its repro fails ({self.lab.failure.signature}). {found.summary}"
        return blockers.reason(self.failure)

    @property
    def failure(self) -> Failure:
        """As the whole model shows it."""
        return self.reduction.result.original_failure or self.lab.failure

    def rewrites(self) -> list[cures.Cure]:
        with self.scope():
            return list(cures.rewrites(self.lab)) if self.reduction.has_a_culprit else []

    def settings(self) -> list[cures.Cure]:
        with self.scope():
            if self.helpful is None:
                self.helpful = diagnose(self.lab, None)[1]
        return list(cures.settings(self.helpful))

    def extra_outputs(self) -> list[cures.Cure]:
        with self.scope():
            return list(cures.extra_outputs(self.lab)) if self.reduction.has_a_culprit else []


@dataclass
class Faults:
    """Reduces what is wrong with each build of the model, into a folder below faults/."""

    run: OpenRun
    blockers: list[Blocker] = field(default_factory=list)
    is_complete: bool = True
    """With the blockers' nodes cut out, the rest was seen to pass."""
    _known: dict[str, Fault] = field(default_factory=dict)
    _rows: dict[str, int] = field(default_factory=dict)
    _cut_out: set[str] = field(default_factory=set)
    _latest: tuple[Build, Case, Session, Candidate] | None = None

    @property
    def results(self) -> tuple[Result, ...]:
        return tuple(each.result for each in self._known.values())

    def next_failure(self, build: Build, sample: Case) -> Failure | None:
        """Of the build without the blockers, against its own outputs on the reference."""
        with self._checked(build, sample) as (_, _, seen):
            return seen.failures[0] if seen else None

    def reduced(self, build: Build, sample: Case) -> Fault | None:
        """None if it agrees with its own outputs on the reference, or fails too rarely."""
        run = self.run
        with self._checked(build, sample) as (session, start, seen):
            if start is None or seen is None:
                return None
            path = run.directory / "faults" / str(len(self._known) + 1)
            space = run.probe.space(source_of(start))
            reduction = Reduction(session, run.cursor, space, start, seen, path, run.progress)
            reduction.search_and_verify()
            if not reduction.result.verified or run.cursor.scheduler.budget.spent:
                reduction.discard()
                run.cursor.scheduler.budget.enforce()
                return None
            lab = reduction.lab()

            def scope() -> contextlib.AbstractContextManager[None]:
                return session.sides.targeting(build.settings)

            if known := self._known.get(reduction.result.fault):
                reduction.discard()
                return replace(known, reduction=reduction, lab=lab, scope=scope)
            result = reduction.publish([], with_workarounds=False)
            helpful = reduction.helpful_settings if session.oracle.has_settings else []
            self._known[result.fault] = Fault(result, reduction, lab, scope, helpful)
            return self._known[result.fault]

    def block(self, fault: Fault) -> bool:
        """Put it into the table, and cut out all of its sites. False if it has none."""
        reduction = fault.reduction
        if not reduction.has_a_culprit:
            return False
        with fault.scope():
            sites = reduction.failing_sites()
            row = blockers.blocker(
                fault.failure, fault.lab, reduction.source, sites, fault.result.diagnosis
            )
        number = self._rows.setdefault(
            f"{row.operator} {fault.lab.failure.signature}", len(self.blockers)
        )
        if number == len(self.blockers):
            self.blockers.append(replace(row, repro=fault.result.directory))
        else:
            known = self.blockers[number]
            nodes = (*known.nodes, *row.nodes)
            self.blockers[number] = replace(known, count=len(nodes), nodes=nodes)
        nodes_of = reduction.source.topology.nodes
        self._cut_out |= {nodes_of[index].name for site in sites for index in site}
        return True

    def give_up(self, failure: Failure) -> None:
        self.blockers.append(blockers.unplaced(failure))

    @contextlib.contextmanager
    def _checked(
        self, build: Build, sample: Case
    ) -> Iterator[tuple[Session, Candidate | None, Observation | None]]:
        session, whole = self._session_for(build, sample)
        nodes = whole.topology.nodes
        cut_out = [index for index in whole.nodes if nodes[index].name in self._cut_out]
        start = whole.without(cut_out) if cut_out else whole
        with session.sides.targeting(build.settings):
            yield session, start, self._failing(session, case_of(start)) if start else None

    def _failing(self, session: Session, case: Case) -> Observation | None:
        for seen in self.run.cursor.history(session.trials.of(case)):
            if session.counts(case, seen):
                return seen
        found = session.first_failure(self.run.cursor, [case])
        return found and found[1]

    def _session_for(self, build: Build, sample: Case) -> tuple[Session, Candidate]:
        """The latest is kept, as it holds the values of all tensors."""
        if self._latest is None or self._latest[:2] != (build, sample):
            case = build.on(sample)
            if case is not sample:
                # To the search, this is the user's model.
                provenance.mark_all(model := protos.copy(case.model))
                case = Case(model, case.feeds, case.profile)
            session = self.run.session.about(case, build.settings)
            self._latest = build, sample, session, session.source(case).whole
        return self._latest[2:]
