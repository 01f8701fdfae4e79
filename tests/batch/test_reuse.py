"""What one job takes over from another, or from last night: workers, timings and repros."""

import os
import shutil
import threading

import numpy as np
import pytest
from onnx import numpy_helper

from benchmarks import batch_soak as soak
from onnxreduce._batch import agenda, folder
from onnxreduce._batch.plan import from_paths
from onnxreduce._core.budget import Budget
from onnxreduce._core.errors import Stopped
from onnxreduce._core.options import Options
from onnxreduce._core.side import Side
from onnxreduce._run.sides import Sides
from onnxreduce._run.stock import Stock
from onnxreduce._session.opening import open_run
from onnxreduce._shrink.reduce import check_first
from tests.batch.test_batch import ORT, posix, run
from tests.helpers import cli, ort_faults, parsed, report
from tests.run.test_workers import SABOTAGE
from tests.runners.test_tensorrt import QUICK, chain


def night(home, name, options, after=None, **settings):
    jobs = from_paths([str(home)], options, home / name)
    baseline = after and folder.baseline(home / after, home / name)
    return run(jobs, home / name, baseline=baseline, **settings)[0]


def checks(summary_folder, job):
    return len((summary_folder / "jobs" / job / "journal.jsonl").read_text().splitlines())


def origins(summary):
    return {name: [e.reduced_from for e in job.repros] for name, job in summary.records.items()}


@ort_faults
@pytest.mark.slow
def test_a_second_night_reduces_only_what_is_new(tmp_path):
    options = ORT | {"diagnose": False}
    for name, fault in (("same", "transpose_matvec"), ("mended", "double_qdq")):
        soak.padded(fault, 1).save(tmp_path, name)
    soak.padded("transpose_matvec", 2).save(tmp_path, "exported")
    first = night(tmp_path, "first", options)
    known, gone = (each.best.fault for each in first.faults)
    cli("note", tmp_path / "first", known[:6], "NVIDIA #4711", expect=0)

    soak.padded("transpose_matvec", 9).save(tmp_path, "exported")
    soak.chain("Relu").save(tmp_path, "mended")
    soak.padded("relu_clip_double", 1).save(tmp_path, "added")
    out, words = tmp_path / "second", ("--target", "onnxruntime", "--no-diagnose", "-j", 1)
    done = cli("batch", tmp_path, "-o", out, "--baseline", tmp_path / "first", *words, expect=1)
    assert "1 new fault, 1 job newly failing; 1 known fault, 1 fixed; no" in done.stdout
    assert checks(out, "same") == 1 and checks(out, "exported") <= 6

    shutil.rmtree(tmp_path / "first")
    summary = folder.status(out)
    assert [(each.change, each.jobs, each.note) for each in summary.faults] == [
        ("new", ["added"], ""),
        ("known", ["exported", "same"], "NVIDIA #4711"),
    ]
    assert [each.fault for each in summary.fixed_faults] == [gone]
    third = night(tmp_path, "third", options, after="second")
    assert third.exit_code == 0 and [each.note for each in third.faults] == ["NVIDIA #4711", ""]
    assert all(report(tmp_path / "third" / e.best.directory)["verified"] for e in third.faults)


def test_a_known_fault_hides_no_new_one_in_the_same_output(classic, tmp_path):
    """Abs is always wrong, and Cos after Sqrt."""
    classic("10")
    chain("Abs", "Neg").save(tmp_path)
    night(tmp_path, "first", QUICK)
    chain("Exp", "Sqrt", "Cos", "Exp", "Abs", "Neg").save(tmp_path)
    second = night(tmp_path, "second", QUICK, after="first")
    changes = [(each.change, each.operators) for each in second.faults]
    assert (second.exit_code, changes) == (1, [("new", "Sqrt, Cos"), ("known", "Abs")])

    chain("Abs", "Exp", "Sqrt", "Cos", "Exp", "Abs", "Exp", "Abs").save(tmp_path)
    third = night(tmp_path, "third", QUICK, after="second")
    assert third.exit_code == 0 and origins(third) == {"model": ["model", "model"]}

    # The last Abs is wrong only on the wrong values before it, so this takes a search.
    chain("Abs", "Exp", "Sqrt", "Cos", "Exp", "Abs", "Neg", "Abs").save(tmp_path)
    doubtful = night(tmp_path, "doubtful", QUICK, after="second")
    assert doubtful.exit_code == 0 and origins(doubtful) == {"model": ["", ""]}

    # The second Abs is wrong too, but that cancels, so it is not what the model fails by.
    nodes = "[first] a = Abs(x) [idle] b = Abs(v) z = Sub(b, b) s = Sqrt(v) c = Cos(s)"
    text = f"g (float[4] x, float[4] v) => (float[4] a, float[4] y) {{ {nodes} y = Add(z, c) }}"
    parsed(text, x=[0.5, 0.25, 1, 0.75], v=[0.5, 0.25, 1, 0.75]).save(tmp_path)
    notes = " ".join(night(tmp_path, "fourth", QUICK, after="third").records["model"].notes)
    assert "at 'first'" in notes and "at 'Sqrt_3', 'Cos_4'" in notes and "idle" not in notes


