"""What `fix` makes of its options and samples before it looks for a fault."""

import numpy as np

from onnxreduce._api.run import OpenRun
from onnxreduce._api.session import Session
from onnxreduce._core.errors import InputError
from onnxreduce._core.words import quoted
from onnxreduce._fix.judge import Judge
from onnxreduce._fix.plan import Plan, Workshop
from onnxreduce._graph.case import Case
from onnxreduce._graph.functions import without_functions
from onnxreduce._oracle.oracle import Evidence
from onnxreduce._remedies.constants import FREEZE
from onnxreduce._remedies.lowering import Lowering, fp32_nodes

_HELD_BACK_EVERY = 4


def require_usable(session: Session) -> None:
    """Before anything in the folder is touched."""
    for name in session.options.freeze:
        _require_one_value(session, name)
    if session.options.convert:
        _require_convertible(session, session.options.convert)


def _require_one_value(session: Session, name: str) -> None:
    first = session.cases[0].feeds
    if name not in first:
        raise InputError(f"--freeze names {name!r}, but the inputs are {quoted(list(first))}.")
    if session.samples.generated:
        raise InputError(f"--freeze needs the value of {name!r}. Give it with --inputs.")
    if not all(np.array_equal(each.feeds[name], first[name]) for each in session.cases):
        raise InputError(f"--freeze names {name!r}, but the samples differ in it. Give one value.")


def _require_convertible(session: Session, kind: str) -> None:
    case, sides = session.cases[0], session.sides
    if case.has_halves or not fp32_nodes(case):
        raise InputError("--convert takes a model in FP32. Leave it out to fix this one as it is.")
    is_weak = sides.traits.get("has_weak_typing") and not sides.target_details["strongly_typed"]
    if is_weak and not getattr(session.options, kind):
        raise InputError(
            f"This TensorRT builds {kind.upper()} only if it is told to. Add --{kind} or, from "
            "release 10 on, --strongly-typed, as your application must too."
        )


def workshop(session: Session) -> Workshop:
    case, sides, kind = session.cases[0], session.sides, session.options.convert
    if kind is None:
        return Workshop(case, sides)
    if case.size.dynamic_dims:
        session.note(
            "The precisions suit the sizes of the samples. A sum can overflow at larger ones, so "
            "give a sample of the largest size that you will use."
        )
    case = without_functions(case)
    return Workshop(case, sides, Lowering(case, kind, sides.scratch.folder))


def judge(run: OpenRun, workshop: Workshop) -> Judge:
    session = run.session

    def against_saved(sample: Case, found: Evidence, converted: Case) -> Evidence:
        return session.saved.judged(sample, found, converted)[0] if session.saved else found

    scheduler, float_model = run.cursor.scheduler, session.float_model
    return Judge(session.oracle, session.sides, scheduler, workshop, float_model, against_saved)


def asked_for(session: Session, workshop: Workshop) -> Plan:
    names, why = session.options.freeze, "--freeze asks for it."
    return workshop.extended((), FREEZE, dict.fromkeys(names), why=why, basis="request")


def held_back(session: Session, workshop: Workshop) -> list[Case]:
    """Precisions are fitted to values, so only other values can show how well."""
    given = session.cases[: len(session.samples.feeds)]
    is_fitted = (workshop.has_low_precision or session.float_model) and session.oracle.has_settings
    if not is_fitted or session.options.build_only or len(given) < 2:
        return []
    return given[_HELD_BACK_EVERY - 1 :: _HELD_BACK_EVERY] or given[-1:]
