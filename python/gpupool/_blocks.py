"""Raw blocks that Python objects own, for the allocators of CuPy and Numba."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
from collections.abc import Callable

import gpupool

from ._errors import DeviceError, ForkedError

# A finalizer may run in a host function, which must not call the driver. Python's own threads, and
# those that have allocated, are known not to be the driver's; any other leaves its frees to them.
_thread = threading.local()
_deferred: collections.deque[tuple[gpupool.Pool, int]] = collections.deque()


def _started_by_python() -> bool:
    ident = threading.get_ident()
    return any(
        thread.ident == ident and not isinstance(thread, threading._DummyThread)
        for thread in threading.enumerate()
    )


def free_deferred() -> None:
    with contextlib.suppress(IndexError):
        while True:
            pool, ptr = _deferred.popleft()
            pool.free_raw(ptr)


class Block:
    """Device memory that is freed when this object is dropped."""

    __slots__ = ("pool", "ptr", "stream")

    def __init__(self, pool: gpupool.Pool, nbytes: int, stream: gpupool.Stream | None) -> None:
        self.ptr = 0
        self.pool, self.stream = pool, stream
        _thread.may_free = True
        if _deferred:
            free_deferred()
        self.ptr = pool.alloc_raw(nbytes, stream)

    def free_on(self) -> gpupool.Stream | None:
        """The stream to name in the free. With none, it follows all work in the context."""
        return self.stream

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self.ptr or is_finalizing():
            return
        if not hasattr(_thread, "may_free"):
            _thread.may_free = _started_by_python()
        if not _thread.may_free:
            _deferred.append((self.pool, self.ptr))
            return
        try:
            self.pool.free_raw(self.ptr, self.free_on())
        except (DeviceError, ForkedError):
            return  # the next allocation reports it
        if _deferred:
            free_deferred()
