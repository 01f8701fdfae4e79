"""From folders, globs and manifests to jobs, and how this machine is shared out."""

import json
import os
import time
from pathlib import Path

import pytest

from onnxreduce import InputError
from onnxreduce._batch import night
from onnxreduce._batch.manifest import from_manifest
from onnxreduce._batch.plan import from_paths
from onnxreduce._cli.batch import _SPELLINGS
from tests.helpers import cli

ONE = '[[models]]\npath = "models/a.onnx"\n'


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("a.onnx", "a.npz", "b.onnx", "notes.txt", "deep/a.onnx"):
        path = tmp_path / "models" / name
        path.parent.mkdir(exist_ok=True)
        path.touch()
    monkeypatch.chdir(tmp_path)


def names(*sources):
    return [job.name for job in from_paths(sources, {}, Path("out"))]


def read(text, encoding="utf-8", **flags):
    Path("batch.toml").write_bytes(text.encode(encoding))
    jobs = from_manifest(Path("batch.toml"), flags, Path("out"), _SPELLINGS)
    return {job.name: job for job in jobs}


def test_folders_globs_and_files():
    assert names("models") == names("models/a.onnx", "models/b.onnx", "models") == ["a", "b"]
    assert names("models/**/*.onnx") == ["a", "b", "deep/a"]
    a, b = from_paths(["models"], {}, Path("out"))
    assert (a.inputs, b.inputs) == ([str(Path("models/a.npz").absolute())], [])


def test_a_glob_never_takes_the_batchs_own_repros():
    Path("out/jobs/a").mkdir(parents=True)
    Path("out/jobs/a/repro.onnx").touch()
    assert names("**/*.onnx") == ["models/a", "models/b", "models/deep/a"]


@pytest.mark.parametrize(("source", "cause"), [("nowhere", "not exist"), ("*.onnx", "no .onnx")])
def test_a_source_with_no_models(source, cause):
    with pytest.raises(InputError, match=cause):
        names(source)


def test_flags_then_defaults_then_the_model_then_the_matrix():
    jobs = read(
        """
        [defaults]
        max-time = "20m"
        seed = 1
        [matrix.fp32]
        [matrix.fp16]
        fp16 = true
        opt_level = 5
        [[models]]
        path = "models/*.onnx"
        [[models]]
        path = "models/b.onnx"
        matrix = ["fp16"]
        seed = 2
        opt-level = 0
        workspace = "2G"
        input-shapes = { x = [1, 3] }
        """,
        seed=9,
        repeats=3,
    )
    assert list(jobs) == ["models/a@fp32", "models/a@fp16", "models/b@fp16"]
    common = {"max_time": 1200, "repeats": 3}
    assert jobs["models/a@fp32"].options.portable() == {**common, "seed": 1}
    own = {"seed": 2, "workspace": 2048, "input_shapes": {"x": [1, 3]}}
    assert jobs["models/b@fp16"].options.portable() == common | own | {"fp16": True, "opt_level": 5}


def test_paths_are_relative_to_the_manifest():
    text = 'path = "b.onnx"\ninputs = "x:a.npz"\nplugins = "notes.txt"\ncheck = "./run {model}"'
    Path("models/batch.toml").write_text(f"[[models]]\n{text}")
    (job,) = from_manifest(Path("models/batch.toml"), {}, Path("out"), _SPELLINGS)
    home = Path("models").absolute()
    assert (job.model, job.inputs, job.home) == (home / "b.onnx", [f"x:{home / 'a.npz'}"], home)
    assert job.keywords["plugins"] == [str(home / "notes.txt")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_on_windows(encoding):
    text = f'{ONE}name = "größe"\n'.replace("\n", "\r\n")
    assert list(read(text, encoding)) == ["größe"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ONE + "fp61 = true", r"entry 1 \(models/a.onnx\).*Did you mean 'fp16'"),
        (ONE + 'fp16 = "yes"', "entry 1.*fp16 must be true or false"),
        (ONE + 'timeout = "soon"', "entry 1.*takes a time"),
        (ONE + "opt-level = 1\nopt_level = 2", "set twice"),
        (ONE + "opt-level = 9", "entry 1.*from 0 to 5"),
        (ONE + "gpus = [0]", "whole batch"),
        (ONE + 'inputs = "gone.npz"', "entry 1.*gone.npz"),
        (ONE + 'check = "true"', "needs {model}"),
        (ONE + 'matrix = ["int4"]', "entry 1.*int4"),
        (ONE + 'target = "onnxruntime"\n[matrix.half]\nfp16 = true', r"under \[matrix.half\]"),
        (ONE + ONE, "entry 2.*Another job is named"),
        ('[[models]]\npath = "models"\nname = "x"', "single file"),
        ("[[models]]\nseed = 1", "entry 1: It needs a path"),
        ("[default]\n" + ONE, "Did you mean 'defaults'"),
        ("matrix = [1]\n" + ONE, "must be a table"),
        ("version = 2\n" + ONE, "reads version 1"),
        ("", "lists no models"),
        ('[[models]]\npath = "models\\a.onnx"', "line 2.*single quotes"),
        ('[[models]]\npath = "gone.onnx"\n' + ONE + "seed = 1.5", "gone.onnx.*\n.*entry 2.*seed"),
    ],
)
def test_a_mistake_is_named_with_its_entry(text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_any_name_gets_a_folder_of_its_own_inside_the_batch():
    odd = ["../up", "/root", "a/b", "a+b", "a b", "a_b", "nul", ".", "x" * 300, "x" * 301]
    jobs = read("".join(f"{ONE}name = {json.dumps(name)}\n" for name in odd))
    folders = [Path(job.folder) for job in jobs.values()]
    assert len(set(folders)) == len(odd)
    for folder in folders:
        assert folder.parent == Path("jobs")
        assert folder.name[0] != "." and folder.name != "nul" and len(folder.name) < 100


def test_dry_run_prints_the_plan_and_writes_nothing():
    done = cli(
        "batch", "models", "--dry-run", "--json", "--model-time", "2m", "-o", "out", expect=0
    )
    planned = [(j["name"], j["action"], j["options"]) for j in json.loads(done.stdout)["jobs"]]
    assert planned == [("a", "run", {"max_time": 120}), ("b", "run", {"max_time": 120})]
    assert not Path("out").exists()


def test_a_folder_of_the_users_is_left_alone():
    before = sorted(os.listdir("models"))
    assert "not a batch's" in cli("batch", "models", "-o", "models", expect=2).stderr
    assert sorted(os.listdir("models")) == before


def test_until_is_the_next_such_time():
    for clock in ("00:00", "07:00", "23:59"):
        moment = night.next_time(clock)
        assert time.strftime("%H:%M", time.localtime(moment)) == clock
        assert 0 < moment - time.time() <= 25 * 3600
    with pytest.raises(InputError, match="07:00"):
        night.next_time("7am")
