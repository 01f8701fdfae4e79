"""`verify`: replaying a run folder or a bundle."""

import json
import shutil
import stat
import zipfile

import numpy as np
import onnx
import pytest

import onnxreduce
from benchmarks.networks import fixture
from onnxreduce import InputError
from onnxreduce._check import verify as verify_module
from onnxreduce._core.request import ShapeRange
from onnxreduce._judge.criterion import Criterion
from onnxreduce._report import unpack
from tests.helpers import ort_faults, report
from tests.report.reports import publish, swap_in, tensorrt


@pytest.fixture(scope="module")
def reduced(tmp_path_factory):
    folder, network = tmp_path_factory.mktemp("reduced"), fixture("transpose_matvec")
    onnxreduce.reduce(
        network.model, network.inputs, output_dir=folder, target="onnxruntime", diagnose=False
    )
    return folder


@pytest.fixture
def folder(tmp_path):
    publish(tmp_path / "out")
    return tmp_path / "out"


@pytest.fixture
def replayed(monkeypatch):
    """The options that verify hands to check."""

    def replay(path, **given):
        seen = {}

        def check(folder, options, stop):
            seen.update(options)
            environment = report(path)["environment"]
            return onnxreduce.CheckResult(
                failures=(), differences={}, attempts=1, environment=environment
            )

        monkeypatch.setattr(verify_module, "_checked", check)
        onnxreduce.verify(path, **given)
        return {name: value for name, value in seen.items() if value not in (None, {})}

    return replay


def edit(folder, **changes):
    (folder / "report.json").write_text(json.dumps(report(folder) | changes))


@ort_faults
@pytest.mark.parametrize("name", [".", "bundle.zip"])
def test_folder_and_bundle_show_the_recorded_failure(reduced, name):
    before = sorted(reduced.iterdir())
    result = onnxreduce.verify(reduced / name)
    version = report(reduced)["environment"]["target"]["version"]
    assert (
        result.fails and f"same failure as recorded with ONNX Runtime {version}" in result.notes[0]
    )
    assert sorted(reduced.iterdir()) == before


@ort_faults
def test_override_that_avoids_the_fault_passes(reduced):
    result = onnxreduce.verify(reduced, opt_level=0)
    assert not result.fails and "does not occur" in result.notes[0]


@ort_faults
def test_another_failure_is_not_called_the_same(reduced, tmp_path):
    copy = shutil.copytree(reduced, tmp_path / "copy")
    swap_in(copy, fixture("relu_clip_double"))
    result = onnxreduce.verify(copy)
    assert result.fails and "a different one" in result.notes[0]


def test_target_tolerances_profile_and_flakiness_are_replayed(tmp_path, replayed):
    publish(
        tmp_path,
        target=tensorrt("10.16.0"),
        criterion=Criterion(0.005, 0.02, atol=0.5, rtol=0.25, stat="max"),
        options={"fp16": True, "int8": True, "atol": {"gone": 9}, "input_shapes": {"gone": [1]}},
        failed_builds=3,
        builds=8,
    )
    edit(tmp_path, profile={"x": ShapeRange((1, 3), (4, 3), (8, 3))})
    found = replayed(tmp_path, rtol=0.75)
    found.pop("tensorrt_package", None)
    assert found == {
        "fp16": True,
        "atol": {"y": 0.5},
        "rtol": 0.75,
        "check_error_stat": {"y": "max"},
        "min_shapes": {"x": [1, 3]},
        "opt_shapes": {"x": [4, 3]},
        "max_shapes": {"x": [8, 3]},
        "repeats": 12,
    }
    assert "fp16" not in replayed(tmp_path, target="onnxruntime")


@pytest.mark.parametrize("operator", ["DequantizeLinear", "TRT_FP8DequantizeLinear"])
def test_int8_is_replayed_for_a_quantised_repro(tmp_path, replayed, operator):
    publish(tmp_path, target=tensorrt("10.16.0"), options={"int8": True})
    model = onnx.load(tmp_path / "repro.onnx")
    model.graph.node[0].op_type = operator
    onnx.save(model, tmp_path / "repro.onnx")
    assert replayed(tmp_path)["int8"]


