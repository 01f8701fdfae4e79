"""--expected: saved outputs tell a bad export from a bad runtime."""

import json
import zipfile

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from polygraphy.comparator import IterationResult, RunResults

import onnxreduce
from benchmarks.networks import fixture
from tests.fix.helpers import run
from tests.helpers import cli, operators, ort_faults, parsed

NET = parsed("g (float[2,4] x) => (float[2,4] y) { a = Exp(x) [act] b = Tanh(a) y = Neg(b) }")
X = NET.inputs["x"]
RIGHT = -np.tanh(np.exp(X))
# As a framework would give them whose activation the exporter got wrong.
MEANT = {"a": np.exp(X), "b": np.sqrt(np.exp(X)), "y": -np.sqrt(np.exp(X))}


def saved(folder, **values):
    np.savez(folder / "saved.npz", **values)
    return folder / "saved.npz"


def check(expected, net=NET, **options):
    options = {"target": "onnxruntime", **options}
    return onnxreduce.check(net.model, net.inputs, expected=expected, **options)


def as_npy(folder, value):
    np.save(folder / "y.npy", value)
    return folder / "y.npy"


def as_raw(folder, value):
    value.tofile(folder / "y.bin")
    return f"y:{folder / 'y.bin'}"


def as_json(folder, value):
    (folder / "y.json").write_text(json.dumps({"y": value.tolist()}), encoding="utf-8-sig")
    return folder / "y.json"


def as_test_data(folder, value):
    (folder / "test_data_set_0").mkdir(exist_ok=True)
    for name, each in (("input_0", X), ("output_0", value)):
        onnx.save_tensor(onnx.numpy_helper.from_array(each), folder / f"test_data_set_0/{name}.pb")
    return folder


def as_results(folder, value):
    results = RunResults()
    for runner, each in (("trt-runner-N0", value + 5), ("onnxrt-runner-N0", value)):
        results.append((runner, [IterationResult({"y": each})]))
    results.save(str(folder / "results.json"))
    return folder / "results.json"


@pytest.mark.parametrize("save", [as_npy, as_raw, as_json, as_test_data, as_results])
def test_each_format_passes_if_right_and_fails_if_wrong(tmp_path, save):
    assert not check(save(tmp_path, RIGHT)).fails
    assert check(save(tmp_path, MEANT["y"])).failures[0].output == "y"


def test_a_bad_export_is_named_at_its_first_tensor_and_nothing_is_reduced(tmp_path):
    model, inputs = NET.save(tmp_path)
    flags = ["--inputs", inputs, "--target", "onnxruntime"]
    flags += ["--load-outputs", saved(tmp_path, **MEANT, unknown=X)]
    checked = cli("check", model, *flags, expect=1).stdout
    reduced = cli("reduce", model, *flags, "-o", tmp_path / "out", expect=2).stderr
    for text in (checked, reduced):
        assert "the export is at fault" in text and "differs is 'b', the output of Tanh" in text
    assert "1 name in --expected" in checked and not (tmp_path / "out" / "repro.onnx").exists()


@ort_faults
def test_if_the_reference_agrees_the_targets_fault_is_reduced(tmp_path):
    net = fixture("transpose_matvec")
    expected = saved(tmp_path, y=ReferenceEvaluator(net.model).run(None, net.inputs)[0])
    options = {"target": "onnxruntime", "expected": expected, "output_dir": tmp_path / "out"}
    assert onnxreduce.reduce(net.model, net.inputs, **options).options["expected"] == "saved.npz"
    assert operators(tmp_path / "out") == ["Transpose", "MatMul"]
    assert onnxreduce.verify(tmp_path / "out").fails


def test_tf32_in_the_framework_is_no_bad_export_unless_the_limit_is_firm(tmp_path):
    expected = saved(tmp_path, y=RIGHT * 1.001)
    assert not check(expected).fails and check(expected, atol=1e-5).fails


