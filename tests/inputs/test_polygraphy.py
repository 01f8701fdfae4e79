"""Against the real Polygraphy: its files, its verdicts, and itself as the check."""

import shutil
import sysconfig

import numpy as np
import pytest

from onnxreduce import InputError
from onnxreduce._core.options import ERROR_STATS, Options
from onnxreduce._core.thresholds import FP32_BITS
from onnxreduce._inputs.samples import load_samples
from onnxreduce._judge.criterion import Criterion, compare
from tests.helpers import cli, operators, parsed

pytest.importorskip("polygraphy")
from polygraphy.comparator import IterationResult, RunResults, SimpleCompareFunc
from polygraphy.json import load_json, save_json
from polygraphy.logger import G_LOGGER
from polygraphy.tools._main import main as polygraphy_main

POLYGRAPHY = shutil.which("polygraphy", path=sysconfig.get_path("scripts"))


@pytest.fixture(autouse=True)
def silence():
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        yield


def verdicts(expected, actual, **options):
    """Whether it fails: Polygraphy's answer, and ours."""
    # `polygraphy run --trt --onnxrt` divides by the second runner's values.
    sides = (IterationResult({"y": each.copy()}, runner_name="r") for each in (actual, expected))
    with np.errstate(all="ignore"):
        theirs = not SimpleCompareFunc(**options)(*sides)["y"]
    criterion = Criterion.of(Options(**options), "y", FP32_BITS)
    return theirs, compare("y", expected, actual, criterion) is not None


@pytest.mark.parametrize("stat", ERROR_STATS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_explicit_tolerances_give_its_verdicts(stat, dtype):
    random = np.random.default_rng(0)
    seen = []
    for _ in range(100):
        scale = 1000 if dtype == np.int32 else 10 ** random.uniform(-2, 2)
        size = random.choice([1, 7, 300])
        expected = scale * random.standard_normal(size)
        noise = scale * 10 ** random.uniform(-4, 0) * random.standard_normal(size)
        if dtype == np.int32:
            expected[np.abs(expected) < 1] = 1
        else:
            expected[random.random(size) < random.choice([0, 0.1])] = 0
        actual = expected + noise * (random.random(size) < random.choice([0.02, 1]))
        options = {"atol": scale * 10 ** random.uniform(-5, 0), "rtol": 10 ** random.uniform(-4, 0)}
        options.pop(random.choice(["atol", "rtol", "", ""]), None)
        theirs, ours = verdicts(
            expected.astype(dtype), actual.astype(dtype), check_error_stat=stat, **options
        )
        assert ours == theirs, options
        seen.append(ours)
    assert 10 < sum(seen) < 90


def test_the_deliberate_differences():
    for special in (np.nan, np.inf):
        values = np.array([special, 1], np.float32)
        assert verdicts(values, values, atol=0.1) == (True, False)
    # It divides an integer 0 by 0, and takes the NaN for a large relative error.
    integers = np.array([0, 1000]), np.array([0, 1001])
    assert verdicts(*integers, rtol=0.1, check_error_stat="max") == (True, False)


@pytest.fixture
def network():
    return parsed(
        "g (float[2,3] x, int64[2] ids) => (float[2,3] y) "
        "{ a = Neg(x)  b = Softplus(a)  y = Gather(b, ids) }",
        ids=[0, 1],
    )


def test_its_saved_inputs(tmp_path, network):
    model, _ = network.save(tmp_path)
    for saved in ("inputs.json", "inputs"):
        flags = ["--onnxrt", "--iterations", "11", "--silent", "--save-inputs", tmp_path / saved]
        assert not polygraphy_main(["run", *map(str, [model, *flags])])
    theirs = load_json(str(tmp_path / "inputs.json"))
    assert (tmp_path / "inputs").is_dir() and len(theirs) == 11
    for saved in ("inputs.json", "inputs"):
        ours = load_samples(network.model, tmp_path / saved, Options()).feeds
        np.testing.assert_equal(ours, [dict(each) for each in theirs])

    save_json(network.inputs, str(tmp_path / "bare.json"))
    ours = load_samples(network.model, tmp_path / "bare.json", Options()).feeds
    np.testing.assert_equal(ours, [network.inputs])


def test_its_saved_outputs_are_no_inputs(tmp_path, network):
    results = RunResults()
    results.add([network.inputs], runner_name="r")
    results.save(str(tmp_path / "outputs.json"))
    with pytest.raises(InputError, match="--save-inputs"):
        load_samples(network.model, tmp_path / "outputs.json", Options())


@pytest.mark.slow
def test_its_command_line_with_itself_as_the_check(tmp_path, network):
    network.save(tmp_path)
    save_json([network.inputs], str(tmp_path / "inputs.json"))
    cli(
        *("reduce", "model.onnx", "-o", "out", "--keep-values", "--repeats", "1"),
        *("--load-inputs", "inputs.json", "--fail-regex", "Op: Softplus", "no such text"),
        *("--check", POLYGRAPHY, "inspect", "model", "polygraphy_debug.onnx", "--show", "layers"),
        cwd=tmp_path,
        expect=0,
    )
    assert operators(tmp_path / "out") == ["Softplus"]
    assert not (tmp_path / "polygraphy_debug.onnx").exists()
