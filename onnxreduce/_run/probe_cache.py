"""The outputs of the latest rounding probes, which depend on the model and not on the target."""

import threading
from collections.abc import Callable, Hashable

from onnxreduce._core.request import Run

_MOST_PAIRS = 64
_LARGEST_BYTES = 1 << 20


class ProbeCache:
    """Spares the probes of a model that is run again: as a repeat, or with other settings."""

    def __init__(self) -> None:
        self._pairs: dict[Hashable, tuple[Run, Run]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, run: Callable[[], tuple[Run, Run]]) -> tuple[Run, Run]:
        pair = self._pairs.get(key) or run()
        size = sum(getattr(each, "nbytes", _LARGEST_BYTES) for each in pair[0].outputs.values())
        if size < _LARGEST_BYTES and not any(each.problem for each in pair):
            with self._lock:
                self._pairs.pop(key, None)
                self._pairs[key] = pair
                if len(self._pairs) > _MOST_PAIRS:
                    del self._pairs[next(iter(self._pairs))]
        return pair
