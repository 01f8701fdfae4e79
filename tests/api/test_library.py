"""onnxreduce from Python."""

import dataclasses
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType

import numpy as np
import onnx
import pytest

import onnxreduce
from benchmarks.networks import fixture
from onnxreduce import InputError
from onnxreduce._core.options import Options
from tests.helpers import operators, ort_faults, parsed, repro


@pytest.fixture
def network():
    return parsed("g (float[4] x) => (float[4] y) { a = Neg(x)  b = Sqrt(a)  y = Abs(b) }")


def takes_a_negative_root(model, inputs):
    assert isinstance(model, onnx.ModelProto)
    assert set(inputs) == {each.name for each in model.graph.input}
    has_root = any(node.op_type == "Sqrt" for node in model.graph.node)
    return has_root and any((np.abs(value) == 7).any() for value in inputs.values())


def test_a_predicate_and_samples_from_a_thread(tmp_path, network, capfd):
    network.model.doc_string = "mine"
    before = network.model.SerializeToString()
    samples = ({"x": np.full(4, value)} for value in (1, 7, 2))
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(
            onnxreduce.reduce,
            network.model,
            samples,
            output_dir=tmp_path,
            check=takes_a_negative_root,
        ).result()
    assert isinstance(result, onnxreduce.Result) and result.repro == tmp_path / "repro.onnx"
    assert operators(tmp_path) == ["Sqrt"] and "Sample 2 of 3 was used." in result.notes
    assert takes_a_negative_root(repro(tmp_path).model, repro(tmp_path).inputs)
    assert network.model.SerializeToString() == before
    assert capfd.readouterr() == ("", "")


def test_check_with_a_predicate(network):
    for value, fails in ((7, True), (1, False)):
        result = onnxreduce.check(network.model, {"x": [value] * 4}, check=takes_a_negative_root)
        assert isinstance(result, onnxreduce.CheckResult) and result.fails == fails


def test_a_predicate_that_raises_is_no_failure(network):
    with pytest.raises(onnxreduce.SetupError, match="ZeroDivisionError"):
        onnxreduce.check(network.model, check=lambda model, inputs: 1 / 0)


@ort_faults
def test_a_script_with_no_guard_runs_once_and_prints_nothing(tmp_path):
    fixture("transpose_matvec").save(tmp_path)
    (tmp_path / "script.py").write_text(
        "import onnxreduce\n"
        "print('once')\n"
        "assert onnxreduce.check('model.onnx', 'model.npz', target='onnxruntime').fails\n"
        "assert onnxreduce.reduce('model.onnx', 'model.npz', target='onnxruntime').verified\n"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "once\n", "")
    assert (tmp_path / "model-repro" / "repro.onnx").exists()


def test_stopping_a_check(network):
    stop = threading.Event()
    stop.set()
    with pytest.raises(onnxreduce.Stopped, match="interrupted"):
        onnxreduce.check(network.model, stop=stop, target="onnxruntime")


def test_the_public_names_load_and_are_typed():
    assert all(getattr(onnxreduce, name) for name in onnxreduce.__all__)
    assert Path(onnxreduce.__file__).with_name("py.typed").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"atoll": 1}, "Did you mean 'atol'?"),
        ({"plugins": "a.so"}, "plugins must be a list"),
        ({"fail_regex": "error", "check": "c"}, "fail_regex must be a list"),
        ({"gpus": 0}, "gpus must be a list"),
        ({"gpus": ["0"]}, "whole number"),
        ({"fp16": "false"}, "true or false"),
        ({"jobs": True}, "whole number"),
        ({"jobs": 1.5}, "whole number"),
        ({"seed": None}, "whole number"),
        ({"atol": "1e-3"}, "must be a number"),
        ({"atol": {"y": -1}}, "at least 0"),
        ({"input_shapes": {"x": "1x3"}}, "input_shapes must be a mapping"),
        ({"input_shapes": [1, 3]}, "input_shapes must be a mapping"),
        ({"val_range": [0, float("inf")]}, "lowest,highest"),
        ({"check": 3}, "a function"),
    ],
)
def test_an_option_of_the_wrong_type(network, options, words):
    with pytest.raises(InputError) as caught:
        onnxreduce.check(network.model, **options)
    assert words in str(caught.value)


@pytest.mark.parametrize("option", [each.name for each in dataclasses.fields(Options)])
def test_every_option_refuses_nonsense(option):
    # The arrays in `expected` are read with the inputs, as the next test shows.
    by_name = {1: 1} if option == "expected" else {"x": object()}
    for nonsense in (object(), [object()], by_name):
        with pytest.raises(InputError, match=option):
            Options(**{option: nonsense})


def test_an_expected_output_that_is_no_array(network):
    expected = {network.model.graph.output[0].name: object()}
    with pytest.raises(InputError, match="should be a tensor"):
        onnxreduce.check(network.model, network.inputs, target="onnxruntime", expected=expected)


def test_options_become_plain_data_with_no_local_paths(tmp_path):
    options = Options(
        atol=MappingProxyType({"y": np.float32(0.5)}),
        input_shapes={"x": np.array([1, 3])},
        seed=np.int64(3),
        plugins=[tmp_path / "a.so"],
        data_loader_script=f"{tmp_path / 'd.py'}:f",
        gpus=[],
    )
    assert options.portable() == {
        "atol": {"y": 0.5},
        "input_shapes": {"x": [1, 3]},
        "seed": 3,
        "plugins": ["a.so"],
        "data_loader_script": "d.py:f",
    }
    assert Options(**json.loads(json.dumps(options.portable()))).atol == options.atol
