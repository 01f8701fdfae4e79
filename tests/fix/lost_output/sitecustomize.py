"""Makes onnx.reference give zeros for an output that only reshapes another to the same shape."""

import numpy as np
from onnx.reference import ReferenceEvaluator

sound_run = ReferenceEvaluator.run


def run(self, names, *arguments, **keywords):
    results = sound_run(self, names, *arguments, **keywords)
    if not hasattr(self.proto_, "graph") or not isinstance(results, list):
        return results
    by_name = dict(zip(names or self.output_names, results, strict=True))
    for node in (each for each in self.proto_.graph.node if each.op_type in ("Reshape", "Expand")):
        source, twin = by_name.get(node.input[0]), by_name.get(node.output[0])
        if source is not None and twin is not None and source.shape == twin.shape:
            by_name[node.output[0]] = np.zeros_like(twin)
    return [*by_name.values()]


ReferenceEvaluator.run = run
