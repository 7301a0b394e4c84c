"""Guards, and the uses that ask for them."""

from __future__ import annotations

import gpupool

from . import _api
from ._layout import Layout, dtype_of
from ._views import HostViews


def read(buffer: gpupool.Buffer) -> _api.Use:
    """Says that work reads buffer, for `Stream.guard` and `Kernel.launch`."""
    return _api.Use(buffer, False)


def write(buffer: gpupool.Buffer) -> _api.Use:
    """Says that work writes buffer, and may read it, for `Stream.guard` and `Kernel.launch`."""
    return _api.Use(buffer, True)


class Guard(_api.GuardBase):
    __doc__ = _api.GuardBase.__doc__

    ptrs: tuple[int, ...] = ()
    """For a guard from `Stream.guard`, the address of each use, until it is released."""

    _layout: Layout | None = None
    _writable = False
    _views: HostViews | None = None

    def _typed(self, layout: Layout | None, writable: bool) -> Guard:
        self._layout, self._writable = layout, writable
        return self

    @property
    def host(self) -> memoryview:
        """The memory of a pinned buffer under a blocking guard, with its dtype and shape.

        It is read-only under a read. Releasing the guard invalidates it, and raises BufferError
        while a NumPy array or a slice made from it exists.
        """
        layout = self._layout or Layout(self.nbytes, dtype_of("uint8"))
        self._views = self._views or HostViews()
        return self._views.open(self, self.host_ptr, layout, self._writable)

    def release(self) -> None:
        if self._views:
            self._views.revoke("release a guard")
        _api.GuardBase.release(self)
        self.ptrs = ()

    def release_at(self, fence: gpupool.Fence) -> None:
        if self._views:
            self._views.revoke("release a guard")
        super().release_at(fence)
        self.ptrs = ()

    def release_synchronized(self) -> None:
        if self._views:
            self._views.revoke("release a guard")
        super().release_synchronized()
        self.ptrs = ()

    def _describe(self) -> str:
        if self.ptrs:
            return f"of {len(self.ptrs)} buffers"
        return f"of {self.nbytes} bytes at {self.ptr:#x}"
