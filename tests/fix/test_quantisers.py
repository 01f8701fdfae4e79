"""When `fix` takes a quantised model whose error is over the default limit.

The target is a stand-in: TensorRT-RTX's real parser, and then ONNX Runtime with TF32's noise.
"""

import numpy as np
import pytest

from onnxreduce._fix import latency
from onnxreduce._fix.repairs import Repairs
from onnxreduce._graph.editor import Editor
from onnxreduce._graph.rounding import Noise, Precision, with_noise
from onnxreduce._run.lineup import Lineup
from onnxreduce._run.sides import Sides
from tests.fix.helpers import fix
from tests.helpers import parsed, rtx_faults

pytestmark = rtx_faults

LAYER = """
    q{0}, s{0}, z{0} = DynamicQuantizeLinear(h{0})  d{0} = DequantizeLinear(q{0}, s{0}, z{0})
    m{0} = MatMul(d{0}, w)  h{1} = Sin(m{0})"""


def chaotic():
    layers = "".join(LAYER.format(each, each + 1) for each in range(4))
    net = parsed(f"g (float[16,32] h0, float[32,32] w) => (float[16,32] h4) {{ {layers} }}")
    net.inputs["w"] = np.random.default_rng(0).standard_normal((32, 32), "f4")
    return net


def stand_in(monkeypatch, fault=lambda scope, node: None):
    run, described = Sides.run, Sides._described

    def parsed_and_noisy(sides, case, side, **more):
        if side.runtime != "tensorrt":
            return run(sides, case, side, **more)
        parse = side.having(build_only=True, stop_after="parse", engine="")
        if (refusal := run(sides, case, parse, **more)).problem:
            return refusal
        (editor := Editor(case)).rewrite(fault)
        noisy = with_noise(editor.case(), Precision(22, 11), Noise(seed=77, coarser=0))
        return run(sides, noisy, sides.recorder)

    def with_no_gpu(sides, side):
        return described(sides, side.having(build_only=side.runtime == "tensorrt"))

    monkeypatch.setattr(Sides, "run", parsed_and_noisy)
    monkeypatch.setattr(Sides, "_described", with_no_gpu)
    monkeypatch.setattr(Lineup, "in_use", lambda lineup, **_: [lineup.baseline])
    monkeypatch.setattr(latency, "milliseconds", lambda builds, *_: [None] * len(builds))


def is_forgiven(result):
    return any("quantisers amplify" in each for each in result.notes)


def test_it_passes_if_it_is_right_from_each_quantiser_to_the_next(tmp_path, monkeypatch):
    stand_in(monkeypatch)
    result = fix(chaotic(), tmp_path)
    assert result.status == "fixed" and result.error_after > 0.1 and is_forgiven(result)


def a_little_off(scope, node):
    if node.op_type == "Sin":
        return scope.add("Mul", scope.again()[0], np.float32(1.03))


@pytest.mark.parametrize(
    ("more", "options"), [([a_little_off], {}), ([], {"atol": 1e-3, "rtol": 1e-3})]
)
def test_neither_a_fault_nor_a_users_tolerance_is_forgiven(more, options, tmp_path, monkeypatch):
    stand_in(monkeypatch, *more)
    monkeypatch.setattr(Repairs, "next_fault", lambda *_: None)  # Its repro is not at issue.
    result = fix(chaotic(), tmp_path, diagnose=False, **options)
    assert result.status == "not-fixed" and not is_forgiven(result)
