"""Work that runs ahead of its turn."""

import threading

import pytest

from onnxreduce._core.budget import Budget
from onnxreduce._core.trial import Observation, Size, Trial
from onnxreduce._run.journal import Journal
from onnxreduce._run.scheduler import Scheduler


def scheduler(jobs):
    return Scheduler(Journal(), Budget(), jobs)


def test_with_one_job_nothing_runs_before_it_is_needed():
    calls, alone = [], scheduler(1)
    result = alone.ahead(lambda: calls.append("ahead") or 7)
    alone.rehearse(lambda: calls.append("rehearsal"))
    assert not calls and result() == result() == 7 and calls == ["ahead"]


def test_work_for_which_no_job_is_free_is_done_by_whoever_needs_it():
    busy, running = threading.Event(), threading.Barrier(3)
    with scheduler(2) as full:
        for _ in range(2):
            full.ahead(lambda: (running.wait(), busy.wait()))
        running.wait()
        assert full.ahead(threading.current_thread)() is threading.current_thread()
        busy.set()


def test_an_error_of_work_that_ran_ahead_comes_with_its_result():
    with scheduler(2) as both, pytest.raises(ZeroDivisionError):
        both.ahead(lambda: 1 / 0)()


def test_a_rehearsed_trial_is_not_run_again_and_a_rehearsals_error_is_dropped():
    runs, has_run = [], threading.Event()
    trial = Trial("key", Size(), lambda: runs.append(1) or Observation(seconds=3))
    with scheduler(2) as both:
        both.rehearse(lambda: (both.result(trial, 0), has_run.set(), 1 / 0))
        has_run.wait()
        assert both.result(trial, 0).seconds == 3 and runs == [1]


def test_a_rehearsal_does_not_outlive_its_run():
    has_begun, has_ended = threading.Event(), threading.Event()

    def endless():
        try:
            for attempt in range(10**9):
                both.result(Trial("key", Size(), Observation), attempt)
                has_begun.set()
        finally:
            has_ended.set()

    with scheduler(2) as both:
        both.rehearse(endless)
        has_begun.wait()
    assert has_ended.is_set()
