"""Large weights and many nodes: python -m benchmarks.scale weights|nodes"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks.measure import measure, print_header, print_row, run_onnxreduce
from benchmarks.networks import Network, fixture, splice

FAULTS = {"onnxruntime": "transpose_matvec", "tensorrt": "clip_min_above_max"}

# What any application does: parse and build, with none of our code but the runner.
_BARE_BUILD = """import contextlib, numpy
from onnxreduce._runners.tensorrt import build_tensorrt
build_tensorrt("model.onnx", dict(numpy.load("model.npz")), {}, contextlib.nullcontext)"""


def _residual_chain(width, weights, target):
    """Four nodes for each weight, with the target's fault two thirds of the way along."""
    nodes, current = [], "x"
    for index, weight in enumerate(weights):
        product, active, half, result = (f"{part}{index}" for part in "paht")
        nodes += [
            helper.make_node("MatMul", [current, weight.name], [product], product),
            helper.make_node("Tanh", [product], [active], active),
            helper.make_node("Mul", [active, "small"], [half], half),
            helper.make_node("Add", [current, half], [result], result),
        ]
        current = result
    shape = [1, max(1, 512 // width), width]
    x, y = (helper.make_tensor_value_info(name, 1, shape) for name in ("x", current))
    small = numpy_helper.from_array(np.float32(1 / len(weights)), "small")
    graph = helper.make_graph(nodes, "chain", [x], [y], [*weights, small])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])
    inputs = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
    return splice(Network(model, inputs), fixture(FAULTS[target]), 2 / 3)


def heavy_network(folder, gigabytes, target, width=4096):
    """Its weights are written straight to an external file."""
    block = np.random.default_rng(0).standard_normal((width, width), np.float32) / width**0.5
    weights = []
    with (folder / "model.data").open("wb") as file:
        for index in range(round(gigabytes * 1e9 / block.nbytes)):
            tensor = TensorProto(name=f"w{index}", data_type=1, dims=block.shape, data_location=1)
            for key, value in (
                ("location", "model.data"),
                ("offset", file.tell()),
                ("length", block.nbytes),
            ):
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.roll(block, index, 0).astype(np.float32).data)
            weights.append(tensor)
    return _residual_chain(width, weights, target)


def long_network(nodes, target, width=16):
    values = np.random.default_rng(0).standard_normal((nodes // 4, width, width), np.float32) / 4
    weights = [numpy_helper.from_array(each, f"w{index}") for index, each in enumerate(values)]
    return _residual_chain(width, weights, target)


def _run(label, build, *flags):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, inputs = build(folder).save(folder)
        bare = measure([sys.executable, "-c", _BARE_BUILD], folder) if "tensorrt" in flags else None
        run, report = run_onnxreduce(folder, model, inputs, *flags)
        size = sum(path.stat().st_size for path in folder.glob("model.*"))
        left = sum(path.stat().st_size for path in (folder / "out").rglob("*") if path.is_file())
    print_row(
        label,
        f"{report['original_nodes']:,} to {len(report['nodes'])} ({report['status']})",
        report["checks"],
        f"{report['seconds_to_repro']:.1f}",
        f"{run.seconds:.1f}",
        f"{run.peak_bytes / 1e9:.2f} GB, {run.peak_bytes / size:.2f}x the model"
        + (f", {run.peak_bytes / bare.peak_bytes:.2f}x a bare build" if bare else ""),
        f"{left / 1e6:,.1f}",
        f"{report['own_share']:.0%}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["weights", "nodes"])
    parser.add_argument("--gigabytes", type=float, default=3)
    parser.add_argument("--target", choices=FAULTS, default="onnxruntime")
    arguments, flags = parser.parse_known_args()
    target = arguments.target
    flags += ["--target", target]
    print_header(
        "case",
        "nodes",
        "checks",
        "to repro, s",
        "in all, s",
        "largest process",
        "left on disk, MB",
        "own time",
    )
    if arguments.what == "weights":
        size = arguments.gigabytes
        _run(f"{size:g} GB", lambda folder: heavy_network(folder, size, target), *flags)
    else:
        for count in (5_000, 50_000):
            _run(f"{count:,} nodes", lambda _, count=count: long_network(count, target), *flags)


if __name__ == "__main__":
    main()
