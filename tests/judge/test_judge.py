"""Pass, fail or unknown: the judge, in memory."""

import pytest

from onnxreduce._core.trial import Sought
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.saved_outputs import SavedOutputs
from onnxreduce._judge.verdict import Job
from onnxreduce._run import journal
from tests.judge.memory import RIGHT, gives, judge_of, sample, stops

SAMPLE = sample()
JOBS = [Job(SAMPLE)]
WRONG = gives(-RIGHT)


def saved(metric):
    return SavedOutputs(metric, {SAMPLE: {"y": -RIGHT}})


@pytest.mark.parametrize(
    ("target", "baseline", "answer", "why"),
    [
        (gives(RIGHT), None, True, "it passes"),
        (WRONG, None, False, "it fails"),
        (stops("error"), None, False, "it fails"),
        (stops("crash", "SIGSEGV"), None, False, "it fails"),
        (stops("hang"), None, False, "it fails"),
        (stops("memory"), None, None, "the model could not be checked (memory)"),
        (stops("lost"), None, None, "the model could not be checked (lost)"),
        (WRONG, stops("memory"), None, "the model could not be checked (memory)"),
        (gives(RIGHT), stops("error"), None, "the reference cannot run it"),
    ],
)
def test_what_each_outcome_of_a_run_comes_to(tmp_path, target, baseline, answer, why):
    verdict = judge_of(tmp_path, target, baseline=baseline).ask(JOBS)
    assert (verdict.answer, verdict.why) == (answer, why)
    assert (verdict.passes, verdict.fails) == (answer is True, answer is False)


@pytest.mark.parametrize(
    ("target", "answer"), [(gives(RIGHT), True), (WRONG, False), (stops("error"), None)]
)
def test_another_failure_does_not_show_that_the_sought_one_is_gone(tmp_path, target, answer):
    judge = judge_of(tmp_path, WRONG, target)
    sought = Sought.leading(judge.ask(JOBS).seen)
    assert judge.ask([Job(SAMPLE, {"opt_level": 1})], sought=sought).answer is answer


def test_every_try_has_to_pass(tmp_path):
    verdict = judge_of(tmp_path, gives(RIGHT), gives(RIGHT), WRONG).ask(JOBS, tries=8)
    assert (verdict.answer, verdict.builds, verdict.failed_builds) == (False, 3, 1)


def test_repeats_that_are_not_in_the_journal_yet_are_separate_builds(tmp_path, monkeypatch):
    attempts, trial = [], judge_of(tmp_path, WRONG).trial(JOBS[0])
    monkeypatch.setattr(Judge, "_build_settings", lambda _, job, n: attempts.append(n) or {})
    trial.run()
    trial.run()
    assert attempts == [0, 1]


def test_a_run_that_lacks_memory_gets_a_second_chance_alone(tmp_path):
    assert judge_of(tmp_path, stops("memory"), gives(RIGHT)).ask(JOBS).passes


def test_the_journal_answers_a_later_run_but_never_with_an_unknown(tmp_path):
    assert judge_of(tmp_path, stops("lost")).ask(JOBS).answer is None
    assert judge_of(tmp_path, WRONG).ask(JOBS).fails
    later = judge_of(tmp_path, gives(RIGHT))
    assert later.ask(JOBS).fails and later.sides.workers.builds == 0


def test_verifying_takes_nothing_from_the_journal(tmp_path):
    judge = judge_of(tmp_path, gives(RIGHT), WRONG)
    assert judge.ask(JOBS).passes and judge.verify(JOBS, 1).fails


def test_newer_rules_judge_the_whole_model_and_errors_again(tmp_path, monkeypatch):
    cut, refused = Job(sample("Neg")), Job(sample("Exp"))
    first = judge_of(tmp_path, WRONG, WRONG, stops("error"))
    assert all(first.ask([job]).fails for job in (*JOBS, cut, refused))
    monkeypatch.setattr(journal, "_RULES", journal._RULES + 1)
    for builds in (2, 0):
        later = judge_of(tmp_path, WRONG, gives(RIGHT))
        later.scheduler.journal.forget_outdated([SAMPLE.key])
        assert [later.ask([job]).answer for job in (*JOBS, cut, refused)] == [False, False, True]
        assert later.sides.workers.builds == builds


def test_the_users_tolerance_is_the_metric(tmp_path):
    assert judge_of(tmp_path, gives(RIGHT + 0.1), atol=0.2).ask(JOBS).passes


@pytest.mark.parametrize(("offset", "has_margin"), [(0.1, True), (0.19, False)])
def test_a_changed_model_is_told_its_error_and_its_margin(tmp_path, offset, has_margin):
    judge = judge_of(tmp_path, gives(RIGHT + offset), atol=0.2, rtol=0)
    verdict = judge.ask([Job(sample("Relu"), original=SAMPLE)])
    assert verdict.passes and verdict.has_margin is has_margin
    assert verdict.error == pytest.approx(2 * offset / 30**0.5, rel=1e-3)


def test_saved_outputs_are_a_reference_that_can_overrule_the_baseline(tmp_path):
    change = [Job(sample("Relu"), original=SAMPLE)]
    assert judge_of(tmp_path, WRONG, reference=saved).ask(change).passes


def test_saved_outputs_see_each_build_by_itself(tmp_path):
    """The last build is the one that only the saved outputs can tell from the baseline's."""
    judge = judge_of(tmp_path, WRONG, WRONG, gives(RIGHT), reference=saved)
    verdict = judge.ask([Job(SAMPLE, is_whole=True, is_reviewed=True)], tries=3)
    assert (verdict.answer, verdict.builds) == (False, 3)


def test_the_originals_failing_run_outlasts_later_whole_models(tmp_path):
    judge = judge_of(tmp_path, WRONG, WRONG, gives(RIGHT))
    for case in (SAMPLE, sample("Neg"), sample("Exp")):
        judge.ask([Job(case, is_whole=True)])
    assert judge.failing_evidence(JOBS[0], None, 4).observation.failures
    assert judge.sides.workers.builds == 3 and judge.kept_evidence(sample("Neg")) is None


@pytest.mark.parametrize(("tries", "is_found"), [(2, False), (3, True)])
def test_a_run_that_passes_is_no_evidence_of_a_failure(tmp_path, tries, is_found):
    judge = judge_of(tmp_path, gives(RIGHT), gives(RIGHT), WRONG)
    assert (judge.failing_evidence(JOBS[0], None, tries) is not None) is is_found
