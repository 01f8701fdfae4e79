"""What `polygraphy debug reduce` needs to do its best, as one script. Run in the case's folder.

    record                               save every intermediate value
    check TARGET [error] [--fp16 ...]    judge polygraphy_debug.onnx; exit 3 if it fails
    planted COMMAND...                   the same, by a planted check

Values are read one by one from an .npz, which is much quicker than Polygraphy's own JSON, and
errors are judged relative to each tensor's scale, so that it cannot slip into mere rounding.
"""

import runpy
import sys
from pathlib import Path

import numpy as np
import onnx

CANDIDATE = "polygraphy_debug.onnx"
FAILS = 3


def load_data():
    """For --data-loader-script: the inputs of the model that is being reduced."""
    yield _feeds(onnx.load(Path("reducing").read_text()))


def _feeds(model):
    with np.load("values.npz") as values:
        return {each.name: values[each.name] for each in model.graph.input}


def _onnxruntime(model, feeds, optimised):
    import onnxruntime as ort

    options = ort.SessionOptions()
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
    return dict(
        zip([each.name for each in session.get_outputs()], session.run(None, feeds), strict=True)
    )


def _tensorrt(feeds, flags):
    from polygraphy.backend import trt

    config = trt.CreateConfig(**{each[2:]: True for each in flags if each.startswith("--")})
    with trt.TrtRunner(trt.EngineFromNetwork(trt.NetworkFromOnnxPath(CANDIDATE), config)) as runner:
        return {name: np.array(value) for name, value in runner.infer(feeds).items()}


def record():
    model, feeds = onnx.load("model.onnx"), dict(np.load("model.npz"))
    outputs = {each.name for each in model.graph.output}
    inner = (name for node in model.graph.node for name in node.output if name not in outputs)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    np.savez("values.npz", **feeds, **_onnxruntime(model.SerializeToString(), feeds, False))


def _count(model):
    with open("checks.txt", "a") as log:
        print(len(model.graph.node), file=log)


def check(target, *flags):
    model, error = onnx.load(CANDIDATE), "error" in flags
    _count(model)
    feeds = _feeds(model)
    expected = _onnxruntime(CANDIDATE, feeds, False)
    try:
        actual = (
            _tensorrt(feeds, flags)
            if target == "tensorrt"
            else _onnxruntime(CANDIDATE, feeds, True)
        )
    except Exception:
        return FAILS if error else 0
    limit = 5e-3 if target == "tensorrt" else 1e-4
    for name, value in expected.items():
        want, got = value.astype(np.float64), actual[name].astype(np.float64)
        if want.shape != got.shape or np.linalg.norm(want - got) > limit * np.linalg.norm(want):
            return 0 if error else FAILS
    return 0


def planted(_python, script, kind, _model, _inputs, *names):
    model = onnx.load(CANDIDATE)
    _count(model)
    return FAILS if runpy.run_path(script)[kind](model, {}, *names) else 0


if __name__ == "__main__":
    sys.exit(globals()[sys.argv[1]](*sys.argv[2:]))
