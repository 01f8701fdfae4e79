"""The few CUDA driver calls that running an engine takes."""

import functools
from typing import Any

import numpy as np

from onnxreduce._core.errors import SetupError
from onnxreduce._runtimes.protocol import ModelFailed

_NO_GPU_ADVICE = (
    "Check nvidia-smi, --gpus and CUDA_VISIBLE_DEVICES. With no GPU, use --build-only for parser "
    "and builder failures, or --target onnxruntime or --target onnx-reference."
)


@functools.cache
def driver() -> Any:
    """The driver API, with the first visible GPU's primary context current."""
    try:
        from cuda.bindings import driver as api
    except ImportError as error:
        raise SetupError(
            f"cuda-bindings cannot be imported ({error}). Install it: pip install cuda-bindings."
        ) from error
    try:
        _checked(api.cuInit(0))
        device = _checked(api.cuDeviceGet(0))
        _checked(api.cuCtxSetCurrent(_checked(api.cuDevicePrimaryCtxRetain(device))))
    except ModelFailed as error:
        raise SetupError(f"There is no usable GPU ({error}). {_NO_GPU_ADVICE}") from error
    except (RuntimeError, OSError) as error:
        raise SetupError(
            f"There is no usable GPU: NVIDIA's driver cannot be loaded. {_NO_GPU_ADVICE}"
        ) from error
    return api


def is_available() -> bool:
    try:
        driver()
    except SetupError:
        return False
    return True


def describe() -> dict[str, Any]:
    api = driver()
    device = _checked(api.cuDeviceGet(0))
    attributes = api.CUdevice_attribute
    major, minor = (
        _checked(api.cuDeviceGetAttribute(attribute, device))
        for attribute in (
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    version = _checked(api.cuDriverGetVersion())
    return {
        "gpu": _checked(api.cuDeviceGetName(256, device)).split(b"\0")[0].decode().strip(),
        "gpu_memory": _checked(api.cuDeviceTotalMem(device)),
        "compute_capability": f"{major}.{minor}",
        "cuda": f"{version // 1000}.{version % 1000 // 10}",
    }


class Device:
    """A stream and the buffers of one run, all released on leaving the `with` block."""

    def __enter__(self) -> "Device":
        self._api = driver()
        self._buffers: list[Any] = []
        self._stream = _checked(self._api.cuStreamCreate(0))
        return self

    def __exit__(self, *_: object) -> None:
        for buffer in self._buffers:
            self._api.cuMemFree(buffer)
        self._api.cuStreamDestroy(self._stream)

    @property
    def stream(self) -> int:
        return int(self._stream)

    def allocate(self, size: int) -> int:
        # Empty tensors still need an address. Zeros keep an earlier run's values from showing.
        size = max(size, 1)
        buffer = _checked(self._api.cuMemAlloc(size))
        self._buffers.append(buffer)
        _checked(self._api.cuMemsetD8(buffer, 0, size))
        return int(buffer)

    def upload(self, array: np.ndarray) -> int:
        address = self.allocate(array.nbytes)
        if array.nbytes:
            _checked(self._api.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes))
        return address

    def download(self, address: int, array: np.ndarray) -> None:
        if array.nbytes:
            _checked(self._api.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes))

    def synchronize(self) -> None:
        _checked(self._api.cuCtxSynchronize())


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise ModelFailed(status.name)
    return values[0] if values else None
