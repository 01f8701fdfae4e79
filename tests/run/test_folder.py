"""A rerun neither loses the user's files or a better result, nor leaves private ones in place."""

import json
import shutil
import threading
import zipfile

import onnx
import pytest

import onnxreduce
from benchmarks.networks import fixture
from onnxreduce._report import bundle
from tests.helpers import ROOT, ort_faults, parsed, report

pytestmark = ort_faults
COMMANDS = pytest.mark.parametrize("command", [onnxreduce.reduce, onnxreduce.fix])


def run(command, folder, net=None, **options):
    net = net or fixture("transpose_matvec")
    options = {"target": "onnxruntime", "diagnose": False, **options}
    return command(net.model, net.inputs, output_dir=folder, **options)


def contents(folder):
    files = (each for each in folder.rglob("*") if each.is_file())
    return {
        each.relative_to(folder).as_posix(): each.read_bytes()
        for each in files
        if each.name not in ("run.json", "journal.jsonl")
    }


def stopped_in(phase):
    stop = threading.Event()
    return {"stop": stop, "progress": lambda now: now.phase == phase and stop.set()}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def test_a_rerun_of_fix_leaves_the_users_files(tmp_path):
    names = ["timing.cache", "inputs.npz", "faults/1/notes.txt", "other/1.onnx", ".a.partial"]
    run(onnxreduce.fix, tmp_path)
    put(tmp_path, *names)
    for options in ({}, {"opt_level": 2}):
        assert run(onnxreduce.fix, tmp_path, **options).status == "fixed"
        assert [(tmp_path / name).read_text() for name in names] == ["mine"] * len(names)


def test_the_users_files_stay_out_of_the_bundle_and_edited_ones_are_kept(tmp_path):
    run(onnxreduce.reduce, tmp_path)
    put(tmp_path, "timing.cache", "calibration.cache", "report.md")
    result = run(onnxreduce.reduce, tmp_path)
    with zipfile.ZipFile(tmp_path / "bundle.zip") as archive:
        assert b"mine" not in map(archive.read, archive.namelist())
    assert not result.needs_timing_cache and (tmp_path / "timing.cache").read_text() == "mine"
    assert (tmp_path / "previous/1/report.md").read_text() == "mine"
    assert "are now in previous/1" in result.notes[-1]


@pytest.mark.parametrize(
    ("command", "name", "mine"),
    [(onnxreduce.fix, "fix", "inputs.npz"), (onnxreduce.reduce, "run", "fixed.onnx")],
)
def test_a_folder_with_no_list_of_its_files_keeps_the_users_too(command, name, mine, tmp_path):
    with zipfile.ZipFile(ROOT / "tests" / "released" / "0.2.0.zip") as archive:
        archive.extractall(tmp_path)
    before = contents(folder := tmp_path / name)
    put(folder, mine, "timing.cache")
    run(command, folder)
    assert contents(folder / "previous" / "1") == before
    assert (folder / mine).read_text() == (folder / "timing.cache").read_text() == "mine"


def test_a_list_of_files_cannot_reach_outside_the_folder(tmp_path):
    run(onnxreduce.reduce, folder := tmp_path / "out")
    shutil.copy(folder / "repro.py", tmp_path / "outside.py")
    marker = json.loads((folder / "run.json").read_text())
    marker["files"]["../outside.py"] = marker["files"]["repro.py"]
    (folder / "run.json").write_text(json.dumps(marker))
    run(onnxreduce.reduce, folder)
    assert (tmp_path / "outside.py").exists()


def test_a_rerun_of_fix_that_stops_early_leaves_the_model_with_fewer_changes(tmp_path):
    net = parsed(
        """g (float[3,3] a, float[3] v, float[3,3] m) => (float[3] y, float[3,3] z) {
            t = Transpose(a)  y = MatMul(t, v)  u = Transpose(m)  z = MatMul(u, a)
        }"""
    )
    run(onnxreduce.fix, tmp_path, net)
    fixed = onnx.load(tmp_path / "fixed.onnx")
    with pytest.raises(onnxreduce.Stopped, match="That run's results stay in"):
        run(onnxreduce.fix, tmp_path, net, **stopped_in("take back"))
    assert onnx.load(tmp_path / "fixed.onnx") == fixed and report(tmp_path)["minimal"]


def test_a_rerun_of_reduce_that_stops_early_leaves_the_smaller_repro(tmp_path):
    run(onnxreduce.reduce, tmp_path, net := fixture("layernorm_pow4"))
    before, journal = contents(tmp_path), tmp_path / "journal.jsonl"
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    stop = threading.Event()
    with pytest.raises(onnxreduce.Stopped, match="That run's results stay in"):
        run(
            onnxreduce.reduce, tmp_path, net, stop=stop, progress=lambda e: e.failure and stop.set()
        )
    assert contents(tmp_path) == before


@COMMANDS
def test_anonymize_moves_the_real_names_away_before_anything_else(command, tmp_path):
    run(command, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(onnxreduce.Stopped):
        run(command, tmp_path, anonymize=True, max_time=0)
    moved = {f"previous/1/{name}": data for name, data in before.items() if name != ".lock"}
    assert {k: v for k, v in contents(tmp_path).items() if k != ".lock"} == moved
    assert (
        run(command, tmp_path, anonymize=True).checks and len([*tmp_path.glob("previous/*")]) == 1
    )


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_full_disk_in_the_last_step_leaves_the_earlier_results(
    is_foreseen, tmp_path, monkeypatch
):
    def fill_the_disk(archive, name, data):
        raise OSError(28, "No space left on device")

    run(onnxreduce.reduce, tmp_path)
    before, usage = contents(tmp_path), shutil.disk_usage(tmp_path)
    if is_foreseen:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    else:
        monkeypatch.setattr(bundle, "add", fill_the_disk)
    with pytest.raises(onnxreduce.SetupError, match="No space"):
        run(onnxreduce.reduce, tmp_path)
    assert contents(tmp_path) == before
