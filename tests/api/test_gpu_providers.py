"""ONNX Runtime's CUDA provider, as the reference and as the target."""

import contextlib
import functools

import numpy as np
import pytest

import onnxreduce
from benchmarks.networks import Network, fixture, spliced
from onnxreduce._core.settings import Settings
from onnxreduce._core.side import Side
from onnxreduce._setup.demo import convolutions
from onnxreduce._setup.doctor import describe
from tests.helpers import ort_faults, rtx_faults
from tests.report.reports import run_script

pytestmark = pytest.mark.gpu


@functools.cache
def _cuda():
    with contextlib.suppress(onnxreduce.SetupError):
        return describe(Side("onnxruntime", Settings(provider="cuda")))


@pytest.fixture(autouse=True)
def needs_the_provider():
    if not _cuda():
        pytest.skip("needs ONNX Runtime's CUDA provider")


@pytest.mark.parametrize("tf32", [True, False])
def test_a_healthy_model_passes_on_cuda(tf32):
    net = Network(*convolutions(np.float32, 6))
    options = {"target": "onnxruntime", "provider": "cuda", "tf32": tf32}
    result = onnxreduce.check(net.model, net.inputs, **options)
    assert not result.fails and result.environment["target"]["tf32"] == tf32


@ort_faults
def test_a_fault_of_the_optimiser_is_reduced_on_cuda(tmp_path):
    net = spliced("resnet50", "layernorm_pow4", size=64)
    options = {"target": "onnxruntime", "provider": "cuda", "jobs": 2}
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path / "out", **options)
    assert result.environment["target"]["provider"] == "CUDAExecutionProvider"
    assert all(node.name.startswith("fault/") for node in result.nodes)
    assert (result.attribution, result.diagnosis.verdict) == ("confirmed", "runtime-bug")
    assert run_script(tmp_path / "out").returncode == 1


@rtx_faults
def test_cuda_serves_as_tensorrts_reference(tmp_path):
    net, options = fixture("maxpool_ceil"), {"reference_provider": "cuda", "jobs": 2}
    result = onnxreduce.reduce(net.model, net.inputs, output_dir=tmp_path / "out", **options)
    assert result.environment["reference"]["provider"] == "CUDAExecutionProvider"
    assert result.verified and result.failure.kind == "shape"