@pytest.mark.parametrize(
    ("option", "stored", "given"),
    [
        ("check", "touch x {model}", "mine {model}"),
        ("plugins", ["a.so"], []),
        ("provider", "azure", "cpu"),
    ],
)
def test_what_can_run_code_must_be_passed_again(folder, replayed, option, stored, given):
    edit(folder, options={"target": "onnxruntime", "data_loader_script": "x.py", option: stored})
    with pytest.raises(InputError, match=f"pass --{option} again"):
        onnxreduce.verify(folder)
    found = replayed(folder, **{option: given})
    assert found[option] == given and "data_loader_script" not in found


@pytest.mark.parametrize("name", ["../x", "/x", "C:\\x", "a\\..\\..\\x", "link"])
def test_bundle_with_a_member_that_leaves_it_is_refused(folder, name):
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFLNK if name == "link" else stat.S_IFREG) << 16
    with zipfile.ZipFile(folder / "bundle.zip", "a") as archive:
        archive.writestr(member, "x")
    with pytest.raises(InputError, match="leads out of it"):
        onnxreduce.verify(folder / "bundle.zip")


@pytest.mark.parametrize("name", ["report.json", "repro.onnx", "inputs.npz"])
def test_folder_with_a_link_that_leaves_it_is_refused(folder, name):
    (folder / name).symlink_to((folder / name).rename(folder.parent / name))
    with pytest.raises(InputError, match="leads out of it"):
        onnxreduce.verify(folder)


@pytest.mark.parametrize("location", ["../outside", "linked"])
def test_weights_outside_the_folder_are_refused(folder, location):
    (folder.parent / "outside").write_bytes(bytes(4))
    (folder / "linked").symlink_to(folder.parent / "outside")
    model = onnx.load(folder / "repro.onnx")
    tensor = model.graph.initializer.add(name="w", data_type=1, data_location=1)
    tensor.external_data.add(key="location", value=location)
    (folder / "repro.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="leads out of it"):
        onnxreduce.verify(folder)


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_MEMBERS", "MOST_REPORT_BYTES"])
def test_size_limits_hold(folder, monkeypatch, limit):
    monkeypatch.setattr(unpack, limit, 3)
    with pytest.raises(InputError, match=r"unpacks to more than|is over"):
        onnxreduce.verify(folder / "bundle.zip")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 2}, "newer onnxreduce"),
        ({"format": "other"}, "not one of onnxreduce's"),
        ({"failure": None}, "holds no repro"),
        ({"failure": {"kind": "values"}}, "damaged"),
        ({"options": []}, "damaged"),
        ({"profile": {"x": [[1]]}}, "damaged"),
        ({"environment": {}}, "damaged"),
        ({"options": {"target": "os"}}, "--target must be"),
    ],
)
def test_unusable_report_is_named(folder, changes, message):
    edit(folder, **changes)
    with pytest.raises(InputError, match=message):
        onnxreduce.verify(folder)


def test_pickled_inputs_are_not_loaded(folder):
    np.savez(folder / "inputs.npz", x=np.full((2, 3), None))
    with pytest.raises(InputError, match=r"inputs\.npz"):
        onnxreduce.verify(folder)


def test_wrong_paths_are_named(folder):
    (folder / "cut.zip").write_bytes((folder / "bundle.zip").read_bytes()[:500])
    for path, message in (
        (folder / "absent", "does not exist"),
        (folder / "repro.onnx", "not a readable zip"),
        (folder / "cut.zip", "not a readable zip"),
        (folder.parent, "has no 'report.json'"),
    ):
        with pytest.raises(InputError, match=message):
            onnxreduce.verify(path)


def test_a_pass_without_the_needed_tactics_is_no_fix(folder, monkeypatch):
    edit(folder, needs_timing_cache=True)
    newer = {"target": report(folder)["environment"]["target"] | {"version": "99"}}
    passing = onnxreduce.CheckResult(failures=(), differences={}, attempts=1, environment=newer)
    monkeypatch.setattr(verify_module, "_checked", lambda *_: passing)
    with pytest.raises(InputError, match="may be hidden") as raised:
        onnxreduce.verify(folder)
    assert raised.value.version == "99"
