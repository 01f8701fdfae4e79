"""Inside a turn: taking the results of an earlier job in place of a reduction.

They are copied, so that they outlast the baseline's folder and a rerun of the other job.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnxreduce
from onnxreduce._batch.record import Record, Repro, title
from onnxreduce._batch.task import Earlier, Task
from onnxreduce._core import files
from onnxreduce._core.errors import InputError
from onnxreduce._core.repro_pattern import Pattern
from onnxreduce._core.results import NO_FAULT_OF_THE_TARGET
from onnxreduce._core.words import quoted
from onnxreduce._graph import load, ops, protos
from onnxreduce._graph.source import Source
from onnxreduce._judge.verdict import Verdict
from onnxreduce._report import markdown
from onnxreduce._run.folder import copy_results
from onnxreduce._session.run import RunSession
from onnxreduce._shrink.recognise import recognised

_COPY = "known"
_OF_THE_OTHER_MODEL = (files.WORKAROUND, "other/", "faults/")
Known = Sequence[tuple[Pattern, Earlier, Repro]]


def with_patterns(task: Task) -> Known:
    """The task's known repros, but for any whose file is gone."""
    known = []
    for earlier, repro in task.known:
        with contextlib.suppress(InputError):
            known.append((_pattern(earlier.batch / repro.directory, repro), earlier, repro))
    return known


def unchanged_since_the_baseline(session: RunSession, task: Task) -> Record | None:
    """Its record with the baseline's results, if the very same run has failed the same way.

    If that was cut short there is none, but the next turn goes on from its journal.
    """
    # Nothing says whether the program behind a check of the user's is still the same.
    if session.judge.check or not (task.before and _is_current(task.before)):
        return None
    now, before, directory = task.record, task.before.record, task.before.directory
    if not (before.failure and now.failure and before.state not in ("flaky", "error")):
        return None
    is_alike = before.failure.repeats(now.failure) and now.failure.repeats(before.failure)
    is_alike &= before.wrong_outputs == now.wrong_outputs
    if not (is_alike and before.setup == now.setup and session.folder.is_the_run_in(directory)):
        return None
    draft = session.folder.new_draft()
    if not (before.finished and copy_results(directory, directory, draft)):
        session.scheduler.abandon()
        session.folder.take_checks_of(directory)
        return None
    session.folder.publish(draft, session.folder.path, "")
    return replace(now, state=before.state, finished=True, repros=before.repros, notes=before.notes)


def as_a_known_fault(
    session: RunSession, task: Task, known: Known, first: Verdict, source: Source
) -> Record | None:
    """Its record with copies of known repros, if the model is seen to have those faults alone."""
    if session.options.all_faults or session.folder.has_verified_result:
        return None
    fitting: dict[Pattern, tuple[Earlier, Repro]] = {}
    for pattern, earlier, repro in known:
        if _may_stand_in(task.record, earlier, repro):
            fitting.setdefault(pattern, (earlier, repro))
    switches = {pattern: repro.switches for pattern, (_, repro) in fitting.items()}
    if not (switches and (found := recognised(session, first, source, switches))):
        return None
    draft, state, is_private = session.folder.new_draft(), "reduced", session.options.anonymize
    copies, notes, reports = [], [], []
    for number, (pattern, nodes) in enumerate(found.items(), 1):
        (earlier, repro), name = fitting[pattern], _COPY + f"-{number}" * (number > 1)
        place = earlier.batch / repro.directory
        if not copy_results(earlier.directory, place, draft / name, _OF_THE_OTHER_MODEL):
            return None
        origin = repro.reduced_from or repro.job
        model = "its own in an earlier night" if origin == task.job.name else f"that of {origin!r}"
        notes.append(f"The model has this fault at {quoted(nodes)}. The repro is {model}.")
        reports.append(_report(repro, name, "" if is_private else notes[-1]))
        directory = f"{task.job.folder}/{name}"
        copies.append(replace(repro, job=task.job.name, directory=directory, reduced_from=origin))
        state = "partial" if earlier.record.state == "partial" else state
    files.write_text(draft / "report.md", "\n".join(reports))
    session.folder.publish(draft, session.folder.path, "")
    return replace(task.record, state=state, finished=True, repros=copies, notes=notes)


def _is_current(earlier: Earlier) -> bool:
    """Another release of ours may have judged by other rules."""
    return earlier.record.environment.get("onnxreduce") == onnxreduce.__version__


def _may_stand_in(record: Record, earlier: Earlier, repro: Repro) -> bool:
    """A verdict that clears the runtime rests on one model's values, and could hide a bug."""
    is_its_own = earlier.record.name == record.name and not repro.failure.rounding
    is_of_the_values = repro.verdict in NO_FAULT_OF_THE_TARGET or repro.failure.rounding
    is_sound = is_its_own or (repro.has_lasting_id and not is_of_the_values)
    return is_sound and earlier.record.setup == record.setup and _is_current(earlier)


def _pattern(directory: Path, repro: Repro) -> Pattern:
    graph = load.parse(directory / "repro.onnx").graph
    nodes = [each for each in graph.node if each.op_type != "Constant"] or list(graph.node)
    producer = {name: at for at, node in enumerate(nodes) for name in filter(None, node.output)}
    reads = ((name, at) for at, node in enumerate(nodes) for name in protos.reads(node))
    edges = tuple((producer[name], at) for name, at in reads if name in producer)
    names, kinds = tuple(each.name for each in nodes), tuple(map(ops.kind_of, nodes))
    return Pattern(repro.failure.signature, names, kinds, edges)


def _report(repro: Repro, folder: str, where: str) -> str:
    return markdown.paragraphs(
        "# This fault already has a repro",
        markdown.text(f"The fault's id is {repro.fault}. {where}".strip()),
        markdown.block(title(repro.failure)),
        f"Its report is `{folder}/report.md`. For a repro of this model, run "
        "`onnxreduce reduce`.\n",
    )
