"""Changes to a model that leave its function as it is, and may get it past a runtime's fault.

A remedy need not help, or even suit the target: each is tried on the repro, and then held against
the original's outputs.
"""

from onnxreduce._fix.remedies import barriers, equivalents, opsets, windows
from onnxreduce._fix.remedies.constants import FOLD
from onnxreduce._fix.remedies.declarations import DROP_VALUE_INFO, INLINE
from onnxreduce._fix.remedies.lowerings import LOWERINGS
from onnxreduce._fix.remedies.remedy import Remedy
from onnxreduce._graph.case import Case


def remedies_for(case: Case) -> list[Remedy]:
    """The least intrusive come first, and win a tie."""
    apart = barriers.NEG, barriers.MAX, barriers.OWN_OUTPUT
    light = DROP_VALUE_INFO, INLINE, FOLD, *apart, *equivalents.REMEDIES, windows.NO_STRIDES
    lowerings = (each.remedy for each in LOWERINGS)
    return [*light, *opsets.conversions(case), *lowerings, barriers.SCAN]
