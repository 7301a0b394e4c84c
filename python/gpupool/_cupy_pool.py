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

_opening = threading.RLock()
# By device. native/cupy.c reads the handles.
_frameworks: dict[int, gpupool.Framework] = {}
_handles: dict[int, int] = {}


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
        cuda = cupy.cuda
        self.malloc = _calls._library.compiled().cupy_malloc(
            self,
            _handles,
            cuda.runtime.getDevice,
            cuda.get_current_stream,
            cuda.MemoryPointer,
            cuda.BaseMemory,
        )

    def framework(self, device: int) -> gpupool.Framework:
        """Opens one at first, and again after a device reset has closed it."""
        with _opening:
            try:
                _frameworks[device].free(0)
            except (KeyError, InvalidHandleError):
                self._open(device)
            return _frameworks[device]

    def _open(self, device: int) -> None:
        framework = gpupool.default_pool(f"cuda:{device}").new_framework("CuPy")
        with cupy.cuda.Device(device):
            cupy.cuda.runtime.memGetInfo()  # makes the context current, as cudaMalloc would
            framework.set_limit(cupy.cuda.MemoryPool().get_limit())  # from CUPY_GPU_MEMORY_LIMIT
        _frameworks[device], _handles[device] = framework, framework._handle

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
            return self._malloc_first(size)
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
        if fraction is not None:
            if size is not None or not 0 <= fraction <= 1:
                raise InvalidArgumentError("give either a size or a fraction from 0 to 1")
            size = int(fraction * self._pool().info().total_bytes)
        self.framework(cupy.cuda.runtime.getDevice()).set_limit(int(size or 0))