@posix
def test_a_check_whose_program_has_changed_does_not_keep_its_old_repro(tmp_path):
    soak.chain("Tanh", "Relu").save(tmp_path)
    (tmp_path / "check.sh").write_text(f'! grep -q "$(cat {tmp_path}/broken)" "$1"')
    options, last = {"check": f"sh {tmp_path}/check.sh {{model}}", **QUICK}, None
    for operator in ("Tanh", "Relu"):
        (tmp_path / "broken").write_text(operator)
        summary, last = night(tmp_path, operator, options, after=last), operator
        assert (summary.exit_code, summary.faults[0].operators) == (1, operator)


@posix
@pytest.mark.parametrize("script", ["data_loader_script", "check"])
def test_a_rerun_sees_what_a_script_reads_now(tmp_path, script):
    soak.chain("Relu").save(tmp_path)
    (flag := tmp_path / "flag").write_text("0")
    (tmp_path / "check.sh").write_text(f'! grep -q Relu "$1" || exit $(cat {flag})')
    (loader := tmp_path / "load.py").write_text(
        f"import numpy\ndef load_data():\n    assert open({str(flag)!r}).read() == '0'\n"
        f"    yield dict(numpy.load({str(tmp_path / 'model.npz')!r}))"
    )
    (tmp_path / "models").mkdir()
    (model := tmp_path / "models" / "model.onnx").write_bytes(
        (tmp_path / "model.onnx").read_bytes()
    )
    own = {"check": f"sh {tmp_path}/check.sh {{model}}", **QUICK}
    options = own if script == "check" else ORT | {script: str(loader)}
    assert night(model.parent, "out", options).counts == {"passes": 1}
    flag.write_text("1")
    assert "passes" not in night(model.parent, "out", options).counts


def test_a_baseline_that_cannot_be_one(tmp_path):
    soak.chain("Relu").save(tmp_path)
    for baseline, cause in (
        ("nowhere", "leave it out on the first"),
        ("out", "the same"),
        (".", "inside"),
    ):
        words = "batch", ".", "-o", "out", "--baseline", baseline
        assert cause in cli(*words, cwd=tmp_path, expect=2).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_known_repros_operators_alone_do_not_make_a_model_have_its_fault(classic, tmp_path):
    """Cos is wrong only after Sqrt, and Abs always."""
    classic("10")
    chain("Sqrt", "Cos").save(tmp_path, "a")
    chain("Exp", "Sqrt", "Cos", "Neg").save(tmp_path, "b")
    chain("Sqrt", "Neg", "Cos", "Abs").save(tmp_path, "c")
    two_outputs = "a = Sqrt(x) b = Cos(a) z = Sub(b, b) c = Abs(x) y = Add(z, c) w = Neg(y)"
    hiding = parsed(f"g (float[4] x) => (float[4] w) {{ {two_outputs} }}", x=[0.5, 0.25, 1, 0.75])
    hiding.save(tmp_path, "d")
    summary = night(tmp_path, "out", QUICK)
    found = {name: job.repros[0].operators for name, job in summary.records.items()}
    assert found == {"a": ["Sqrt", "Cos"], "b": ["Sqrt", "Cos"], "c": ["Abs"], "d": ["Abs"]}
    assert origins(summary)["b"] == ["a"]


