"""Running a very long model a stretch at a time.

ONNX Runtime's time to load a graph grows faster than the graph: 350,000 nodes take it many minutes.
"""

from collections.abc import Callable

import numpy as np
from onnx import ValueInfoProto

from onnxreduce._core.request import Run, Tensors
from onnxreduce._graph import protos
from onnxreduce._graph.carve import Carver
from onnxreduce._graph.case import Case

STRETCH_NODES = 5000


def in_stretches(case: Case, run: Callable[[Case], Run]) -> Run:
    """What `run` gives for the case. It gets the whole if no tensor can pass between two parts."""
    graph = case.model.graph
    if len(graph.node) <= STRETCH_NODES:
        return run(case)
    reads, outputs = list(map(protos.reads, graph.node)), protos.names(graph.output)
    last_read = {name: index for index, names in enumerate(reads) for name in names}
    last_read |= dict.fromkeys(outputs, len(reads))
    carver, values = Carver(case), Tensors()
    for start in range(0, len(reads), STRETCH_NODES):
        stretch = range(start, min(start + STRETCH_NODES, len(reads)))
        given = sorted(values.keys() & {name for index in stretch for name in reads[index]})
        made = (name for index in stretch for name in graph.node[index].output)
        wanted = [ValueInfoProto(name=n) for n in made if last_read.get(n, 0) >= stretch.stop]
        if not wanted:
            continue
        inputs = [(protos.declare(name, values[name]), values[name]) for name in given]
        part = run(carver.carve(stretch, wanted, inputs, {}))
        are_tensors = all(isinstance(each, np.ndarray) for each in part.outputs.values())
        if part.problem or part.stand_in or not are_tensors:
            return run(case)
        values = {n: e for n, e in (values | part.outputs).items() if last_read[n] >= stretch.stop}
    return Run(outputs=values) if values.keys() == set(outputs) else run(case)
