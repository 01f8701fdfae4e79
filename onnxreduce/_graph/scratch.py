"""The scratch folder, and the means to run a case on the recorder."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from onnxreduce._core.request import Run
from onnxreduce._graph.case import Case


class Recorder(Protocol):
    def __call__(self, case: Case, store: Path | None = None, *, insist: bool = True) -> Run: ...


class Scratch:
    """Candidates are written here, beside the weights that they point at."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._numbers = itertools.count()

    def new_path(self, suffix: str) -> Path:
        return self.folder / f"{next(self._numbers)}{suffix}"

    @contextmanager
    def model_file(self, case: Case) -> Iterator[Path]:
        path = self.new_path(".onnx")
        try:
            path.write_bytes(case.serialized)
            yield path
        finally:
            path.unlink(missing_ok=True)
