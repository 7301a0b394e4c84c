"""Scopes and arenas, which hand out typed buffers."""

from __future__ import annotations

import functools
import weakref

from . import _api
from ._buffer import Buffer
from ._layout import Shape, layout_of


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
        layout = layout_of(shape, dtype)
        buffer = self._alloc(layout.count, layout.itemsize, memory, label)
        buffer._layout = layout
        return buffer

    def scope(self, label: str = "") -> Scope:
        """Opens a scope inside this one, which ends with it at the latest.

        label names its temporaries, in place of this scope's label.
        """
        return self._scope()._labelled(label)

    def _labelled(self, label: str) -> Scope:
        if label:
            self.set_label(label)
        return self


class Arena(_api.ArenaBase):
    __doc__ = _api.ArenaBase.__doc__

    _sweep_at = 64

    @functools.cached_property
    def _buffers(self) -> dict[int, weakref.ref[Buffer]]:
        """By handle. A WeakValueDictionary would cost more than the allocation."""
        return {}

    def alloc(
        self, shape: Shape, dtype: object = "uint8", access: _api.Access | str = "read_write"
    ) -> Buffer:
        """Returns a sub-buffer of a count or a shape of elements.

        access limits what kernels may do with it. Like any buffer, it is freed when it is closed or
        dropped.
        """
        layout = layout_of(shape, dtype)
        buffer = self._alloc(layout.count, layout.itemsize, access)
        buffer._layout = layout
        buffers = self._buffers
        buffers[buffer._handle] = weakref.ref(buffer)
        if len(buffers) > self._sweep_at:
            self._sweep()
        return buffer

    def get(self, id: int) -> Buffer:
        found = super().get(id)
        known = self._buffers.get(found._handle)
        buffer = (known and known()) or found
        _ = buffer._layout  # a guard may need it after the buffer has closed
        return buffer

    def _sweep(self) -> None:
        # In place, since other threads may be allocating.
        buffers = self._buffers
        for handle, known in buffers.copy().items():
            if known() is None:
                buffers.pop(handle, None)
        self._sweep_at = 2 * len(buffers) + Arena._sweep_at
