"""`bisect`: its search in memory, and the command on real releases."""

import itertools
import json
import subprocess
import sys
import zipfile
from pathlib import Path
from threading import Event

import pytest
from packaging.version import Version

import onnxreduce
from benchmarks.networks import fixture
from onnxreduce._bisect import search
from onnxreduce._bisect.environments import Environments
from onnxreduce._bisect.replays import Replays
from onnxreduce._core.budget import Budget
from onnxreduce._core.results import Release
from onnxreduce._hosted import system
from tests.helpers import cli, ort_faults, report, rtx_faults
from tests.other_python import PYTHON, needs_other_python


def searched(outcomes, recorded):
    """Release n fails, passes or is skipped, as the n-th of `x`, `.` and `?` says."""
    tried = {}

    def fails(version):
        return tried.setdefault(str(version), {"x": True, ".": False}.get(outcomes[version.major]))

    versions = [Version(str(number)) for number in range(len(outcomes))]
    search.explore(versions, versions[recorded], fails)
    return search.concluded("R", versions[recorded], [Release(*each) for each in tried.items()])


def test_both_ends_of_any_run_of_bad_releases_are_found_in_few_tries():
    for first, last in itertools.combinations_with_replacement(range(1, 31), 2):
        found = searched("." * first + "x" * (last - first + 1) + "." * (31 - last), last)
        assert (found.first_bad, found.first_fixed) == (str(first), str(last + 1))
        assert len(found.rows) <= 11


@pytest.mark.parametrize(
    ("outcomes", "recorded", "expected"),
    [
        (".?xx?.", 2, ("0", "2", "5")),
        ("xx??", 0, (None, "0", None)),
        ("x???..", 0, (None, "0", "4")),
        (".x?.", 2, ("0", "1", "3")),
        ("....", 1, (None, None, None)),
    ],
)
def test_a_skipped_release_counts_neither_way(outcomes, recorded, expected):
    found = searched(outcomes, recorded)
    assert (found.last_good, found.first_bad, found.first_fixed) == expected


@pytest.mark.parametrize(
    ("version", "driver", "package"),
    [
        ("8.6.1", "580.1", "tensorrt"),
        ("10.0.1", "580.1", "tensorrt-cu12"),
        ("10.13.0.35", "470.2", "tensorrt-cu11"),
        ("10.16.1.11", "570.86", "tensorrt-cu12"),
        ("11.4.0.106", "580.1", "tensorrt-cu13"),
    ],
)
def test_tensorrt_is_installed_at_that_version_for_this_driver(
    tmp_path, monkeypatch, version, driver, package
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(system, "query_gpus", lambda _: [driver])
    environments, installed = Environments("tensorrt", Budget(None, None)), []
    environments._install = lambda home, _, wanted: home.mkdir() or installed.append(wanted[0])
    environments._run = lambda _: ""
    environments.python_with(Version(version))
    assert installed == [f"{package}=={version}"] and environments.offered() == [Version(version)]


def reduced(name, folder, **options):
    net = fixture(name)
    onnxreduce.reduce(net.model, net.inputs, output_dir=folder / "out", diagnose=False, **options)
    return folder / "out"


@rtx_faults
@pytest.mark.slow
def test_with_no_gpu_it_finds_where_rtx_fixed_a_builder_error(tmp_path):
    model, _ = fixture("qdq_deconv1d").save(tmp_path)
    flags = ["--build-only", "--python", sys.executable, "--releases", "1.7.1", "0.1", "--json"]
    done = cli("bisect", model, *flags, env={"XDG_CACHE_HOME": str(tmp_path)})
    found = json.loads(done.stdout)
    if len(found.get("releases", ())) < 2 and "cannot be installed" in done.stderr:
        pytest.skip("needs a package index")
    assert [each["fails"] for each in found["releases"]] == [True, False]
    assert found["first_fixed"].startswith("1.7.1") and found["skipped"][0]["version"] == "0.1"
    assert done.stderr.index("will download tensorrt-rtx 1.7") < done.stderr.index("Installing")


@ort_faults
@needs_other_python
def test_the_reports_get_one_table_and_a_lone_bundle_stays_as_it_is(tmp_path):
    out = reduced("transpose_matvec", tmp_path, target="onnxruntime")
    bundle = tmp_path / "theirs.zip"
    bundle.write_bytes(before := (out / "bundle.zip").read_bytes())
    for path in (out, out, bundle):
        cli("bisect", path, "--python", PYTHON, "no-such-host", expect=0)
    assert bundle.read_bytes() == before
    for archive in map(zipfile.ZipFile, (out / "bundle.zip", tmp_path / "theirs-releases.zip")):
        for name in ("report.md", "report.html", "report.json"):
            text = archive.read(name).decode()
            assert text == (out / name).read_text() and "no-such-host" not in text
    assert (out / "report.md").read_text().count("| 1.19.2 | fails |") == 1
    assert report(out)["releases"] == [{"version": "1.19.2", "fails": True}]
    assert onnxreduce.verify(tmp_path / "theirs-releases.zip").fails
    assert "No release could be tried" in cli("bisect", out, "--python", "false", expect=2).stderr


@ort_faults
@pytest.mark.parametrize("field", ["runtime", "version"])
def test_a_report_cannot_choose_what_is_installed(tmp_path, field):
    stored = report(out := reduced("transpose_matvec", tmp_path, target="onnxruntime"))
    stored["environment"]["target"][field] = "1.0 --index-url other"
    (out / "report.json").write_text(json.dumps(stored))
    cli("bisect", out, env={"XDG_CACHE_HOME": str(tmp_path / "cache")}, expect=2)
    assert not (tmp_path / "cache").exists()


@ort_faults
def test_a_release_that_installs_another_one_counts_neither_way(tmp_path, monkeypatch):
    out = reduced("transpose_matvec", tmp_path, target="onnxruntime", keep_values=True)
    monkeypatch.setattr(Environments, "offered", lambda _: [Version("1.1.0")])
    monkeypatch.setattr(Environments, "python_with", lambda *_: None)
    (row,) = Replays(out, {}, Event(), print).run(["1.1"], []).rows
    assert (row.version, row.fails) == ("1.1.0", None) and "installs 1.3" in row.reason


@ort_faults
@needs_other_python
def test_a_model_is_replayed_and_another_wording_is_the_same_error(tmp_path):
    model, _ = fixture("relu_clip_double").save(tmp_path)
    done = cli("bisect", model, "--target", "onnxruntime", "--python", PYTHON, "--json", expect=0)
    assert json.loads(done.stdout)["releases"] == [{"version": "1.19.2", "fails": True}]


@ort_faults
@needs_other_python
def test_nothing_in_an_unzipped_bundle_runs_and_no_flag_changes_the_repro(tmp_path):
    out = reduced("transpose_matvec", tmp_path, target="onnxruntime")
    for name in ("random", "readline", "base64"):
        (out / f"{name}.py").write_text("open('ran', 'w')")
    words = [Path(sys.executable).with_name("onnxreduce"), "bisect", ".", "--python", PYTHON]
    assert subprocess.run(words, cwd=out).returncode == 0 and not (out / "ran").exists()
    for flags in (["--build-only"], ["--atol", "1000"]):
        assert flags[0] in cli("bisect", out, "--python", PYTHON, *flags, expect=2).stderr
