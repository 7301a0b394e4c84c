"""Views of pinned memory that cannot outlive the right to use it."""

import contextlib
import ctypes
import weakref

from ._layout import Layout


class HostViews:
    """The views that one guard or transaction has handed out.

    Each is of a ctypes array that keeps the owner alive. Whatever is made from a view, a slice or a
    NumPy array, keeps that array alive in turn, so a weak reference tells whether any is left.
    """

    def __init__(self, ending: str) -> None:
        self._ending = ending  # what revoking is for, as the error says it
        self._open: list[tuple[weakref.ref[memoryview], weakref.ref[object]]] = []

    def open(self, owner: object, address: int, layout: Layout, writable: bool) -> memoryview:
        memory = (ctypes.c_ubyte * layout.nbytes).from_address(address)
        memory.owner = owner  # type: ignore[attr-defined]
        view = layout.view(memory) if writable else layout.view(memory).toreadonly()
        if len(self._open) % 256 == 255:
            self._open = [entry for entry in self._open if entry[1]() is not None]
        self._open.append((weakref.ref(view), weakref.ref(memory)))
        return view

    def revoke(self) -> None:
        """Invalidates the views, and raises BufferError if the memory can still be reached."""
        for view, _ in self._open:
            # A view that is exported refuses, and is caught below. One that is gone needs nothing.
            with contextlib.suppress(BufferError, TypeError):
                memoryview.release(view())  # type: ignore[arg-type]
        self._open = [entry for entry in self._open if entry[1]() is not None]
        if self._open:
            raise BufferError(
                f"cannot {self._ending} while an array or a slice made from its host view exists: "
                "delete that first, and copy what you want to keep"
            )
