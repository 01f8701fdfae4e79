"""The models that are saved beside a repro: its passing neighbour, and other failures met."""

from pathlib import Path

from onnxreduce._core import files
from onnxreduce._core.candidate import Candidate
from onnxreduce._core.results import OtherFailure
from onnxreduce._graph import weights
from onnxreduce._graph.case import Case
from onnxreduce._graph.space import case_of, source_of
from onnxreduce._search.search import Search

_MOST_BYTES = 16 << 20
_MOST_OTHER_FAILURES = 10


def is_large(case: Case) -> bool:
    """A file that is only a convenience is not worth a large copy of the weights."""
    return weights.external_bytes(case.model) > _MOST_BYTES


def save(search: Search, directory: Path) -> tuple[OtherFailure, ...]:
    if search.neighbour is not None:
        _save(search.neighbour, directory, "passing")
    return tuple(
        OtherFailure(failure, len(each.nodes), _save(each, directory, f"other/{number}"))
        for number, (failure, each) in enumerate(search.others[:_MOST_OTHER_FAILURES], 1)
    )


def _save(candidate: Candidate, directory: Path, stem: str) -> str | None:
    case = case_of(candidate)
    if is_large(case):
        return None
    path = directory / f"{stem}.onnx"
    path.parent.mkdir(exist_ok=True)
    files.write_npz(path.with_suffix(".npz"), case.feeds)
    weights.save(case.model, source_of(candidate).scratch.folder, path)
    return f"{stem}.onnx"
