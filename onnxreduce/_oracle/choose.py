"""Which oracle the options ask for."""

from onnxreduce._core.options import Options
from onnxreduce._oracle.differential import DifferentialOracle
from onnxreduce._oracle.external import CommandOracle, FunctionOracle
from onnxreduce._oracle.oracle import Oracle


def oracle_for(options: Options) -> type[Oracle]:
    if options.check is None:
        return DifferentialOracle
    return FunctionOracle if callable(options.check) else CommandOracle
