"""The default pools, behind the interface of CuPy's memory pool."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import cupy

import gpupool

from . import _calls, _peers
from ._errors import Error, InvalidArgumentError, InvalidHandleError, OutOfMemoryError

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _or_cupys_own(method: _Method) -> _Method:
    """Makes a method give way to the one that it overrides, where the pool cannot serve CuPy."""
    own = getattr(cupy.cuda.MemoryPool, method.__name__)

    @functools.wraps(method)
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (method if _peers.can_serve("CuPy") else own)(*args, **kwargs)

    return cast(_Method, choose)


class MemoryPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """CuPy's interface to the current device's pool. The figures include other libraries' use."""

    def __init__(self) -> None:
        super().__init__()
        self._frameworks: dict[int, gpupool.Framework] = {}
        self._handles: dict[int, int] = {}  # of those frameworks, for native/cupy.c
        self._opening = threading.RLock()
        cuda = cupy.cuda
        self.malloc = _calls._library.compiled().cupy_malloc(
            self,
            self._handles,
            cuda.runtime.getDevice,
            cuda.get_current_stream,
            cuda.MemoryPointer,
            cuda.BaseMemory,
        )

    def framework(self, device: int) -> gpupool.Framework:
        with self._opening:
            if device not in self._handles:
                self._open(device)
            return self._frameworks[device]

    def forget(self, device: int) -> None:
        """Lets go of a framework that was closed with its pool, by a device reset."""
        self._handles.pop(device, None)

    def _open(self, device: int) -> None:
        pool = gpupool.default_pool(f"cuda:{device}")
        with cupy.cuda.Device(device):
            cupy.cuda.runtime.memGetInfo()  # makes the context current, as cudaMalloc would
            if limit := cupy.cuda.MemoryPool().get_limit():  # from CUPY_GPU_MEMORY_LIMIT
                pool.set_limit(limit)
        self._frameworks[device] = pool.new_framework("CuPy")
        self._handles[device] = self._frameworks[device]._handle

    def _pool(self) -> gpupool.Pool:
        device = cupy.cuda.runtime.getDevice()
        self.framework(device)
        return gpupool.default_pool(f"cuda:{device}")

    def _malloc_first(self, size: int) -> Any:
        if not _peers.can_serve("CuPy"):
            return super().malloc(size)
        self.framework(cupy.cuda.runtime.getDevice())
        return self.malloc(size)

    def _recover(self, size: int, error: BaseException) -> Any:
        if isinstance(error, InvalidHandleError):
            self.forget(cupy.cuda.runtime.getDevice())
            return self.malloc(size)
        if isinstance(error, OutOfMemoryError) or (isinstance(error, Error) and size >= 2**46):
            used = self.total_bytes()
            raise cupy.cuda.memory.OutOfMemoryError(size, used, self.get_limit()) from error
        raise error

    @_or_cupys_own
    def free_all_blocks(self, stream: object = None) -> None:
        self._pool().trim()

    @_or_cupys_own
    def n_free_blocks(self) -> int:
        """Counts the idle pages."""
        return self.free_bytes() // self._pool().info().page_bytes

    @_or_cupys_own
    def used_bytes(self) -> int:
        return self._pool().stats().live_bytes

    @_or_cupys_own
    def free_bytes(self) -> int:
        stats = self._pool().stats()
        return stats.reserved_bytes - stats.live_bytes

    @_or_cupys_own
    def total_bytes(self) -> int:
        return self._pool().stats().reserved_bytes

    @_or_cupys_own
    def get_limit(self) -> int:
        return self._pool().info().limit

    @_or_cupys_own
    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        pool = self._pool()
        if fraction is not None:
            if size is not None or not 0 <= fraction <= 1:
                raise InvalidArgumentError("give either a size or a fraction from 0 to 1")
            size = int(fraction * pool.info().total_bytes)
        try:
            pool.set_limit(int(size or 0))
        except OutOfMemoryError:  # CuPy accepts a limit below what is live, and then takes no more
            pool.set_limit(pool.stats().reserved_bytes)
