"""Stands in for CUDA's driver: host memory plays the device's."""

import ctypes
import os
import sys
from types import SimpleNamespace

_buffers = []


def _allocate(size):
    _buffers.append(ctypes.create_string_buffer(size))
    return 0, ctypes.addressof(_buffers[-1])


def _copy(to, source, size):
    ctypes.memmove(to, source, size)
    return (0,)


def _fill(address, byte, size):
    ctypes.memset(address, byte, size)
    return (0,)


class _Driver:
    def __getattr__(self, name):
        special = {"cuMemAlloc": _allocate, "cuMemcpyHtoD": _copy, "cuMemcpyDtoH": _copy}
        special |= {"cuMemsetD8": _fill, "cuMemGetInfo": lambda: (0, 1 << 39, 1 << 40)}
        answer = {"cuDeviceGetName": b"no GPU\0", "cuDeviceTotalMem": 1 << 40}.get(name, 1)
        if name == "cuDeviceGetAttribute":
            answer = int(os.environ.get("STAND_IN_CAPABILITY", 8))
        return self if name == "CUdevice_attribute" else special.get(name, lambda *_: (0, answer))


if "STAND_IN_NO_GPU" not in os.environ:
    sys.modules["cuda.bindings"] = SimpleNamespace(driver=_Driver())
