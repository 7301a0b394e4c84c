"""Guards, and the uses that ask for them."""

from __future__ import annotations

from typing import Any

import gpupool

from . import _api, _dlpack, _exports
from ._errors import InvalidHandleError
from ._views import open_view


def read(buffer: gpupool.Buffer) -> _api.Use:
    """Says that work reads buffer, for `Stream.guard` and `Kernel.launch`."""
    return _api.Use(buffer, False)


def write(buffer: gpupool.Buffer) -> _api.Use:
    """Says that work writes buffer, and may read it, for `Stream.guard` and `Kernel.launch`."""
    return _api.Use(buffer, True)


class Guard(_api.GuardBase):
    __doc__ = _api.GuardBase.__doc__

    __slots__ = ("_ptrs",)  # so that setting it makes no __dict__

    _ptrs: tuple[int, ...]
    _lent: gpupool.CudaArray | None = None

    @property
    def ptrs(self) -> tuple[int, ...]:
        """For a guard from `Stream.guard`, the address of each use, until it is released."""
        return getattr(self, "_ptrs", ()) if self._owned else ()

    @property
    def host(self) -> memoryview:
        """The memory of a pinned buffer under a blocking guard, with its dtype and shape.

        It is read-only under a read. Releasing the guard invalidates it, and raises BufferError
        while a NumPy array or a slice made from it exists.
        """
        layout = self._source()._layout
        return open_view(self, "release a guard", layout, self._writable, lambda: self.host_ptr)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: _dlpack.Device | None = None,
        copy: bool | None = None,
    ) -> object:
        """Lends the memory to `from_dlpack`. It stays guarded until that array is dropped too."""
        array = self._description()
        _exports.check_request(array.layout, array.device, stream, dl_device, copy)
        return _exports.capsule(self, stream, max_version)

    def __dlpack_device__(self) -> _dlpack.Device:
        return self._description().device

    def cuda_array(self) -> gpupool.CudaArray:
        """Lends the memory through `__cuda_array_interface__`, until the result is dropped."""
        return _exports.CudaArray(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """That of a `cuda_array` which lasts as long as this object, released or not."""
        self._source()
        self._lent = self._lent or self.cuda_array()
        return self._lent.__cuda_array_interface__

    def _source(self) -> gpupool.Buffer | gpupool.Partitioned:
        _ = self.ptr  # raises if the guard has ended
        source = self._live_parents()[0]
        if not isinstance(source, gpupool.Buffer | gpupool.Partitioned):
            raise BufferError("a guard from Stream.guard is no one array: guard the buffer itself")
        return source

    def _stream(self) -> gpupool.Stream | None:
        second = self._live_parents()[1]
        return second if isinstance(second, gpupool.Stream) else None

    def _live_parents(self) -> tuple[object, ...]:
        if parents := self._parents:  # read once, since another thread may be releasing
            return parents
        raise InvalidHandleError("the guard has been released")

    def _description(self) -> _dlpack.Description:
        source = self._source()
        device = source._place.device(blocking=self._stream() is None)
        return _dlpack.Description(self.ptr, source._layout, device, self._writable)

    def _describe(self) -> str:
        if self.ptrs:
            return f"of {len(self.ptrs)} buffers"
        return f"of {self.nbytes} bytes at {self.ptr:#x}"
