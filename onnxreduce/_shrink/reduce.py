"""`reduce`: the first fault, and with `--all` or in a batch every other."""

from dataclasses import replace
from functools import partial

from onnxreduce._core.errors import OnnxReduceError, Stopped
from onnxreduce._core.results import Result
from onnxreduce._core.threads import both
from onnxreduce._core.words import quoted
from onnxreduce._explain.lab import Workarounds
from onnxreduce._graph.source import Source, Uncarvable
from onnxreduce._report import rendering, write
from onnxreduce._search.scout import scout
from onnxreduce._session.first_check import FirstCheck, admit_checks, first_check
from onnxreduce._session.run import RunSession
from onnxreduce._shrink.conversion import publish_conversion
from onnxreduce._shrink.fault import Fault
from onnxreduce._shrink.faults import Faults, samples_of
from onnxreduce._shrink.publish import diagnose, publish
from onnxreduce._shrink.reduction import shrink


def reduce_session(session: RunSession, workarounds: Workarounds) -> Result:
    return reduce_checked(session, *check_first(session), workarounds)


def check_first(session: RunSession) -> tuple[FirstCheck, Source]:
    """The whole model's check, and the sample to cut up if that fails."""
    admit_checks(session)
    source = session.sides.source(session.cases[0])
    # A scout's builds would change which tactics the whole model's build picks.
    if not (session.judge.check or session.sides.times_tactics):
        space, options = session.space(source, whole=source.case), session.options
        scout(session.scheduler, space, source.whole, session.judge.repeats, options.keep_values)
    first = first_check(session)
    case = first.verdict.sample
    return first, source if case is source.case else session.sides.source(case)


def reduce_checked(
    session: RunSession,
    first: FirstCheck,
    source: Source,
    workarounds: Workarounds,
    *,
    looks_behind: bool = False,
) -> Result:
    """With `looks_behind`, a fault that is reduced in full is followed as with `--all`."""
    if first.harm:
        session.scheduler.abandon()
        session.report_progress("rank", first.harm.failures[0][0])
        return publish_conversion(session, first.harm)
    if not first.verdict.fails:
        result, draft = session.result(session.folder.path), session.folder.new_draft()
        write.summary(draft, result)
        return session.publish(draft, result)
    search = partial(shrink, session, first.verdict, source.whole, session.folder.path, workarounds)
    fault, _ = both(search, rendering.prepare)
    fault.note_sample(source.case)
    wants_all = session.options.all_faults and fault.result.verified
    wants_all |= looks_behind and fault.result.status == "reduced"
    if not wants_all:
        return publish(fault, workarounds)
    diagnose(fault, workarounds)  # First, as the other faults may take all the time that is left.
    return publish(fault, workarounds, _further(fault, workarounds))


def _further(first: Fault, workarounds: Workarounds) -> list[Result]:
    """The other distinct faults on any sample. The first's result gets the notes on that search."""
    session, faults, is_finished = first.session, Faults(workarounds), False
    faults.distinct[first.likeness] = first
    try:
        _cut_out(faults, first)
        sources = samples_of(session, first.source)
        if first.result.status != "partial":
            is_finished = all(_exhaust(faults, session, source) for source in sources)
    except Stopped:
        pass
    except (OnnxReduceError, Uncarvable) as error:
        session.note(f"The search for further faults ended early: {error}")
    unfinished = first.result.unfinished + (() if is_finished else ("further-faults",))
    notes = tuple(dict.fromkeys((*first.result.notes, *session.notes)))
    first.result = replace(first.result, notes=notes, unfinished=unfinished)
    return [each.result for each in faults.distinct.values() if each is not first]


def _exhaust(faults: Faults, session: RunSession, source: Source) -> bool:
    """Reduce one sample's faults, and return whether that went on until none was left."""
    for fault in faults.each(session, source):
        if "anonymize" in fault.result.unfinished:
            return False  # The first fault's report would list it, names and all.
        if not fault.has_a_culprit:
            return "search" not in fault.result.unfinished
        if fault.result.stays_whole:
            return False  # Time ran out before it had anything like a repro.
        fault.note_sample(source.case)
        if is_repeat := faults.keep(fault) is not fault:
            _note_repeat(fault, [node.name for node in fault.result.nodes])
        if fault.result.status != "reduced":
            return False
        _cut_out(faults, fault, is_repeat=is_repeat)
    return True


def _cut_out(faults: Faults, fault: Fault, *, is_repeat: bool = False) -> None:
    """An error's or a repeat's other sites go at once. Else each would cost a whole build."""
    is_an_error = fault.result.status == "reduced" and fault.failure.kind == "error"
    if others := faults.cut_out(fault, everywhere=is_an_error or is_repeat)[1:]:
        _note_repeat(fault, [fault.source.topology.nodes[max(e)].name for e in others])


def _note_repeat(fault: Fault, names: list[str]) -> None:
    if fault.session.options.anonymize:
        fault.session.note("A fault that has a repro also occurs elsewhere.")
        return
    operators = " + ".join(dict.fromkeys(node.op_type for node in fault.result.nodes))
    fault.session.note(f"The failure seen at {operators} also occurs at: {quoted(names)}.")
