"""Scopes and arenas, which hand out typed buffers."""

import functools
import weakref

from . import _api
from ._buffer import Buffer
from ._layout import Layout, Shape, dtype_of


class Scope(_api.ScopeBase):
    __doc__ = _api.ScopeBase.__doc__

    def alloc(
        self,
        shape: Shape,
        dtype: object = "uint8",
        *,
        memory: _api.Memory | str = "device",
        label: str = "",
    ) -> Buffer:
        """Returns a temporary of a count or a shape of elements. It may be closed early."""
        layout = Layout(shape, dtype_of(dtype))
        return self._alloc(layout.count, layout.dtype.itemsize, memory, label)._typed(layout)


class Arena(_api.ArenaBase):
    __doc__ = _api.ArenaBase.__doc__

    @functools.cached_property
    def _buffers(self) -> weakref.WeakValueDictionary[int, Buffer]:
        return weakref.WeakValueDictionary()

    def alloc(
        self, shape: Shape, dtype: object = "uint8", access: _api.Access | str = "read_write"
    ) -> Buffer:
        """Returns a sub-buffer of a count or a shape of elements.

        access limits what kernels may do with it. Like any buffer, it is freed when it is closed or
        dropped.
        """
        layout = Layout(shape, dtype_of(dtype))
        buffer = self._alloc(layout.count, layout.dtype.itemsize, access)._typed(layout)
        self._buffers[buffer.info().id] = buffer
        return buffer

    def get(self, id: int) -> Buffer:
        found = super().get(id)
        return self._buffers.get(id, found)
