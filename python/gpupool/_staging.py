"""Staging transactions."""

from typing import NamedTuple

from . import _api
from ._layout import Shape, layout_of
from ._views import open_view


class StagedBytes(NamedTuple):
    """Pinned memory to fill, and the address at which kernels find it after a flush."""

    host: memoryview
    device: int


class Transaction(_api.TransactionBase):
    __doc__ = _api.TransactionBase.__doc__

    def alloc(self, shape: Shape, dtype: object = "uint8", align: int = 0) -> StagedBytes:
        """Claims staging memory for a count or a shape of elements.

        Ending the transaction invalidates the host view, and raises BufferError while a NumPy array
        or a slice made from it exists.
        """
        layout, device = layout_of(shape, dtype), 0

        def claim() -> int:
            nonlocal device
            staged = self._alloc(layout.nbytes, align)
            device = staged.device
            return staged.host

        host = open_view(self, "end a transaction", layout, True, claim)
        return StagedBytes(host, device)
