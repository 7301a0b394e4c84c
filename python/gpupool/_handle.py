"""What every object of the API shares: a handle, and what must outlive it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, Self

from . import _calls
from ._errors import Error

if TYPE_CHECKING:
    from ._layout import Layout
    from ._views import HostViews

if TYPE_CHECKING or not _calls._library.native:

    class Object:
        """The state that generated methods work on. native/object.c has the same in C."""

        _handle = 0
        _owned = False  # whether dropping this object ends the handle
        _parents: tuple[object, ...] = ()  # its parents, then the tuple that each of them had
        _views: HostViews | None = None  # revoked before the handle ends
        _ending = 0  # the calls under way that revoke the views: see _views.py
        _writable = False  # whether views and arrays of its memory are
        _find_layout: Callable[[], Layout]

        @functools.cached_property
        def _layout(self) -> Layout:
            """The dtype and shape of its memory. Whoever makes the object usually sets this."""
            return self._find_layout()

        def __enter__(self) -> Self:
            return self

        def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
            # At exit the modules may be gone, and the process is about to give everything back.
            if self._owned and not is_finalizing():
                _calls.discard(self)

else:
    Object = _calls._library.native.Object

_new = Object.__new__


class Handle(Object):
    """An object that lives in the library. Two are equal when they stand for the same one."""

    def __init__(self) -> None:
        raise TypeError(f"a {type(self).__name__} is not made directly: see gpupool.Pool")

    @classmethod
    def _adopt(
        cls,
        handle: int,
        parents: tuple[object, ...] = (),
        owned: bool = True,
        writable: bool = False,
    ) -> Self:
        self = _new(cls)
        self._handle = handle
        self._owned = owned
        self._parents = parents
        self._writable = writable
        return self

    @classmethod
    def _find(cls, handle: int, origin: object) -> Self:
        """Prefers the object that origin descends from, as only that keeps the handle open."""
        pending = [origin, getattr(origin, "_parents", ())]
        for ancestor in pending:
            if type(ancestor) is tuple:
                pending += ancestor
            elif isinstance(ancestor, cls) and ancestor._handle == handle:
                return ancestor
        return cls._adopt(handle, owned=False)

    def __eq__(self, other: object) -> bool:
        return self._handle == other._handle if isinstance(other, Handle) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._handle)

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a gpupool.{type(self).__name__} cannot be copied or pickled")

    def __repr__(self) -> str:
        try:
            details = self._describe()
        except Error:
            details = "(no longer usable)"
        return f"<gpupool.{type(self).__name__} {details}>"

    def _find_layout(self) -> Layout:
        raise AttributeError(f"a {type(self).__name__} has no layout")

    def _describe(self) -> str:
        return f"{self._handle:#x}"


class Owner(Handle):
    """A handle that a `with` block ends. Dropping the last reference ends it too, later."""
