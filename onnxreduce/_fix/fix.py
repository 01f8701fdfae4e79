"""`fix`: from a failing model to one that passes, with the same inputs and outputs."""

from collections.abc import Sequence
from dataclasses import replace

from onnxreduce._core.errors import InputError, Stopped
from onnxreduce._core.results import FixResult
from onnxreduce._core.trial import Observation
from onnxreduce._fix.deliver import deliver
from onnxreduce._fix.loop import FixLoop
from onnxreduce._fix.plan import PlanBuilder
from onnxreduce._fix.remedies.constants import FREEZE
from onnxreduce._fix.remedies.converter import Converter
from onnxreduce._fix.remedies.exactness import Known
from onnxreduce._fix.repairs import Repairs
from onnxreduce._fix.report import NEVER_COMPARED
from onnxreduce._graph.case import Case
from onnxreduce._graph.functions import without_functions
from onnxreduce._graph.randomness import random_tensors
from onnxreduce._graph.source import Uncarvable
from onnxreduce._judge.verdict import Verdict
from onnxreduce._session.first_check import admit_checks, first_check
from onnxreduce._session.run import RunSession
from onnxreduce._session.session import Model, Session

_HELD_BACK_EVERY = 4
_RANDOM_SAMPLES = "Input values were random. Before you ship, run fix on real ones, with --inputs."


def fix_session(session: RunSession, given: Model) -> FixResult:
    admit_checks(session)
    if session.samples.generated:
        session.note(_RANDOM_SAMPLES)
    builder = _builder(session)
    repairs, frozen = Repairs(session, builder), session.options.freeze
    asked_for = builder.extended((), FREEZE, frozen, why="--freeze asks for it.", basis="request")
    loop = FixLoop(repairs, asked_for, session.cases, _held_back(session, builder))
    unchanged = _with_no_change(repairs, loop.samples)
    session.report_progress("first check", unchanged.failure)
    needs_the_reference = unchanged.fails and not session.judge.compares_values
    if needs_the_reference and session.judge.reference.run_sample(session.cases[0]).problem:
        session.note(NEVER_COMPARED)
    further = list(session.further.for_a_fix())
    try:
        loop.run(unchanged, further)
    except Stopped:
        pass
    except (InputError, Uncarvable) as error:
        loop.is_complete = False
        session.note(f"The search for further faults ended early: {error}")
    return deliver(repairs, loop, unchanged, given)


def _builder(session: Session) -> PlanBuilder:
    case, kind = session.cases[0], session.options.convert
    if kind is None:
        return PlanBuilder(case, session.judge)
    case = without_functions(case)
    random = random_tensors(session.sides.source(case))
    known = Known.of(session.samples_only, session.samples.generated, random)
    converter = Converter(case, kind, session.sides.scratch.folder, known)
    return PlanBuilder(case, session.judge, converter)


def _held_back(session: Session, builder: PlanBuilder) -> list[Case]:
    """Precisions are fitted to values, so only other values can show how well."""
    given = session.cases[: len(session.samples.feeds)]
    is_fitted = builder.has_low_precision or session.float_model
    if not (is_fitted and session.judge.compares_values) or len(given) < 2:
        return []
    return given[_HELD_BACK_EVERY - 1 :: _HELD_BACK_EVERY] or given[-1:]


def _with_no_change(repairs: Repairs, samples: Sequence[Case]) -> Verdict:
    """The verdict on the original, or on its plain conversion."""
    if repairs.converts:
        if not (verdict := repairs.ask((), samples)).fails:
            repairs.require_verdict(verdict)
        return verdict
    first = first_check(repairs.session)
    if (failure := first.verdict.failure) and not (first.harm and failure.rounding):
        repairs.is_flaky = first.verdict.builds > len(repairs.session.cases)
        difference = failure.difference if failure.kind == "values" else None
        return replace(first.verdict, error=difference.rel_l2 if difference else None)
    if harm := first.harm:
        seen = Observation((replace(harm.failures[0][0], rounding=True),))
        return Verdict(
            harm.comparison.case, seen, error=harm.figures.error, score=first.verdict.score
        )
    return first.verdict
