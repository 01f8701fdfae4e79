"""The timing cache that the builds of one search share."""

import threading
from pathlib import Path

from onnxreduce._core import files


class SharedTimings:
    """Spares classic TensorRT most of each build, and keeps the tactics that failed in the first.

    The journal's answers hold only with those tactics, so it is stored for a later run too.
    """

    def __init__(self) -> None:
        self.data = b""
        self.is_off = False
        self.is_pooled = False
        """It holds the layers of a batch's other models too, so no repro may come with it."""
        self._path: Path | None = None
        self._lock = threading.Lock()

    def begin(self, data: bytes, *, is_pooled: bool) -> None:
        """Start again, from the cache of a whole model's build that has just failed."""
        with self._lock:
            self.data, self.is_pooled, self._path = data, is_pooled, None

    def keep_in(self, path: Path) -> None:
        """Store it there from now on. Unless it has just begun, it goes on from that file."""
        marker = path.with_suffix(".pooled")
        with self._lock:
            if self._path is not None or not self.data:
                self.data = path.read_bytes() if path.exists() else b""
                self.is_pooled = marker.exists()
            elif self.is_pooled:
                path.parent.mkdir(exist_ok=True)
                marker.touch()
            self._path = path
            self._store()

    def update(self, data: bytes) -> None:
        with self._lock:
            if data != self.data:
                self.data = data
                self._store()

    def _store(self) -> None:
        if self._path and self.data:
            self._path.parent.mkdir(exist_ok=True)
            files.write_bytes(self._path, self.data)
