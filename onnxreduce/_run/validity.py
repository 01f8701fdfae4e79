"""Whether a model is valid at all the sizes that it is built for, as the reference sees it."""

import re

from onnxreduce._core.request import ShapeRange
from onnxreduce._graph.case import Case
from onnxreduce._run.sides import Sides

# The values at other sizes are made up, so an index among them may not fit.
_ABOUT_VALUES = re.compile(r"indices|index|out of (data )?(bounds|range)", re.I)
_UNSUPPORTED = re.compile(
    r"NOT_IMPLEMENTED|not a registered function|Unsupported model IR|under development"
    r"|No Op registered|support.{0,40}opset",
    re.I,
)
_REASON = re.compile(r"running (\w+) node\. Name:'(.*?)' Status Message: (.*)", re.S)


def is_unsupported(reference_error: str) -> bool:
    """Whether the reference lacks a feature, as opposed to finding the model invalid."""
    return bool(_UNSUPPORTED.search(reference_error))


def refusal(sides: Sides, case: Case) -> str:
    """Why ONNX Runtime finds it invalid; empty if that only lacks a feature, or it can be run."""
    run = sides.run_or_widen(case, sides.recorder)
    if run.problem != "error" or is_unsupported(run.message):
        return ""
    if sides.baseline != sides.recorder and not sides.run_baseline(case).problem:
        return ""
    if place := _REASON.search(run.message):
        # What comes before the last sentences is a path and a C++ signature.
        return f"{place[1]} {place[2]!r}: {place[3].rpartition('was false.')[2].strip()}"
    return run.message.strip()


def refused_corner(sides: Sides, case: Case) -> tuple[str, str] | None:
    """The first of min, opt and max at which the reference refuses the case, and why."""
    for corner, bound in enumerate(ShapeRange._fields):
        reason = (resized := case.at_corner(corner)) and refusal(sides, resized)
        if reason and not _ABOUT_VALUES.search(reason.rpartition("': ")[2]):
            return bound, reason
    return None
