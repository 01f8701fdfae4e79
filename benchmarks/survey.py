"""Unmodified architectures on TensorRT with default tolerances.

    python -m benchmarks.survey DIR [NAME...]

Needs PyTorch, timm and transformers. A model that fails is reduced into DIR.
"""

import sys
from pathlib import Path

from joblib import Parallel, delayed

import onnxreduce
from benchmarks import exports
from benchmarks.measure import print_header, print_row

# The name, the batch size, and whether its shapes are dynamic.
TIMM = [
    ("resnet18", 4, True),
    ("mobilenetv3_small_100", 2, False),
    ("efficientnet_b0", 1, False),
    ("regnety_002", 3, True),
    ("convnext_atto", 2, True),
    ("vit_tiny_patch16_224", 3, False),
    ("deit_tiny_distilled_patch16_224", 2, True),
    ("poolformer_s12", 2, False),
    ("mobilevit_xxs", 2, False),
    ("mobilenetv2_050", 1, False),
]
TRANSFORMERS = [("bert", 2, True), ("distilbert", 1, False), ("roberta", 2, False)]


def survey(export, name, batch, dynamic, half, folder):
    precision = "FP16" if half else "FP32"
    row = [name, precision, f"{batch}{', dynamic' if dynamic else ''}"]
    try:
        net = export(name, batch, half, dynamic)
    except Exception as error:
        return [*row, "", "", f"not exported: {type(error).__name__}"]
    row.append(len(net.model.graph.node))
    options = {"jobs": 2}
    if dynamic:
        options["min_shapes"] = {k: (1, *v.shape[1:]) for k, v in net.inputs.items()}
        options["max_shapes"] = {k: (8, *v.shape[1:]) for k, v in net.inputs.items()}
    try:
        checked = onnxreduce.check(net.model, net.inputs, repeats=1, **options)
        error = max((each.rel_l2 for each in checked.differences.values()), default=None)
        row.append("" if error is None else f"{error:.1e}")
        if not checked.fails:
            return [*row, "passes"]
        out = folder / f"{name}-{precision}"
        result = onnxreduce.reduce(net.model, net.inputs, output_dir=out, max_time=120, **options)
    except onnxreduce.OnnxReduceError as problem:
        return [*row, str(problem)[:200]]
    operators = ", ".join(node.op_type for node in result.nodes[:8])
    return [*row, f"{checked.failures[0].signature[:150]}; {result.status}: {operators}"]


def main(folder, names):
    models = [(exports.timm_network, *each) for each in TIMM]
    models += [(exports.transformers_network, *each) for each in TRANSFORMERS]
    models = [model for model in models if model[1] in names or not names]
    jobs = (delayed(survey)(*model, half, folder) for half in (False, True) for model in models)
    print_header("model", "precision", "batch", "nodes", "relative L2", "result")
    for row in Parallel(8, return_as="generator_unordered")(jobs):
        print_row(*row)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
