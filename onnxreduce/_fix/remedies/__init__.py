"""Changes to a model that leave its function as it is, and may get it past a runtime's fault.

A remedy is a file here with `remedies(case)`, listed in `_MODULES`. It need not help, or even suit
the target: each is tried on the repro, and then held against the original's outputs.
"""

from onnxreduce._fix.remedies import (
    barriers,
    constants,
    declarations,
    definitions,
    equivalents,
    grid_sample,
    opsets,
    quantization,
    types,
)
from onnxreduce._fix.remedies.remedy import Remedy
from onnxreduce._graph.case import Case

# The least intrusive come first, and win a tie.
_MODULES = (
    declarations,
    constants,
    barriers,
    equivalents,
    opsets,
    definitions,
    grid_sample,
    types,
    quantization,
)


def remedies_for(case: Case) -> list[Remedy]:
    return [remedy for module in _MODULES for remedy in module.remedies(case)]
