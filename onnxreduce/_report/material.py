"""What reports are drawn from, beside the result itself."""

from dataclasses import dataclass
from pathlib import Path

from onnxreduce._core.side import Side
from onnxreduce._graph.case import Case
from onnxreduce._oracle.compare import Criterion
from onnxreduce._oracle.oracle import Evidence


@dataclass(frozen=True, kw_only=True)
class Material:
    case: Case
    """The repro. Its large weights lie in `scratch`."""
    scratch: Path
    original: Case | None
    """None when nothing of the original may be shown."""
    evidence: Evidence
    """From verifying the written files: both sides' outputs, and the verbose log."""
    target: Side | None
    """None under a check of the user's own."""
    baseline: Side
    criterion: Criterion | None
    """What the failing output was held to; None for errors, crashes, hangs and checks."""
