"""How often a repro's written files have to fail, and whether they need a timing cache for it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxreduce._core import files
from onnxreduce._core.files import TIMING_CACHE
from onnxreduce._core.results import Status
from onnxreduce._core.thresholds import (
    FAILURES_OF_A_REPRO,
    FAILURES_OF_A_STEADY_MODEL,
    LEAST_FAILING_SHARE,
)
from onnxreduce._core.trial import Observation, Sought
from onnxreduce._graph.case import Case
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.verdict import Job, Verdict
from onnxreduce._report import write
from onnxreduce._shrink.fault import Fault

_PINNED_BUILDS = 2


def written_job(draft: Path, case: Case, scratch: Path, **settings: Any) -> Job:
    """Write the case as a repro. The job runs that very file, on the inputs as read back."""
    write.repro(draft, case, scratch)
    written = Case(case.model, write.read_inputs(draft, case), case.profile)
    return Job(written, {**settings, "verbose": True}, path=draft / "repro.onnx")


def verified(fault: Fault, judge: Judge, case: Case, status: Status) -> tuple[Verdict, str]:
    """The verdict has a failure only if that was seen often enough, and counts all the builds.

    The text says why the repro comes with a timing cache, if it does.
    """
    search, repeats, sides = fault.search, judge.repeats, judge.sides
    is_renamed, cache = judge is not fault.session.judge, fault.draft / TIMING_CACHE
    job = written_job(fault.draft, case, sides.scratch.folder, **fault.needless, timing_cache=None)
    cache.unlink(missing_ok=True)
    # The search's builds count if they had the same names, settings and chance of tactics.
    is_alike = not (is_renamed or fault.needless or sides.times_tactics)
    failed, builds = search.tally() if is_alike else (0, 0)
    is_steady = len(search.steps) == 1 and not search.flaky
    wanted = 1 if repeats == 1 else FAILURES_OF_A_STEADY_MODEL if is_steady else FAILURES_OF_A_REPRO
    share = 0 if status == "reduced" else LEAST_FAILING_SHARE

    def counted(run: Verdict) -> Verdict:
        return replace(run, failed_builds=failed + run.failed_builds, builds=builds + run.builds)

    def is_enough(run: Verdict) -> bool:
        total = counted(run)
        return bool(run.failure) and total.failed_builds >= max(wanted, share * total.builds)

    # Each round starts a process, which takes classic TensorRT as long as several builds.
    rounds = [max(repeats, wanted), 3 * repeats] if repeats > 1 else [1]
    for number, tries in enumerate(rounds, 1):
        run = judge.verify([job], tries, search.sought, is_enough)
        is_verified, verdict = is_enough(run), counted(run)
        failed, builds = verdict.failed_builds, verdict.builds
        # The cache tells of the whole model, so it is the last resort.
        may_pin = number == len(rounds) and not (is_verified or is_renamed)
        if failed < builds and may_pin and (pinned := _pinned(judge, job, search.sought, cache)):
            return counted(pinned), (
                "The failure depends on the tactics. With no timing cache the repro failed in "
                f"{failed} of {builds} builds, and with {TIMING_CACHE} in {_PINNED_BUILDS} of "
                f"{_PINNED_BUILDS}. That file works only on this GPU model and release, and holds "
                "timings and kernels for the original's layers too."
            )
        if is_verified:
            return verdict, ""
    return replace(verdict, seen=Observation()), ""


def _pinned(judge: Judge, job: Job, sought: Sought, cache: Path) -> Verdict | None:
    """The verdict with the tactics that the search has used, if they make it fail every time."""
    if judge.sides.timings.is_pooled or not (
        timings := judge.sides.timings_for(judge.sides.target)
    ):
        return None
    files.write_bytes(cache, timings)
    job = replace(job, settings={**job.settings, "timing_cache": str(cache)})
    verdict = judge.verify([job], _PINNED_BUILDS, sought, lambda run: not run.failure)
    if not verdict.failure:
        cache.unlink()
    return verdict if verdict.failure else None
