"""A summary in sentences, for the terminal and the page alike."""

from datetime import datetime

from onnxreduce._batch.record import Record
from onnxreduce._batch.summary import Summary
from onnxreduce._core.words import count, duration, quoted

_CUT_SHORT = "A time limit or a stop came first. Run the same command to resume."


def headline(summary: Summary) -> str:
    return _news(summary) if summary.baseline else totals(summary)


def totals(summary: Summary) -> str:
    records = summary.records.values()
    failing, total = sum(each.failure is not None for each in records), count(len(records), "job")
    if all(each.state == "passes" for each in records):
        return f"{len(records)} of {total} passed"
    errors = sum(bool(each.error) for each in records)
    if errors and not failing and summary.state == "finished":
        return f"{errors} of {total} could not be checked"
    faults = f", from {count(len(summary.faults), 'fault')}" if summary.faults else ""
    fixed = sum(each.state == "fixed" for each in records)
    return f"{failing} of {total} failed{faults}" + (f"; {fixed} fixed" if fixed else "")


def advice(summary: Summary) -> str:
    names = quoted([each.name for each in summary.records.values() if each.has_work_left], 3)
    left = {
        "running": f"The batch is still running.{_time_left(summary)}",
        "unfinished": f"Work is left on {names}. {_CUT_SHORT}",
    }.get(summary.state, "")
    passing = (each for each in summary.records.values() if each.state in ("passes", "fixed"))
    built = sum(bool(each.options.get("build_only")) for each in passing)
    unchecked = (
        f"--build-only does not check values, so {count(built, 'job')} may still give wrong ones."
    )
    return f"{left} {unchecked}".strip() if built else left


def environment(summary: Summary) -> list[str]:
    """What has changed, in words that follow "Since the baseline"."""
    if not (summary.baseline and summary.environment):
        return []
    if not summary.baseline.environment:
        return ["the runtimes may have changed: the baseline did not record them"]
    changes = [
        "{what} has changed from {before} to {now}".format(**e) for e in summary.environment_changes
    ]
    return changes or ["the runtimes, the machine and the options are the same"]


def past_of(summary: Summary, record: Record) -> str:
    """Why a job is new."""
    assert summary.baseline
    before = summary.baseline.before(record)
    if before.state == "unchecked":
        return "The baseline has no result for this job."
    if before.state == "passes":
        return "This job passed in the baseline."
    if before.is_worse_in(record):
        return "More outputs are wrong than in the baseline."
    if before.is_like(record):
        return "This job has a fault that the baseline does not have."
    return "This job failed differently in the baseline."


def remarks(summary: Summary) -> list[str]:
    """What "fixed" leaves unsaid."""
    remark = (
        "A fault counts as fixed when its models pass. To see whether the runtime itself is "
        "fixed, run onnxreduce verify on the baseline."
    )
    return [remark] if summary.fixed_faults else []


def _news(summary: Summary) -> str:
    changes = [each.change for each in summary.faults]
    jobs, faults = len(summary.jobs_that_are("new")), changes.count("new")
    is_whole = summary.state == "finished" and not summary.counts.get("error")
    parts = [count(faults, "new fault")] if faults else []
    parts += [f"{count(jobs, 'job')} newly failing"] if jobs else []
    lead = ", ".join(parts) or ("Nothing new" if is_whole else "Nothing new so far")
    known, fixed = count(changes.count("known"), "known fault"), len(summary.fixed_faults)
    mended = [each.name for each in summary.jobs_that_are("fixed")]
    passing = f"; no longer failing: {quoted(mended, 3)}" if mended else ""
    return f"{lead}; {known}, {fixed} fixed{passing}"


def _time_left(summary: Summary) -> str:
    if not summary.expected_end:
        return ""
    end = datetime.fromisoformat(summary.expected_end).astimezone()
    seconds = (end - datetime.now().astimezone()).total_seconds()
    left = duration(seconds) if seconds >= 60 else "under a minute"
    return f" Estimated time left: {left}, until {end:%H:%M}."
