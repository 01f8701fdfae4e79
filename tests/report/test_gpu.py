"""A bundle from real TensorRT reproduces on the GPU, with no onnxreduce."""

import pytest

import onnxreduce
from benchmarks.networks import fixture
from tests.helpers import parsed, rtx_faults
from tests.report.reports import RTX, negation, publish, run_polygraphy, run_script, swap_in, unzip

pytestmark = [pytest.mark.gpu, rtx_faults]


@pytest.mark.parametrize("name", ["gridsample_linear", "pvt_transpose_reshape"])
def test_bundle_reproduces_until_the_model_is_healthy(tmp_path, name):
    network = fixture(name)
    onnxreduce.reduce(network.model, network.inputs, output_dir=tmp_path / "out", diagnose=False)
    folder = unzip(tmp_path / "out", tmp_path / "bundle")

    done = run_script(folder)
    assert done.returncode == 1 and "FAILS" in done.stdout
    done = run_polygraphy(folder)
    assert done.returncode == 1 and "Difference exceeds tolerance" in done.stdout
    assert "same failure" in onnxreduce.verify(tmp_path / "out" / "bundle.zip").notes[0]

    swap_in(folder, negation())
    assert run_script(folder).returncode == 0


def test_polygraphy_passes_a_healthy_dynamic_model(tmp_path):
    publish(tmp_path / "out", target=RTX)
    assert run_polygraphy(unzip(tmp_path / "out", tmp_path / "bundle")).returncode == 0


def test_script_binds_bfloat16(tmp_path):
    publish(tmp_path, parsed("g (bfloat16[4] x) => (bfloat16[4] y) { y = Neg(x) }"), target=RTX)
    assert run_script(tmp_path).returncode == 0
