"""`fix` on real faults in large networks: python -m benchmarks.fix [--gpu] [--only TEXT]"""

import argparse
import tempfile
from pathlib import Path

import onnx

import onnxreduce
from benchmarks import exports
from benchmarks.cases import with_bad_clip
from benchmarks.networks import FIXTURES, fixture, spliced


def _inside(host, fault):
    return f"{fault} in {host}", lambda: spliced(host, fault)


CPU = [
    (*_inside("resnet50", each.stem), {"target": "onnxruntime"})
    for each in sorted(FIXTURES.glob("onnxruntime/*.onnx"))
]
GPU = [
    ("pvt_v2_b0", lambda: exports.timm_network("pvt_v2_b0", batch=2), {}),
    ("SegFormer", exports.segformer_network, {}),
    ("mean_broadcast", lambda: fixture("mean_broadcast"), {}),
    (*_inside("resnet50", "gridsample_linear"), {}),
    (*_inside("densenet121", "clip_min_above_max"), {}),
]
CLASSIC = [
    (
        "Clip in resnet18",
        lambda: with_bad_clip(exports.timm_network("resnet18", opset=16), 0.5),
        {},
    ),
]


def interface(model):
    return [list(side) for side in (model.graph.input, model.graph.output)]


def row(name, net, options, folder):
    result = onnxreduce.fix(net.model, net.inputs, output_dir=folder, **options)
    what = [f"{each.remedy} at {len(each.nodes)}" for each in result.changes]
    what += [f"left: {each.count} {each.operator}" for each in result.blockers]
    if result.status == "fixed":
        assert interface(onnx.load(result.file)) == interface(net.model)
    figures = (result.error_before, result.error_after, result.original_ms, result.fixed_ms)
    cells = ["" if each is None else f"{each:.3g}" for each in figures]
    status = result.status + ", incomplete" * (not result.complete)
    return f"| {name} | {status} | {', '.join(what)} | {' | '.join(cells)} | {result.seconds:.0f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_const", dest="cases", const=GPU, default=CPU)
    parser.add_argument("--classic", action="store_const", dest="cases", const=CLASSIC)
    parser.add_argument("--only", default="")
    parser.add_argument("--keep", type=Path, help="A folder for the runs.")
    parser.add_argument("--target-python", help="The Python that has TensorRT, if not this one.")
    given = parser.parse_args()
    print("| Model | Outcome | Changes | Error before | after | ms before | after | s |")
    with tempfile.TemporaryDirectory() as temporary:
        for name, build, options in (each for each in given.cases if given.only in each[0]):
            options = {**options, "target_python": given.target_python}
            print(row(name, build(), options, (given.keep or Path(temporary)) / name), flush=True)


if __name__ == "__main__":
    main()