@ort_faults
def test_a_reference_that_differs_on_an_early_sample_is_named(tmp_path):
    """The saved outputs are the target's own. On zeros, the reference agrees with them."""
    net = fixture("transpose_matvec")
    zeros = {name: 0 * value for name, value in net.inputs.items()}
    files = [tmp_path / "first.npz", tmp_path / "second.npz"]
    for file, feeds in zip(files, (net.inputs, zeros), strict=True):
        (y,) = run(net.model, feeds, optimized=True)
        np.savez(file, y=y)
    result = onnxreduce.check(net.model, [net.inputs, zeros], expected=files, target="onnxruntime")
    assert not result.fails
    assert any("differs from --expected on sample 1" in each for each in result.notes)


def test_they_stand_in_for_a_reference_that_cannot_run_the_model(tmp_path):
    net = parsed("g (double[2] x) => (double[2] y) { y = Asinh(x) }")
    right = np.arcsinh(net.inputs["x"])
    assert not check(saved(tmp_path, y=right), net, target="onnx-reference").fails
    assert check(saved(tmp_path, y=right + 1), net, target="onnx-reference").fails


@pytest.mark.parametrize(
    ("values", "inputs", "advice"),
    [
        ({"logits": RIGHT}, NET.inputs, "has none of them"),
        ({"y": RIGHT}, None, "needs the inputs"),
        ({"y": RIGHT}, [NET.inputs] * 2, "holds 1 sample, and the inputs hold 2"),
        ({"y": np.array(["a"])}, NET.inputs, "it holds text"),
        ({"y": RIGHT * 1j}, NET.inputs, "it is complex64"),
    ],
)
def test_outputs_that_do_not_belong_are_refused(tmp_path, values, inputs, advice):
    with pytest.raises(onnxreduce.InputError, match=advice):
        onnxreduce.check(
            NET.model, inputs, target="onnxruntime", expected=saved(tmp_path, **values)
        )


def test_outputs_that_were_not_saved_do_not_pass_in_silence(tmp_path):
    net = parsed("g (float[4] x) => (float[4] y, float[4] z) { y = Neg(x) z = Abs(x) }")
    expected = saved(tmp_path, y=-1.001 * net.inputs["x"])
    found = check(expected, net)
    assert "lacks ['z']" in found.notes[0] and found.differences["y"].max_abs > 0
    with pytest.raises(onnxreduce.InputError, match="none of the --outputs"):
        check(expected, net, outputs=["z"])


@pytest.mark.parametrize("prefix", ["", "y:"])
def test_saved_outputs_that_the_run_would_replace_are_refused(tmp_path, prefix):
    options = {"target": "onnxruntime", "output_dir": tmp_path / "out"}
    onnxreduce.reduce(NET.model, NET.inputs, **options)
    np.savez(path := tmp_path / "out" / "expected.npz", y=RIGHT)
    with pytest.raises(onnxreduce.InputError, match="would replace"):
        onnxreduce.reduce(NET.model, NET.inputs, expected=f"{prefix}{path}", **options)
    assert path.exists()


def test_a_missing_file_is_said_to_be_that_of_expected(tmp_path):
    options = {"target": "onnxruntime", "output_dir": tmp_path / "out"}
    with pytest.raises(onnxreduce.InputError, match=r"--expected .*lost\.npz"):
        onnxreduce.reduce(NET.model, NET.inputs, expected=tmp_path / "lost.npz", **options)


@ort_faults
@pytest.mark.parametrize(
    ("option", "file"), [("expected", "secret.npz"), ("reference_model", "secret.onnx")]
)
def test_anonymize_hides_the_name_of_what_was_compared_with(tmp_path, option, file):
    net = fixture("transpose_matvec")
    onnx.save(net.model, tmp_path / "secret.onnx")
    np.savez(tmp_path / "secret.npz", y=ReferenceEvaluator(net.model).run(None, net.inputs)[0])
    options, out = {option: tmp_path / file}, tmp_path / "out"
    onnxreduce.reduce(
        net.model, net.inputs, target="onnxruntime", anonymize=True, output_dir=out, **options
    )
    with zipfile.ZipFile(out / "bundle.zip") as bundle:
        assert [name for name in bundle.namelist() if b"secret" in bundle.read(name)] == []
    assert onnxreduce.verify(out / "bundle.zip").fails