def test_one_graph_with_other_weights_gets_its_own_engine_in_the_same_process(classic, tmp_path):
    builds = classic("10")
    for seed in range(3):
        network = parsed("g (float[4096] x) => (float[4096] y) { y = Add(x, w) }")
        weight = np.random.default_rng(seed).random(4096, np.float32)
        network.model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
        network.save(tmp_path, f"model{seed}")
    assert night(tmp_path, "out", QUICK).counts == {"passes": 3}
    # The self-test builds a Transpose in each new process.
    assert [each["nodes"] for each in builds()] == [["Transpose"], ["Add"], ["Add"], ["Add"]]


def test_only_repeats_share_timings_and_no_repro_comes_with_those(classic, tmp_path):
    """Only the second timing of Sin, which is in the first model's first repeat, goes wrong."""
    builds = classic("10", ODDS="1000")
    chain("Exp").save(tmp_path, "a")
    chain("Exp", "Exp").save(tmp_path, "b")
    chain("Exp", "Sin", "Exp").save(tmp_path, "c")
    summary = night(tmp_path, "out", {"keep_values": True, "diagnose": False})
    timed = [bool(each["timed"]) for each in builds() if set(each["nodes"]) == {"Exp"}]
    assert timed[:8] == [True] * 5 + [False] * 3
    assert summary.records["c"].is_failing and not list(tmp_path.rglob("timing.cache"))


@posix
def test_a_process_that_one_model_has_spoilt_is_no_failure_of_the_next(tmp_path, monkeypatch):
    spoil = "import onnx.reference.ops.op_neg as neg; neg.Neg._run = lambda *_: os.abort()"
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE.format(action=spoil))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    soak.chain("Sin").save(tmp_path, "a")
    soak.chain("Neg", "Neg").save(tmp_path, "b")
    assert night(tmp_path, "out", {"target": "onnx-reference"}).counts == {"passes": 2}


def test_a_worker_with_a_plugin_or_in_another_python_is_not_kept():
    plain = Side("tensorrt")
    sides = plain, plain.having(plugins=("a.so",)), Side("tensorrt", python=("ssh", "orin"))
    assert [Stock.can_keep(each) for each in (*sides, Side("command"))] == [True] + [False] * 3


def test_a_pause_lets_the_check_finish_and_starts_no_other(tmp_path, monkeypatch):
    pause, run_on_a_side = threading.Event(), Sides.run
    monkeypatch.setattr(Sides, "run", lambda *a, **k: pause.set() or run_on_a_side(*a, **k))
    options, model = Options(**ORT, repeats=3, jobs=1), soak.chain("Relu").model
    with open_run(model, None, options, tmp_path, None, Budget(pause=pause)) as session:
        with pytest.raises(Stopped):
            check_first(session)
        assert session.scheduler.journal.checks == 1


@ort_faults
def test_a_long_reduction_makes_room_and_goes_on_later(tmp_path, monkeypatch):
    monkeypatch.setattr(agenda, "_LEAST_TURN_SECONDS", 0)
    monkeypatch.setattr(agenda, "_CHECKS_IN_A_TURN", 0)
    monkeypatch.setattr(
        agenda.Agenda, "_has_reduced_longer", lambda self, _: bool(self._turns or self._running)
    )
    soak.padded("transpose_matvec", 1).save(tmp_path, "a")
    soak.chain(*["Neg"] * 30).save(tmp_path, "b")
    jobs = from_paths([str(tmp_path)], ORT, tmp_path / "out")
    summary, turns = run(jobs, tmp_path / "out")
    assert [name for name, _ in turns] == ["a", "a", "b", "a"]
    assert summary.counts == {"reduced": 1, "passes": 1} and summary.state == "finished"
    assert not (tmp_path / "out" / "jobs" / "a" / "previous").exists()


@ort_faults
@pytest.mark.slow
def test_a_copy_of_a_repro_has_no_whole_model_of_the_other_job(tmp_path):
    for number in range(2):
        soak.padded("transpose_matvec", number + 1).save(tmp_path, f"model{number}")
    summary = night(tmp_path, "out", ORT)
    assert origins(summary) == {"model0": [""], "model1": ["model0"]}
    assert summary.records["model1"].wrong_outputs == 1
    assert [each.parent.name for each in tmp_path.rglob("workaround.onnx")] == ["model0"]
