"""`check`: does the model fail, where, and by how much."""

import tempfile
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxreduce._api import wrong_values
from onnxreduce._api.conversion import worst_loss
from onnxreduce._api.session import Model, Session, open_session
from onnxreduce._api.users_check import CheckProbe
from onnxreduce._core.errors import disk_errors, stop_explained
from onnxreduce._core.observation import Difference
from onnxreduce._core.options import Options
from onnxreduce._core.results import CheckResult
from onnxreduce._graph.case import Case
from onnxreduce._inputs.samples import Inputs
from onnxreduce._oracle.compare import differences
from onnxreduce._oracle.oracle import Evidence
from onnxreduce._search.journal import Journal


def check(
    model: Model, inputs: Inputs = None, *, stop: threading.Event | None = None, **options: Any
) -> CheckResult:
    """Run the model on the target and on the reference, and compare them.

    `inputs` is a path, a list of paths, a dict of arrays or an iterable of such dicts. `options`
    are the command line's, with underscores. Raises `OnnxReduceError` for bad input or a broken
    set-up. Setting `stop` from another thread ends it with `Stopped`.
    """
    return _check(model, inputs, stop, options, is_replay=False)


def replay(
    model: Model, inputs: Inputs, *, stop: threading.Event | None, **options: Any
) -> CheckResult:
    """`check`, for a repro."""
    return _check(model, inputs, stop, options, is_replay=True)


def _check(
    model: Model,
    inputs: Inputs,
    stop: threading.Event | None,
    options: dict[str, Any],
    *,
    is_replay: bool,
) -> CheckResult:
    parsed = Options.from_keywords(options)
    with (
        disk_errors(),
        stop_explained(),
        tempfile.TemporaryDirectory(prefix="onnxreduce-") as folder,
        open_session(model, inputs, parsed, Path(folder), stop) as session,
    ):
        session.is_replay = is_replay
        return check_session(session)


def check_session(session: Session) -> CheckResult:
    environment = session.environment
    CheckProbe(session, Journal()).require_sound()
    attempts = 0
    for case in session.cases * session.repeats:
        attempts += 1
        evidence = _examine(session, case)
        session.require_verdict(case, evidence.observation)
        if fails := session.counts(case, evidence.observation):
            break
    seen = evidence.observation
    if session.sizes and fails:
        session.notes += session.sizes.when_failing(
            case, seen, lambda each: session.trials.examine_whole(each).observation
        )
    elif session.sizes:
        session.notes += session.sizes.when_passing()
    failures, measured = seen.failures * fails, _differences(evidence)
    loss = worst_loss(session, [case] if fails else session.cases)
    if loss and (loss.failures or not fails):
        case, measured = loss.comparison.case, loss.differences
        failures = tuple(each for each, _ in loss.failures)
    elif failures and (looks := wrong_values.seen_in(evidence, failures[0])):
        session.note(f"In {failures[0].output!r}, {looks[0].lower()}{looks[1:]}")
    if failures and (sample := session.sample_label(case)):
        session.note(f"{sample} fails.")
    return CheckResult(
        failures=failures,
        differences=measured,
        attempts=attempts,
        environment=environment,
        notes=tuple(session.notes),
        conversion=session.conversion,
    )


def _examine(session: Session, case: Case) -> Evidence:
    evidence = session.trials.examine_whole(case)
    if session.saved is None:
        return evidence
    evidence, remark = session.saved.judged(case, evidence)
    if session.is_replay:
        # They are a repro's expected.npz, and the run that wrote it has weighed rounding.
        weighed = (replace(e, rounding_untested=False) for e in evidence.observation.failures)
        return replace(evidence, observation=replace(evidence.observation, failures=tuple(weighed)))
    if remark:
        session.note(remark)
    return evidence


def _differences(evidence: Evidence) -> dict[str, Difference]:
    parts = {each.output: each.part for each in evidence.observation.failures}
    criteria = {name: each.within(parts.get(name)) for name, each in evidence.criteria.items()}
    return differences(evidence.expected, evidence.actual, criteria)
