"""Views of pinned memory that cannot outlive the right to use it.

Threads need no lock here. Who opens a view takes a lease, then checks that the owner is not ending,
then asks the library for the address. Who ends the owner counts itself in `_ending`, then looks for
leases, then ends the handle. So at least one of the two sees the other.
"""

import contextlib
import ctypes
import weakref
from collections.abc import Callable

from ._errors import InvalidHandleError
from ._handle import Handle
from ._layout import Layout


class _Lease:
    """Lives as long as a view's memory can be reached, through a slice or a NumPy array too."""

    __slots__ = ("__weakref__", "keeps", "view")

    def __init__(self, owner: Handle) -> None:
        self.keeps: tuple[Handle, ...] = (owner,)
        self.view: weakref.ref[memoryview] | None = None


class HostViews:
    """The views that one guard or transaction has handed out."""

    def __init__(self, action: str) -> None:
        self._action = action  # what revoking is for, as the error says it
        self.leases: set[weakref.ref[_Lease]] = set()

    def revoke(self) -> None:
        """Invalidates the views, and raises BufferError if the memory can still be reached."""
        self._release_views()  # apart, so that the error's traceback holds no lease
        if self.leases:
            raise BufferError(
                f"cannot {self._action} while an array or a slice made from its host view exists: "
                "delete that first, and copy what you want to keep"
            )

    def take_over(self, owner: Handle) -> None:
        """Leaves owner's handle to the leases, so that it is discarded when the last one dies."""
        owner._ending += 1  # for good
        heir = Handle._adopt(owner._handle, owner._parents, owned=False)
        for lease in self._live():
            lease.keeps += (heir,)
        heir._owned, owner._owned, owner._parents = owner._owned, False, ()

    def _release_views(self) -> None:
        for lease in self._live():
            if lease.view and (view := lease.view()) is not None:
                with contextlib.suppress(BufferError):  # it is exported, and its lease stays
                    view.release()

    def _live(self) -> list[_Lease]:
        return [lease for known in self.leases.copy() if (lease := known())]


def open_view(
    owner: Handle, action: str, layout: Layout, writable: bool, locate: Callable[[], int]
) -> memoryview:
    """Views the address that locate gives, which must raise if owner has ended."""
    if (views := owner._views) is None:
        made = HostViews(action)
        views = owner._views = owner._views or made  # another thread may have come first
    lease = _Lease(owner)
    try:
        views.leases.add(weakref.ref(lease, views.leases.discard))
        if owner._ending:
            raise InvalidHandleError(f"the {type(owner).__name__.lower()} is ending, or has ended")
        address = locate()
        memory = (ctypes.c_ubyte * layout.nbytes).from_address(address)
        memory.lease = lease  # type: ignore[attr-defined]
        view = layout.view(memory) if writable else layout.view(memory).toreadonly()
        lease.view = weakref.ref(view)
        return view
    finally:
        del lease  # or a traceback would hold it
