"""What many tests need: the command line, small models, and a look at a run folder."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

from benchmarks.networks import Network
from tests import forked

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "onnxreduce"]
BUILD_ONLY = {"target": "tensorrt", "build_only": True, "repeats": 1}


def _version(*distributions):
    found = (each.version for name in distributions for each in metadata.distributions(name=name))
    return next(found, None)


_ORT = _version("onnxruntime-gpu", "onnxruntime")
_RTX = _version("tensorrt-rtx-cu13", "tensorrt-rtx")
ort_faults = pytest.mark.skipif(
    not str(_ORT).startswith(("1.30.", "1.32.")),
    reason=f"uses a fault of ONNX Runtime 1.30 and 1.32, and this is {_ORT}",
)
rtx_faults = pytest.mark.skipif(
    _RTX != "1.4.0.76", reason=f"uses a fault of TensorRT-RTX 1.4.0.76, and this is {_RTX}"
)
_CLASSIC = _version("tensorrt", "tensorrt-cu12", "tensorrt-cu13")
weak_typing = pytest.mark.skipif(
    not str(_CLASSIC).startswith(("8.", "10.")), reason="needs classic TensorRT 8 or 10"
)
classic_faults = pytest.mark.skipif(
    _CLASSIC != "8.5.1.7", reason=f"uses a fault of TensorRT 8.5.1.7, and this is {_CLASSIC}"
)


def slow(*values):
    """A further case of a parametrised test, which only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def not_on_tensorrt_8(reason):
    return pytest.mark.skipif(str(_CLASSIC).startswith("8."), reason=f"TensorRT 8 {reason}")


def cli(*arguments, expect=None, cwd=None, env=None):
    """Run onnxreduce as a user would. It must never print a traceback of its own.

    With an `env`, even an empty one, it starts from nothing in a new Python.
    """
    words = [*map(str, arguments)]
    if env is None and forked.can_fork():
        done = forked.run(words, cwd)
    else:
        environment = {**os.environ, **(env or {})}
        command = [*COMMAND, *words]
        done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment)
    output = done.stdout + done.stderr
    assert "this is a bug in onnxreduce" not in output, output
    if expect is not None:
        assert done.returncode == expect, output
    return done


def parsed(text, opset=17, **inputs):
    """A network from ONNX's text syntax. Inputs that are not given get seeded normal values."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>\n{text}'
    )
    random = np.random.default_rng(0)
    for each in model.graph.input:
        kind = each.type.tensor_type
        shape = [dim.dim_value or 2 for dim in kind.shape.dim]
        value = inputs.get(each.name, random.standard_normal(shape))
        inputs[each.name] = np.asarray(value, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return Network(model, inputs)


def report(folder):
    return json.loads((Path(folder) / "report.json").read_text(encoding="utf-8"))


def repro(folder):
    """The written repro, which must be valid ONNX."""
    path = Path(folder) / "repro.onnx"
    onnx.checker.check_model(path)
    with np.load(path.with_name("inputs.npz")) as inputs:
        return Network(onnx.load(path), dict(inputs))


def operators(folder):
    return [node.op_type for node in repro(folder).model.graph.node]


def reduce_and_recheck(network, folder, *flags, minimal=True):
    """Reduce by the command line, see the repro fail again in a new process, return its folder."""
    model, inputs = network.save(folder)
    out = Path(folder) / "out"
    print(cli("reduce", model, "--inputs", inputs, "-o", out, *flags, expect=0).stdout)
    assert report(out)["minimal"] == minimal
    cli("check", out / "repro.onnx", "--inputs", out / "inputs.npz", *flags, expect=1)
    return out
