"""What every object of the API shares: a handle, and what must outlive it."""

import sys
from collections.abc import Callable
from typing import NoReturn, Self

from . import _calls
from ._errors import Error


class Handle:
    """An object that lives in the library. Two are equal when they stand for the same one."""

    _handle = 0
    _owned = False  # whether dropping this object ends the handle
    _parents: tuple[object, ...] = ()

    def __init__(self) -> None:
        raise TypeError(f"a {type(self).__name__} is not made directly: see gpupool.Pool")

    @classmethod
    def _adopt(cls, handle: int, parents: tuple[object, ...] = (), owned: bool = True) -> Self:
        self = object.__new__(cls)
        self._handle = handle
        self._owned = owned
        self._parents = parents
        return self

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the modules may be gone, and the process is about to give everything back.
        if self._owned and not is_finalizing():
            _calls.discard(self)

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

    def _describe(self) -> str:
        return f"{self._handle:#x}"


class Owner(Handle):
    """A handle that a `with` block ends. Dropping the last reference ends it too, later."""

    def __enter__(self) -> Self:
        return self
