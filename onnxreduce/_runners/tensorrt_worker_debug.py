"""Reading the tensors between an engine's layers, without making outputs of them."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from .tensorrt import checked, cuda_driver

_TYPES = {"FLOAT": np.float32, "HALF": np.float16}
_MOST_BYTES = 256 << 20


class ListeningEngine:
    """Stands for an engine whose unfused tensors are marked. A run fills `tensors`."""

    def __init__(self, trt: Any, engine: Any) -> None:
        self.tensors: dict[str, Any] = {}
        self._engine, self._listener = engine, _listener(trt, self.tensors)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def create_execution_context(self, *arguments: Any) -> Any:
        context = self._engine.create_execution_context(*arguments)
        if context:
            context.set_debug_listener(self._listener)
            context.unfused_tensors_debug_state = True
        return context


def _listener(trt: Any, tensors: dict[str, Any]) -> Any:
    class Listener(trt.IDebugListener):
        def process_debug_tensor(
            self, address: int, location: Any, kind: Any, shape: Any, name: str, stream: int
        ) -> bool:
            if kind.name not in _TYPES:
                return True
            array = np.empty(tuple(shape), _TYPES[kind.name])
            if 0 < array.nbytes <= _MOST_BYTES - sum(each.nbytes for each in tensors.values()):
                cu = cuda_driver()
                checked(cu.cuStreamSynchronize(stream))
                if location == trt.TensorLocation.HOST:
                    ctypes.memmove(array.ctypes.data, address, array.nbytes)
                else:
                    checked(cu.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes))
                tensors[name] = array
            return True

    return Listener()
