"""Turns the state of a run into its public `Result`."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnxreduce._api.session import Session
from onnxreduce._core.observation import Failure
from onnxreduce._core.results import (
    AttributionEvidence,
    HistoryStep,
    OtherSite,
    ReproNode,
    Result,
)
from onnxreduce._graph import protos, provenance
from onnxreduce._graph.case import Case
from onnxreduce._search.attribution.hunt import Attribution
from onnxreduce._search.scheduler import Scheduler
from onnxreduce._search.search import Search


def base_result(session: Session, scheduler: Scheduler, directory: Path) -> Result:
    journal = scheduler.journal
    return Result(
        status="passes",
        directory=directory,
        model=session.name,
        original_nodes=session.nodes,
        environment=session.environment,
        options=session.options.portable(),
        checks=journal.checks,
        resumed_checks=journal.resumed,
        work=round(journal.nodes_built / max(1, session.nodes), 3),
        seconds=round(scheduler.budget.elapsed, 2),
        notes=tuple(session.notes),
        conversion=session.conversion,
    )


def with_repro(
    result: Result, search: Search, case: Case, exported_from: Mapping[str, str]
) -> Result:
    steps = dict.fromkeys(HistoryStep(s.phase, s.nodes, s.checks) for s in search.steps)
    return replace(with_nodes(result, case, search.failure, exported_from), history=tuple(steps))


def with_nodes(
    result: Result, case: Case, failure: Failure, exported_from: Mapping[str, str]
) -> Result:
    nodes = list(protos.all_nodes(case.model))
    # One error is one fault whatever surrounds it; wrong values are told apart by their nodes.
    operators = [] if failure.kind == "error" else sorted(n.op_type for n in nodes)
    fault = hashlib.sha256(repr((failure.signature, operators)).encode())
    return replace(
        result,
        failure=failure,
        fault=fault.hexdigest()[:12],
        nodes=tuple(
            ReproNode(n.name, n.op_type, provenance.position_of(n), exported_from.get(n.name, ""))
            for n in nodes
        ),
        profile={name: [list(each) for each in shapes] for name, shapes in case.profile.items()},
    )


def with_attribution(result: Result, found: Attribution | None) -> Result:
    if found is None:
        return result
    assessment, nodes = found.assessment, found.host.topology.nodes
    wrong = assessment.wrong_sites
    sites = (
        OtherSite(tuple(nodes[i].name for i in sorted(site)), wrong[n] if n < len(wrong) else None)
        for n, site in enumerate(found.others)
    )
    return replace(
        result,
        attribution="confirmed" if assessment.standing == "confirmed" else "inconclusive",
        attribution_evidence=AttributionEvidence(
            assessment.evidence, assessment.share, tuple(sites)
        ),
    )
