"""Guards and buffers as other libraries' arrays, with no copy."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import gpupool

from . import _dlpack
from ._errors import InvalidArgumentError
from ._layout import Layout

LEGACY_STREAM, PER_THREAD_STREAM, NO_STREAM = 1, 2, -1


@functools.lru_cache(maxsize=64)
def _device_of(pool_handle: int) -> _dlpack.Device:
    info = gpupool.Pool._adopt(pool_handle, owned=False).info()
    return (_dlpack.CUDA, info.ordinal) if info.driver == "cuda" else (_dlpack.CPU, 0)


def device_of(pool: gpupool.Pool) -> _dlpack.Device:
    return _device_of(pool._handle)


class Place(NamedTuple):
    """Where a buffer lies."""

    pool: gpupool.Pool
    pinned: bool

    def device(self, blocking: bool) -> _dlpack.Device:
        """Pinned memory is the host's under a blocking guard, and the device's on a stream."""
        return (_dlpack.CPU, 0) if self.pinned and blocking else device_of(self.pool)

    def require_cuda(self) -> None:
        # hasattr is how libraries look for the interface.
        if device_of(self.pool)[0] != _dlpack.CUDA:
            raise AttributeError("memory of a host pool has no __cuda_array_interface__")


def check_request(
    layout: Layout,
    device: _dlpack.Device,
    stream: int | None,
    dl_device: _dlpack.Device | None,
    copy: bool | None,
) -> None:
    """Checks the arguments of __dlpack__, before any guard or export is taken."""
    _dlpack.type_code(layout)
    if copy:
        raise BufferError("gpupool exports without copying: copy the array afterwards")
    if dl_device is not None and tuple(dl_device) != device:
        raise BufferError(f"the memory is on DLPack device {device}, not {tuple(dl_device)}")
    if stream is not None and device[0] == _dlpack.CPU:
        raise InvalidArgumentError(f"stream must be None for host memory, not {stream!r}")
    if stream is not None and (stream == 0 or stream < NO_STREAM):
        raise InvalidArgumentError(f"stream is {stream}: DLPack's legacy stream is 1 or None")


def capsule(
    guard: gpupool.Guard, stream: int | None, max_version: tuple[int, int] | None
) -> object:
    array = guard._description()
    if array.device[0] == _dlpack.CUDA:
        export = guard.export(None if stream == NO_STREAM else stream or LEGACY_STREAM)
    elif guard._stream() is None:
        export = guard.export_to_host()
    else:
        raise BufferError("the host cannot follow a stream: use read_blocking or write_blocking")
    return _dlpack.pack(array, export, versioned=max_version is not None and max_version[0] >= 1)


class CudaArray:
    """An export through `__cuda_array_interface__`, which ends when this object is dropped.

    A consumer keeps the object for as long as its array, so keep no other reference to it.
    """

    def __init__(self, guard: gpupool.Guard) -> None:
        guard._source()._place.require_cuda()
        array, stream = guard._description(), guard._stream()
        self.__cuda_array_interface__: dict[str, Any] = {
            "version": 3,
            "shape": array.layout.shape,
            "typestr": array.layout.dtype.typestr,
            "data": (array.ptr, not array.writable),
            "strides": None,
            "stream": stream.handle if stream else None,
        }
        self._stream = stream
        self._export = guard.export()
        self._export._parents = ()  # or a guard that is dropped would not end
