"""A build route with which the original passes, to offer beside the changed model."""

from collections.abc import Sequence

from onnxreduce._fix.plan import Change, Plan
from onnxreduce._fix.remedies.remedy import WHOLE, setting
from onnxreduce._fix.repairs import Repairs
from onnxreduce._graph.case import Case


def route_in_place_of(plan: Plan, repairs: Repairs, inputs: Sequence[Case]) -> str:
    """The switches that cured the repros, if they alone make the original pass on these inputs."""
    session, builder = repairs.session, repairs.builder
    diagnoses = (each.result.diagnosis for each in repairs.faults.distinct.values())
    switches = [switch for each in diagnoses if each for switch in each.switches]
    if not switches or builder.converts or "build_route" in builder.build(plan).settings:
        return ""
    route = " ".join(dict.fromkeys([*session.options.build_route.split(), *switches]))
    session.report_progress("build route")
    verdict = repairs.ask((Change(setting("", {"build_route": route}), WHOLE),), inputs)
    if verdict.fails:
        session.note(f"{' '.join(switches)} fixes a repro, but not the whole original model.")
    return route if verdict.passes else ""
